"""Better forms of what picks one element from each row, as a cross-entropy does.

x[arange(n), labels]            ->      a gather with axis 0 as a batch axis
zeros.at[rows, labels].add(g)   ->      where(labels[:, None] == columns, g[:, None], 0)
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.ir.ops import splits


def batched(at: Equation) -> list[int] | None:
    """The same gather or scatter with each `arange` index as a batch axis.

    The rows of `x[arange(n), labels]` are independent, though its gather hides that.
    """
    ins, params, values = at.ins, at.params, at.values
    if (joined := at.made_by(ins[1], "concatenate")) is None:
        return None
    numbers = params["dimension_numbers"]
    window, collapsed, addressed, table_batch, _ = numbers
    table, indices = values[ins[0]], values[ins[1]]
    column_shape = (*indices.shape[:-1], 1)
    by_column = [values[v].shape for v in joined.ins] == [column_shape] * len(addressed)
    if table_batch or table.sharded or indices.sharded or not by_column:
        return None
    batch: dict[int, int] = {}
    for t, column in list(zip(addressed, joined.ins, strict=True))[:-1]:
        axis = _counting_axis(column, at.producers, values)
        fresh = axis is not None and axis < len(indices.shape) - 1 and axis not in batch.values()
        if axis is not None and fresh and t in collapsed and table.shape[t] == indices.shape[axis]:
            batch[t] = axis
    if not batch:
        return None
    columns = [v for t, v in zip(addressed, joined.ins, strict=True) if t not in batch]
    kept = (tuple(t for t in axes if t not in batch) for axes in (collapsed, addressed))
    numbers = type(numbers)(window, *kept, *zip(*sorted(batch.items()), strict=True))
    changed = {"dimension_numbers": numbers, "indices_are_sorted": False, "unique_indices": False}

    def function(table: Any, *rest: Any) -> list[Any]:
        index = lax.concatenate(rest[: len(columns)], len(indices.shape) - 1)
        return [at.eqn.primitive.bind(table, index, *rest[len(columns) :], **{**params, **changed})]

    return at.apply(function, [ins[0], *columns, *ins[2:]])


def selected(at: Equation) -> list[int] | None:
    """A scatter of one element into each row of zeros as a comparison.

    XLA fuses that into what reads it. A scatter's result is stored, and for the gradient of a
    cross-entropy it is the logits' size in float32.
    """
    table, indices, updates = (at.values[v] for v in at.ins)
    if not table.zero:
        return None
    _, inserted, addressed, table_batch, index_batch = at.params["dimension_numbers"]
    if len(addressed) != 1 or addressed[0] not in inserted or not table.elements:
        return None
    (axis,) = addressed
    rows = tuple(1 if d == axis else extent for d, extent in enumerate(table.shape))
    paired = [i for t, i in sorted(zip(table_batch, index_batch, strict=True)) if rows[t] > 1]
    if (
        any(value.sharded for value in (table, indices, updates))
        or indices.dtype not in ("int32", "int64")
        or paired != sorted(paired)
        or len(paired) != sum(extent > 1 for extent in rows)
        or not indices.elements == updates.elements == math.prod(rows)
    ):
        return None

    def function(zeros: Any, index: Any, update: Any) -> list[Any]:
        index = index.reshape(rows)
        if at.params["mode"] == lax.GatherScatterMode.CLIP:
            index = index.clip(0, table.shape[axis] - 1)
        hit = index == lax.broadcasted_iota(index.dtype, table.shape, axis)
        return [lax.select(hit, jnp.broadcast_to(update.reshape(rows), table.shape), zeros)]

    return at.apply(function, at.ins)


def _counting_axis(v: int, producers: Mapping[int, Node], values: Sequence[Value]) -> int | None:
    """The axis along which a value is 0, 1, 2, ... whatever its other coordinates, if any."""
    node = producers.get(v)
    if node is None or values[v].dtype not in ("int32", "int64"):
        return None
    if node.op == "iota":
        return node.params["dimension"]
    if node.op == "select_n":
        # NumPy's wrapping of negative indices, of which there are none.
        test = producers.get(node.ins[0])
        wraps = test and test.op == "lt" and test.ins[0] == node.ins[1] and values[test.ins[1]].zero
        return _counting_axis(node.ins[1], producers, values) if wraps else None
    if node.op in ("broadcast_in_dim", "convert_element_type", "reshape"):
        axis = _counting_axis(node.ins[0], producers, values)
        if axis is not None:
            for (source,), (result,) in splits(node, values):
                if (
                    source == axis
                    and values[v].shape[result or 0] == values[node.ins[0]].shape[source or 0]
                ):
                    return result
    return None
