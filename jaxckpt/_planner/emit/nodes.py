"""Applying one node's primitive."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.quirks import Quirks
from jaxckpt._base.sources import written_at
from jaxckpt._planner.emit import buffers, tiles, workarounds
from jaxckpt._planner.emit.attention import lowerable
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.replicas import DEVICE_SUM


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
    at = workarounds.Application(graph, node, operands, quirks, looped)
    apply = workarounds.worked_round(at, apply)
    if ops.rule(node.op).unit == "attention":
        apply = lowerable(graph, node, apply)
    if graph.wide.isdisjoint(node.ends):
        outs: Any = apply(*operands)
    else:
        outs = _in_float32(graph, node, apply, operands, quirks)
    outs = workarounds.guarded(at, outs)
    return outs if node.eqn.primitive.multiple_results else [outs]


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
