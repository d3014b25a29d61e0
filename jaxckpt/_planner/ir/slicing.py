"""A graph as one slice of a chunk sees it: smaller values, and the parts of sums in float32.

x: bf16[64,8];  g = x.T @ x      in 4 slices of axis 0:
x: bf16[16,8];  g: f32[8,8]      `g` is now one of four parts
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SHARD_MAP, Graph, Node, Value
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.ir.schedule import Chunk, directives, nodes_of
from jaxckpt._planner.ir.tiles import Tiling

# A loop inside a slice may round its part of a sum to these. The part stays in float32 all the
# same, and the total is rounded instead.
DEFERRED_ROUNDING = ("bfloat16", "float16")


def links_of(graph: Graph, chunk: Chunk) -> list[Node]:
    """The nodes of a chunk, with its loops opened, and links for the sums of inner chunks."""

    def find() -> list[Node]:
        inner = (step for step in directives(chunk.steps) if isinstance(step, Chunk))
        added = [(p, total) for step in inner for p, total in step.partial_sums if p != total]
        links = relations(graph, dict.fromkeys(nodes_of(chunk.steps)))
        return [*links, *(Node("carry", (part,), (total,)) for part, total in added)]

    return graph.remember(find, "links", chunk.steps)


def mapped_shards(graph: Graph, nodes: Iterable[int], axes: Mapping[int, int]) -> int:
    """What a chunk's `shards` must be a multiple of, or 0 if no number will do.

    A `shard_map` gives each device a range of an axis. A slice must take alike from each range,
    or rows would move to other devices.
    """
    needed = 1
    for node in (graph.nodes[n] for n in nodes):
        if node.loop is None:
            continue
        ports, body = node.half()
        ways = {
            graph.values[whole].shape[axes[whole]] // max(graph.values[one].shape[axes[whole]], 1)
            for whole, one in (*ports.xs, *ports.ys)
            if node.loop.kind == SHARD_MAP and whole in axes
        }
        own = max(ways, default=1) if len(ways) < 2 else 0
        needed = math.lcm(needed, own * mapped_shards(graph, body, axes))
    return needed


def fitted(graph: Graph, chunk: Chunk) -> Chunk:
    """A chunk for the extents that it meets, which are shorter in an outer chunk's last slice."""
    if chunk.windows:
        return chunk
    axes = dict(chunk.axes)
    blocks = ops.pieces(relations(graph, chunk.nodes()), graph.values, axes)
    parts = math.gcd(*(graph.values[v].shape[axis] for v, axis in chunk.axes), *blocks)
    if parts % (chunk.shards * chunk.units) == 0:
        return chunk
    shards = math.gcd(parts, chunk.shards)
    units = parts // shards
    return dataclasses.replace(chunk, shards=shards, units=units, size=min(chunk.size, units))


def parts(graph: Graph, chunk: Chunk) -> set[int]:
    """The values of which a slice computes only its own part of a sum."""

    def find() -> set[int]:
        cut, links = dict(chunk.axes), links_of(graph, chunk)
        reducing = (node for node in links if any(v in cut for v in node.ins))
        adding = (node for node in reducing if not ops.rule(node.op).steers)
        return dependents(links, (v for node in adding for v in node.outs if v not in cut))

    return graph.remember(find, "parts", chunk.steps, chunk.axes)


def extremes(graph: Graph, chunk: Chunk) -> dict[int, ops.EdgeFill]:
    """The maxima and minima of which each tile has its own, with what they start from."""
    cut = dict(chunk.axes)
    nodes = (graph.nodes[n] for n in chunk.nodes()) if chunk.windows else ()
    return {
        node.outs[0]: fill
        for node in nodes
        if (fill := ops.rule(node.op).extreme)
        and node.outs[0] not in cut
        and not cut.keys().isdisjoint(node.ins)
    }


def disagreement(graph: Graph, chunk: Chunk) -> Node | None:
    """A node that steers each slice its own way, if a result that they must agree on follows it."""
    cut, links = dict(chunk.axes), links_of(graph, chunk)
    shared = set(chunk.assembled).difference(cut)
    steering = (n for n in links if shared and ops.rule(n.op).steers and n.ins[0] in cut)
    return next((n for n in steering if not shared.isdisjoint(dependents(links, n.outs))), None)


