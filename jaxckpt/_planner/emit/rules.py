"""A planned step with derivative rules: as a step to differentiate again, and as a loss.

A graph has lost the custom rules and stopped gradients that a second derivative needs. So every
derivative of a planned step is taken from the jaxpr that it was planned from, and is then planned
as a step of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef

from jaxckpt._base.effects import unrepeatable
from jaxckpt._base.private.classes import uses_ref, writes_ref
from jaxckpt._base.private.traces import is_known_one
from jaxckpt._planner.emit import derivatives
from jaxckpt._planner.emit.derivatives import DerivativePlanner, Unplanned, no_tangents, tangents_of
from jaxckpt._planner.emit.step import PlannedStep


def as_step(
    planned: PlannedStep, step: Jaxpr, outputs: int, planner: DerivativePlanner
) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The planned step, from the inputs to the outputs and the gradients."""

    def plain(inputs: Any, one: Any) -> Any:
        results = eval_jaxpr(step, (), *inputs, one)
        return results[:outputs], results[outputs:]

    run = _with_derivatives(lambda *inputs: (planned.whole(*inputs), ()), plain, step, planner)
    return lambda *inputs: run(*inputs)[0]


def _with_derivatives(
    planned: Callable[..., tuple[Any, Any]],
    plain: Unplanned,
    step: Jaxpr,
    planner: DerivativePlanner,
) -> Callable[..., tuple[Any, Any]]:
    """`planned`, whose first result has the derivatives of `plain`, and whose second has none."""

    def call(*operands: Any) -> tuple[Any, Any]:
        places = [i for i, x in enumerate(operands) if _is_ref(x)]
        values = [x[...] if _is_ref(x) else x for x in operands]

        def on_copies(function: Callable[..., Any], *values: Any) -> tuple[Any, list[Any]]:
            refs = {i: jax.new_ref(values[i]) for i in places}
            results = function(*(refs.get(i, x) for i, x in enumerate(values)))
            written = refs.values() if any(map(writes_ref, step.effects)) else ()
            return results, [ref[...] for ref in written]

        def unplanned(values: Any, one: Any) -> Any:
            return on_copies(lambda *inputs: plain(inputs, one), *values)

        @jax.custom_jvp
        def function(ready: Any, *values: Any) -> Any:
            return ready or on_copies(planned, *values)

        def rule(primals: Any, tangents: Any) -> Any:
            one = step.invars[-1].aval
            changes = tangents_of(unplanned, primals[1:], tangents[1:], one, planner)
            (first, second), written = function(*primals)
            return ((first, second), written), ((changes[0], no_tangents(second)), changes[1])

        function.defjvp(rule, symbolic_zeros=True)
        # JAX can't lower a function with a rule if it uses refs, so such a one runs beforehand.
        ready = None
        if any(map(uses_ref, step.effects)):
            ready = on_copies(planned, *jax.lax.stop_gradient(values))
        results, written = function(ready, *values)
        for i, value in zip(places, written, strict=False):
            operands[i][...] = value
        return results

    return call


def _is_ref(x: Any) -> bool:
    return isinstance(x, jax.Ref | Tracer) and isinstance(jax.typeof(x), AbstractRef)


def as_loss(
    planned: PlannedStep,
    step: Jaxpr,
    loss: Callable[..., list[Any]],
    parameters: int,
    planner: DerivativePlanner = derivatives.AS_IT_IS,
) -> Callable[..., list[Any]]:
    """`loss`, from the inputs to the outputs, with the planned step as its reverse derivative."""
    outputs = len(step.outvars) - parameters

    def outputs_of(inputs: Any, one: Any) -> list[Any]:
        if any(map(writes_ref, step.effects)):
            raise TypeError(
                "A second derivative through plan.apply would repeat the loss's writes to refs. "
                "Differentiate jaxckpt.grad or jaxckpt.value_and_grad instead."
            )
        return eval_jaxpr(step, (), *inputs, one)[:outputs]

    def gradients_of(operands: Any, one: Any) -> list[Any]:
        _, cotangent, *inputs = operands
        return eval_jaxpr(step, (), *inputs, one if cotangent is None else one * cotangent)[
            outputs:
        ]

    # The backward half's derivative starts again from the inputs, so residuals need none.
    forward = _with_derivatives(planned.forward, outputs_of, step, planner)
    backward = _with_derivatives(
        lambda *xs: (planned.backward(*xs), ()), gradients_of, step, planner
    )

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
            cotangent = None if is_known_one(given[0]) else given[0]
            gradients = dict(enumerate(backward(residuals, cotangent, *inputs)[0]))
        else:
            gradients = _other_gradients(loss, step, inputs, list(varied), given, planner)
        return tuple(gradients.get(i) for i in range(len(inputs)))

    function = jax.custom_vjp(loss)
    function.defvjp(fwd, bwd, symbolic_zeros=True)
    return function


def _other_gradients(
    loss: Callable[..., list[Any]],
    step: Jaxpr,
    inputs: list[Any],
    varied: list[int],
    cotangents: dict[int, Any],
    planner: DerivativePlanner,
) -> dict[int, Any]:
    """The gradients that the plan was not made for, by a plan of their own in the same budget."""
    if not cotangents:
        return {}
    if unrepeatable(step) or any(map(uses_ref, step.effects)):
        raise TypeError(
            "This plan covers the gradient of the loss with respect to the arguments in its "
            "argnums, but another argument, a closed-over value or an aux output is being "
            "differentiated. That would repeat the loss's side effects. Plan with the argnums that "
            "you differentiate, or use jax.lax.stop_gradient."
        )

    def gradients(operands: Any, one: Any) -> dict[int, Any]:
        inputs, cotangents = operands

        def chosen(values: dict[int, Any]) -> dict[int, Any]:
            results = loss(*(values.get(i, x) for i, x in enumerate(inputs)))
            return {i: results[i] for i in cotangents}

        _, pull_back = jax.vjp(chosen, {i: inputs[i] for i in varied})
        return pull_back({i: ct * one.astype(ct.dtype) for i, ct in cotangents.items()})[0]

    # The 1 is the same on every device of a `shard_map`, so it changes no cotangent's type.
    one = ShapedArray((), np.float32)
    return derivatives.planned(gradients, (inputs, cotangents), one, planner.for_gradient())
