"""A loop's spans as scans. They index the stacked values in place, so that none is copied."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Loop
from jaxckpt._planner.ir.schedule import Span, Step, Sweep, stacked

# The carries, and the stacked results that are being filled.
_State = tuple[list[Any], Env]


def run_sweep(graph: Graph, sweep: Sweep, env: Env, start: Env, run: Callable[..., None]) -> Env:
    """Adds a loop's results to `env`, but returns the stacks that it has added to `start`."""
    node = graph.nodes[sweep.node]
    assert node.loop is not None
    ports, tape = node.half()[0], node.loop.tape
    outer = {v: env[v] for v in node.ins if v != tape}
    start = {whole: start[whole] for whole, _ in ports.ys if whole in start}
    empty = buffers.blanks(graph, (v for v, _ in ports.ys if v not in start), env, outer)
    state = [_typed(graph, c.enter, env[c.initial]) for c in ports.carries], empty | start
    runner = _Runner(graph, sweep.node, node.loop, outer, start.keys(), run)
    if node.op == LOOP_FORWARD:
        (carry, ys), env[tape] = runner.forward(sweep.spans, 0, state)
    else:
        carry, ys = runner.backward(sweep.spans, 0, state, env[tape])
    env.update(zip((c.final for c in ports.carries), carry, strict=True))
    env.update((v, ys.pop(v)) for v in empty)
    return ys


def _typed(graph: Graph, v: int, x: Any) -> Any:
    return jnp.asarray(x, graph.avals[v].dtype)


@dataclasses.dataclass(frozen=True)
class _Runner:
    graph: Graph
    node: int
    loop: Loop
    outer: Env
    added: Collection[int]
    run: Callable[..., None]

    def forward(self, spans: Sequence[Span], start: Any, state: _State) -> tuple[_State, list[Env]]:
        """Returns the state after `spans`, which begin at step `start`, and the tape of each."""
        tapes = []
        for span in spans:
            kept = stacked(self.graph, self.node, span)

            def turn(carry: Any, _: None, span: Span = span, kept: Sequence[int] = kept) -> Any:
                time, state = carry
                if span.inner:
                    tape = dict(zip(kept, state[0], strict=True))
                    state, _tapes = self.forward([Span(span.stride, span.forward)], time, state)
                else:
                    state, env = self._step(True, span.forward, time, state, {}, kept)
                    tape = {v: env[v] for v in kept}
                return (time + span.stride, state), tape

            (start, state), tape = lax.scan(turn, (jnp.int32(start), state), length=span.count)
            tapes.append(tape)
        return state, tapes

    def backward(
        self, spans: Sequence[Span], start: Any, state: _State, tapes: list[Env]
    ) -> _State:
        """Returns the state once `spans`, which begin at step `start`, are undone."""
        stop = start + sum(span.count * span.stride for span in spans)
        for span, stack in reversed(list(zip(spans, tapes, strict=True))):

            def turn(carry: Any, tape: Env, span: Span = span) -> Any:
                time, state = carry[0] - span.stride, carry[1]
                if span.inner:
                    entering = [tape[c.enter] for c in self.loop.forward.carries]
                    _, inner = self.forward(span.inner, time, (entering, {}))
                    state = self.backward(span.inner, time, state, inner)
                else:
                    state, _ = self._step(False, span.backward or (), time, state, tape, ())
                return (time, state), None

            carry = jnp.int32(stop), state
            (stop, state), _ = lax.scan(turn, carry, stack, length=span.count, reverse=True)
        return state

    def _step(
        self,
        forward: bool,
        steps: Sequence[Step],
        time: Any,
        state: _State,
        tape: Env,
        keep: Sequence[int],
    ) -> tuple[_State, Env]:
        loop, graph = self.loop, self.graph
        ports = loop.forward if forward else loop.backward
        index = loop.length - 1 - time if loop.reverse else time
        env = self.outer | tape
        env.update(zip((c.enter for c in ports.carries), state[0], strict=True))
        env.update((one, _row(self.outer[whole], index)) for whole, one in ports.xs)
        self.run(graph, steps, env, (*(loop.body.early if forward else loop.body.late), *keep))
        ys = dict(state[1])
        for whole, one in ports.ys:
            if whole in ys:
                y = jnp.asarray(env[one], ys[whole].dtype)
                y = y + _row(ys[whole], index) if whole in self.added else y
                ys[whole] = buffers.update(ys[whole], y[None], index, 0)
        return ([_typed(graph, c.enter, env[c.leave]) for c in ports.carries], ys), env


def _row(stack: Any, index: Any) -> Any:
    return buffers.take(stack, index, 1, 0).squeeze(0)
