"""A planned step with derivative rules: as a step to differentiate again, and as a loss.

A graph has lost the custom rules and stopped gradients that a second derivative needs. So every
derivative of a planned step is taken from the jaxpr that it was planned from.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr, Literal

from jaxckpt._planner.emit.step import PlannedStep, plain_step

# From a function of flat arrays, its operands and their tangents, to its results and theirs.
Derivative = Callable[[Callable[..., Any], Any, Any], tuple[Any, Any]]


def as_step(
    planned: PlannedStep, step: Jaxpr, outputs: int, derivative: Derivative = jax.jvp
) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The planned step, from the inputs to the outputs and the gradients."""
    whole, plain = jax.custom_jvp(planned.whole), plain_step(step, outputs)
    whole.defjvp(lambda primals, tangents: derivative(plain, primals, tangents))
    return whole


def as_loss(
    planned: PlannedStep,
    step: Jaxpr,
    loss: Callable[..., list[Any]],
    parameters: int,
    derivative: Derivative = jax.jvp,
) -> Callable[..., list[Any]]:
    """`loss`, from the inputs to the outputs, with the planned step as its reverse derivative."""
    outputs = len(step.outvars) - parameters
    plain, forward = plain_step(step, outputs), jax.custom_jvp(planned.forward)

    @forward.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in step.effects):
            raise TypeError(
                "A second derivative through plan.apply would repeat the loss's writes to refs. "
                "Differentiate jaxckpt.grad or jaxckpt.value_and_grad instead."
            )
        # The backward half's derivative starts again from the inputs, so residuals need none.
        values, residuals = forward(*primals)
        _, changes = derivative(lambda *inputs: plain(*inputs)[0], primals, tangents)
        return (values, residuals), (changes, zero_from_primal(residuals))

    def gradients_of(cotangent: Any, *inputs: Any) -> list[Any]:
        if cotangent is None:
            return plain(*inputs)[1]
        return eval_jaxpr(step, (), *inputs, cotangent)[outputs:]

    backward = jax.custom_jvp(planned.backward)
    backward.defjvp(lambda primals, tangents: derivative(gradients_of, primals[1:], tangents[1:]))

    def fwd(*arguments: Any) -> tuple[list[Any], Any]:
        inputs = [x.value for x in arguments]
        varied = {i: None for i, x in enumerate(arguments) if x.perturbed}
        values, residuals = forward(*inputs)
        return values, (inputs, residuals, varied)

    def bwd(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        inputs, residuals, varied = saved
        given = {i: ct for i, ct in enumerate(cotangents) if not isinstance(ct, SymbolicZero)}
        given = {i: ct for i, ct in given.items() if ct.dtype != jax.dtypes.float0}
        if given.keys() == {0} and max(varied, default=0) < parameters:
            cotangent = None if _is_one(given[0]) else given[0]
            gradients = dict(enumerate(backward(residuals, cotangent, *inputs)))
        else:
            gradients = _unplanned(loss, inputs, list(varied), given, bool(step.effects))
        return tuple(gradients.get(i) for i in range(len(inputs)))

    function = jax.custom_vjp(loss)
    function.defvjp(fwd, bwd, symbolic_zeros=True)
    return function


def _is_one(cotangent: Any) -> bool:
    """Whether a cotangent is known to be 1. If it isn't, the compiler may still find that it is."""
    if isinstance(cotangent, Tracer):
        literal = getattr(cotangent, "val", None)
        return isinstance(literal, Literal) and bool(np.all(literal.val == 1))
    return bool(cotangent.item() == 1)


def _unplanned(
    loss: Callable[..., list[Any]],
    inputs: list[Any],
    varied: list[int],
    cotangents: dict[int, Any],
    has_effects: bool,
) -> dict[int, Any]:
    """The gradients that the plan was not made for, by plain differentiation."""
    if not cotangents:
        return {}
    problem = (
        "This plan covers the gradient of the loss with respect to the arguments in its argnums, "
        "but another argument, a closed-over value or an aux output is being differentiated. "
    )
    fix = "Plan with the argnums that you differentiate, or use jax.lax.stop_gradient."
    if has_effects:
        raise TypeError(f"{problem}That would repeat the loss's side effects. {fix}")
    warnings.warn(
        f"{problem}The gradients are right, but the budget is not kept. {fix}", stacklevel=2
    )

    def chosen(values: dict[int, Any]) -> dict[int, Any]:
        results = loss(*(values.get(i, x) for i, x in enumerate(inputs)))
        return {i: results[i] for i in cotangents}

    return jax.vjp(chosen, {i: inputs[i] for i in varied})[1](cotangents)[0]
