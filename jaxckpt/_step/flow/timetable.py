"""One iteration of a loop, played through: when each transfer starts, and how long it all takes.

The cores run the units in order, and each direction of the link runs its transfers in order. With
two units of 4 ms, and fetches of 3 ms that are due before the second unit and at the end:

    cores     |-- unit 0 --|-- unit 1 --|
    fetches   |-- a --|-- b --|                     8 ms: nothing waits

XLA's GPU scheduler never starts a store while a fetch is under way. If a store started between
those units, `b` would have to follow it. So stores start only at a few chosen points.

Positions are those between units: 0 is before the first.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

FETCH, STORE = 0, 1


class Job(NamedTuple):
    """A transfer.

    Attributes:
        lane: `FETCH` or `STORE`.
        ready: The first position at which it can start.
        due: The position at which the cores wait for its end.
        after: The jobs of the other lane, by number, that must have ended when it starts.
    """

    lane: int
    seconds: float
    ready: int
    due: int
    after: tuple[int, ...] = ()


class Timetable:
    """Starts each job as soon as it can, but for a fetch that would delay more urgent work.

    Args:
        jobs: The transfers.
        clock: For each position, the seconds of the units before it.
        points: The positions at which stores may start, besides the first and the last.

    Attributes:
        seconds: The iteration's time.
        starts: The position of each job, by number, in the order in which they start.
    """

    def __init__(
        self, jobs: Sequence[Job], clock: Sequence[float], points: Collection[int]
    ) -> None:
        self.seconds, self.starts = 0.0, dict[int, int]()
        self._jobs, self._clock = jobs, clock
        self._free, self._ends = [0.0, 0.0], dict[int, float]()
        order = sorted(range(len(jobs)), key=lambda j: (jobs[j].due, jobs[j].ready))
        self._waiting = [[j for j in order if jobs[j].lane == lane] for lane in (FETCH, STORE)]
        last = len(clock) - 1
        ticks = (i for i in range(1, last) if clock[i] > clock[i - 1])
        windows = (position for job in jobs for position in (job.ready, job.due))
        positions = sorted({0, last, *points, *ticks, *windows})
        for here, following in zip(positions, [*positions[1:], last], strict=True):
            if here == 0 or here in points:
                self._store(here)
            self._fetch(here, following, min((p for p in points if p > here), default=None))
            if here == last:
                self._store(here)
            due = (self._ends[j] for j, job in enumerate(jobs) if job.due == here)
            self.seconds = max([self.seconds, *due]) + clock[following] - clock[here]

    def _possible(self, j: int) -> float:
        """When all that a job comes after has ended."""
        return max((self._ends.get(first, math.inf) for first in self._jobs[j].after), default=0.0)

    def _start(self, j: int, here: int) -> None:
        job = self._jobs[j]
        # The cores start each transfer, so they wait for those that it comes after.
        self.seconds = max(self.seconds, self._possible(j))
        self._free[job.lane] = self._ends[j] = max(self.seconds, self._free[job.lane]) + job.seconds
        self.starts[j] = here
        self._waiting[job.lane].remove(j)

    def _store(self, here: int) -> None:
        for j in list(self._waiting[STORE]):
            if self._jobs[j].ready <= here and self._possible(j) < math.inf:
                self.seconds = max(self.seconds, self._free[FETCH])
                self._start(j, here)

    def _fetch(self, here: int, following: int, point: int | None) -> None:
        """Starts fetches, given the next position and the next point."""
        passed = False
        for j in list(self._waiting[FETCH]):
            job, begins = self._jobs[j], max(self.seconds, self._free[FETCH]) - self.seconds
            can = job.ready <= here and self._possible(j) <= self.seconds
            overtakes = passed and begins >= self._clock[following] - self._clock[here]
            overruns = (
                point is not None
                and job.due >= point
                and begins + job.seconds > self._clock[point] - self._clock[here]
            )
            if job.due <= here or (can and not overtakes and not overruns):
                self._start(j, here)
            elif job.due < len(self._clock) - 1:
                passed = True
