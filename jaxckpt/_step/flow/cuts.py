"""One node of a pass on slices: how it can be cut, and how its parts of a total are joined."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import dtypes, lax
from jax import numpy as jnp

from jaxckpt._planner.ir.following import cut_values
from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops import SUM, Split, resized_params, splits
from jaxckpt._step.flow.control import CONTROL, control_on_slices, control_splits
from jaxckpt._step.flow.ir import Flow
from jaxckpt._step.flow.lookups import is_lookup

# How the parts of a reduction are joined. Those of `SUMS` are added.
_JOINS: dict[str, Callable[..., Any]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
}
SUMS = ("dot_general", "reduce_sum")


def cuts_of(flow: Flow, node: Node, v: int, axis: int, units: int) -> list[Split]:
    """The ways to cut a node into `units` equal parts, which is reached by an axis of `v`.

    They are the planner's splits, and those that need a slice's place or a join other than a sum.
    """
    if node.op in CONTROL:
        return control_splits(flow, node, v, axis, units)
    # A result with no axis steers each slice its own way, which only the planner can keep apart.
    found = [cut for cut in splits(node, flow.values) if None not in cut.outs]
    found = [cut for cut in found if SUM not in cut.outs or node.op in SUMS]
    if node.op in _JOINS and flow.values[node.outs[0]].is_summable:
        found += [Split((int(d),), (SUM,)) for d in node.params["axes"]]
    if is_lookup(flow, node):
        by_rows = Split((0, None), (SUM,)) if node.op == "gather" else Split((0, None, None), (0,))
        found.insert(0, by_rows)

    def divides(cut: Split) -> bool:
        return all(flow.values[u].shape[d] % units == 0 for u, d in cut_values(node, cut))

    return list(filter(divides, found))


def resized(flow: Flow, node: Node, cut: Split, ins: Sequence[int], outs: Sequence[int]) -> Node:
    """A node on slices. It is numbered apart, as one value can be sliced in two ways."""
    if node.op in CONTROL:
        return control_on_slices(flow, node, cut, ins, outs)
    count, ends = len(ins), node.ends
    numbered = dataclasses.replace(
        node, ins=tuple(range(count)), outs=tuple(range(count, len(ends)))
    )
    old, new = ([flow.values[v] for v in side] for side in (ends, (*ins, *outs)))
    params = resized_params(numbered, old, new)
    if node.op == "dot_general" and cut.outs == (SUM,) and old[-1].is_half:
        params["preferred_element_type"] = np.dtype("float32")
    share = min(b.elements / max(a.elements, 1) for a, b in zip(old, new, strict=True))
    flops = int(node.flops * share)
    return dataclasses.replace(node, ins=tuple(ins), outs=tuple(outs), params=params, flops=flops)


def joined(node: Node, first: bool, t: Any, total: Any, part: Any) -> Any:
    """A total with the part of iteration `t`. The `first` loop starts from zeros."""
    part = typed(part, total.dtype)
    if node.op in CONTROL:
        return part  # Each slice gives the same.
    if node.op in SUMS:
        return total + part
    both = _JOINS[node.op](total, part)
    return jnp.where(t == 0, part, both) if first else both


def typed(x: Any, dtype: Any) -> Any:
    """`x` as an array whose dtype is not weak."""
    return x if jnp.issubdtype(dtype, dtypes.extended) else jnp.asarray(x, dtype)
