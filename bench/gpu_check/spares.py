"""Stand-ins for jaxckpt's small dependencies, on a machine that lacks them and has no network.

They keep caches, show progress and read files. None of them bears on a figure of the check.
"""

import importlib.machinery
import importlib.util
import sys


class _Cache(dict):
    """Never evicts."""

    def __init__(self, maxsize):
        super().__init__()


def _cached(cache, key):
    def decorate(make):
        def look_up(*args):
            if key(*args) not in cache:
                cache[key(*args)] = make(*args)
            return cache[key(*args)]

        return look_up

    return decorate


class _Silent:
    """A progress bar that shows nothing."""

    write = staticmethod(print)

    def __init__(self, *args, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def __getattr__(self, name):
        return lambda *args, **options: None


# The empty ones are imported but not called, so any use of them fails.
MODULES = {
    "cachetools": {"Cache": _Cache, "LRUCache": _Cache, "cached": _cached},
    "charset_normalizer": {},
    "platformdirs": {},
    "psutil": {},
    "safetensors": {},
    "safetensors.numpy": {},
    "tqdm": {"tqdm": _Silent},
    "tqdm.auto": {"tqdm": _Silent},
}


def fit_spares():
    """Stands in for the packages that are absent, and returns their names."""
    absent = [name for name in MODULES if "." not in name and not importlib.util.find_spec(name)]
    for name, contents in MODULES.items():
        if name.partition(".")[0] in absent:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            vars(sys.modules[name]).update(contents)
    return absent
