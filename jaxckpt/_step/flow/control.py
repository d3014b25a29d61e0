"""Control flow that works on each slice of its operands alone, and so can be part of a pass.

Muon orthogonalizes a stack of matrices in a loop:

    x = fori_loop(0, 5, lambda _, x: a * x + b * x @ x.mT @ x, x)      x: f32[layers, m, n]

No step mixes the layers, so the same loop can run on f32[1, m, n]. The planner proves that for the
loop as a graph of its own, and writes the loop again for the shapes of a slice.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.emit.machine import Machine
from jaxckpt._planner.frontend.flatten import graph_of
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.ops import SUM, Split
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.ir.slicing import sliced
from jaxckpt._planner.solve.regions import prove
from jaxckpt._step.flow.ir import Flow

CONTROL = ("cond", "scan", "while")


@functools.lru_cache(32)
def _traced(primitive: Any, params: Any, context: Any, avals: tuple[Any, ...]) -> Graph:
    def step(*inputs: Any) -> Sequence[Any]:
        with context.manager:
            return primitive.bind(*inputs[:-1], **primitive.get_bind_params(dict(params)))

    # A graph's last input is the cotangent of a loss, for which this one has no use.
    jaxpr = jax.make_jaxpr(step)(*avals, ShapedArray((), np.float32)).jaxpr
    return graph_of(jaxpr, len(jaxpr.outvars))


def _graph(flow: Flow, node: Node) -> Graph:
    avals = tuple(flow.avals[v] for v in node.ins)
    return _traced(node.eqn.primitive, tuple(node.params.items()), node.eqn.ctx, avals)


def _chunk(graph: Graph, start: tuple[int, int]) -> Chunk | None:
    """The graph in slices along an axis of a value, if no slice needs anything of another."""
    nodes, outputs = graph.step.forward, graph.step.outputs
    touched = any(start[0] in graph.nodes[n].ends for n in nodes)
    if not touched or graph.step.backward:
        return None
    region = prove(graph, nodes, nodes, start, keep=outputs, devices=1, floor=0)
    if region is None or region.after or region.chunk.partial_sums or region.chunk.shards > 1:
        return None
    cut = dict(region.chunk.axes)
    mixed = any(v in cut for n in region.before for v in graph.nodes[n].ends)
    return None if mixed else region.chunk


def control_splits(flow: Flow, node: Node, v: int, axis: int, units: int) -> list[Split]:
    """The split of control flow into `units` along an axis of its value `v`, if there is one.

    A result that is the same for every slice, such as a count of steps, is given as a `SUM`.
    """
    graph = _graph(flow, node)
    own = (*graph.inputs, *graph.step.outputs)[node.ends.index(v)]
    chunk = _chunk(graph, (own, axis))
    axes = dict(chunk.axes) if chunk else {}
    if chunk is None or chunk.units % units or axes.keys().isdisjoint(graph.inputs):
        return []
    split = Split(
        tuple(axes.get(u) for u in graph.inputs),
        tuple(axes.get(u, SUM) for u in graph.step.outputs),
    )
    # Work on other large values would be repeated in full by every slice.
    repeats = any(d == SUM and flow.is_large(u) for u, d in zip(node.outs, split.outs, strict=True))
    return [] if repeats else [split]


def control_on_slices(
    flow: Flow, node: Node, cut: Split, ins: Sequence[int], outs: Sequence[int]
) -> Node:
    """A call that runs the control flow of `node` on the slices `ins`."""
    graph = _graph(flow, node)
    i, axis = next((i, axis) for i, axis in enumerate(cut.ins) if axis is not None)
    chunk = _chunk(graph, (graph.inputs[i], axis))
    assert chunk is not None
    size = chunk.units * flow.values[ins[i]].shape[axis] // flow.values[node.ins[i]].shape[axis]
    one = sliced(graph, chunk, size)

    def on_slices(*inputs: Any) -> list[Any]:
        env = {**graph.literals, **dict(zip(graph.inputs, inputs, strict=True))}
        Machine(quirks_of(), looped=True).run(one, graph.step.forward, env, graph.step.outputs)
        return [env[v] for v in graph.step.outputs]

    types = [flow.avals[v].update(shape=flow.values[v].shape) for v in ins]
    with node.eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(on_slices))(*types).eqns
    return dataclasses.replace(
        node,
        op=call.primitive.name,
        ins=tuple(ins),
        outs=tuple(outs),
        params=call.params,
        flops=equation_flops(call),
        eqn=call,
    )
