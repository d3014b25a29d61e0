"""A loop's segments as scans. They index the stacked values in place, so that none is copied.

    Segment(3, inner=[Segment(4)]), Segment(4)      16 steps

Forward, the first segment stacks 3 carries, and the second the residuals of 4 steps. Backward, the
second is undone first. Each group of the first then runs again from its carry, and is undone.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env, MachineLike, typed
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Loop
from jaxckpt._planner.ir.schedule import ScanPass, Segment, Step, stacked

# The carries, and the stacked results that are being filled.
_ScanState = tuple[list[Any], Env]


def run_scan_pass(
    graph: Graph, scan_pass: ScanPass, env: Env, start: Env, machine: MachineLike
) -> Env:
    """Adds a loop's results to `env`, but returns the stacks that it has added to `start`."""
    node = graph.nodes[scan_pass.node]
    assert node.loop is not None
    ports, residuals = node.half()[0], node.loop.residuals
    outer = {v: env[v] for v in node.ins if v != residuals}
    start = {whole: start[whole] for whole, _ in ports.ys if whole in start}
    empty = buffers.blanks(
        graph, (v for v, _ in ports.ys if v not in start), env, outer, machine.quirks
    )
    state = [typed(graph, c.enter, env[c.initial]) for c in ports.carries], empty | start
    scans = _Scans(graph, scan_pass.node, node.loop, outer, start.keys(), machine)
    if node.op == LOOP_FORWARD:
        (carry, ys), env[residuals] = scans.forward(scan_pass.segments, 0, state)
    else:
        carry, ys = scans.backward(scan_pass.segments, 0, state, env[residuals])
    env.update(zip((c.final for c in ports.carries), carry, strict=True))
    env.update((v, ys.pop(v)) for v in empty)
    return ys


@dataclasses.dataclass(frozen=True)
class _Scans:
    graph: Graph
    node: int
    loop: Loop
    outer: Env
    added: Collection[int]
    machine: MachineLike

    def forward(
        self, segments: Sequence[Segment], start: Any, state: _ScanState
    ) -> tuple[_ScanState, list[Env]]:
        """The state after `segments`, which begin at step `start`, and the residuals of each."""
        stacks = []
        for segment in segments:
            kept = stacked(self.graph, self.node, segment)

            def iteration(
                carry: Any, _: None, segment: Segment = segment, kept: Sequence[int] = kept
            ) -> Any:
                time, state = carry
                if segment.inner:
                    residuals = dict(zip(kept, state[0], strict=True))
                    state, _stacks = self.forward(
                        [Segment(segment.stride, segment.forward)], time, state
                    )
                else:
                    state, env = self._step(True, segment.forward, time, state, {}, kept)
                    residuals = {v: env[v] for v in kept}
                return (time + segment.stride, state), residuals

            (start, state), residuals = lax.scan(
                iteration, (jnp.int32(start), state), length=segment.count
            )
            stacks.append(residuals)
        return state, stacks

    def backward(
        self, segments: Sequence[Segment], start: Any, state: _ScanState, stacks: list[Env]
    ) -> _ScanState:
        """Returns the state once `segments`, which begin at step `start`, are undone."""
        stop = start + sum(segment.count * segment.stride for segment in segments)
        for segment, stack in reversed(list(zip(segments, stacks, strict=True))):

            def iteration(carry: Any, residuals: Env, segment: Segment = segment) -> Any:
                time, state = carry[0] - segment.stride, carry[1]
                if segment.inner:
                    entering = [residuals[c.enter] for c in self.loop.forward.carries]
                    _, inner = self.forward(segment.inner, time, (entering, {}))
                    state = self.backward(segment.inner, time, state, inner)
                else:
                    state, _ = self._step(False, segment.backward or (), time, state, residuals, ())
                return (time, state), None

            carry = jnp.int32(stop), state
            (stop, state), _ = lax.scan(iteration, carry, stack, length=segment.count, reverse=True)
        return state

    def _step(
        self,
        forward: bool,
        steps: Sequence[Step],
        time: Any,
        state: _ScanState,
        residuals: Env,
        keep: Sequence[int],
    ) -> tuple[_ScanState, Env]:
        loop, graph = self.loop, self.graph
        ports = loop.forward if forward else loop.backward
        index = loop.length - 1 - time if loop.reverse else time
        env = self.outer | residuals
        env.update(zip((c.enter for c in ports.carries), state[0], strict=True))
        env.update((one, _row(self.outer[whole], index)) for whole, one in ports.xs)
        self.machine.run(
            graph, steps, env, (*(loop.body.outputs if forward else loop.body.gradients), *keep)
        )
        ys = dict(state[1])
        for whole, one in ports.ys:
            if whole in ys:
                y = jnp.asarray(env[one], ys[whole].dtype)
                y = y + _row(ys[whole], index) if whole in self.added else y
                ys[whole] = buffers.update(ys[whole], y[None], index, 0)
        return ([typed(graph, c.enter, env[c.leave]) for c in ports.carries], ys), env


def _row(stack: Any, index: Any) -> Any:
    return buffers.take(stack, index, 1, 0).squeeze(0)
