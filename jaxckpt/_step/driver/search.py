"""Choosing a program for a whole step, with the compiler as the judge.

There are three schemes, each along the Pareto front of the step's parts: the step as it is written;
the same with the update inside the backward pass; and that with values on the host. Each compile
corrects the estimate that chooses the next, and the fastest program that fits is taken.

The least memory, and the least host memory, come from programs that do not depend on the limit
that they are reported for. So a budget of exactly that much is kept.
"""

import bisect
import contextlib
import functools
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning as planner_tuning
from jaxckpt._planner.devices.trials import Compiled
from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._step import tuning
from jaxckpt._step.driver.fronts import Fronts, Point
from jaxckpt._step.driver.variants import (
    AS_WRITTEN,
    ORDERED,
    PLAIN,
    STREAMED,
    TABLES,
    Choice,
    Variants,
)
from jaxckpt._step.flow.placement import Placement

log = logging.getLogger("jaxckpt.planner")
# What JAX raises for a program that it can't trace, lower or compile.
_FAULTS = (ScheduleError, TypeError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError)
# A host has at most this many of the cards that can be named.
_CARDS_PER_HOST = 8


class Trial(NamedTuple):
    """A choice with the compiler's figures: `memory` on each device, and `host` on each host."""

    choice: Choice
    memory: int
    host: int
    compiled: Compiled

    @property
    def seconds(self) -> float:
        return self.compiled.seconds


