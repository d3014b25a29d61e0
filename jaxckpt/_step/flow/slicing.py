"""Running a pass one slice at a time: in loops of its own, or inside loops that exist."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import dtypes, lax
from jax import numpy as jnp
from jax.core import ShapedArray

from jaxckpt._planner.ir.graph import Carry, Node
from jaxckpt._planner.ir.ops import SUM, Split, resized_params, splits
from jaxckpt._step.flow.ir import Call, Flow, Loop, Pass, Read, Rows, Unit, Write

# How the parts of a reduction are joined. Those of `_SUMS` are added.
_JOINS: dict[str, Callable[..., Any]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
}
_SUMS = ("dot_general", "reduce_sum")


class Span(NamedTuple):
    """A loop whose iteration `t` takes `size` units, from `start + t * step`."""

    loop: Loop
    start: int
    step: int
    size: int


def cuts_of(flow: Flow, node: Node) -> list[Split]:
    """The planner's splits, and those that need a slice's place or a join other than a sum."""
    # Other sums, and joins that the planner knows, are not taken from its rules.
    found = splits(node, flow.values)
    found = [cut for cut in found if SUM not in cut.outs or node.op in _SUMS]
    if node.op in _JOINS:
        found += [Split((axis,), (SUM,)) for axis in node.params["axes"]]
    if _is_lookup(flow, node):
        by_rows = Split((0, None), (SUM,)) if node.op == "gather" else Split((0, None, None), (0,))
        found.insert(0, by_rows)
    return found


def _is_lookup(flow: Flow, node: Node) -> bool:
    """Whether a node takes rows of a table by their numbers, or adds to them."""
    if node.op not in ("gather", "scatter-add"):
        return False
    window, collapsed, addressed, table_batch, _ = node.params["dimension_numbers"]
    table, indices = (flow.values[v] for v in node.ins[:2])
    rows = flow.values[node.outs[0] if node.op == "gather" else node.ins[2]]
    return (
        (tuple(collapsed), tuple(addressed), tuple(table_batch)) == ((0,), (0,), ())
        and tuple(window) == tuple(range(len(indices.shape) - 1, len(rows.shape)))
        and rows.shape == (*indices.shape[:-1], *table.shape[1:])
        and indices.dtype in ("int32", "int64")
        and not any(flow.avals[v].sharding.mesh.explicit_axes for v in node.ins)
    )


def own_loops(flow: Flow, work: Pass) -> list[Unit]:
    """A pass as loops over slices of about `flow.piece` bytes, or itself if it is small."""
    sliced = [(v, d) for v, d in (*work.sources, *work.made.items()) if d not in (None, SUM)]
    ends = {*work.ins, *work.outs}
    largest = max((flow.size(v) for v, _ in sliced if v in ends), default=0)
    if largest <= 2 * flow.piece or work.units < 2:
        return [work]
    if any(d in flow.values[v].sharded for v, d in sliced):
        return [work]  # A slice of such an axis is on one device, and all would gather it.
    most = max(work.units * flow.piece // largest, 1)
    size = next((n for n in range(most, most // 2, -1) if work.units % n == 0), most)
    count, rest = divmod(work.units, size)
    counter = flow.add(ShapedArray((), jnp.int32))
    spans = [
        Span(Loop(length, counter, origin=work.origin), start, each, each)
        for length, start, each in ((count, 0, size), (1, count * size, rest))
        if each
    ]
    before, after = graft(flow, work, spans, [{}] * len(spans))
    return [*before, *(span.loop for span in spans), *after]


def graft(
    flow: Flow, work: Pass, spans: Sequence[Span], at_hand: Sequence[Mapping[int, int]]
) -> tuple[list[Unit], list[Unit]]:
    """Adds a pass to loops that cover its units between them.

    Args:
        flow: The flow.
        work: The pass.
        spans: The loops, in the order that they run.
        at_hand: For each, the sources that it computes itself, with their rows.

    Returns:
        The units that must run before the first loop, and after the last.
    """
    made, sources = work.made, work.sources
    makers = {v: node for node, _ in work.steps for v in node.outs}
    before: list[Unit] = []
    after: list[Unit] = []
    latest: dict[int, int | None] = {}
    for v in work.outs:
        if made[v] == SUM:
            aval = flow.avals[v].update(weak_type=False)
            wide = flow.values[v].is_half and makers[v].op != "gather"
            aval = aval.update(dtype=jnp.dtype("float32")) if wide else aval
            latest[v] = total = flow.add(aval)
            before.append(Call(functools.partial(filled, aval, aval.shape), (), (total,), "call"))
        else:
            # In place, a slice that is still to be read must not be overwritten.
            old = work.reuses.get(v)
            latest[v] = old if all(d == made[v] for u, d in sources if u == old) else None
    reused = {old: v for v, old in latest.items() if old is not None and made[v] != SUM}

    for span, rows_at_hand in zip(spans, at_hand, strict=True):
        loop, local = span.loop, {}

        def rows(v: int, axis: int, span: Span = span) -> Rows:
            unit = flow.values[v].shape[axis] // work.units
            return Rows(axis, span.start * unit, span.step * unit, span.size * unit)

        def part(v: int, axis: int | None) -> int:
            shape = list(flow.values[v].shape)
            if axis is not None and axis != SUM:
                shape[axis] = rows(v, axis).size
            return flow.add(flow.avals[v], shape)

        for v, axis in sources:
            if axis is not None and v not in rows_at_hand:
                same = (r.row for r in loop.reads if (r.stack, r.rows) == (v, rows(v, axis)))
                if (row := next(same, None)) is None:
                    loop.reads.append(Read(v, row := part(v, axis), rows(v, axis)))
                local[v, axis] = row
            else:
                local[v, axis] = v if axis is None else rows_at_hand[v]
        loop.reads = [
            read._replace(stack=latest[reused[read.stack]]) if read.stack in reused else read
            for read in loop.reads
        ]
        for node, cut in work.steps:
            ins = tuple(local[pair] for pair in zip(node.ins, cut.ins, strict=True))
            outs = tuple(map(part, node.outs, cut.outs))
            local.update(zip(zip(node.outs, cut.outs, strict=True), outs, strict=True))
            if cut.ins[:1] == (0,) and _is_lookup(flow, node):
                extent = flow.values[node.ins[0]].shape[0]
                function = functools.partial(_lookup, node, rows(node.ins[0], 0), extent)
                loop.body.append(Call(function, (loop.counter, *ins), (outs[0],), "call"))
            else:
                loop.body.append(_resized(flow, node, cut, ins, outs))
        for v in work.outs:
            axis, old = made[v], latest[v]
            assert axis is not None
            if axis == SUM:
                assert old is not None
                enter, leave, latest[v] = ends = [flow.add(flow.avals[old]) for _ in range(3)]
                node = makers[v]
                join, more = functools.partial(_join, node, span is spans[0]), ()
                if node.op == "gather":
                    join = functools.partial(_overlay, rows(node.ins[0], 0))
                    more = (node.ins[1],)
                loop.body.append(Call(join, (loop.counter, enter, local[v, SUM], *more), (leave,)))
                loop.carries.append(Carry(old, *ends))
            else:
                latest[v] = out = v if span is spans[-1] else flow.add(flow.avals[v])
                loop.writes.append(Write(old, out, local[v, axis], rows(v, axis)))
        loop.source = None
    for v in work.outs:
        if made[v] == SUM and (total := latest[v]) is not None:
            narrow = functools.partial(lax.convert_element_type, new_dtype=flow.avals[v].dtype)
            after.append(Call(narrow, (total,), (v,)))
    return before, after


def _resized(flow: Flow, node: Node, cut: Split, ins: Sequence[int], outs: Sequence[int]) -> Node:
    """A node on slices. It is numbered apart, as one value can be sliced in two ways."""
    count, ends = len(ins), (*node.ins, *node.outs)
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


def filled(aval: Any, shape: Sequence[int]) -> Any:
    """Zeros with a type's dtype and sharding."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return lax.broadcast_in_dim(jnp.zeros((), aval.dtype), tuple(shape), (), out_sharding=sharding)


