"""Applying one node's primitive."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.convolutions import convolve
from jaxckpt._base.pooling import can_unpool, unpool
from jaxckpt._base.quirks import Quirks
from jaxckpt._base.sources import written_at
from jaxckpt._planner.emit import buffers, tiles
from jaxckpt._planner.emit.attention import lowerable
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.replicas import DEVICE_SUM
from jaxckpt.layers._attention.tiles import less_the_peak

_MASKING = ("add", "min", "select_n", "sub")
_SCALING = ("div", "mul")
# The operand that each of these writes into its first.
_UPDATES = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}


def bind(
    graph: Graph, node: Node, operands: list[Any], quirks: Quirks, *, looped: bool
) -> Sequence[Any]:
    """A node's results, under the source line and name scopes that it had."""
    apply = functools.partial(_results, graph, quirks=quirks, looped=looped)
    with written_at(node.origin), _context(node.eqn):
        return tiles.run(node, operands, apply)


@contextlib.contextmanager
def _context(eqn: Any) -> Iterator[None]:
    """That of an equation, but with the mesh axes that the plan has made manual."""
    outer = jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager, contextlib.ExitStack() as stack:
        own = jax.sharding.get_abstract_mesh()
        if not set(outer.manual_axes) <= set(own.manual_axes):
            manual = dict.fromkeys(outer.manual_axes, jax.sharding.AxisType.Manual)
            mesh = outer if own.empty else own.update_axis_types(manual)
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        yield


def _is_spread(x: Any) -> bool:
    """Whether the compiler may divide an array among devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def _results(
    graph: Graph, node: Node, operands: Sequence[Any], *, quirks: Quirks, looped: bool
) -> Sequence[Any]:
    # A declared kernel is traced again, for the shapes that it has here.
    apply = node.params["kernel"] if node.op == "sliceable" else primitive_of(node)
    if not graph.unreduced.isdisjoint(node.outs):
        # A sum over devices waits, and so all that follows from it still differs between them.
        axes = buffers.varying(graph.avals[node.outs[0]])
        operands = [buffers.varied(x, axes) for x in operands]
        if node.op == DEVICE_SUM:
            return [buffers.typed(graph, v, x) for v, x in zip(node.outs, operands, strict=True)]
    if node.op == "select_and_scatter_add" and quirks.hoists_pooling_indices:
        fusible = functools.partial(unpool, params=node.params)
        isolated = functools.partial(buffers.isolated, apply)
        apply = fusible if can_unpool(operands[1], node.params) else isolated
    if node.op == "conv_general_dilated" and looped and quirks.slow_convolutions_in_loops:
        apply = functools.partial(convolve, params=node.params)
    if quirks.slow_fused_transposes and quirks.barriers_hold and _transposes_shared(graph, node):
        operands = [lax.optimization_barrier(operands[0]), operands[1]]
    if looped and quirks.miscompiles_shifted_updates and _shifts_in_place(graph, node, operands):
        apply = functools.partial(_updated_apart, apply)
    if _shifts_scaled_fills(graph, node):
        apply = less_the_peak
    if ops.rule(node.op).unit == "attention":
        apply = lowerable(graph, node, apply)
    if graph.wide.isdisjoint(node.ends):
        outs: Any = apply(*operands)
    else:
        outs = _in_float32(graph, node, apply, operands, quirks)
    guarded = node.op == "scatter-add" and looped and quirks.miscompiles_scatter_sums
    if guarded and any(map(_is_spread, operands)):
        # XLA then can't scatter straight into a running total, the form that it gets wrong.
        outs = lax.optimization_barrier(outs)
    return outs if node.eqn.primitive.multiple_results else [outs]


def _shifts_in_place(graph: Graph, node: Node, operands: Sequence[Any]) -> bool:
    """Whether a node is like `x.at[1:3].set(f(x[:2]))`, in a slice that is one element thick."""
    if node.op not in _UPDATES:
        return False
    place = _UPDATES[node.op]
    whole, window = jnp.shape(operands[0]), jnp.shape(operands[place])
    if 1 not in whole or len(whole) != len(window):
        return False
    if not any(1 < part < extent for part, extent in zip(window, whole, strict=True)):
        return False  # Two such windows are the same, or don't meet.
    sources, seen = [node.ins[place]], set[int]()
    for v in sources:
        if v in graph.producers and v not in seen:
            seen.add(v)
            maker = graph.nodes[graph.producers[v]]
            # XLA stores the result of a matmul or a loop before it writes any of it.
            sources += () if maker.flops or maker.loop else maker.ins
    return node.ins[0] in sources


def _updated_apart(update: Callable[..., Any], target: Any, *others: Any) -> Any:
    """An update in a computation of its own, so that what it writes is complete by then."""
    return buffers.isolated(lambda *xs: update(xs[-1], *xs[:-1]), *others, target)


def _shifts_scaled_fills(graph: Graph, node: Node) -> bool:
    """Whether a node is `x - x.max()`, for scores that may have been masked and then scaled."""

    def makers(values: Sequence[int]) -> list[Node]:
        return [graph.nodes[graph.producers[v]] for v in values if v in graph.producers]

    if node.op != "sub" or not graph.values[node.outs[0]].is_float:
        return False
    # XLA folds several scalings into one, so the mask may be behind any number of them.
    scalings = [each for each in makers(node.ins[:1]) if each.op in _SCALING]
    for each in scalings:
        scalings += (m for m in makers(each.ins) if m.op in _SCALING and m not in scalings)
    if not any(m.op in _MASKING for each in scalings for m in makers(each.ins)):
        return False
    shifts = makers(node.ins[1:])
    while len(shifts) == 1 and (shifts[0].op in ops.VIEWS or shifts[0].op == "max"):
        shifts = makers(shifts[0].ins)
    return any(each.op == "reduce_max" and each.ins == node.ins[:1] for each in shifts)


def _transposes_shared(graph: Graph, node: Node) -> bool:
    """Whether a matmul transposes a left operand that is stored anyway, for another matmul.

    A weight's gradient does so with the cotangent that also gives its input's.
    """
    if node.op != "dot_general":
        return False
    (summed, _), _ = node.params["dimension_numbers"]
    if not summed or min(summed) == len(graph.values[node.ins[0]].shape) - len(summed):
        return False

    def readers() -> collections.Counter[int]:
        return collections.Counter(v for n in graph.nodes if n.op == "dot_general" for v in n.ins)

    return graph.remember(readers, "matmul operands")[node.ins[0]] > 1


def primitive_of(node: Node, **changes: Any) -> Callable[..., Any]:
    """A node's primitive, with some other parameters."""
    primitive = node.eqn.primitive
    return functools.partial(
        primitive.bind, **primitive.get_bind_params({**node.params, **changes})
    )


