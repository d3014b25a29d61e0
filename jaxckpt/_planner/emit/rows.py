"""A `RowLoop` as a while loop, whose number of trips is data. See `masks/rows.py`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.devices.pricing import LIVE_ROWS
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.masks import Masks
from jaxckpt._planner.emit.nodes import bind
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.masks.algebra import Factor
from jaxckpt._planner.masks.rows import Cut, Member, RowLoop, Rows, Wanted


def run_rows(
    graph: Graph, loop: RowLoop, size: int, env: Env, start: Env, masks: Masks, quirks: Quirks
) -> Env:
    """Adds a loop's results to `env`, but returns the sums for which `start` has a first term.

    A trip takes `size` rows.
    """
    rows, sums = loop.rows, dict(loop.sums)
    live = live_rows(rows, loop.wanted, masks)
    trips = _Blocks(live, size, rows.extents[-1]) if rows.in_blocks else _Gathers(live, size)
    parts = (v for m in loop.members if m.sums for v in graph.nodes[m.node].outs)
    halves = frozenset(v for v in parts if graph.values[v].is_half)
    inner = dataclasses.replace(graph, wide=graph.wide | halves)
    start = {v: x for v, x in start.items() if v in sums and x.dtype == buffers.dtype_of(inner, v)}
    outer = {v: graph.literals[v] if v in graph.literals else env[v] for v in loop.reads(graph)}
    shapes = {v: trips.stored(graph.values[v].shape, cut) for v, cut in loop.results}
    fresh = [v for v in loop.writes(graph) if v not in start]
    empty = buffers.blanks(inner, fresh, outer, outer, quirks, shapes=shapes)

    def body(state: tuple[Any, Env]) -> tuple[Any, Env]:
        trip, outputs = trips.trip(state[0]), dict(state[1])
        local: dict[tuple[int, Cut], Any] = {}
        for member in loop.members:
            node = graph.nodes[member.node]
            for v, cut in zip(node.ins, member.ins, strict=True):
                if (v, cut) not in local:
                    local[v, cut] = trip.read(outer[v], cut) if cut else outer[v]
            operands = [local[key] for key in zip(node.ins, member.ins, strict=True)]
            outs = _run_member(inner, member, operands, trip, masks, quirks)
            local.update(zip(zip(node.outs, member.outs, strict=True), outs, strict=True))
        for v, cut in loop.results:
            outputs[v] = trip.write(outputs[v], local[v, cut], cut)
        for v, cut in loop.sums:
            if cut:
                outputs[v] = trip.write(outputs[v], trip.read(outputs[v], cut) + local[v, cut], cut)
            else:
                outputs[v] += local[v, cut]
        return state[0] + 1, outputs

    axes = buffers.varying(live)
    first = {v: buffers.varied(x, axes) for v, x in (empty | start).items()}
    # The time model reads the most trips from the name, as XLA has no way to know them.
    name = f"nodes_{loop.members[0].node}_to_{loop.members[-1].node}"
    with jax.named_scope(name), jax.named_scope(f"{LIVE_ROWS}{trips.most}"):
        _, outputs = lax.while_loop(lambda state: state[0] < trips.count, body, (0, first))
    for v, cut in loop.results:
        env[v] = trips.restored(outputs.pop(v), graph.values[v].shape, cut)
    for v in sums.keys() - start.keys():
        env[v] = outputs.pop(v).astype(buffers.dtype_of(graph, v))
    return outputs


def live_rows(rows: Rows, wanted: Sequence[Wanted], masks: Masks) -> Any:
    """For each row, whether any of `wanted` marks it."""

    def flat(v: int, cut: Cut, factor: Factor) -> Any:
        x = masks.array(factor, v)
        # Along what the cut leaves out, and the factor is constant on, each element is repeated.
        sizes, outer = [], rows.count
        for d, stride in (pair for pair in cut if x.shape[pair[0]] > 1):
            sizes += [(1, outer // stride // x.shape[d]), (x.shape[d], x.shape[d])]
            outer = stride
        own, every = zip(*sizes, (1, outer), strict=True)
        x = jnp.moveaxis(x, [d for d, _ in cut], range(len(cut)))
        return jnp.broadcast_to(x.reshape(own), every).reshape(-1)

    marks = ([flat(*each) for each in own.values()] for own in wanted)
    return functools.reduce(operator.or_, (functools.reduce(operator.and_, m) for m in marks))


def _run_member(
    graph: Graph, member: Member, operands: list[Any], trip: "_Trip", masks: Masks, quirks: Quirks
) -> Sequence[Any]:
    node = graph.nodes[member.node]
    cuts = dict(zip((*node.ins, *node.outs), (*member.ins, *member.outs), strict=True))
    old = {v: graph.values[v] for v in cuts}
    new: Any = {v: value.resized(trip.shape(value.shape, cuts[v])) for v, value in old.items()}
    node = dataclasses.replace(node, params=ops.resized_params(node, graph.values, new))

    def cutter(x: Any, v: int, axes: Sequence[int]) -> Any:
        return x if dict(cuts[v]).keys().isdisjoint(axes) else trip.read(x, cuts[v])

    masks = masks.inside(cutter)
    operands = masks.guarded(member.node, node.ins, operands, 0)
    if member.sums and trip.fresh is not None:
        # The last trip repeats some rows, which must not be added twice.
        rule = ops.rule(node.op)
        for i in range(2) if rule.multiplicative else range(len(node.ins))[rule.additive]:
            if member.ins[i] and member.ins[i][-1][1] == 1:
                x, axis = operands[i], member.ins[i][-1][0]
                fresh = lax.broadcast_in_dim(trip.fresh, x.shape, (axis,))
                operands[i] = lax.select(fresh, x, jnp.zeros_like(x))
    outs = bind(graph, node, operands, quirks, looped=True)
    return masks.guarded(member.node, node.outs, outs, len(node.ins))


class _Trip(Protocol):
    """The rows of one trip. Those that are not `fresh` belong to another trip too."""

    @property
    def fresh(self) -> Any: ...

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]: ...

    def read(self, x: Any, cut: Cut) -> Any: ...

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any: ...


def _cut_shape(shape: Sequence[int], cut: Cut, size: int) -> tuple[int, ...]:
    extents = {d: size if stride == 1 else 1 for d, stride in cut}
    return tuple(extents.get(d, extent) for d, extent in enumerate(shape))


def _live_first(live: Any) -> Any:
    """The numbers of all the rows or blocks. The dead ones fill up the last trip, harmlessly."""
    return jnp.argsort(~live, stable=True).astype(jnp.int32)


class _Gathers:
    """Trips of any `size` rows. Results are stored with one leading axis for all their rows."""

    def __init__(self, live: Any, size: int) -> None:
        self._order, self._size, self._rows = _live_first(live), size, live.size
        self.most, self.count = (
            -(-live.size // size),
            (live.sum(dtype=jnp.int32) + size - 1) // size,
        )

    def trip(self, i: Any) -> _Trip:
        first, fresh = _window(i, self._size, self._rows)
        return _Gather(buffers.take(self._order, first, self._size, 0), fresh, self._rows)

    def stored(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return self._rows, *(extent for d, extent in enumerate(shape) if d not in dict(cut))

    def restored(self, x: Any, shape: tuple[int, ...], cut: Cut) -> Any:
        axes = [d for d, _ in cut]
        x = x.reshape(*(shape[d] for d in axes), *x.shape[1:])
        return jnp.moveaxis(x, range(len(axes)), axes)


def _window(i: Any, size: int, extent: int) -> tuple[Any, Any]:
    """Where the `i`th run of `size` starts, and which of it the one before has not taken."""
    if extent % size == 0:
        return i * size, None
    first = jnp.minimum(i * size, extent - size)
    return first, first + lax.iota(jnp.int32, size) >= i * size


@dataclasses.dataclass(frozen=True)
class _Gather:
    rows: Any
    fresh: Any
    count: int

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return _cut_shape(shape, cut, self.rows.size)

    def read(self, x: Any, cut: Cut) -> Any:
        x, axes = jnp.asarray(x), [d for d, _ in cut]
        extents = [x.shape[d] for d in axes]
        table = jnp.moveaxis(x, axes, range(len(axes)))
        rest = table.shape[len(axes) :]
        table, index = table.reshape(math.prod(extents), *rest), self.rows
        if len(table) < self.count:
            index = jnp.zeros_like(index)
            for (_, stride), extent in zip(cut, extents, strict=True):
                index = index * extent + self.rows // stride % extent
        numbers = lax.GatherDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
        table = lax.gather(table, index[:, None], numbers, (1, *rest), mode="promise_in_bounds")
        table = lax.expand_dims(table, range(len(axes) - 1))
        return jnp.moveaxis(table, range(len(axes)), axes)

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any:
        piece = jnp.moveaxis(piece, [d for d, _ in cut], range(len(cut)))
        piece = piece.reshape(self.rows.size, *buffer.shape[1:]).astype(buffer.dtype)
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, buffer.ndim)), (0,), (0,))
        return lax.scatter(
            buffer,
            self.rows[:, None],
            piece,
            numbers,
            unique_indices=True,
            mode="promise_in_bounds",
        )


class _Blocks:
    """Trips of `size` neighbouring rows, within an example of `span` rows."""

    def __init__(self, live: Any, size: int, span: int) -> None:
        self._size, self._span, self._each = size, span, -(-span // size)
        padded = jnp.pad(live.reshape(-1, span), ((0, 0), (0, self._each * size - span)))
        blocks = padded.reshape(-1, size).any(1)
        self._order, self.most = _live_first(blocks), blocks.size
        self.count = blocks.sum(dtype=jnp.int32)

    def trip(self, i: Any) -> _Trip:
        block = buffers.take(self._order, i, 1, 0)[0]
        first, fresh = _window(lax.rem(block, jnp.int32(self._each)), self._size, self._span)
        return _Block(lax.div(block, jnp.int32(self._each)) * self._span + first, fresh, self._size)

    def stored(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return shape

    def restored(self, x: Any, shape: tuple[int, ...], cut: Cut) -> Any:
        return x


@dataclasses.dataclass(frozen=True)
class _Block:
    first: Any
    fresh: Any
    size: int

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return _cut_shape(shape, cut, self.size)

    def _corner(self, shape: Sequence[int], cut: Cut) -> list[Any]:
        corner = [jnp.int32(0)] * len(shape)
        for d, stride in cut:
            corner[d] = lax.rem(lax.div(self.first, jnp.int32(stride)), jnp.int32(shape[d]))
        return corner

    def read(self, x: Any, cut: Cut) -> Any:
        sizes = tuple(map(min, x.shape, self.shape(x.shape, cut)))
        return lax.dynamic_slice(x, self._corner(x.shape, cut), sizes, allow_negative_indices=False)

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any:
        corner, piece = self._corner(buffer.shape, cut), piece.astype(buffer.dtype)
        return lax.dynamic_update_slice(buffer, piece, corner, allow_negative_indices=False)
