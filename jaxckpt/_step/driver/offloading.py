"""The part of a step's search that offloads values on the host.

A schedule is laid out, and its placer fills the `room` that the card has. Say that the limit is 20
GiB, and the placement that is estimated at 20 compiles to 21. The next is then asked for a room of
a little under 19. If that compiles to 18, the third gets nearly 20 again, but less than the first.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.driver.faults import log
from jaxckpt._planner.driver.fronts import Point
from jaxckpt._planner.driver.search import Search, Trial, smallest
from jaxckpt._planner.ir.choice import Choice
from jaxckpt._step.driver.variants import STREAMED, TABLES, Variants
from jaxckpt._step.flow.placement import Placement


class Offloading:
    """Proposes choices with values on the host, for a `search` to compile."""

    def __init__(self, search: Search, variants: Variants) -> None:
        self._search, self._variants, self._fronts = search, variants, search.fronts
        self._per_host = search.target.per_host

    def _options(self, room: float, mode: str, *, lean: bool) -> Iterator[tuple[Choice, Placement]]:
        """Placements in `room`, for the few schedules that are most likely to be the best."""
        fronts = self._fronts
        # Micro-batches read the weights again and again, which pays only if those are few.
        several = 2 * self._variants.gradient_bytes < room and fronts.any_batch[-1].memory < room
        for front in [fronts.offloaded, fronts.any_batch] if several else [fronts.offloaded]:
            allowed = 0.0 if lean else self._allowance(front, mode, room)
            shares = list(tuning.SMALLER_SCHEDULES)
            for _ in range(tuning.MOST_LAYOUTS):
                point = next((each for each in front if each.memory <= allowed), front[-1])
                yield (found := self._option(point, mode, room, lean=lean))
                excess = self._least_of(point, mode) - room
                if point is front[-1] or (excess <= 0 and not (shares and found[1].hosted)):
                    break
                allowed = point.memory - excess if excess > 0 else point.memory * shares.pop(0)

    def _option(
        self, point: Point, mode: str, room: float, *, lean: bool = False
    ) -> tuple[Choice, Placement]:
        ahead = not lean and self._least_of(point, mode) <= room
        found = self._variants.layout(point.schedules, mode).placer(ahead).within(room, lean=lean)
        return Choice(point.schedules, mode, found.hosted, ahead), found

    def _least_of(self, point: Point, mode: str, *, ahead: bool = True) -> int:
        return self._variants.layout(point.schedules, mode).placer(ahead).least().memory

    def _allowance(self, front: Sequence[Point], mode: str, room: float) -> float:
        """The memory of the largest point that may fit, as a layout needs less than its point."""
        point = next((each for each in front if each.memory <= room), front[-1])
        roomy = point.memory + room - self._least_of(point, mode)
        cheaper = (each for each in front if each.cost * (1 + tuning.WORTH_COMPILING) < point.cost)
        return roomy if any(each.memory <= roomy for each in cheaper) else room

    def _mode(self, limit: int) -> str:
        boundary = self._variants.boundary
        tables = (boundary.size(i) for i in boundary.arrays if boundary.types[i].ndim == 2)
        return TABLES if max(tables, default=0) >= tuning.TABLE_SHARE * limit else STREAMED

    def fastest(self, limit: int, host: float, rival: Trial | None = None) -> Trial | None:
        """As `placed`, and then with the schedules that another one's error may have hidden.

        A `rival` fits with nothing offloaded. What does not promise to beat it is not compiled, and
        after a miss that must be by a wide margin, as a large model's compiles take minutes.
        """
        mode, to_beat = self._mode(limit), math.inf
        if rival:
            placer = self._variants.layout(rival.choice.schedules, mode).placer(True)
            to_beat = placer.estimate(placer.offloaded(())).seconds
        best = self.placed(limit, host, to_beat=to_beat)
        tried = {choice.schedules for choice in self._search.trials if choice.mode == mode}
        kept = (self._fronts.built[trial.choice.schedules].cost for trial in (best, rival) if trial)
        bar = min(kept, default=math.inf)
        hopeful = [
            point
            for point in self._fronts.offloaded[-tuning.MOST_LAYOUTS :]
            if point.cost * (1 + tuning.WORTH_ANOTHER_SEARCH) < bar
            and point.schedules not in tried
            and self._least_of(point, mode, ahead=False) <= limit
        ]
        hopeful.sort(key=lambda point: self._least_of(point, mode, ahead=False))
        for point in hopeful[: tuning.MOST_FALLBACKS]:
            found = self.placed(limit, host, only=point, to_beat=to_beat)
            if found and (best is None or found.seconds < best.seconds):
                return found
        return best

    def placed(
        self,
        limit: int,
        host: float,
        *,
        lean: bool = False,
        only: Point | None = None,
        to_beat: float = math.inf,
    ) -> Trial | None:
        """The fastest program with values on the host, or with `lean`, the one with fewest.

        `to_beat` is the estimated time of a program that is known to fit.
        """
        mode = self._mode(limit)
        best, room, too_much, promised = None, float(limit), math.inf, to_beat
        estimates, tried = dict[Choice, Placement](), set[Choice]()

        def merit(found: Placement | Trial) -> float:
            return found.host if lean else found.seconds

        def choose() -> Choice | None:
            options = dict(
                [self._option(only, mode, room)] if only else self._options(room, mode, lean=lean)
            )
            estimates.update(options)
            allowed = [c for c, found in options.items() if found.host * self._per_host <= host]
            fits = [choice for choice in allowed if options[choice].memory <= room]
            if best is None and len(tried) == 1:
                # The first miss may be one schedule's own, so the others keep their first room.
                (missed,) = tried
                for other, found in estimates.items():
                    within = found.memory <= limit and found.host * self._per_host <= host
                    if within and other.schedules != missed.schedules:
                        options[other] = found
                        fits.append(other)
            if not fits:
                near = (c for c in allowed if tuning.STEP_OPTIMISM * options[c].memory <= limit)
                fits = [] if best else sorted(near, key=lambda c: options[c].memory)[:1]
            choice = min(fits, key=lambda choice: merit(options[choice]), default=None)
            worth = choice and merit(options[choice]) * (1 + tuning.WORTH_COMPILING) < promised
            return choice if worth else None

        for _ in range(tuning.MOST_TRIALS):
            if (trial := self._search.attempt(choose)) is None or trial.choice in tried:
                break
            tried.add(trial.choice)
            estimate, margin = estimates[trial.choice], tuning.MARGIN * limit
            log.info("estimated at %s and %.3g s", format_size(estimate.memory), estimate.seconds)
            if trial.fits(limit, host):
                best = trial if best is None or merit(trial) < merit(best) else best
                promised = merit(estimate)
            else:
                too_much = min(too_much, estimate.memory)
                promised = min(promised, to_beat / (1 + tuning.WORTH_ANOTHER_SEARCH))
            room = min(estimate.memory + limit - trial.memory, too_much) - margin
        return best

    def least_of_all(self) -> Trial:
        """The least with all offloaded that can be."""
        fronts, choices = self._fronts, []
        apart = self._search.target.quirks.separate_host_memory
        for point in (
            (fronts.offloaded if apart else fronts.whole_batch)[-1],
            fronts.any_batch[-1],
        ):
            placer = self._variants.layout(point.schedules, STREAMED).placer(False)
            # On a CPU, a temporary that is offloaded is only held twice.
            groups = (g for g in placer.groups if g.movable and (g.state or apart))
            choices.append(Choice(point.schedules, STREAMED, placer.estimate(set(groups)).hosted))
        return smallest(self._search.measure(choices[0]), self._search.attempt(lambda: choices[1]))

    def least(self, host: float) -> Trial | None:
        """The least of a few schedules: XLA may store more of one that recomputes more."""
        points = (*self._fronts.offloaded[-tuning.MOST_LAYOUTS :], self._fronts.any_batch[-1])
        options: list[tuple[int, Choice]] = []
        for point in points:
            with self._search.dropping():
                options += self._lean_enough(point, host)
        best = None
        for memory, choice in sorted(options, key=lambda option: option[0]):
            if best is None or memory * (1 + tuning.WORTH_ANOTHER_SEARCH) < best.memory:
                found = self._search.attempt(lambda choice=choice: choice)
                if found and found.host <= host:
                    best = smallest(found, best)
        return best

    def _lean_enough(self, point: Point, host: float) -> list[tuple[int, Choice]]:
        """A point's least placement in `host` bytes, with its estimate, if it has one."""
        placer = self._variants.layout(point.schedules, TABLES).placer(False)
        least = placer.least()
        rooms = np.geomspace(max(least.memory, 1), least.memory + least.host + 1, tuning.ROOMS)
        others = (placer.within(room, lean=True) for room in rooms[1:])
        for each in itertools.chain([least], others):
            if each.host * self._per_host <= host:
                return [(each.memory, Choice(point.schedules, TABLES, each.hosted))]
        return []
