"""Running a pass one slice at a time: in loops of its own, or inside loops that exist.

The pass `new = w - g;  norm = (g * g).sum()` is grafted on the loop that makes the rows of `g`:

    total = 0
    for i in reversed(range(layers)):
        g_i = ...                           the loop's own work, so this row is at hand
        w[i] = w[i] - g_i                   a read of `w`, and a write into its buffer
        total += (g_i * g_i).sum()          a new carry
    new, norm = w, total

If nothing else reads `g`, it is then never whole.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import numpy as jnp
from jax.core import ShapedArray

from jaxckpt._planner.emit.buffers import filled
from jaxckpt._planner.ir.graph import Carry, Node
from jaxckpt._planner.ir.ops import SUM, Split
from jaxckpt._planner.solve.regions import size_up_to
from jaxckpt._step.flow import lookups
from jaxckpt._step.flow.cuts import joined, resized, typed
from jaxckpt._step.flow.ir import Applied, Flow, Read, RowRange, RowScan, Unit, UpdatePass, Write

# For a value and its sliced axis, or None for all of it, what one iteration has of it.
_SliceValues = dict[tuple[int, int | None], int]


class LoopSpan(NamedTuple):
    """A loop whose iteration `t` takes `size` units, from `start + t * step`."""

    loop: RowScan
    start: int
    step: int
    size: int


def own_loops(flow: Flow, work: UpdatePass, piece: int, *, fused: bool) -> list[Unit]:
    """A pass as loops over slices of about `piece` bytes, or itself if it is small.

    If XLA has it `fused`, only what it reads and keeps counts.
    """
    sliced = [(v, d) for v, d in (*work.sources, *work.made.items()) if d not in (None, SUM)]
    ends = {*work.ins, *work.outs}
    largest = max((flow.size(v) for v, _ in sliced if v in ends or not fused), default=0)
    if largest <= 2 * piece or work.units < 2:
        return [work]
    if any(d in flow.values[v].sharded for v, d in sliced):
        return [work]  # A slice of such an axis is on one device, and all would gather it.
    size = size_up_to(work.units, max(work.units * piece // largest, 1))
    count, rest = divmod(work.units, size)
    counter = flow.add(ShapedArray((), jnp.int32))
    spans = [
        LoopSpan(RowScan(length, counter, origin=work.origin), start, each, each)
        for length, start, each in ((count, 0, size), (1, count * size, rest))
        if each
    ]
    before, after = graft(flow, work, spans, [{}] * len(spans))
    return [*before, *(span.loop for span in spans), *after]


def graft(
    flow: Flow, work: UpdatePass, spans: Sequence[LoopSpan], at_hand: Sequence[Mapping[int, int]]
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
    grafter = _Grafter(flow, work)
    before = grafter.start_totals()
    for span, rows in zip(spans, at_hand, strict=True):
        slices = grafter.read_sources(span, rows)
        grafter.run_nodes(span, slices)
        grafter.join_totals(span, slices, first=span is spans[0])
        grafter.write_results(span, slices, last=span is spans[-1])
        span.loop.source = None
    return before, grafter.finish_totals()


class _Grafter:
    """One pass, while it is added to one loop after another."""

    def __init__(self, flow: Flow, work: UpdatePass) -> None:
        self._flow, self._work = flow, work
        self._axes, self._sources = work.made, work.sources
        self._makers = {v: node for node, _ in work.steps for v in node.outs}
        # What the loops so far have made of each result. A buffer of None is yet to be allocated.
        self._totals: dict[int, int] = {}
        self._buffers = {v: self._reused(v) for v in work.outs if self._axes[v] != SUM}
        self._successors = {old: v for v, old in self._buffers.items() if old is not None}

    def _reused(self, v: int) -> int | None:
        """The value that a result overwrites, unless later slices still need those rows of it."""
        old = self._work.reuses.get(v)
        in_step = all(axis == self._axes[v] for u, axis in self._sources if u == old)
        return old if in_step else None

    def _rows(self, span: LoopSpan, v: int, axis: int) -> RowRange:
        unit = self._flow.values[v].shape[axis] // self._work.units
        return RowRange(axis, span.start * unit, span.step * unit, span.size * unit)

    def _new_slice(self, span: LoopSpan, v: int, axis: int | None) -> int:
        shape = list(self._flow.values[v].shape)
        if axis is not None and axis != SUM:
            shape[axis] = self._rows(span, v, axis).size
        return self._flow.add(self._flow.avals[v], shape)

    def _lookup(self, span: LoopSpan, node: Node) -> tuple[Node, RowRange, int]:
        """The first arguments of the functions in `lookups`."""
        table = node.ins[0]
        return node, self._rows(span, table, 0), self._flow.values[table].shape[0]

    def _is_by_rows(self, node: Node, cut: Split) -> bool:
        return cut.ins[:1] == (0,) and lookups.is_lookup(self._flow, node)

    def start_totals(self) -> list[Unit]:
        """Zeros for each total. Half-precision parts are joined in float32."""
        flow, units = self._flow, list[Unit]()
        for v in (v for v in self._work.outs if self._axes[v] == SUM):
            aval = flow.avals[v].update(weak_type=False)
            if flow.values[v].is_half and self._makers[v].op != "gather":
                aval = aval.update(dtype=jnp.dtype("float32"))
            self._totals[v] = flow.add(aval)
            zeros = functools.partial(filled, aval, aval.shape)
            units.append(Applied(zeros, (), (self._totals[v],), "call"))
        return units

    def read_sources(self, span: LoopSpan, at_hand: Mapping[int, int]) -> _SliceValues:
        """Has a loop read its slice of each source, unless it has that already."""
        loop, slices = span.loop, _SliceValues()
        for v, axis in self._sources:
            if axis is None:
                slices[v, axis] = v
            elif v in at_hand:
                slices[v, axis] = at_hand[v]
            else:
                rows = self._rows(span, v, axis)
                row = next((r.row for r in loop.reads if (r.stack, r.rows) == (v, rows)), None)
                if row is None:
                    row = self._new_slice(span, v, axis)
                    loop.reads.append(Read(v, row, rows))
                slices[v, axis] = row
        # A buffer that earlier loops have written to still has the old contents in these rows.
        for i, read in enumerate(loop.reads):
            if read.stack in self._successors:
                loop.reads[i] = read._replace(stack=self._buffers[self._successors[read.stack]])
        return slices

    def run_nodes(self, span: LoopSpan, slices: _SliceValues) -> None:
        """Adds the nodes to a loop's body, and their results to `slices`."""
        loop = span.loop
        for node, cut in self._work.steps:
            ins = tuple(slices[pair] for pair in zip(node.ins, cut.ins, strict=True))
            results = list(zip(node.outs, cut.outs, strict=True))
            outs = tuple(self._new_slice(span, v, axis) for v, axis in results)
            slices.update(zip(results, outs, strict=True))
            if self._is_by_rows(node, cut):
                function = functools.partial(lookups.on_slice, *self._lookup(span, node))
                loop.body.append(Applied(function, (loop.counter, *ins), (outs[0],), "call"))
            else:
                loop.body.append(resized(self._flow, node, cut, ins, outs))

    def join_totals(self, span: LoopSpan, slices: _SliceValues, *, first: bool) -> None:
        """Has a loop carry each total, and join its slice's part to it."""
        flow, loop = self._flow, span.loop
        for v, before in self._totals.items():
            enter, leave, after = (flow.add(flow.avals[before]) for _ in range(3))
            node, ins = self._makers[v], (loop.counter, enter, slices[v, SUM])
            if node.op == "gather":
                join = functools.partial(lookups.merged, *self._lookup(span, node))
                ins += (slices[node.ins[1], None],)
            else:
                join = functools.partial(joined, node, first)
            loop.body.append(Applied(join, ins, (leave,)))
            loop.carries.append(Carry(before, enter, leave, after))
            self._totals[v] = after

    def write_results(self, span: LoopSpan, slices: _SliceValues, *, last: bool) -> None:
        """Has a loop write its slice of each other result."""
        for v, before in self._buffers.items():
            axis = self._axes[v]
            assert axis is not None
            after = v if last else self._flow.add(self._flow.avals[v])
            span.loop.writes.append(
                Write(before, after, slices[v, axis], self._rows(span, v, axis))
            )
            self._buffers[v] = after

    def finish_totals(self) -> list[Unit]:
        """Each total in its own dtype."""
        return [
            Applied(functools.partial(typed, dtype=self._flow.avals[v].dtype), (total,), (v,))
            for v, total in self._totals.items()
        ]
