"""When each large value is needed, and whether whole or a slice at a time."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Flow, RowScan, UpdatePass, operands


class Use(NamedTuple):
    """A unit's need of a value. Bytes are for one device.

    Attributes:
        position: The unit's.
        row: The bytes of one slice, or None if it needs the whole.
        traffic: The bytes that it reads in all.
    """

    position: int
    row: int | None
    traffic: int


def streamed(flow: Flow, loop: RowScan, v: int) -> tuple[int, int] | None:
    """The bytes of `v` that a loop takes at once and in all, or None if it needs the whole."""
    if v in loop.results or any(c.initial == v for c in loop.carries):
        return None
    reads = [read for read in loop.reads if read.stack == v]
    if any(read.rows.axis in flow.values[v].sharded for read in reads):
        return None
    parts = [(flow.local(read.row),) * 2 for read in reads]
    for unit in loop.body:
        if v not in operands(unit):
            continue
        if isinstance(unit, Node) and unit.op == "dynamic_slice":
            parts.append((flow.local(unit.outs[0]),) * 2)
        elif isinstance(unit, RowScan) and (inner := streamed(flow, unit, v)):
            if any(write.base == v for write in unit.writes):
                return None
            parts.append(inner)
        else:
            return None
    return max((row for row, _ in parts), default=0), loop.length * sum(all for _, all in parts)


class Uses:
    """The uses of a flow's large values.

    Args:
        flow: The flow.
        seconds: The time of each unit's arithmetic.
        speeds: The device's.

    Attributes:
        clock: The time at which each unit starts, and then the end. Passes wait for transfers.
        born: The position of the unit that computes each value.
        last: The position of the last use of every value. Outputs are used after the last unit.
        spread: The broadcasts, which XLA stores only if it is made to.
        waits_for_link: For each unit, whether fetching all that it reads outlasts its arithmetic.
    """

    def __init__(self, flow: Flow, seconds: Sequence[float], speeds: Speeds) -> None:
        self._flow, self.speeds = flow, speeds
        self.born = {v: i for i, unit in enumerate(flow.units) for v in unit.outs}
        self.last: dict[int, int] = {}
        self.of: dict[int, list[Use]] = collections.defaultdict(list)
        self.spread: set[int] = set()
        self.waits_for_link = [False] * len(flow.units)
        times = list(seconds)
        for i, unit in enumerate(flow.units):
            op = unit.op if isinstance(unit, Node) else ""
            if op in ("broadcast_in_dim", "iota") or (
                op in ops.VIEWS and unit.ins[0] in self.spread
            ):
                self.spread.update(unit.outs)
            traffic = 0
            for v in dict.fromkeys(operands(unit)):
                self.last[v] = i
                if flow.is_large(v):
                    parts = streamed(flow, unit, v) if isinstance(unit, RowScan) else None
                    self.of[v].append(Use(i, *(parts or (None, flow.local(v)))))
                    traffic += (
                        self.of[v][-1].traffic if parts or isinstance(unit, UpdatePass) else 0
                    )
            self.waits_for_link[i] = traffic / speeds.host_link > times[i]
            times[i] = max(times[i], traffic / speeds.host_link)
        self.clock = [0.0, *itertools.accumulate(times)]
        self.last.update(dict.fromkeys(flow.outputs, len(flow.units)))

    def transfer(self, v: int) -> float:
        return self._flow.local(v) / self.speeds.host_link

    def stays(self, v: int, uses: Sequence[Use], *, born_whole: bool) -> list[tuple[int, int]]:
        """The first and last position of each period when a offloaded value is on the card."""
        least = tuning.NEAR * self.clock[-1]
        near = max(least, 2 * min(self.transfer(v), least))
        found = [(self.born[v], self.born[v])] if born_whole else []
        for position in (use.position for use in uses if use.row is None):
            if found and self.clock[position] - self.clock[found[-1][1] + 1] <= near:
                found[-1] = found[-1][0], position
            else:
                found.append((position, position))
        return found
