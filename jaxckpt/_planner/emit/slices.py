"""A chunk as a scan over slices.

y, total = zeros, 0
for first in range(0, rows, size):          a shorter last slice follows the loop
    h = tanh(x[first : first + size] @ w)
    y[first : first + size] = h             an assembled value
    total += h.sum(0)                       a sum
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit import buffers, tiles
from jaxckpt._planner.emit.buffers import Env, MachineLike
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.ops import EdgeFill
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.ir.slicing import extremes, sliced, widened
from jaxckpt._planner.ir.tiles import Tiling


def run_chunk(graph: Graph, chunk: Chunk, env: Env, start: Env, machine: MachineLike) -> Env:
    """Adds a chunk's outputs to `env`, but returns the sums for which `start` has a first term."""
    chunk, machine = machine.for_chunk(graph, chunk)
    slices = _Slices(graph, chunk, env, machine)
    start = {v: x for v, x in start.items() if v in chunk.sums}
    new = (v for v in chunk.outputs if v not in start)
    reads, wide = chunk.reads(graph), widened(graph, chunk)
    empty = buffers.blanks(graph, new, env, reads, machine.quirks, wide=wide)
    outputs = {v: slices.folded(x, v) for v, x in empty.items()} | start
    outputs |= {v: outputs[v] + fill.value for v, fill in slices.extremes.items()}

    def iteration(carry: Any, _: None) -> tuple[Any, None]:
        first, outputs = carry
        return (first + chunk.size, slices.run(outputs, first, chunk.size)), None

    count = chunk.count - 1 if chunk.rest else chunk.count
    (first, outputs), _ = lax.scan(iteration, (jnp.int32(0), outputs), length=count)
    if chunk.rest:
        outputs = slices.run(outputs, first, chunk.rest)
    for v in empty:
        x = outputs.pop(v).reshape(graph.values[v].shape)
        env[v] = x.astype(buffers.dtype_of(graph, v)) if v in chunk.sums else x
    return outputs


class _Slices:
    """Runs one slice of a chunk at a time. `extremes` has the maxima and minima of its tiles."""

    def __init__(self, graph: Graph, chunk: Chunk, env: Env, machine: MachineLike) -> None:
        self._graph, self._chunk, self._machine = graph, chunk, machine
        self._axes, self.extremes = dict(chunk.axes), extremes(graph, chunk)
        self._inputs = {v: self.folded(env[v], v) for v in chunk.reads(graph)}

    def folded(self, x: Any, v: int) -> Any:
        """Gives the shards an axis of their own, before the one that is sliced."""
        shards, axis = self._chunk.shards, self._axes.get(v)
        if shards == 1 or axis is None:
            return x
        return x.reshape(*x.shape[:axis], shards, x.shape[axis] // shards, *x.shape[axis + 1 :])

    def _folded_axis(self, v: int) -> int:
        return self._axes[v] + 1 if self._chunk.shards > 1 else self._axes[v]

    def _unit(self, v: int) -> int:
        """The extent of one unit of a value, in one shard."""
        return self._graph.values[v].shape[self._axes[v]] // self._chunk.shards // self._chunk.units

    def run(self, outputs: Env, first: Any, size: int) -> Env:
        """The `outputs` so far, with the slice of `size` units from unit `first`."""
        chunk, axes = self._chunk, self._axes
        part = sliced(self._graph, chunk, size, first)
        tiling = Tiling(self._graph, chunk, size, first) if chunk.windows else None

        def read(x: Any, v: int) -> Any:
            if tiling:
                return tiles.read(x, tiling.span(v))
            unit, axis = self._unit(v), self._folded_axis(v)
            piece = buffers.take(x, first * unit, size * unit, axis)
            extent = part.values[v].shape[axes[v]]
            return piece.reshape(*x.shape[: axes[v]], extent, *x.shape[axis + 1 :])

        def cutter(mask: Any, v: int, varying: Sequence[int]) -> Any:
            return read(self.folded(mask, v), v) if axes.get(v) in varying else mask

        local = {v: read(x, v) if v in axes else x for v, x in self._inputs.items()}
        local |= {~v: outputs[v] for v in chunk.sums}
        self._machine.inside(cutter).run(
            part, chunk.steps, local, chunk.assembled, partial_sums=chunk.partial_sums
        )
        new = {v: local[~v] for v in chunk.sums}
        for v in chunk.assembled:
            new[v] = self._assembled(v, outputs[v], local[v], first, tiling)
        return new

    def _assembled(self, v: int, so_far: Any, own: Any, first: Any, tiling: Tiling | None) -> Any:
        """A value with one more slice's `own` part of it."""
        if v in self.extremes:
            pick = jnp.maximum if self.extremes[v] is EdgeFill.LOWEST else jnp.minimum
            return pick(so_far, own)
        if v not in self._axes:
            return own  # Every slice computes the same.
        if tiling:
            return tiles.write(so_far, own, tiling.span(v))
        piece = self.folded(own, v)
        return buffers.update(so_far, piece, first * self._unit(v), self._folded_axis(v))
