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

from jaxckpt._base.private.equations import equinox_raiser
from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.ir.graph import Node

DEFINED = (
    "linear_solve",
    "maybe_set",
    "nonbatchable",
    "nondifferentiable_backward",
    "nontraceable",
    "select_if_vmap",
    "vprim",
)


def defined(at: Equation) -> list[int] | None:
    """What one of these primitives computes, by its own implementation."""
    if not at.opens:
        return None
    return at.apply(lambda *operands: at.eqn.primitive.impl(*operands, **at.params), at.ins)


def asserted(at: Equation) -> list[int] | None:
    """A `cond` that raises an error, as a node with no effect that its results wait for."""
    if not at.opens or (assertion := _assertion(at.eqn)) is None:
        return None
    closed = at.trace(assertion, at.ins)
    *leading, test = closed.jaxpr.eqns
    # The test is a `cond` with a callback too, so it is added as it is, after what it reads.
    operands = at.call(closed.jaxpr.replace(eqns=leading, outvars=test.invars), at.ins)
    node = Node("assertion", tuple(operands), (), test.params, eqn=test, origin=at.origin)
    (failed,) = at.add(node, closed.out_avals)
    passed = at.call(at.params["branches"][0], at.ins[1:])
    return [at.apply(_unless, (failed, v))[0] for v in passed]


def _assertion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """For the `cond` of `error_if`: from its operands to False, or to the error that it raises.

    The `cond` passes whole arrays through a host callback, which could be neither sliced nor run
    again. This takes only the error's number there, and raises alike however often it runs.
    """
    branches: Any = eqn.params["branches"]
    first = branches[-1].jaxpr.eqns[0] if len(branches) == 2 and branches[-1].jaxpr.eqns else None
    if first is None or (function := equinox_raiser(first)) is None:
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


def _unless(failed: Any, x: Any) -> Any:
    """`x`, which now waits for an assertion. It is not a number if that failed without raising."""
    if not jnp.issubdtype(x.dtype, jnp.number):
        return lax.select(failed, jnp.zeros_like(x), x)
    spoiled = jnp.nan if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.iinfo(x.dtype).max
    return lax.select(failed, jnp.full_like(x, spoiled), x)