class Search:
    """Finds programs for one step. Nothing is compiled twice.

    Args:
        variants: The step's programs.
        always: Whether to park all that can be, even if less would do.
        other: Another search of the same step, which has compiled the plain one.
    """

    def __init__(self, variants: Variants, always: bool, other: "Search | None" = None) -> None:
        self.variants, boundary = variants, variants.boundary
        target = boundary.target
        self._always, self._apart = always, target.quirks.separate_host_memory
        self._parks = variants.parks or any(boundary.pinned)
        self.has_failed = False
        self._fronts = Fronts(variants)
        self._trials: dict[Choice, Trial | None] = {PLAIN: other.baseline} if other else {}
        self._bar: tqdm | None = None
        own = [d.process_index for d in target.hardware]
        crowded = max(map(own.count, set(own)))
        self.per_host = min(len(own), _CARDS_PER_HOST) if target.chip else crowded
        inputs, outputs = boundary.pinned if self._apart else ((), ())
        self._held = boundary.ends(
            set(boundary.arrays).difference(inputs),
            set(range(len(boundary.out_shardings))).difference(outputs),
        )

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        """Shows each compile on stderr, once planning has taken a while."""
        layout, delay = "jaxckpt: {desc} [{elapsed}]", planner_tuning.PATIENCE
        with tqdm(
            delay=delay, bar_format=layout, file=sys.stderr, leave=False, mininterval=0
        ) as bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def measure(self, choice: Choice) -> Trial:
        """Compiles a choice."""
        if found := self._trials.get(choice):
            return found
        if self._bar is not None:
            self._bar.set_description_str(f"compiling plan {len(self._trials) + 1}", refresh=False)
            self._bar.update()
        boundary, program = self.variants.boundary, self.variants.program(choice)
        traced = boundary.trace(program.jitted(boundary), program.hosted)
        types = [boundary.types[i] for i in boundary.arrays if i not in program.hosted]
        compiled = boundary.target.measure(traced.lower(), traced.jaxpr.jaxpr, types)
        # A CPU's compiler reports no host bytes.
        state = boundary.ends(program.hosted, boundary.hosted_outputs(program.hosted))
        host = self.per_host * (compiled.host or state)
        self._trials[choice] = found = Trial(choice, compiled.total, host, compiled)
        sizes = format_size(found.memory), format_size(host)
        log.info("%s: %s, %s on the host, and %.3g s", choice.mode, *sizes, found.seconds)
        return found

    @functools.cached_property
    def baseline(self) -> Trial:
        """The step as the user wrote it."""
        return self.measure(PLAIN)

    def _trial(self, choose: Callable[[], Choice | None]) -> Trial | None:
        choice = None
        try:
            choice = choose()
            dropped = choice is None or (choice in self._trials and not self._trials[choice])
            return None if dropped or choice is None else self.measure(choice)
        except _FAULTS as error:
            # The plain step compiles, so the fault is in this rewrite of it, and others remain.
            log.warning("A plan was dropped: %s", error, exc_info=log.isEnabledFor(logging.INFO))
            self.has_failed = True
            self._trials.update({choice: None} if choice else {})
            return None

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        """The fastest program in `limit` bytes of each device, and `host` bytes of each host."""

        def fitting(trials: Iterable[Trial | None]) -> Trial | None:
            kept = (t for t in trials if t and t.memory <= limit and t.host <= host)
            return min(kept, key=lambda trial: trial.seconds, default=None)

        if self._always:
            return fitting([self._all_parked(limit)]) or fitting([self.least()])
        if fitting([self.baseline]):
            return self.baseline
        found: list[Trial | None] = []
        if self._held <= limit:
            found.append(self._descend(self._fronts.any_batch, AS_WRITTEN, limit))
        if self._may_gain(fitting(found)) and self._fronts.updates_early(limit - self._held):
            found.append(self._descend(self._fronts.whole_batch, ORDERED, limit))
        if self._parks and self._may_gain(fitting(found)):
            found.append(self._fastest_placed(limit, host))
        return (
            fitting(found)
            or fitting([self.leanest(limit)] if host < math.inf else [])
            or fitting([self.least(host)])
        )

    def _may_gain(self, found: Trial | None) -> bool:
        """Whether a program with more room for its parts could be faster."""
        if found is None:
            return True
        cheapest = self._fronts.any_batch[0].cost
        return self._fronts.cost(found.choice.schedules) > cheapest * (1 + tuning.WORTH_COMPILING)

    def _choice(self, point: Point, mode: str) -> Choice:
        if mode in (AS_WRITTEN, ORDERED):
            return Choice(point.schedules, mode)
        hosted = self.variants.layout(point.schedules, mode).placer(True).everything().hosted
        return Choice(point.schedules, mode, hosted, ahead=True)

    def _descend(self, front: Sequence[Point], mode: str, limit: int) -> Trial | None:
        """The cheapest point of a front that fits, with nothing parked or everything."""
        apart = mode not in (AS_WRITTEN, ORDERED) and self._apart
        floor = 0 if apart else self._held
        offset = floor + (self._fronts.gradients if mode == AS_WRITTEN else 0)
        if floor + tuning.OPTIMISM * (offset - floor + front[-1].memory) > limit:
            return None
        best, low, high, slope, aim = None, 0, len(front), 1.0, float(limit)
        for _ in range(tuning.MOST_TRIALS):
            fits = (i for i in range(low, high) if offset + slope * front[i].memory <= aim)
            index = next(fits, high - 1 if best is None and low < high else None)
            if index is None:
                break
            point = front[index]
            trial = self._trial(functools.partial(self._choice, point, mode))
            if trial and trial.memory <= limit:
                best = trial if best is None or trial.seconds < best.seconds else best
                dear = point.cost / (1 + tuning.WORTH_COMPILING)
                high = bisect.bisect_left([each.cost for each in front], dear)
            else:
                low, aim = index + 1, aim - tuning.MARGIN * (limit - floor)
            if trial:
                slope = float(np.clip((trial.memory - offset) / max(point.memory, 1), 0.5, 2))
                offset = trial.memory - slope * point.memory
        return best

    def _all_parked(self, limit: int) -> Trial | None:
        fronts = self._fronts
        first = fronts.offloaded if self._apart else fronts.whole_batch
        return self._descend(first, TABLES, limit) or self._descend(fronts.any_batch, TABLES, limit)

    def _options(self, room: float, mode: str, *, lean: bool) -> Iterator[tuple[Choice, Placement]]:
        """Placements in `room`, for the few schedules that are most likely to be the best."""
        fronts = self._fronts
        # Micro-batches read the weights again and again, which pays only if those are few.
        several = 2 * fronts.gradients < room and fronts.any_batch[-1].memory < room
        for front in [fronts.offloaded, fronts.any_batch][: 1 + several]:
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
        found = self.variants.layout(point.schedules, mode).placer(ahead).within(room, lean=lean)
        return Choice(point.schedules, mode, found.hosted, ahead), found

    def _least_of(self, point: Point, mode: str, *, ahead: bool = True) -> int:
        return self.variants.layout(point.schedules, mode).placer(ahead).least().memory

    def _allowance(self, front: Sequence[Point], mode: str, room: float) -> float:
        """The memory of the largest point that may fit, as a layout needs less than its point."""
        point = next((each for each in front if each.memory <= room), front[-1])
        roomy = point.memory + room - self._least_of(point, mode)
        cheaper = (each for each in front if each.cost * (1 + tuning.WORTH_COMPILING) < point.cost)
        return roomy if any(each.memory <= roomy for each in cheaper) else room

    def _mode(self, limit: int) -> str:
        return TABLES if self._fronts.table >= tuning.TABLE_SHARE * limit else STREAMED

    def _fastest_placed(self, limit: int, host: float) -> Trial | None:
        """As `_placed`, and then with the schedules that another one's error may have hidden."""
        best, mode = self._placed(limit, host), self._mode(limit)
        tried = {choice.schedules for choice in self._trials if choice.mode == mode}
        bar = self._fronts.cost(best.choice.schedules) if best else math.inf
        hopeful = [
            point
            for point in self._fronts.offloaded[-tuning.MOST_LAYOUTS :]
            if point.cost * (1 + tuning.WORTH_ANOTHER_SEARCH) < bar
            and point.schedules not in tried
            and self._least_of(point, mode, ahead=False) <= limit
        ]
        hopeful.sort(key=lambda point: self._least_of(point, mode, ahead=False))
        for point in hopeful[: planner_tuning.MOST_FALLBACKS]:
            found = self._placed(limit, host, only=point)
            if found and (best is None or found.seconds < best.seconds):
                return found
        return best

    def _placed(
        self, limit: int, host: float, *, lean: bool = False, only: Point | None = None
    ) -> Trial | None:
        """The fastest program with values on the host, or with `lean`, the one with fewest."""
        mode = self._mode(limit)
        best, room, too_much, promised = None, float(limit), math.inf, math.inf
        estimates, tried = dict[Choice, Placement](), set[Choice]()

        def merit(found: Placement | Trial) -> float:
            return found.host if lean else found.seconds

        def choose() -> Choice | None:
            options = dict(
                [self._option(only, mode, room)] if only else self._options(room, mode, lean=lean)
            )
            estimates.update(options)
            allowed = [c for c, found in options.items() if found.host * self.per_host <= host]
            fits = [choice for choice in allowed if options[choice].memory <= room]
            if not fits:
                near = (c for c in allowed if tuning.OPTIMISM * options[c].memory <= limit)
                fits = [] if best else sorted(near, key=lambda c: options[c].memory)[:1]
            choice = min(fits, key=lambda choice: merit(options[choice]), default=None)
            worth = choice and merit(options[choice]) * (1 + tuning.WORTH_COMPILING) < promised
            return choice if worth else None

        for _ in range(tuning.MOST_TRIALS):
            if (trial := self._trial(choose)) is None or trial.choice in tried:
                break
            tried.add(trial.choice)
            estimate, margin = estimates[trial.choice], tuning.MARGIN * limit
            log.info("estimated at %s and %.3g s", format_size(estimate.memory), estimate.seconds)
            if trial.memory <= limit and trial.host <= host:
                best = trial if best is None or merit(trial) < merit(best) else best
                promised = merit(estimate)
            else:
                too_much = min(too_much, estimate.memory)
            room = min(estimate.memory + limit - trial.memory, too_much) - margin
        return best

    def leanest(self, limit: int) -> Trial | None:
        """The program in `limit` bytes that needs least of the host, or None if none fits."""
        if self._always:
            return self.within(limit)
        found = [self._least_resident() if self._held <= limit else None]
        if self._parks and not (found[0] and found[0].memory <= limit):
            found += [self._placed(limit, math.inf, lean=True), self.within(limit)]
        kept = (trial for trial in found if trial and trial.memory <= limit)
        return min(kept, key=lambda trial: (trial.host, trial.seconds), default=None)

    def _least_resident(self) -> Trial:
        fronts = self._fronts
        points = [(point, AS_WRITTEN) for point in fronts.smallest]
        points += [(fronts.whole_batch[-1], ORDERED)] if fronts.updates_early(math.inf) else []
        best = self.baseline
        for point, mode in points:
            if self._held + tuning.OPTIMISM * point.memory < best.memory:
                best = _smallest(best, self._trial(functools.partial(self._choice, point, mode)))
        return best

    def least(self, host: float = math.inf) -> Trial:
        """The program that needs least of the card, in `host` bytes of each host if any can."""
        if self._always:
            return self._least_of_all_parked()
        found = self._least_parked(host) if self._parks else None
        if found and found.memory <= self._held:
            return found
        return _smallest(self._least_resident(), found)

    def _least_of_all_parked(self) -> Trial:
        fronts, choices = self._fronts, []
        for point in (
            (fronts.offloaded if self._apart else fronts.whole_batch)[-1],
            fronts.any_batch[-1],
        ):
            placer = self.variants.layout(point.schedules, STREAMED).placer(False)
            # On a CPU, a temporary that is parked is only held twice.
            groups = (g for g in placer.groups if g.movable and (g.state or self._apart))
            choices.append(Choice(point.schedules, STREAMED, placer.estimate(set(groups)).hosted))
        return _smallest(self.measure(choices[0]), self._trial(lambda: choices[1]))

    def _least_parked(self, host: float) -> Trial | None:
        """The least of a few schedules: XLA may store more of one that recomputes more."""
        points = (*self._fronts.offloaded[-tuning.MOST_LAYOUTS :], self._fronts.any_batch[-1])
        options: list[tuple[int, Choice]] = []
        # A point that can't be laid out is dropped like one that can't be compiled.
        for point in points:
            self._trial(lambda point=point: options.extend(self._lean_enough(point, host)))
        best = None
        for memory, choice in sorted(options, key=lambda option: option[0]):
            if best is None or memory * (1 + tuning.WORTH_ANOTHER_SEARCH) < best.memory:
                found = self._trial(lambda choice=choice: choice)
                if found and found.host <= host:
                    best = _smallest(found, best)
        return best

    def _lean_enough(self, point: Point, host: float) -> list[tuple[int, Choice]]:
        """A point's least placement in `host` bytes, with its estimate, if it has one."""
        placer = self.variants.layout(point.schedules, TABLES).placer(False)
        least = placer.least()
        rooms = np.geomspace(max(least.memory, 1), least.memory + least.host + 1, tuning.ROOMS)
        others = (placer.within(room, lean=True) for room in rooms[1:])
        for each in itertools.chain([least], others):
            if each.host * self.per_host <= host:
                return [(each.memory, Choice(point.schedules, TABLES, each.hosted))]
        return []


def _smallest(first: Trial, other: Trial | None) -> Trial:
    return other if other and other.memory < first.memory else first
