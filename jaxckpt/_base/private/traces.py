"""The insides of JAX's traces and tracers, and of the stages from a trace to a device."""

import functools
from typing import Any

import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import Literal, take_current_trace
from jax.interpreters import mlir


def _current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


with eval_context():
    EagerTrace: Any = type(_current_trace())


def is_eager() -> bool:
    """Whether operations run as they are called, even if under grad or vmap, and not under jit."""
    trace = _current_trace()
    while hasattr(trace, "parent_trace") and type(trace).__name__ != "DynamicJaxprTrace":
        trace = trace.parent_trace
    return isinstance(trace, EagerTrace)


def copy_numpy_operands() -> None:
    """Makes the current trace take each NumPy operand as it is now, as eager evaluation does.

    A trace otherwise keeps a reference, and so sees whatever is written to the array later.
    """
    trace = _current_trace()
    trace.__class__ = _copying(type(trace))


@functools.cache
def _copying(base: Any) -> type:
    def to_jaxpr_tracer(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, np.ndarray) and x.ndim:
            x = x.copy()
        return base.to_jaxpr_tracer(self, x, *args, **kwargs)

    return type(base.__name__, (base,), {"__slots__": (), "to_jaxpr_tracer": to_jaxpr_tracer})


def trace_of(leaf: Any) -> Any:
    """The trace that a tracer belongs to; None for any other leaf."""
    return leaf._trace if isinstance(leaf, Tracer) else None


def is_known_one(cotangent: Any) -> bool:
    """Whether a cotangent is known to be 1. If it isn't, the compiler may still find that it is."""
    if isinstance(cotangent, Tracer):
        # On a mesh with explicit axes, `jax.grad` reshards its 1.
        parent = getattr(cotangent, "parent", None)
        if parent and parent.primitive.name == "reshard":
            return is_known_one(parent.in_tracers[0])
        literal = getattr(cotangent, "val", None)
        return isinstance(literal, Literal) and bool(np.all(literal.val == 1))
    return bool(cotangent.item() == 1)


def set_trees(traced: Any, *, arguments: Any, result: Any = None) -> None:
    """Makes a `jax.stages.Traced` take, and perhaps give, pytrees of other structures."""
    traced._in_tree = arguments
    if result is not None:
        traced.out_tree = result


def lowering_of(primitive: Any) -> Any:
    """The rule by which JAX lowers a primitive on every platform."""
    return vars(mlir)["_lowerings"][primitive].rule


def compile_only(device: Any) -> bool:
    """Whether a device is from a topology's description, and so can run nothing."""
    return getattr(device.client, "runtime_type", None) == "compile_only_runtime"
