"""Telling eager evaluation from tracing, and keeping its behaviour in a trace."""

import functools
from typing import Any

import numpy as np
from jax.core import eval_context
from jax.extend.core import take_current_trace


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