def widened(graph: Graph, chunk: Chunk) -> list[int]:
    """The half-precision sums that a chunk adds up in float32, in twice their memory on top."""
    few = chunk.count <= tuning.FEW_PARTS
    return [
        v
        for v in chunk.sums
        if (value := graph.values[v]).is_half
        and not (few and value.size >= tuning.LARGE_SUM and not value.has_short_range)
    ]


def _wide_parts(graph: Graph, chunk: Chunk) -> set[int]:
    """The half-precision parts that reach a float32 sum. Left so, each would be rounded."""
    own = parts(graph, chunk)
    if not any(graph.values[v].is_half for v in own):
        return set()
    narrow = {v for v in chunk.sums if graph.values[v].is_half}.difference(widened(graph, chunk))
    upstream = [Node("", node.outs, node.ins) for node in reversed(links_of(graph, chunk))]
    upstream = [
        dataclasses.replace(link, outs=tuple(own.intersection(link.outs))) for link in upstream
    ]
    wide = dependents(upstream, (p for p, total in chunk.partial_sums if total not in narrow))
    kept = dependents(upstream, (p for p, total in chunk.partial_sums if total in narrow))
    # What follows a wide part is wide too, as far as it can be.
    wide = dependents(links_of(graph, chunk), wide - kept)
    return {v for v in wide if graph.values[v].is_half}


def sliced(graph: Graph, chunk: Chunk, size: int, first: Any = 0) -> Graph:
    """The graph as a slice of `size` units sees it. A tile also knows its `first` unit."""
    values, nodes, sizes = list(graph.values), list(graph.nodes), list(graph.sizes)
    tiling = Tiling(graph, chunk, size, first) if chunk.windows else None
    # Steps that cut this axis again would not fit a shorter last slice, or a window.
    fixed = bool(tiling or chunk.units % chunk.size)
    for v, axis in chunk.axes:
        value = values[v]
        extent = tiling.span(v).length if tiling else value.shape[axis] // chunk.units * size
        values[v] = value.cut(axis, extent, fixed=fixed)
        sizes[v] = values[v].size if tiling else sizes[v] // chunk.units * size
    wide = _wide_parts(graph, chunk)
    for v in wide:
        values[v] = dataclasses.replace(values[v], dtype="float32", itemsize=4)
        sizes[v] *= 2
    changed = {v for v, _ in chunk.axes}
    for n in set(graph.descend(nodes_of(chunk.steps))):
        node = nodes[n]
        if changed.isdisjoint(node.ends):
            continue
        if tiling:
            nodes[n] = _in_tile(graph, n, tiling, values)
        elif node.flops or ops.rule(node.op).resize:
            params = ops.resized_params(node, graph.values, values)
            flops = node.flops * size // chunk.units
            nodes[n] = dataclasses.replace(node, params=params, flops=flops)
    uses = collections.Counter(
        (*chunk.results, *(v for n in nodes_of(chunk.steps) for v in nodes[n].ins))
    )
    smaller = dataclasses.replace(
        graph,
        values=values,
        nodes=nodes,
        external=frozenset(),
        partial_sums=frozenset(part for part, _ in chunk.partial_sums if uses[part] == 1),
        wide=graph.wide | wide,
    )
    smaller.__dict__["sizes"] = sizes
    return smaller


def _in_tile(graph: Graph, n: int, tiling: Tiling, values: list[Value]) -> Node:
    node, tile = graph.nodes[n], tiling.tile(n)
    assert tile is not None
    tiled = dataclasses.replace(node, tiles=(*node.tiles, tile))
    params = ops.resized_params(node, graph.values, values, tiled)
    if tile.slide.params and tile.spans[0]:
        params |= tile.slide.params(params, tile.spans[0].length, tile.padding)
    return dataclasses.replace(tiled, params=params, flops=math.ceil(node.flops * tile.share))
