"""What an equation's `source_info` tells of how JAX made it: its name stack and its traceback."""

import itertools
from typing import Any

# The scope in which a checkpoint's backward pass runs its function again.
_RECOMPUTED = "rematted_computation"


def scopes(info: Any) -> list[str]:
    """The named scopes around an equation, from the outermost, less those of JAX and Equinox."""
    names = (part.name for part in info.name_stack.stack if type(part).__name__ == "Scope")
    return [name for name in names if name != _RECOMPUTED and not name.startswith("eqx.")]


def derivatives(info: Any) -> list[str]:
    """Each "jvp" and "transpose" that an equation has been through, the last one first."""
    names = (part.name for part in info.name_stack.stack if type(part).__name__ == "Transform")
    return [name for name in names if name in ("jvp", "transpose")]


def is_recomputed(info: Any, *, outermost: bool = False) -> bool:
    """Whether a checkpoint runs an equation again: any, or the `outermost` whose body it is in."""
    stack = str(info.name_stack)
    return stack.startswith(_RECOMPUTED) if outermost else _RECOMPUTED in stack


def barrier_callers(info: Any) -> list[str]:
    """The files that called `lax.optimization_barrier` on the way to an equation."""
    pairs = itertools.pairwise(_frames(info))
    return [
        caller.file_name for frame, caller in pairs if frame.function_name == "optimization_barrier"
    ]


def foreign_call_vmaps(info: Any) -> int:
    """How many times `vmap` has batched an `ffi_call`. None of its parameters tells."""
    return sum(frame.function_name == "ffi_batching_rule" for frame in _frames(info))


def _frames(info: Any) -> list[Any]:
    return info.traceback.frames if info.traceback else []
