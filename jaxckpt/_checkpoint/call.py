"""One call of a checkpointed function."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from jaxckpt._base.private import messages
from jaxckpt._base.private.equations import uses_remat3
from jaxckpt._base.private.traces import copy_numpy_operands, is_eager
from jaxckpt._checkpoint.dynamic import call_dynamic
from jaxckpt._checkpoint.names import warn, warn_of_idle_names
from jaxckpt._checkpoint.policy import Policy, PolicyLike, as_policy, everything
from jaxckpt._checkpoint.program import run_checkpointed
from jaxckpt._values import Snapshot, capture, innermost

# JAX's own passes recurse once for each level, and reach Python's default limit not far past this.
MAX_NESTING = 24
# With JAX_REMAT3=1, the cost of compiling is exponential in the depth, so deeper levels merge.
_MAX_REMAT3_NESTING = 6

NOT_GIVEN: Any = object()

_depth = contextvars.ContextVar("checkpoint_depth", default=0)

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_TRY_DYNAMIC = (
    "A checkpoint traces its function, so shapes and branches can't depend on the values of arrays "
    "computed in it. For pure code that runs outside jit, use checkpoint(..., dynamic=True)."
)


@dataclasses.dataclass(frozen=True)
class CheckpointOptions:
    """The keyword arguments of `checkpoint`, checked."""

    policy: Policy
    dynamic: bool
    prevent_cse: bool

    @classmethod
    def read(
        cls, policy: PolicyLike, dynamic: bool, prevent_cse: bool | Sequence[bool]
    ) -> "CheckpointOptions":
        """Checks the arguments as the user gave them."""
        if not isinstance(dynamic, bool):
            raise TypeError(f"dynamic={dynamic!r} is not a bool. Pass True or False.")
        flags = jax.tree.leaves(prevent_cse)
        if not flags or not all(isinstance(flag, bool) for flag in flags):
            raise TypeError(f"prevent_cse={prevent_cse!r} is not a bool or a tuple of bools.")
        return cls(as_policy(policy), dynamic, any(flags))


def call_checkpointed(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: CheckpointOptions,
    *,
    parents: Mapping[type, Sequence[str]] | None = None,
) -> Any:
    """Calls `fun(*args, **kwargs)` under a checkpoint. `parents` is as for `Snapshot`."""
    inner = innermost(fun)
    label = getattr(inner, "__qualname__", type(inner).__name__)
    roots = {"args": args, "kwargs": kwargs, "fun": fun}
    if linen := sys.modules.get("flax.linen.module"):
        # Linen finds a new module's parent, and its method interceptors, in thread-locals.
        context = _thread_locals(linen)
        roots["Linen"] = [x for x in context if not (parents and hasattr(x, "module_stack"))]
    before = Snapshot(roots, parents=parents)
    eager = is_eager()
    if options.dynamic and eager:
        if any(term._offloads for term in options.policy._terms()):
            warn(f"With dynamic=True, {label} keeps only its inputs, and offloads nothing.")
        with _one_level_deeper(label):
            return call_dynamic(before, label)

    def call() -> tuple[list[Any], Any]:
        if eager:
            copy_numpy_operands()
        return [], fun(*args, **kwargs)

    call.__name__ = label
    try:
        with _one_level_deeper(label):
            captured = capture(call, watch=before)
    except (TypeError, IndexError) as error:
        _suggest_dynamic(error)
        raise
    except AssertionError as error:
        if messages.is_from_lazy_keys(error):
            raise TypeError(
                f"{label} advances `iter(keys)` over an array of keys, which JAX can't do while "
                "tracing. Use `iter(list(keys))`, or pass in the key."
            ) from error
        raise
    try:
        if inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner):
            warn(
                f"The body of {label} runs after the call has returned, so the checkpoint saves no "
                "memory. Checkpoint the functions that it calls."
            )
        warn_of_idle_names(options.policy, captured.jaxpr.jaxpr, label)
        merged = _depth.get() >= _MAX_REMAT3_NESTING and uses_remat3()
        policy = everything if merged else options.policy
        # Eager passes are separate programs, which no compiler can merge.
        prevent_cse = options.prevent_cse and not eager
        return captured.finish(run_checkpointed(captured.jaxpr, policy, prevent_cse))
    except BaseException:
        captured.discard()
        raise


@functools.cache
def _thread_locals(module: ModuleType) -> list[threading.local]:
    return [x for x in vars(module).values() if isinstance(x, threading.local)]


@contextlib.contextmanager
def _one_level_deeper(label: str) -> Iterator[None]:
    if _depth.get() >= MAX_NESTING:
        raise ValueError(
            f"Checkpoints are nested more than {MAX_NESTING} deep at {label}, which is the limit. "
            "Each level repeats the forward pass once more. Call them one after another, or use "
            "checkpoint_sequential or scan."
        )
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def _suggest_dynamic(error: Exception) -> None:
    text, about_shapes = str(error), messages.is_about_traced_shape(error)
    if (isinstance(error, _NEEDS_VALUES) or about_shapes) and _TRY_DYNAMIC not in text:
        error.args = (f"{text}\n\n{_TRY_DYNAMIC}",)
