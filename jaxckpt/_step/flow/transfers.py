"""When each value that waits on the host is fetched, streamed, stored and dropped.

h = x @ w       `h` is stored after this unit, and dropped from the card
...             it is fetched here, as long before its use as the transfer takes
dw = h.T @ g    a loop that reads only its rows would stream them instead
"""

import collections
from collections.abc import Collection
from typing import NamedTuple

from jaxckpt._step.flow.ir import Flow, RowScan, UpdatePass, is_heavy
from jaxckpt._step.flow.uses import Use, Uses


class Stay(NamedTuple):
    """Bytes that are on the card from one position through another, and travel meanwhile."""

    first: int
    last: int
    size: int


class Traffic(NamedTuple):
    """Bytes that cross the link during one unit."""

    position: int
    fetched: int
    stored: int


class Transfers:
    """The transfers of a flow. Those of a value depend only on the stacks that it is filled from.

    Args:
        flow: The flow.
        uses: Its uses.
        hosted: The values that wait on the host. Inputs among them arrive there.
        ahead: Whether transfers run beside the work before their use, in more memory.

    Attributes:
        streams: By position, the values on the host that a loop uses in slices.
        fetches: By position, those that are fetched whole before the unit.
        stores: Those that are stored after it.
        drops: Those whose copy on the card is then dropped.
        deadlines: Those that must be stored, or computed, before it starts.
        stays: By value, what it holds of the card.
        moves: By value, its traffic.
    """

    def __init__(self, flow: Flow, uses: Uses, hosted: Collection[int], *, ahead: bool) -> None:
        self.flow, self.uses, self.hosted, self.ahead = flow, uses, set(hosted), ahead
        self.streams: dict[int, set[int]] = collections.defaultdict(set)
        self.fetches: dict[int, list[int]] = collections.defaultdict(list)
        self.stores: dict[int, list[int]] = collections.defaultdict(list)
        self.drops: dict[int, list[int]] = collections.defaultdict(list)
        self.deadlines: dict[int, list[int]] = collections.defaultdict(list)
        self.stays: dict[int, list[Stay]] = collections.defaultdict(list)
        self.moves: dict[int, list[Traffic]] = collections.defaultdict(list)
        self.anchors = [self._is_anchor(i) for i in range(len(flow.units))]
        self._needs = {v: list(uses.of[v]) for v in self.hosted}
        self._find_streams()
        for v in sorted(self.hosted):
            self._schedule(v, self._needs[v])
        last = max((i for i, unit in enumerate(flow.units) if is_heavy(unit)), default=-1)
        for i, unit in enumerate(flow.units[: last + 1]):
            if isinstance(unit, UpdatePass) and any(map(flow.is_large, unit.ins)):
                self.deadlines[self._later(i, 0.0)] += (
                    v for v in unit.outs if v not in self.hosted
                )

    def _find_streams(self) -> None:
        flow = self.flow
        for v, needs in self._needs.items():
            for use in needs:
                self.streams[use.position].update([v] if use.row is not None else [])
        loops = ((i, unit) for i, unit in enumerate(flow.units) if isinstance(unit, RowScan))
        for i, loop in loops:
            for write in loop.writes:
                new = write.base is None or write.fresh
                whole = write.rows.axis in flow.values[write.out].sharded
                if (
                    write.out in self.hosted
                    and not whole
                    and (new or write.base in self.streams[i])
                ):
                    self.streams[i].add(write.out)
                    row = flow.local(write.row)
                    self.stays[write.out].append(Stay(i, i, row if self.ahead else 0))
                    self.moves[write.out].append(Traffic(i, 0, row * loop.length))
                elif write.base in self.streams[i]:
                    # Its rows are replaced on the card, so it must be there.
                    self.streams[i].remove(write.base)
                    self._needs[write.base] = [
                        use._replace(row=None) if use.position == i else use
                        for use in self._needs[write.base]
                    ]

    def _schedule(self, v: int, needs: list[Use]) -> None:
        uses, born, size = self.uses, self.uses.born.get(v), self.flow.local(v)
        for position, row, traffic in needs:
            if row is not None:
                # Beside arithmetic, most rows arrive in the buffer that the loop has for them.
                if self.ahead and uses.waits_for_link[position]:
                    self.stays[v].append(Stay(position, position, row))
                self.moves[v].append(Traffic(position, traffic, 0))
        whole = born is not None and v not in self.streams[born]
        lead = uses.transfer(v) if self.ahead else 0.0
        previous = -1 if born is None else born
        for first, last in uses.stays(v, needs, born_whole=whole):
            if first == born:
                self.stores[first].append(v)
                self.deadlines[due := self._later(first, lead)].append(v)
                self.stays[v].append(Stay(first, max(last, due - 1), size))
                self.moves[v].append(Traffic(first, 0, size))
            else:
                self.fetches[start := max(self._earlier(first, lead), previous + 1)].append(v)
                self.stays[v].append(Stay(start, last, size))
                self.moves[v].append(Traffic(start, size, 0))
            self.drops[last].append(v)
            previous = last

    def _is_anchor(self, position: int) -> bool:
        """Whether a unit is a kernel of its own, which a transfer can be tied to."""
        unit = self.flow.units[position]
        large = isinstance(unit, UpdatePass) and any(
            map(self.flow.is_large, (*unit.ins, *unit.outs))
        )
        return large or is_heavy(unit)

    def _earlier(self, position: int, seconds: float) -> int:
        """The unit from which a transfer has that long, unless a loop would hold its buffer."""
        clock, found = self.uses.clock, position
        for i in reversed(range(position)):
            if clock[position] - clock[found] >= seconds or isinstance(self.flow.units[i], RowScan):
                break
            found = i if self.anchors[i] else found
        return found

    def _later(self, position: int, seconds: float) -> int:
        """The unit that waits for a transfer that starts after `position`."""
        clock, units = self.uses.clock, self.flow.units
        for i in range(position + 1, len(units)):
            due = clock[i] - clock[position + 1] >= seconds
            if isinstance(units[i], RowScan) or (due and self.anchors[i]):
                return i
        return len(units)
