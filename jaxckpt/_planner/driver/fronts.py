"""The Pareto fronts of some gradients, joined. They take turns in the same memory.

    (MiB, ms)    one gradient (90, 10) (30, 14)    another (60, 5) (20, 8)
    together     (90, 15)  (60, 19)  (30, 22)

At each level of memory, every gradient gets its cheapest schedule that needs no more.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.progress import say
from jaxckpt._planner.ir.choice import Schedules
from jaxckpt._planner.ir.schedule import ScanPass, Schedule
from jaxckpt._planner.solve.settings import WHOLE_BATCH, Candidate, unbeaten

# Those of each gradient.
_Candidates = list[list[Candidate]]


@dataclasses.dataclass(eq=False)
class Point:
    """A candidate for each gradient, with their estimated memory on one device, and their cost."""

    candidates: Sequence[Candidate]
    memory: int
    cost: float
    _fronts: "Fronts"

    @functools.cached_property
    def schedules(self) -> Schedules:
        pairs = zip(self._fronts.gradients, self.candidates, strict=True)
        found = tuple(gradient.on_devices(candidate.build()) for gradient, candidate in pairs)
        self._fronts.built[found] = self
        return found


class Fronts:
    """Fronts that each go from the cheapest point to the smallest, and are solved on demand.

    Attributes:
        built: The point of each set of schedules that has been asked for.
    """

    def __init__(self, gradients: Sequence[Gradient], objective: str = "time") -> None:
        self.gradients, self._objective = gradients, objective
        self.built: dict[Schedules, Point] = {}

    def _solved(self, *, microbatches: bool, offloaded: bool = False) -> _Candidates:
        say("choosing what to recompute")
        found = []
        for gradient in self.gradients:
            own = gradient.candidates(
                self._objective, microbatches=microbatches, offloaded=offloaded
            )
            if not microbatches and any(node.loop for node in gradient.graph.nodes):
                own = [candidate for candidate in own if not _is_nested(candidate.build())] or own
            found.append(own)
        return found

    def _point(self, chosen: Sequence[Candidate]) -> Point:
        memory = max((candidate.memory for candidate in chosen), default=0)
        return Point(chosen, memory, sum(candidate.cost for candidate in chosen), self)

    def _joined(self, candidates: _Candidates) -> list[Point]:
        fronts = [unbeaten(each, tuning.FRONT_TOLERANCE) for each in candidates]
        least = max((front[-1].memory for front in fronts), default=0)
        levels = {least, *(c.memory for front in fronts for c in front if c.memory > least)}
        return [
            self._point([next(c for c in front if c.memory <= level) for front in fronts])
            for level in sorted(levels, reverse=True)
        ]

    @functools.cached_property
    def _any(self) -> _Candidates:
        return self._solved(microbatches=True)

    @functools.cached_property
    def _whole(self) -> _Candidates:
        return self._solved(microbatches=False)

    @functools.cached_property
    def any_batch(self) -> list[Point]:
        """With or without micro-batches, less the points whose memory gains next to no time."""
        gain, kept = tuning.WORTH_MEMORY if self._objective == "time" else 0.0, list[Point]()
        for point in reversed(self._joined(self._any)):
            if not kept or point.cost * (1 + gain) <= kept[-1].cost:
                kept.append(point)
        return kept[::-1]

    @functools.cached_property
    def whole_batch(self) -> list[Point]:
        """Without micro-batches, so that each layer's gradient is complete when it is born."""
        return self._joined(self._whole)

    @functools.cached_property
    def offloaded(self) -> list[Point]:
        """The same, with residuals on the host."""
        return self._joined(self._solved(microbatches=False, offloaded=True))

    def cost_of_whole_batch(self, room: float) -> float:
        """The least that a point of `whole_batch` can cost, if its estimate is in `room`.

        It needs no more solving: `any_batch` has those schedules too, wherever they could win.
        """

        def cheapest(candidates: list[Candidate]) -> float:
            whole = (c for c in candidates if c.scheme.startswith(WHOLE_BATCH))
            return min((c.cost for c in whole if c.memory <= room), default=math.inf)

        return sum(map(cheapest, self._any))

    def varied(self, room: float, *, microbatches: bool) -> list[Point]:
        """The points in `room` that are worth timing, from the most promising.

        The time model errs alike within a kind of scheme, so the cheapest of each comes first,
        even if it is not on the front.
        """
        candidates = self._any if microbatches else self._whole
        fitting = [[c for c in each if c.memory <= room] for each in candidates]
        if not all(fitting):
            return []

        def cheapest(kind: str) -> Point:
            return self._point(
                [min(each, key=lambda c: (c.kind != kind, c.cost)) for each in fitting]
            )

        kinds = sorted({candidate.kind for each in fitting for candidate in each})
        leaders = sorted(map(cheapest, kinds), key=lambda point: point.cost)
        return [*leaders, *self._joined(fitting)]

    @functools.cached_property
    def last_resorts(self) -> list[Point]:
        """The smallest point of `any_batch`, and the cheapest one that is near it."""
        front = self.any_batch
        near = next(
            point for point in front if point.memory <= front[-1].memory * tuning.NEAR_LEAST
        )
        return [front[-1], near]

    @functools.cached_property
    def other_schemes(self) -> list[Point]:
        """The smallest points of other schemes, as estimates err alike only within one."""
        if len(self._any) != 1:
            return []  # The schemes of several gradients have too many combinations.
        smallest = {c.scheme: c for c in sorted(self._any[0], key=lambda c: (-c.memory, -c.cost))}
        del smallest[self.any_batch[-1].candidates[0].scheme]
        others = sorted(smallest.values(), key=lambda candidate: candidate.memory)
        return [self._point([candidate]) for candidate in others[: tuning.MOST_FALLBACKS]]


def _is_nested(schedule: Schedule) -> bool:
    """Whether a loop runs in groups of steps, which hides its rows from the rest of the step."""
    loops = (step for step in schedule.backward if isinstance(step, ScanPass))
    return any(segment.inner for loop in loops for segment in loop.segments)
