"""Writing a run's arrays with Orbax and reading them back, in little of the host's memory.

JAX keeps the host's copy of an array for as long as the array lives, so one call of Orbax would
hold all that is on the card a second time, whatever its own limits are. The arrays are therefore
written in parts, each an Orbax checkpoint in a folder of its own.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxckpt._base.sizes import nbytes
from jaxckpt._cli.layout import alias

_PART_SIZE = 2 * 10**9
_FIRST_PART = "default"


def write_arrays(folder: Path, tree: Any) -> dict[str, str]:
    """Saves arrays from wherever they live. Returns the part of each that is not in the first."""
    named, parts = _by_name(tree), {}
    number, size = 0, 0
    for name, x in named.items():
        if size and size + nbytes(x) > _PART_SIZE:
            number, size = number + 1, 0
        size += nbytes(x)
        if number:
            parts[name] = f"part-{number}"
    for part, arrays in _divided(named, parts).items():
        aliases = _orbax().args.PyTreeSave(jax.tree.map(alias, arrays))
        with _checkpointer(arrays.values()) as checkpointer:
            checkpointer.save(folder / part, args=aliases)
    return parts


def read_arrays(folder: Path, like: Any, parts: Mapping[str, str]) -> Any:
    """Reads arrays straight into the shardings of `like`."""
    named, found = _by_name(like), {}
    for part, wanted in _divided(named, parts).items():
        places = _orbax().checkpoint_utils.construct_restore_args(wanted)
        with _checkpointer(wanted.values()) as checkpointer:
            found |= checkpointer.restore(
                folder / part, args=_orbax().args.PyTreeRestore(wanted, restore_args=places)
            )
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in named])


def _checkpointer(arrays: Iterable[Any]) -> Any:
    handler = _orbax().PyTreeCheckpointHandler(
        # On a GPU it would copy to pinned memory, whose pool is limited and never shrinks.
        enable_pinned_host_transfer=False,
        # It would read 96 GB at a time. It refuses an array that is not below the limit.
        restore_concurrent_gb=max(map(nbytes, arrays)) // 10**9 + 1,
    )
    return _orbax().Checkpointer(handler)


def _orbax() -> Any:
    # It takes seconds and memory to import, which a run that never saves shouldn't spend.
    import orbax.checkpoint

    return orbax.checkpoint


def _by_name(tree: Any) -> dict[str, Any]:
    """The leaves by their paths, so that the files don't depend on optax's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}


def _divided(named: Mapping[str, Any], parts: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    divided: dict[str, dict[str, Any]] = {}
    for name, x in named.items():
        divided.setdefault(parts.get(name, _FIRST_PART), {})[name] = x
    return divided
