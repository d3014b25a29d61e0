"""Choosing what waits on the host.

    room for 10 GiB, of which 3 are needed with everything offloaded
    weights, 4 GiB, moved three times a step:    they come back first, and 3 GiB are left
    moments, 8 GiB, moved twice:                 they don't fit, and stay on the host

Values that share a buffer are placed together: a stack and its later versions, and an argument with
the result that replaces it. Each such group has one footprint on the card if it stays there, and
another if it is offloaded. From everything offloaded, groups come back while they fit, first those
that save most time for each byte. So nothing is offloaded that could have stayed.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.ir.graph import by_value
from jaxckpt._step.flow.ir import Flow, RowScan
from jaxckpt._step.flow.profile import Profile
from jaxckpt._step.flow.transfers import Stay, Traffic, Transfers


class Ends(NamedTuple):
    """What a step's caller decides. Inputs and outputs go by position.

    Attributes:
        feeds: For some outputs, the input that it will be in the next step.
        reuses: For some outputs, the donated input whose buffer it takes.
        pinned: The inputs, and the outputs, that must be on the host.
        fixed: The inputs that must be on the card.
        offloads: Whether anything may be on the host that is not pinned there.
    """

    feeds: Mapping[int, int]
    reuses: Mapping[int, int]
    pinned: tuple[Collection[int], Collection[int]]
    fixed: Collection[int]
    offloads: bool


@dataclasses.dataclass(eq=False)
class Group:
    """Values that are placed together.

    Attributes:
        resident: What they hold of the card if they stay on it, and else of the host.
        offloaded: What they hold of the card if they are offloaded.
        moves: Their traffic then.
        state: Whether they outlast the step.
    """

    values: list[int]
    resident: list[Stay]
    offloaded: list[Stay] = dataclasses.field(default_factory=list)
    moves: list[Traffic] = dataclasses.field(default_factory=list)
    state: bool = False
    movable: bool = False
    pinned: bool = False

    @property
    def size(self) -> int:
        return sum(stay.size for stay in self.resident)


class Placement(NamedTuple):
    """The values on the host, with estimates for one device."""

    hosted: tuple[int, ...]
    memory: int
    host: int
    seconds: float


class Placer:
    """The placements of one flow, with transfers that run `ahead` of their use or not."""

    def __init__(
        self, flow: Flow, profile: Profile, ends: Ends, speeds: Speeds, *, ahead: bool
    ) -> None:
        self._flow, self._profile, self._speeds, self._ahead = flow, profile, speeds, ahead
        self.groups = _groups(flow, profile, ends)
        movable = [group for group in self.groups if group.movable]
        values = [v for group in movable for v in group.values]
        transfers = Transfers(flow, profile.uses, values, ahead=ahead)
        for group in movable:
            group.offloaded = [stay for v in group.values for stay in transfers.stays[v]]
            group.moves = [move for v in group.values for move in transfers.moves[v]]
        self._periods = _periods(flow, profile.uses.clock)
        self._work = np.bincount(self._periods, profile.seconds, 1)
        self._movable = movable

    def _lanes(self, offloaded: Iterable[Group]) -> np.ndarray:
        """For each period, the seconds of its arithmetic, of its fetches and of its stores."""
        lanes = np.zeros((3, len(self._work)))
        for position, fetched, stored in (move for group in offloaded for move in group.moves):
            lanes[1, self._periods[position]] += fetched / self._speeds.host_link
            lanes[2, self._periods[position]] += stored / self._speeds.host_link
        lanes[0] = self._work
        return lanes

    def timeline(self, offloaded: Collection[Group]) -> np.ndarray:
        """The bytes on the card during each unit, and at the end."""
        stays = (s for g in self.groups for s in (g.offloaded if g in offloaded else g.resident))
        return self._profile.scratch + self._added(stays)

    def _added(self, stays: Iterable[Stay]) -> np.ndarray:
        change = np.zeros(len(self._flow.units) + 2, np.int64)
        for first, last, size in stays:
            change[first] += size
            change[last + 1] -= size
        return change.cumsum()[:-1]

    def offloaded(self, hosted: Collection[int]) -> set[Group]:
        """The groups that some values stand for."""
        hosted = set(hosted)
        return {g for g in self._movable if g.pinned or not hosted.isdisjoint(g.values)}

    def estimate(self, offloaded: Collection[Group]) -> Placement:
        ordered = [group for group in self._movable if group in offloaded]
        lanes = self._lanes(ordered)
        return Placement(
            tuple(sorted(v for group in ordered for v in group.values)),
            int(self.timeline(offloaded).max()),
            int(self._added(stay for group in ordered for stay in group.resident).max()),
            float((lanes.max(0) if self._ahead else lanes.sum(0)).sum()),
        )

    def everything(self) -> Placement:
        """All that can be offloaded."""
        return self.estimate(set(self._movable))

    def least(self) -> Placement:
        """The least memory, with no more offloaded than that takes."""
        return self.within(self.everything().memory)

    def within(self, room: float, *, lean: bool = False) -> Placement:
        """The fastest placement in `room` bytes, or with `lean`, the one that offloads least.

        If there is none, it is one that needs more.
        """
        offloaded = set(self._movable)
        timeline, lanes = self.timeline(offloaded), self._lanes(self._movable)
        # A transfer counts in full on its period's busiest lane, and half if it only outlasts the
        # arithmetic.
        weights = np.where(lanes == lanes.max(0), 1, 0.5)
        exposed = np.where(lanes > lanes[0], weights, 0) + tuning.HIDDEN_WEIGHT

        def merit(group: Group) -> float:
            if lean:
                return group.size
            costs = (exposed[1:, self._periods[move.position]] @ move[1:] for move in group.moves)
            return sum(costs) / max(group.size, 1)

        for group in sorted(self._movable, key=merit, reverse=True):
            changed = timeline + self._added(group.resident) - self._added(group.offloaded)
            if not group.pinned and changed.max() <= max(room, timeline.max()):
                timeline = changed
                offloaded.remove(group)
        return self.estimate(offloaded)


def _periods(flow: Flow, clock: Sequence[float]) -> np.ndarray:
    """For each unit, the number of its period: a loop, or a short while between two loops.

    Transfers overlap the work of their own period.
    """
    loops = [isinstance(unit, RowScan) for unit in flow.units]
    periods, period, start = np.zeros(len(loops), int), 0, 0
    for i in range(1, len(loops)):
        if loops[i] or loops[i - 1] or clock[i] - clock[start] > tuning.NEAR * clock[-1]:
            period, start = period + 1, i
        periods[i] = period
    return periods


def _sharing_buffers(flow: Flow, profile: Profile, ends: Ends) -> list[list[int]]:
    """Every value that takes memory, in one list with those that share its buffer."""
    links: list[Sequence[int]] = [
        (flow.outputs[o], flow.inputs[i]) for o, i in (*ends.feeds.items(), *ends.reuses.items())
    ]
    writes = [w for unit in flow.units if isinstance(unit, RowScan) for w in unit.writes]
    stacks = {write.out for write in writes}
    links += ((w.out, w.base) for w in writes if w.base in stacks or w.base in flow.inputs)
    stored = (life.value for life in profile.lives)
    sets = {v: [v] for v in (*flow.inputs, *flow.outputs, *stored, *stacks, *profile.waiting)}
    for a, b in links:
        if sets[a] is not sets[b]:
            sets[a] += sets[b]
            sets.update(dict.fromkeys(sets[b], sets[a]))
    return list({id(values): values for values in sets.values()}.values())


def _groups(flow: Flow, profile: Profile, ends: Ends) -> list[Group]:
    """Every value that takes memory, in its group."""
    lives = by_value((life, [life.value]) for life in profile.lives)
    end, held, stuck = len(flow.units), collections.Counter[int](), set[int]()
    held.update(flow.inputs)
    held.update(v for o, v in enumerate(flow.outputs) if o not in ends.reuses)
    stuck.update(flow.inputs[i] for i in ends.fixed)
    stuck.update(v for o, v in enumerate(flow.outputs) if o not in (*ends.feeds, *ends.pinned[1]))
    pinned = {flow.inputs[i] for i in ends.pinned[0]} | {flow.outputs[o] for o in ends.pinned[1]}
    groups = []
    for values in _sharing_buffers(flow, profile, ends):
        if state := any(held[v] for v in values):
            resident = [Stay(0, end, held[v] * flow.local(v)) for v in values]
        else:
            own = [life for v in values for life in lives[v]]
            resident = [Stay(life.born, life.dies, flow.local(life.value)) for life in own]
            if len(values) > 1 and own:
                first, last = min(life.born for life in own), max(life.dies for life in own)
                resident = [Stay(first, last, flow.local(values[0]))]
        waits = state or not profile.waiting.isdisjoint(values)
        movable = waits and stuck.isdisjoint(values) and all(map(flow.is_large, values))
        forced = not pinned.isdisjoint(values)
        movable &= forced or ends.offloads
        groups.append(Group(values, resident, state=state, movable=movable, pinned=forced))
    return groups
