"""The primitives in Equinox's loops, which Diffrax, Lineax and Optimistix are built on.

They exist to steer `vmap` and differentiation. Both are over by the time a step is planned, so each
can be replaced with what it computes. Equinox itself is never imported.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import JaxprEqn, Literal

_DEFINED = (
    "linear_solve",
    "maybe_set",
    "nonbatchable",
    "nondifferentiable_backward",
    "nontraceable",
    "select_if_vmap",
    "vprim",
)


def definition(eqn: JaxprEqn) -> Callable[..., list[Any]] | None:
    """What one of these primitives computes, as a function of its operands."""
    if eqn.primitive.name not in _DEFINED:
        return None
    return lambda *operands: jax.tree.leaves(eqn.primitive.impl(*operands, **eqn.params))


def assertion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """For the `cond` of `error_if`: from its operands to False, or to the error that it raises.

    The `cond` passes whole arrays through a host callback, which could be neither sliced nor run
    again. This takes only the error's number there, and raises alike however often it runs.
    """
    branches: Any = eqn.params["branches"] if eqn.primitive.name == "cond" else ()
    first = branches[-1].jaxpr.eqns[0] if len(branches) == 2 and branches[-1].jaxpr.eqns else None
    function: Any = getattr(first and first.params.get("callback"), "callback_func", None)
    name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if first is None or name != ("equinox._errors", "raises"):
        return None
    (number,), inputs = first.invars, branches[-1].jaxpr.invars

    def fail(*operands: Any) -> Any:
        given = number.val if isinstance(number, Literal) else operands[inputs.index(number)]
        answer = jax.pure_callback(function, jax.ShapeDtypeStruct((), jnp.int32), given)
        # A TPU goes on after an error, with a blank answer. A test that always held would let XLA
        # drop the callback.
        return answer != jnp.iinfo(jnp.int32).min

    return lambda index, *operands: lax.switch(
        index, [lambda: jnp.bool_(False), functools.partial(fail, *operands)]
    )


def unless(failed: Any, x: Any) -> Any:
    """`x`, which now waits for an assertion. It is not a number if that failed without raising."""
    if not jnp.issubdtype(x.dtype, jnp.number):
        return lax.select(failed, jnp.zeros_like(x), x)
    spoiled = jnp.nan if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.iinfo(x.dtype).max
    return lax.select(failed, jnp.full_like(x, spoiled), x)