def _in_float32(
    graph: Graph, node: Node, apply: Callable[..., Any], operands: Sequence[Any], quirks: Quirks
) -> Any:
    """Runs a half-precision node that makes or moves part of a sum, without rounding that part."""
    rule = ops.rule(node.op)
    if node.op == "convert_element_type":
        return primitive_of(node, new_dtype=jnp.dtype(buffers.dtype_of(graph, node.outs[0])))(
            *operands
        )
    moves = not graph.wide.isdisjoint(node.ins) or bool(operands[rule.additive])
    moves |= rule.unit == "matmul" and not quirks.widens_matmuls
    if rule.opaque:
        moves = False
        operands = [x.astype(graph.avals[v].dtype) for x, v in zip(operands, node.ins, strict=True)]
    if moves:
        halves = (graph.values[v].is_half for v in node.ins)
        operands = [
            lax.convert_element_type(x, jnp.float32) if half else x
            for x, half in zip(operands, halves, strict=True)
        ]
    if node.op == "scatter-add":  # Its parameters hold an addition of the old dtype.
        names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
        return lax.scatter_add(*operands, **{name: node.params[name] for name in names})
    # GPUs have no kernel for a convolution whose result is wider than its operands.
    if "preferred_element_type" in node.params and (moves or rule.unit == "matmul"):
        apply = primitive_of(node, preferred_element_type=jnp.dtype(jnp.float32))
    outs = apply(*operands)
    if not node.eqn.primitive.multiple_results:
        return outs.astype(buffers.dtype_of(graph, node.outs[0]))
    return [x.astype(buffers.dtype_of(graph, v)) for x, v in zip(outs, node.outs, strict=True)]