def typed(x: Any, dtype: Any) -> Any:
    """`x` as an array whose dtype is not weak."""
    return x if jnp.issubdtype(dtype, dtypes.extended) else jnp.asarray(x, dtype)


def _join(node: Node, first: bool, t: Any, total: Any, part: Any) -> Any:
    part = part.astype(total.dtype)
    if node.op not in _JOINS:
        return total + part
    joined = _JOINS[node.op](total, part)
    return jnp.where(t == 0, part, joined) if first else joined


def _lookup(node: Node, rows: Rows, extent: int, t: Any, table: Any, at: Any, *added: Any) -> Any:
    """A gather or a scatter on the rows of a table that one slice has."""
    params = {**node.params, "indices_are_sorted": False, "unique_indices": False}
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        params["mode"] = lax.GatherScatterMode.CLIP
    if added and node.params["mode"] == lax.GatherScatterMode.CLIP:
        at = jnp.clip(at, 0, extent - 1)
    if added:
        params["mode"] = lax.GatherScatterMode.FILL_OR_DROP
    return node.eqn.primitive.bind(table, at - (rows.start + t * rows.step), *added, **params)


def _overlay(rows: Rows, t: Any, found: Any, part: Any, at: Any) -> Any:
    """Each slice answers for its own rows and all later ones, and the first for earlier ones too.

    So an index that is out of bounds gets from the first or last slice what the whole would give.
    """
    offset = rows.start + t * rows.step
    ours = (at[..., 0] >= offset) | (offset == 0)
    return jnp.where(ours.reshape(ours.shape + (1,) * (part.ndim - ours.ndim)), part, found)
