"""A chunk as a scan over slices."""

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
    axes, inputs, sums = dict(chunk.axes), chunk.reads(graph), chunk.sums
    start = {v: x for v, x in start.items() if v in sums}

    def fold(x: Any, v: int) -> Any:
        """Gives the shards an axis of their own, before the one that is sliced."""
        if chunk.shards == 1 or v not in axes:
            return x
        extent = x.shape[axes[v]] // chunk.shards
        return x.reshape(*x.shape[: axes[v]], chunk.shards, extent, *x.shape[axes[v] + 1 :])

    def unit(v: int) -> int:
        return graph.values[v].shape[axes[v]] // chunk.shards // chunk.units

    folded = {v: fold(env[v], v) for v in inputs}
    shift, starts = int(chunk.shards > 1), extremes(graph, chunk)

    def one_slice(outputs: Env, first: Any, size: int) -> Env:
        part, local = sliced(graph, chunk, size, first), folded | {~v: outputs[v] for v in sums}
        tiling = Tiling(graph, chunk, size, first) if chunk.windows else None

        def read(x: Any, v: int) -> Any:
            if tiling:
                return tiles.read(x, tiling.span(v))
            piece = buffers.take(x, first * unit(v), size * unit(v), axes[v] + shift)
            extent = part.values[v].shape[axes[v]]
            return piece.reshape(*x.shape[: axes[v]], extent, *x.shape[axes[v] + shift + 1 :])

        def cutter(mask: Any, v: int, varying: Sequence[int]) -> Any:
            return read(fold(mask, v), v) if axes.get(v) in varying else mask

        local |= {v: read(folded[v], v) for v in inputs if v in axes}
        machine.inside(cutter).run(
            part, chunk.steps, local, chunk.assembled, partial_sums=chunk.partial_sums
        )
        new = {v: local[~v] for v in sums}
        for v in chunk.assembled:
            new[v] = local[v]  # With no axis, every slice computes the same.
            if v in axes and tiling:
                new[v] = tiles.write(outputs[v], local[v], tiling.span(v))
            elif v in starts:
                pick = jnp.maximum if starts[v] is EdgeFill.LOWEST else jnp.minimum
                new[v] = pick(outputs[v], local[v])
            elif v in axes:
                new[v] = buffers.update(
                    outputs[v], fold(local[v], v), first * unit(v), axes[v] + shift
                )
        return new

    def iteration(carry: Any, _: None) -> tuple[Any, None]:
        first, outputs = carry
        return (first + chunk.size, one_slice(outputs, first, chunk.size)), None

    empty = buffers.blanks(
        graph,
        (v for v in chunk.outputs if v not in start),
        env,
        inputs,
        machine.quirks,
        wide=widened(graph, chunk),
    )
    outputs = {v: fold(x, v) for v, x in empty.items()} | start
    outputs |= {v: outputs[v] + fill.value for v, fill in starts.items()}
    count = chunk.count - bool(chunk.rest)
    (first, outputs), _ = lax.scan(iteration, (jnp.int32(0), outputs), length=count)
    if chunk.rest:
        outputs = one_slice(outputs, first, chunk.rest)
    for v in empty:
        x = outputs.pop(v).reshape(graph.values[v].shape)
        env[v] = x.astype(buffers.dtype_of(graph, v)) if v in sums else x
    return outputs
