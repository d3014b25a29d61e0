"""A step with a named memory, under another transformation.

Under `jax.jit` or in a loop, the planned program goes into the caller's. Under `jax.vmap` the whole
batch is planned, in the same memory. A derivative of the step is that of the step as written: a
planned program need not have one. So it, and any other step that can't be planned where it stands,
is refused unless it is sure to fit as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import eval_context, eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from jaxckpt._base.jaxprs import inner_jaxprs
from jaxckpt._base.private.classes import is_debugging
from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.driver.budget import Request
from jaxckpt._step.driver.boundary import Boundary

with eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether the caller is under any transformation, such as `jax.jit` or `jax.grad`."""
    return get_opaque_trace_state() != _TOP_LEVEL


def obstacle(boundary: Boundary) -> str | None:
    """Why a step can't be planned apart from the program around it, if it can't."""
    if boundary.target.manual:
        return "inside a shard_map"
    if len(boundary.closed.in_avals) > len(boundary.types):
        return "where it closes over traced values"
    if len(boundary.arrays) < len(boundary.types) or any(boundary.pinned):
        return "with refs or arrays on the host, under another transformation"
    if not all(map(is_debugging, boundary.closed.effects)):
        return "with effects or collectives, under another transformation"
    return None


def refusal(name: str, request: Request, where: str) -> ValueError:
    return ValueError(
        f"{request.memory} can't be kept for {name} {where}, as it can't be planned there. Put "
        "jaxckpt.jit around the outermost function, or leave `memory` out."
    )


def check_unplanned(name: str, request: Request, where: str, jaxpr: Any) -> None:
    """Raises the `refusal`, unless a program is sure to fit as it is written."""
    given = sum(nbytes(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    if request.memory.size is None or given + _all_values(jaxpr) > request.memory.size:
        raise refusal(name, request, where)


def _all_values(jaxpr: Any) -> int:
    """The bytes of all that a program computes. A gradient may keep each step of a scan."""
    total = 0
    for eqn in jaxpr.eqns:
        steps = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        total += sum(nbytes(var.aval) for var in eqn.outvars)
        total += steps * sum(map(_all_values, inner_jaxprs(eqn)))
    return total


def transformable(
    boundary: Boundary,
    planned: Callable[..., Sequence[Any]],
    request: Request,
    plan: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Callable[..., list[Any]]:
    """A planned program, from the inputs to the outputs, that JAX can batch and differentiate.

    Args:
        boundary: The step.
        planned: Its program.
        request: Its limits.
        plan: Makes a step with those limits of another function.
    """
    written = functools.partial(eval_jaxpr, boundary.closed.jaxpr, boundary.closed.consts)

    @jax.custom_batching.custom_vmap
    def batchable(*inputs: Any) -> list[Any]:
        return list(planned(*inputs))

    @batchable.def_vmap
    def batched(size: int, mapped: Sequence[bool], *inputs: Any) -> tuple[Any, Any]:
        axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        outputs = plan(jax.vmap(written, axes, axis_size=size))(*inputs)
        return outputs, [True] * len(outputs)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        varied = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def of_varied(*values: Any) -> list[Any]:
            given = dict(zip(varied, values, strict=True))
            return written(*(given.get(i, x) for i, x in enumerate(primals)))

        given = [primals[i] for i in varied], [tangents[i] for i in varied]
        closed = jax.make_jaxpr(functools.partial(jax.jvp, of_varied))(*given)
        check_unplanned(boundary.name, request, "when it is differentiated", closed.jaxpr)
        return jax.jvp(of_varied, *given)

    def step(*inputs: Any) -> list[Any]:
        differentiable = jax.custom_jvp(lambda *inputs: batchable(*inputs))
        differentiable.defjvp(derivative, symbolic_zeros=True)
        return differentiable(*inputs)

    step.__name__ = boundary.name
    return step
