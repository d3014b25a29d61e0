"""Running each pass as early as it can: inside the loop that makes its gradients, if possible.

    g2 = ...;  g1 = ...;  w1 -= g1;  w2 -= g2      becomes      g2 = ...;  w2 -= g2;  g1 = ...

A gradient then dies as soon as it is born. A pass that overwrites an argument also waits for the
last unit that reads it, unless something needs its results sooner: here `w2 -= g2` waits for the
product that carries the cotangent back through `w2`.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jaxckpt._planner.ir.ops import SUM
from jaxckpt._step.flow.grafts import LoopSpan, graft
from jaxckpt._step.flow.indices import chains
from jaxckpt._step.flow.ir import (
    Flow,
    RowRange,
    RowScan,
    Unit,
    UpdatePass,
    is_barrier,
    nodes_in,
    operands,
)

# For each of some loops, the stacks that it fills, with one iteration's row of each.
_AtHand = list[dict[int, int]]


def order(flow: Flow, fixed: Sequence[Unit], free: Sequence[Unit]) -> list[UpdatePass]:
    """Sets a flow's units to `fixed`, with `free` among them. Returns the passes put in loops."""
    scheduler = _Scheduler(flow, fixed, free)
    for unit in fixed:
        scheduler.run_fixed(unit)
    scheduler.require(flow.outputs)
    flow.units = scheduler.units
    drop_unread(flow)
    return scheduler.sunk


