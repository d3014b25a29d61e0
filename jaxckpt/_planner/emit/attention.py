"""cuDNN's attention on a partly manual mesh, where JAX can't lower it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.ops import Split
from jaxckpt.layers._attention import passes


def lowerable(graph: Graph, node: Node, apply: Callable[..., Any]) -> Callable[..., Any]:
    """One pass of a kernel, in a form that compiles wherever the plan may have put it."""
    kernel = node.params.get("kernel")
    if kernel:
        if kernel.implementation == "tiles":
            return apply
        apply = functools.partial(apply, **passes.params_of(kernel))
        # The live queries are an operand that the graph does not have.
        node = dataclasses.replace(node, params={"kernel": kernel._replace(live=False)})
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    if not others or mesh.manual_axes == graph.avals[node.ins[0]].sharding.mesh.manual_axes:
        return apply
    # The plan has made the batch's axes manual. The rest then must be too, and get the heads.
    ways, whole = math.prod(mesh.shape[name] for name in others), [None] * len(node.ins)

    def is_of_heads(split: Split) -> bool:
        cut = zip(node.ins, split.ins, strict=True)
        even = all(graph.values[v].shape[d] % ways == 0 for v, d in cut if d is not None)
        return even and bool(split.ins[0]) and ops.SUM not in split.outs

    splits = filter(is_of_heads, ops.splits(node, graph.values))
    ins, outs = (
        tuple(jax.P() if d is None else jax.P(*[None] * d, others) for d in axes)
        for axes in next(splits, (whole, whole[: len(node.outs)]))
    )
    if kernel and kernel.live:
        ins = tuple(passes.with_live(node.params["kernel"], ins, jax.P())[1])
    options = {"in_specs": ins, "out_specs": outs, "axis_names": set(others), "check_vma": False}
    return jax.shard_map(lambda *operands: tuple(apply(*operands)), **options)
