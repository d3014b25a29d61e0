"""When, in each iteration of a loop, its rows travel to and from the host.

XLA gives a carry one buffer wherever it can, and then a transfer waits for that buffer. So a row is
hidden behind arithmetic without a second buffer only if there is time on one side of its uses:

- A row that is first used late is fetched earlier in the same iteration.
- One that is last used early is replaced by the next iteration's.
- Any other is double-buffered, for the price of a copy on the card.
- A result that comes early is stored at once, and one that comes late in the next iteration.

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
        doubled: Those of them that have a second buffer.
        last: Those of them that wait for the write to their stack. Others come before it.
        late: The writes that are made one iteration behind.
        free: For some reads and writes, the share of an iteration before they can start.
    """

    carried: dict[Read, int]
    early: list[Read] = dataclasses.field(default_factory=list)
    doubled: list[Read] = dataclasses.field(default_factory=list)
    last: list[Read] = dataclasses.field(default_factory=list)
    late: list[Write] = dataclasses.field(default_factory=list)
    free: dict[Read | Write, float] = dataclasses.field(default_factory=dict)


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
        found.last = sorted((r for r in reads if r in found.carried), key=lambda r: -takes[r])[::2]
        return found

    used, made = _times(loop, clock)
    queue, waiting = 0.0, []
    for read in sorted(reads, key=lambda read: used[read.row][0]):
        if queue + takes[read] <= used[read.row][0]:
            queue += takes[read]
        else:
            waiting.append(read)
    queue = 0.0
    for read in sorted(waiting, key=lambda read: -used[read.row][1]):
        if read not in found.carried and queue + takes[read] <= clock[-1] - used[read.row][1]:
            queue += takes[read]
            found.free[read] = used[read.row][1] / clock[-1]
        else:
            found.doubled.append(read)
        found.early.append(read)
    queue = 0.0
    for write in sorted(writes, key=lambda write: -made.get(write.row, 0.0)):
        before, in_place = made.get(write.row, 0.0), write.out in found.carried.values()
        if in_place or queue + takes[write] <= clock[-1] - before or before < clock[-1] / 2:
            queue += takes[write]
            found.free[write] = before / clock[-1]
        else:
            found.late.append(write)
    return found


def _flops(unit: Unit) -> int:
    if isinstance(unit, Loop):
        return unit.length * sum(map(_flops, unit.body))
    return unit.flops if isinstance(unit, Node) else 0


def _times(
    loop: Loop, clock: list[float]
) -> tuple[dict[int, tuple[float, float]], dict[int, float]]:
    """When each row is first and last used, and when each value is made, through any views."""
    roots, made = {read.row: read.row for read in loop.reads}, dict[int, float]()
    used = dict.fromkeys(roots, (clock[-1], 0.0))
    for i, unit in enumerate(loop.body):
        if isinstance(unit, Call | Node) and unit.op in ops.VIEWS:
            roots.update((unit.outs[0], roots[v]) for v in unit.ins[:1] if v in roots)
            made[unit.outs[0]] = made.get(unit.ins[0], 0.0)
            continue
        for row in (roots[v] for v in unit.ins if v in roots):
            used[row] = min(used[row][0], clock[i]), clock[i + 1]
        made.update(dict.fromkeys(unit.outs, clock[i + 1]))
    return used, made