class _Scheduler:
    def __init__(self, flow: Flow, fixed: Sequence[Unit], free: Sequence[Unit]) -> None:
        self.units: list[Unit] = []
        self.sunk: list[UpdatePass] = []
        self._flow, self._chains = flow, chains(flow)
        self._ins = {id(unit): set(operands(unit)) for unit in (*fixed, *free)}
        self._done: set[int] = set()
        self._unmade = {v for unit in (*fixed, *free) for v in unit.outs}
        self._makers = {v: unit for unit in free for v in unit.outs}
        self._after: dict[int, list[Unit]] = collections.defaultdict(list)
        self._readers: dict[int, set[int]] = collections.defaultdict(set)
        self._waiting: dict[int, list[Unit]] = collections.defaultdict(list)
        for unit in (*fixed, *free):
            for v in self._ins[id(unit)]:
                self._readers[v].add(id(unit))
        for unit in free:
            for v in sorted({*self._ins[id(unit)], *_overwritten(unit)}):
                self._waiting[v].append(unit)
        self._release(free)

    def run_fixed(self, unit: Unit) -> None:
        self.require(sorted(self._ins[id(unit)]))
        if isinstance(unit, RowScan):
            for stack in (stack for stack, links in self._chains.items() if links[0][0] is unit):
                for work in self._waiting[stack]:
                    if isinstance(work, UpdatePass) and id(work) not in self._done:
                        self._sink(work, [loop for loop, _ in self._chains[stack]])
        self._release(self._append(unit))

    def require(self, values: Iterable[int]) -> None:
        """Runs the free units that `values` need, whatever they would rather wait for."""
        stack = list(values)[::-1]
        while stack:
            if stack[-1] not in self._unmade:
                stack.pop()
            elif missing := self._ins[id(self._makers[stack[-1]])] & self._unmade:
                stack += sorted(missing)
            else:
                self._release(self._append(self._makers[stack.pop()]))

    def _append(self, unit: Unit) -> list[Unit]:
        """Runs a unit, and returns those that may have been waiting for it."""
        ran = [unit, *self._after.pop(id(unit), ())]
        self.units += ran
        self._done.add(id(unit))
        made = [v for each in ran for v in each.outs]
        self._unmade.difference_update(made)
        read = sorted(self._ins[id(unit)])
        for v in read:
            self._readers[v].discard(id(unit))
        freed = (v for v in read if len(self._readers[v]) <= 1)
        return [waiting for v in (*made, *freed) for waiting in self._waiting[v]]

    def _release(self, candidates: Sequence[Unit]) -> None:
        stack = list(candidates)[::-1]
        while stack:
            unit = stack.pop()
            ready = id(unit) not in self._done and self._unmade.isdisjoint(self._ins[id(unit)])
            if ready and all(self._readers[v] <= {id(unit)} for v in _overwritten(unit)):
                stack += self._append(unit)[::-1]

    def _rows_at_hand(
        self, work: UpdatePass, loops: list[RowScan]
    ) -> tuple[_AtHand, list[RowRange]] | None:
        """If some loops fill all that a pass still lacks, and in step: their rows, and where."""
        at_hand: _AtHand = [{} for _ in loops]
        spans: list[RowRange] = []
        for v, axis in work.sources:
            if v not in self._unmade:
                continue
            links = self._chains.get(v, [])
            if [loop for loop, _ in links] != loops or not links[0][1].fresh:
                return None
            rows = [write.rows for _, write in links]
            along = rows[0].axis
            aligned = axis == along and self._flow.values[v].shape[along] == work.units
            if not aligned or (spans and [r[1:] for r in rows] != [r[1:] for r in spans]):
                return None
            spans = rows
            for found, (_, write) in zip(at_hand, links, strict=True):
                found[v] = write.row
        return (at_hand, spans) if spans else None

    def _can_overwrite(self, work: UpdatePass, loops: list[RowScan], spans: list[RowRange]) -> bool:
        """Whether each row that a pass overwrites is read only in the iteration that does so."""
        ours, made = {id(work), *map(id, loops)}, work.made
        for new, old in work.reuses.items():
            axis = made[new]
            if axis is None or axis == SUM:
                continue  # A total is written only after the loops.
            if old in self._unmade:
                return False
            if not self._readers[old] <= ours or self._flow.values[old].shape[axis] != work.units:
                return False
            pairs = zip(loops, spans, strict=True)
            if not all(_only_rows(loop, old, rows._replace(axis=axis)) for loop, rows in pairs):
                return False
        return True

    def _sink(self, work: UpdatePass, loops: list[RowScan]) -> None:
        """Moves a pass into the loops that fill its sources, if it needs nothing else of them."""
        found = self._rows_at_hand(work, loops)
        if found is None or not self._can_overwrite(work, loops, found[1]):
            return
        at_hand, spans = found
        cover = [LoopSpan(loop, *rows[1:]) for loop, rows in zip(loops, spans, strict=True)]
        before, after = graft(self._flow, work, cover, at_hand)
        self.units += before
        self._after[id(loops[-1])] += after
        self._done.add(id(work))
        self.sunk.append(work)
        for v in self._ins[id(work)]:
            self._readers[v].discard(id(work))
            if v not in at_hand[0]:
                for loop in loops:
                    self._ins[id(loop)].add(v)
                    self._readers[v].add(id(loop))


def _overwritten(unit: Unit) -> Iterable[int]:
    return unit.reuses.values() if isinstance(unit, UpdatePass) else ()


def _only_rows(loop: RowScan, v: int, rows: RowRange) -> bool:
    """Whether each iteration of a loop reads no more of a value than `rows`."""
    whole = {u for unit in loop.body for u in operands(unit)}
    whole.update(loop.results, (c.initial for c in loop.carries), loop.bases)
    return v not in whole and all(read.rows == rows for read in loop.reads if read.stack == v)


def drop_unread(flow: Flow) -> None:
    """Removes the units and the stacks that nothing needs."""
    live, kept = set(flow.outputs), []
    for unit in reversed(flow.units):
        if isinstance(unit, RowScan) and unit.source is None:
            unit.writes = [write for write in unit.writes if write.out in live]
        needed = is_barrier(unit) or not live.isdisjoint(unit.outs)
        if needed or any(node.effectful for node in nodes_in(unit)):
            kept.append(unit)
            live.update(operands(unit))
    made = {*flow.inputs, *(v for unit in kept for v in unit.outs)}
    flow.units = [
        dataclasses.replace(unit, ins=tuple(v for v in unit.ins if v in made))
        if is_barrier(unit)
        else unit
        for unit in reversed(kept)
    ]
