"""When, in each iteration of a loop, its rows travel to and from the host.

XLA gives a carry one buffer wherever it can, and a transfer then waits for that buffer. Its GPU
scheduler starts no fetch sooner than the last store before it, and starts fetches in any order. So:

- A row that is first used after all fetches could have ended is fetched in its own iteration.
- Any other is fetched one iteration ahead, into a second buffer, for a copy on the card.
- A result is stored at once, if it has the time and delays no fetch that matters.
- Any other is stored at the start of the next iteration, from a second buffer if the next result
  would come before that has ended.

A loop with hardly any arithmetic, such as an update's, computes and then moves everything. A stack
that it updates in place can't be read and written at once, so half of those are read first and half
written first, which keeps both directions busy.
"""

import dataclasses
import itertools
from collections.abc import Collection

from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step import tuning
from jaxckpt._step.flow.ir import Call, Flow, Loop, Read, Unit, Write


@dataclasses.dataclass
class Pipeline:
    """A loop's transfers.

    Attributes:
        carried: For each read of a stack that is updated in place, the updated stack.
        early: The reads that are made one iteration ahead.
        last: Those of them that wait for the write to their stack. Others come before it.
        late: The writes that are made one iteration behind.
        doubled: Those of both that have a second buffer.
    """

    carried: dict[Read, int]
    early: list[Read] = dataclasses.field(default_factory=list)
    last: list[Read] = dataclasses.field(default_factory=list)
    late: list[Write] = dataclasses.field(default_factory=list)
    doubled: list[Read | Write] = dataclasses.field(default_factory=list)


def pipeline(flow: Flow, loop: Loop, hosted: Collection[int], speeds: Speeds | None) -> Pipeline:
    """The transfers of a loop. Without `speeds`, each row travels when it is needed."""
    written = {(write.base, write.rows): write.out for write in loop.writes}
    found = Pipeline(
        {r: written[r.stack, r.rows] for r in loop.reads if (r.stack, r.rows) in written}
    )
    reads = [read for read in loop.reads if read.stack in hosted]
    writes = [write for write in loop.writes if write.out in hosted]
    if speeds is None or loop.length < 2:
        return found
    takes = {each: flow.local(each.row) / speeds.host_link for each in (*reads, *writes)}
    fetching, storing = (sum(takes[each] for each in side) for side in (reads, writes))
    clock = [0.0, *itertools.accumulate(_flops(u) / flow.devices / speeds.half for u in loop.body)]
    if clock[-1] <= tuning.LIGHT_LOOP * max(fetching, storing):
        found.early = reads
        found.last = sorted((r for r in reads if r in found.carried), key=lambda r: -takes[r])[1::2]
        return found

    used, made = _times(loop, clock)
    found.early = [read for read in reads if used.get(read.row, clock[-1]) < fetching]
    found.doubled += found.early
    for write in writes:
        before = made.get(write.row, 0.0)
        delays = fetching > tuning.WORTH_HIDING * clock[-1] or storing > clock[-1] - before
        if before and delays and write.out not in found.carried.values():
            found.late.append(write)
            found.doubled += [write] * (before < storing)
    return found


def _flops(unit: Unit) -> int:
    if isinstance(unit, Loop):
        return unit.length * sum(map(_flops, unit.body))
    return unit.flops if isinstance(unit, Node) else 0


def _times(loop: Loop, clock: list[float]) -> tuple[dict[int, float], dict[int, float]]:
    """When each row is first used, and when each value is made, through any views."""
    roots, used, made = {read.row: read.row for read in loop.reads}, {}, dict[int, float]()
    for i, unit in enumerate(loop.body):
        if isinstance(unit, Call | Node) and unit.op in ops.VIEWS:
            roots.update((unit.outs[0], roots[v]) for v in unit.ins[:1] if v in roots)
            made[unit.outs[0]] = made.get(unit.ins[0], 0.0)
            continue
        for row in (roots[v] for v in unit.ins if v in roots):
            used.setdefault(row, clock[i])
        made.update(dict.fromkeys(unit.outs, clock[i + 1]))
    return used, made
