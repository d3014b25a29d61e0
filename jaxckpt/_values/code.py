"""Which code belongs to the user, and which global names it can touch."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Container, Iterable
from types import CodeType
from typing import Any

_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
# These keep no user's arrays in globals, wherever they are installed.
_FRAMEWORKS = frozenset({"jax", "jaxlib", "flax", "optax", "numpy", "jaxckpt"})


def package_of(module: object) -> str:
    """The top-level package in a module's name."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def innermost(fun: Any) -> Any:
    """The callable inside any `functools.partial`s."""
    while isinstance(fun, functools.partial):
        fun = fun.func
    return fun


def homes_of(roots: Iterable[Any]) -> set[str]:
    """The packages that define the callables among `roots`."""
    modules = (getattr(innermost(root), "__module__", "") for root in roots if callable(root))
    return set(map(package_of, modules)) - sys.stdlib_module_names


def is_user_module(module: object, homes: Container[str]) -> bool:
    """Whether a module's globals and classes are watched: it is in `homes`, or not installed."""
    package = package_of(module)
    return package not in _FRAMEWORKS and (package in homes or not _is_installed(package))


@functools.cache
def _is_installed(package: str) -> bool:
    if package == "__main__":
        return False
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    return str(path).startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The global and attribute names that code uses, with those of the functions it defines."""
    nested = (names_in(c) for c in code.co_consts if isinstance(c, CodeType))
    return tuple(dict.fromkeys((*code.co_names, *(name for names in nested for name in names))))
