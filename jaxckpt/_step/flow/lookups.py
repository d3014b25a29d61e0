"""Gathers and scatters on a table of which only one slice of rows is at hand.

Take `table[ids]` with ids 1, 5 and 9, and a table of 8 rows in two slices. The slice with rows 0-3
answers for id 1, and the one with rows 4-7 for id 5. The last slice also answers for id 9, which is
out of bounds, and so gets the last row or the fill value, just as it does from the whole table. The
first slice does the same for negative ids. So the slices may come in any order.

A scatter adds to each slice the rows that belong there, and drops the others.
"""

from typing import Any

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Flow, RowRange


def is_lookup(flow: Flow, node: Node) -> bool:
    """Whether a node takes from a table, or adds to it, by the numbers of its rows."""
    if node.op not in ("gather", "scatter-add"):
        return False
    _, collapsed, addressed, *_ = node.params["dimension_numbers"]
    table, indices = (flow.values[v] for v in node.ins[:2])
    # A slice drops the rows of the others, and so couldn't also clip the indices of another axis.
    clips_others = (
        node.op == "scatter-add"
        and node.params["mode"] == lax.GatherScatterMode.CLIP
        and addressed[1:]
    )
    return (
        0 in collapsed
        and 0 in addressed
        and not clips_others
        and table.shape[0] <= jnp.iinfo(indices.dtype).max
        and not any(flow.avals[v].sharding.mesh.explicit_axes for v in node.ins)
    )


def _column(node: Node) -> int:
    """Where an index has the number of its row."""
    return list(node.params["dimension_numbers"][2]).index(0)


def on_slice(
    node: Node, rows: RowRange, extent: int, t: Any, table: Any, at: Any, *added: Any
) -> Any:
    """A lookup on the `rows` that iteration `t` has, of a table with `extent` rows in all."""
    params = {**node.params, "indices_are_sorted": False, "unique_indices": False}
    if node.op == "scatter-add":
        if params["mode"] == lax.GatherScatterMode.CLIP:
            at = jnp.clip(at, 0, extent - 1)
        params["mode"] = lax.GatherScatterMode.FILL_OR_DROP
    elif params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        params["mode"] = lax.GatherScatterMode.CLIP
    # An index before the slice turns negative or wraps round, and either is out of bounds.
    offset = (rows.start + t * rows.step).astype(at.dtype)
    is_row = jnp.arange(at.shape[-1]) == _column(node)
    shift = lax.broadcast(jnp.where(is_row, offset, 0), at.shape[:-1])
    return node.eqn.primitive.bind(table, at - shift, *added, **params)


def merged(node: Node, rows: RowRange, extent: int, t: Any, found: Any, part: Any, at: Any) -> Any:
    """What a gather has `found` so far, with what the slice of iteration `t` answers for."""
    start = (rows.start + t * rows.step).astype(at.dtype)
    row = jnp.clip(at[..., _column(node)], 0, extent - 1)
    ours = (row >= start) & (row < start + rows.size)
    indexed = [d for d in range(part.ndim) if d not in node.params["dimension_numbers"][0]]
    return lax.select(lax.broadcast_in_dim(ours, part.shape, indexed), part, found)
