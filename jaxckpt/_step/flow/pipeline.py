"""When, in each iteration of a loop, its rows travel to and from the host.

A transfer must end in the iteration in which it starts, and XLA reads and writes no stack at once.
A row can travel in three ways, of which each costs more memory than the last:

- In its own iteration: fetched before its first use, or stored after it is made.
- Shifted: fetched an iteration early, after the last use of the row before it; or stored an
  iteration late, before the next is made. One row is then moved outside the loop, in the open.
- Shifted, with a second buffer and a copy on the card. It then has the whole iteration.

All rows start in the third way, and each in turn takes another if its `Timetable` is better.
In a decoder's backward pass, that leaves only the first matmul's operands to be fetched early.

A loop with hardly any arithmetic, such as an update's, is bound by the link. All of its rows are
shifted, in an order that keeps both directions busy.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Applied, Flow, Read, RowScan, Unit, Write
from jaxckpt._step.flow.timetable import FETCH, STORE, Job, Timetable

RowAccess = Read | Write
OWN, SHIFTED, DOUBLED = "own", "shifted", "doubled"


class Start(NamedTuple):
    """The start of a row's transfer, before the unit at `position`.

    Attributes:
        way: `OWN`, `SHIFTED` or `DOUBLED`.
        held: Whether it must be tied to the work before it, as XLA could start it sooner.
    """

    row: RowAccess
    position: int
    way: str = OWN
    held: bool = False


@dataclasses.dataclass
class Pipeline:
    """A loop's transfers.

    Attributes:
        carried: For each read of a stack that is updated in place, the updated stack.
        starts: The transfers, in the order in which they start.
        light: Whether the loop is bound by the link.
    """

    carried: dict[Read, int]
    starts: list[Start]
    light: bool = False


def pipeline(flow: Flow, loop: RowScan, hosted: Collection[int], speeds: Speeds | None) -> Pipeline:
    """The transfers of a loop. Without `speeds`, each row travels when it is needed."""
    written = {(write.base, write.rows): write.out for write in loop.writes}
    carried = {r: written[r.stack, r.rows] for r in loop.reads if (r.stack, r.rows) in written}
    reads = [read for read in loop.reads if read.stack in hosted]
    writes = [write for write in loop.writes if write.out in hosted]
    end = len(loop.body)
    if speeds is None or loop.length < 2 or not (reads or writes):
        return Pipeline(carried, [*(Start(r, 0) for r in reads), *(Start(w, end) for w in writes)])
    iteration = _Iteration(flow, loop, speeds, [*reads, *writes], carried)
    if is_light(flow, loop, hosted, speeds):
        order = _both_ways_busy(reads, writes, carried, iteration.seconds)
        return Pipeline(carried, [Start(row, 0, SHIFTED) for row in order], light=True)
    return Pipeline(carried, iteration.best())


def is_light(flow: Flow, loop: RowScan, hosted: Collection[int], speeds: Speeds) -> bool:
    """Whether a loop has transfers to overlap with each other, and hardly any arithmetic."""
    fetched = sum(flow.local(read.row) for read in loop.reads if read.stack in hosted)
    stored = sum(flow.local(write.row) for write in loop.writes if write.out in hosted)
    working = sum(map(_flops, loop.body)) / flow.devices / speeds.half
    return loop.length > 1 and working < tuning.LIGHT_LOOP * max(fetched, stored) / speeds.host_link


def _both_ways_busy(
    reads: list[Read],
    writes: list[Write],
    carried: Mapping[Read, int],
    seconds: Mapping[RowAccess, float],
) -> list[RowAccess]:
    """An order for a light loop. Stacks a, b and c that are updated in place take turns:

    fetches   a b c
    stores    c a b
    """
    updated = sorted((w for w in writes if w.out in carried.values()), key=lambda w: -seconds[w])
    first = updated[-1:] if len(updated) > 1 else []
    others = [write for write in updated if write not in first]

    def reads_of(stacks: list[Write]) -> list[Read]:
        return [read for write in stacks for read in reads if carried.get(read) == write.out]

    free = [*(r for r in reads if r not in carried), *(w for w in writes if w not in updated)]
    return [*reads_of(others), *first, *free, *others[:1], *reads_of(first), *others[1:]]


def is_view(unit: Unit) -> bool:
    """Whether a unit only gives its one operand another shape."""
    return isinstance(unit, Applied | Node) and unit.op in ops.VIEWS and len(unit.ins) == 1


class _Ways(NamedTuple):
    """The way of each row, and the positions at which stores start."""

    ways: dict[RowAccess, str]
    points: frozenset[int]


class _Iteration:
    """The times of one iteration's units, and of its `rows` that travel."""

    def __init__(
        self,
        flow: Flow,
        loop: RowScan,
        speeds: Speeds,
        rows: list[RowAccess],
        carried: Mapping[Read, int],
    ) -> None:
        self._flow, self._loop, self._speeds = flow, loop, speeds
        self._rows, self._carried, self._end = rows, carried, len(loop.body)
        self.seconds = {row: flow.local(row.row) / speeds.host_link for row in rows}
        times = (_flops(unit) / flow.devices / speeds.half for unit in loop.body)
        self.clock = [0.0, *itertools.accumulate(times)]
        # Views take no time, and are made when they are needed. So they stand for their source.
        self._source: dict[int, int] = {}
        self._uses: dict[int, list[int]] = {}
        self._made: dict[int, int] = {}
        for i, unit in enumerate(loop.body):
            if is_view(unit):
                self._source[unit.outs[0]] = self._root(unit.ins[0])
                continue
            for v in unit.ins:
                self._uses.setdefault(self._root(v), []).append(i)
            self._made.update(dict.fromkeys(unit.outs, i))
        for v in loop.results:
            self._uses.setdefault(self._root(v), []).append(len(loop.body))

    def _root(self, v: int) -> int:
        return self._source.get(v, v)

    def best(self) -> list[Start]:
        """The starts of the best plan that is found."""
        # First the rows with most time to spare: those that are used last, or made first.
        order = sorted(self._rows, key=lambda row: self._spare(self._job(row, OWN)), reverse=True)
        reads, writes = ([row for row in order if isinstance(row, kind)] for kind in (Read, Write))
        # A point for stores cuts the time that fetches have, so either side may come first.
        plans = [self._improved(rows * 2) for rows in (reads + writes, writes + reads)]
        ways, points = min(plans, key=self._cost)
        jobs = self._jobs(ways)
        found = []
        for j, at in Timetable(jobs, self.clock, points).starts.items():
            late = self.clock[at] > self.clock[jobs[j].ready]
            held = at > 0 if jobs[j].lane == STORE else late
            found.append(Start(self._rows[j], at, ways[self._rows[j]], held))
        return found

    def _spare(self, job: Job) -> float:
        return self.clock[job.due] - self.clock[job.ready]

    def _improved(self, rows: list[RowAccess]) -> _Ways:
        best = _Ways(dict.fromkeys(self._rows, DOUBLED), frozenset())
        least = self._cost(best)
        for row in rows:
            ways, points = best
            plans = [_Ways(ways | {row: way}, points) for way in (SHIFTED, OWN) if way != ways[row]]
            if isinstance(row, Write) and 0 < (made := self._job(row, OWN).ready) < self._end:
                # With a point where it is made if there is none, and without if there is one.
                plans.append(_Ways(ways | {row: OWN}, points ^ {made}))
            for plan in plans:
                if (cost := self._cost(plan)) < least:
                    best, least = plan, cost
        return best

    def _cost(self, plan: _Ways) -> float:
        """The loop's seconds. A second buffer also costs the fetch of what it displaces."""
        ways, points = plan
        doubled = [row for row in self._rows if ways[row] == DOUBLED]
        copies = sum(self._speeds.fusion(2 * self._flow.local(row.row)) for row in doubled)
        outside = sum(self.seconds[row] for row in self._rows if ways[row] != OWN)
        displaced = sum(self.seconds[row] for row in doubled)
        once = Timetable(self._jobs(ways), self.clock, points).seconds
        once += copies + len(points) * self._speeds.launch
        return self._loop.length * once + outside + displaced

    def _job(self, row: RowAccess, way: str) -> Job:
        end, seconds = self._end, self.seconds[row]
        if isinstance(row, Read):
            uses = self._uses.get(row.row, [end])
            windows = {OWN: (0, uses[0]), SHIFTED: (min(uses[-1] + 1, end), end), DOUBLED: (0, end)}
            return Job(FETCH, seconds, *windows[way])
        maker = self._made.get(self._root(row.row))
        # A row that is passed through from a read exists only once that has arrived.
        fetched = any(isinstance(r, Read) and r.row == self._root(row.row) for r in self._rows)
        made = end if fetched else 0 if maker is None else maker + 1
        windows = {OWN: (made, end), SHIFTED: (0, maker or 0), DOUBLED: (0, end)}
        return Job(STORE, seconds, *windows[way])

    def _jobs(self, ways: Mapping[RowAccess, str]) -> list[Job]:
        jobs = [self._job(row, ways[row]) for row in self._rows]
        writes = {row.out: j for j, row in enumerate(self._rows) if isinstance(row, Write)}
        for r, read in enumerate(self._rows):
            w = writes.get(self._carried.get(read, -1)) if isinstance(read, Read) else None
            if w is not None:
                # Of a stack that is updated in place, a late row is stored first, and else last.
                first, then = (r, w) if ways[self._rows[w]] == OWN else (w, r)
                jobs[then] = jobs[then]._replace(after=(*jobs[then].after, first))
        return jobs


def _flops(unit: Unit) -> int:
    if isinstance(unit, RowScan):
        return unit.length * sum(map(_flops, unit.body))
    return unit.flops if isinstance(unit, Node) else 0
