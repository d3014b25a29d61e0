"""A schedule as the two halves of a gradient step.

The forward half returns before the loss's cotangent is known, and yet may hold backward work, as
micro-batches do. That runs on a cotangent of 1. If the true one is another, the backward half
scales the results where that is proved to give the same, and otherwise runs that work again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr

from jaxckpt._base.quirks import Quirks, quirks_of
from jaxckpt._planner.emit.buffers import Env, varied, varying, weak_as
from jaxckpt._planner.emit.machine import Machine
from jaxckpt._planner.emit.padded import run_padded
from jaxckpt._planner.ir import linearity
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.ir.schedule import Schedule, ends, nodes_of, reads, writes

# Within these, which take in every usual loss scale and average, a gradient that is a normal
# float32 on a cotangent of 1 is one on the true cotangent too, but for the very ends of its range.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-16, 2.0**32


class PlannedStep:
    """A scheduled step as functions. Each is traced once, and compiled once if run eagerly.

    With `padded`, a batch that has enough dead rows runs by that instead.

    Attributes:
        forward: From the inputs to the outputs and the residuals.
        backward: From the residuals, the cotangent or None for 1, and the inputs to the gradients.
        whole: From the inputs to the outputs and the gradients.
    """

    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        quirks: Quirks | None = None,
        padded: Padded | None = None,
    ) -> None:
        # Two schedules share no residuals but the gradients, so all their work comes first.
        self._all_first = padded is not None and _can_all_run_early(graph)
        if self._all_first:
            schedule = Schedule(schedule.steps, ())
        self._graph, self._schedule, self._padded = graph, schedule, padded
        self._machine = Machine(quirks or quirks_of())
        made, scaled = writes(graph, schedule.forward), linearity.cotangents(graph)
        early = (s for s in schedule.forward if not scaled.isdisjoint(ends(graph, s)[0]))
        self._early = list(schedule.forward if self._all_first else early)
        self._read = [v for v in reads(graph, schedule.backward, graph.step.gradients) if v in made]
        self._unscaled = [v for v in self._read if v in scaled]
        self._residuals = [*self._read, *(v for v in reads(graph, self._early) if v in made)]
        self.forward = jax.jit(self._forward, inline=True)
        self.backward = jax.jit(self._backward, inline=True)
        self.whole = jax.jit(self._whole, inline=True)

    def _env(self, inputs: Sequence[Any], cotangent: Any) -> Env:
        graph = self._graph
        if cotangent is None:
            cotangent = unit_cotangent(graph.avals[graph.cotangent])
        given = dict(zip(graph.inputs, inputs, strict=True))
        return {**graph.literals, **given, graph.cotangent: cotangent}

    def _results(self, env: Env, values: Sequence[int]) -> list[Any]:
        return [weak_as(env[v], self._graph.avals[v]) for v in values]

    def _forward(self, *inputs: Any) -> tuple[list[Any], Env]:
        graph, env = self._graph, self._env(inputs, None)
        if self._all_first:
            env = self._full_or_padded(env)
        else:
            keep = (*self._read, *graph.step.outputs)
            self._machine.run(graph, self._schedule.forward, env, keep)
        return self._results(env, graph.step.outputs), {v: env[v] for v in self._residuals}

    def _backward(self, residuals: Env, cotangent: Any, *inputs: Any) -> list[Any]:
        graph, env = self._graph, self._env(inputs, cotangent) | residuals
        if cotangent is not None and self._unscaled:
            env |= self._corrected(env, cotangent)
        steps, gradients = self._schedule.backward, graph.step.gradients
        self._machine.run(graph, steps, env, gradients, done=self._unscaled)
        return self._results(env, gradients)

    def _corrected(self, env: Env, cotangent: Any) -> Env:
        """What the forward half computed from a cotangent of 1, for the true one."""
        graph, values = self._graph, {v: env[v] for v in self._unscaled}
        low = high = cotangent.astype(jnp.promote_types(cotangent.dtype, jnp.float32))
        if axes := jax.sharding.get_abstract_mesh().manual_axes:
            # Each device has a cotangent of its own, and a sum over devices mixes them.
            low, high = lax.pmin(low, axes), lax.pmax(high, axes)
        usual = high == 1
        if linearity.scales(graph, nodes_of(self._early)):
            usual = (abs(high) >= _SMALLEST_SCALE) & (abs(high) <= _LARGEST_SCALE)
            values = {v: (x * high).astype(x.dtype) for v, x in values.items()}

        def again(state: tuple[Any, Any, Env]) -> tuple[Any, Any, Env]:
            # The cotangent is carried, so that XLA can't hoist all this out of the loop.
            inner = env | {graph.cotangent: state[1]}
            Machine(self._machine.quirks, looped=True).run(graph, self._early, inner, values)
            return jnp.zeros_like(state[0]), -state[1], {v: inner[v] for v in values}

        # A loop of one step or none updates its carry in place, where a branch would copy it.
        unusual = ~(usual & (low == high))
        return lax.while_loop(lambda state: state[0], again, (unusual, cotangent, values))[2]

    def _full_or_padded(self, env: Env) -> Env:
        assert self._padded is not None
        return run_padded(self._graph, self._schedule, self._padded, env, self._machine.quirks)

    def _whole(self, *inputs: Any) -> tuple[list[Any], list[Any]]:
        if self._padded:
            env, step = self._full_or_padded(self._env(inputs, None)), self._graph.step
            return self._results(env, step.outputs), self._results(env, step.gradients)
        outputs, residuals = self.forward(*inputs)
        return outputs, self.backward(residuals, None, *inputs)


# A winner's trial has traced it already, and may have compiled it too.
planned_step = functools.lru_cache(8)(PlannedStep)


def _can_all_run_early(graph: Graph) -> bool:
    """Whether a whole step may run on a cotangent of 1, and again if that is not the true one."""
    nodes = graph.step.nodes
    return not any(graph.nodes[n].effectful for n in nodes) and linearity.can_run_early(
        graph, nodes
    )


def unit_cotangent(aval: Any) -> jax.Array:
    """A cotangent of 1. Inside a `shard_map`, it differs between devices if the loss does."""
    return varied(jnp.ones((), aval.dtype), varying(aval))


def plain_step(step: Jaxpr, outputs: int) -> Callable[..., tuple[list[Any], list[Any]]]:
    """The unplanned step, from the inputs to the outputs and the gradients."""

    def whole(*inputs: Any) -> tuple[list[Any], list[Any]]:
        results = eval_jaxpr(step, (), *inputs, unit_cotangent(step.invars[-1].aval))
        return results[:outputs], results[outputs:]

    return whole
