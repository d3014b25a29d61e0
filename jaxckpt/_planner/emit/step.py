"""A schedule as JAX functions: the gradient step, and a loss whose gradient is that step."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef

from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.machine import run
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.ir.schedule import Schedule, nodes_of, reads, writes


class PlannedStep:
    """The two halves of a scheduled step. Each is traced once, and compiled once if run eagerly."""

    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self._graph, self._schedule = graph, schedule
        made = writes(graph, schedule.forward)
        self._residuals = [
            v for v in reads(graph, schedule.backward, graph.step.gradients) if v in made
        ]
        early = list(relations(graph, nodes_of(schedule.forward)))
        self._unscaled = dependents(early, [graph.cotangent])
        self.forward = jax.jit(self._forward, inline=True)
        self.backward = jax.jit(self._backward, inline=True)
        self.whole = jax.jit(self._whole, inline=True)

    def _env(self, inputs: Sequence[Any], cotangent: Any) -> Env:
        graph = self._graph
        return {
            **graph.literals,
            **dict(zip(graph.inputs, inputs, strict=True)),
            graph.cotangent: cotangent,
        }

    def _forward(self, *inputs: Any) -> tuple[list[Any], Env]:
        graph = self._graph
        env = self._env(inputs, unit_cotangent(graph.avals[graph.cotangent]))
        run(graph, self._schedule.forward, env, (*self._residuals, *graph.step.outputs))
        return [env[v] for v in graph.step.outputs], {v: env[v] for v in self._residuals}

    def _backward(self, residuals: Env, cotangent: Any, *inputs: Any) -> list[Any]:
        graph, env = self._graph, self._env(inputs, cotangent)
        for v, x in residuals.items():
            # What was computed from a cotangent of 1 is linear in it.
            env[v] = x * cotangent.astype(x.dtype) if v in self._unscaled else x
        run(
            graph,
            self._schedule.backward,
            env,
            graph.step.gradients,
            done=self._unscaled & {*residuals},
        )
        return [env[v] for v in graph.step.gradients]

    def _whole(self, *inputs: Any) -> tuple[list[Any], list[Any]]:
        outputs, residuals = self.forward(*inputs)
        cotangent = unit_cotangent(self._graph.avals[self._graph.cotangent])
        return outputs, self.backward(residuals, cotangent, *inputs)


def unit_cotangent(aval: Any) -> jax.Array:
    return jnp.ones((), aval.dtype)


def plain_step(step: Jaxpr, outputs: int) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The unplanned step, from the inputs to the outputs and the gradients."""

    def whole(*inputs: Any) -> tuple[list[Any], list[Any]]:
        results = eval_jaxpr(step, (), *inputs, unit_cotangent(step.invars[-1].aval))
        return results[:outputs], results[outputs:]

    return whole


def _differentiable(
    function: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """`function`, with the derivatives of `original`, which computes the same.

    A graph has lost the custom rules and stopped gradients that a second derivative needs.
    """
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return wrapped


def _has_refs(step: Jaxpr) -> bool:
    return any(isinstance(var.aval, AbstractRef) for var in step.invars)


def as_step(
    planned: PlannedStep, step: Jaxpr, outputs: int
) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The planned step, from the inputs to the outputs and the gradients."""
    if _has_refs(step):
        return planned.whole
    return _differentiable(planned.whole, plain_step(step, outputs))


def as_loss(
    planned: PlannedStep, step: Jaxpr, loss: Callable[..., list[Any]], parameters: int
) -> Callable[..., list[Any]]:
    """`loss`, from the inputs to the outputs, with the planned step as its reverse derivative."""
    outputs = len(step.outvars) - parameters
    forward, backward = planned.forward, planned.backward
    if not _has_refs(step):
        forward = jax.custom_jvp(planned.forward)

        @forward.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            # The backward half's derivative starts again from the inputs, so residuals need none.
            values, residuals = forward(*primals)
            plain = plain_step(step, outputs)
            _, changes = jax.jvp(lambda *inputs: plain(*inputs)[0], primals, tangents)
            return (values, residuals), (changes, zero_from_primal(residuals))

        backward = _differentiable(
            planned.backward,
            lambda residuals, cotangent, *inputs: eval_jaxpr(step, (), *inputs, cotangent)[
                outputs:
            ],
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
            gradients = dict(enumerate(backward(residuals, given[0], *inputs)))
        else:
            gradients = _unplanned(loss, inputs, list(varied), given, bool(step.effects))
        return tuple(gradients.get(i) for i in range(len(inputs)))

    function = jax.custom_vjp(loss)
    function.defvjp(fwd, bwd, symbolic_zeros=True)
    return function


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
