"""Choosing a program for a whole step, with the compiler as the judge.

There are three schemes, each along the Pareto front of the step's parts: the step as it is written;
the same with the update inside the backward pass; and that with values on the host. Each compile
corrects the estimate that chooses the next, and the fastest program that fits is taken.

The least memory, and the least host memory, come from programs that do not depend on the limit
that they are reported for. So a budget of exactly that much is kept.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._base.sizes import format_size, nbytes
from jaxckpt._planner import tuning as planner_tuning
from jaxckpt._planner.devices.placement import compile_only
from jaxckpt._planner.driver.faults import log
from jaxckpt._planner.driver.judging import Search, Trial
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.identity import fingerprint_of
from jaxckpt._step import tuning
from jaxckpt._step.driver.constants import closed_over_bytes, embedded_bytes
from jaxckpt._step.driver.fronts import Fronts, Point
from jaxckpt._step.driver.variants import ORDERED, STREAMED, TABLES, Program, Variants
from jaxckpt._step.flow.placement import Placement

# The variant in which attention is fused, and gradients are reduced once over the devices.
REWRITTEN = "rewritten"


class Built(NamedTuple):
    """A choice as a program, as a jitted function, and traced and lowered from that."""

    program: Program
    jitted: Any
    jaxpr: Any
    lowered: Any


class StepSearch(Search):
    """Finds programs for one step.

    Args:
        variants: The step's programs.
        always: Whether to park all that can be, even if less would do.
        original: The search of the step without rewrites, if `variants` has them.

    Attributes:
        runs: Whether the devices are attached, so that a program can be compiled to run.
        fronts: The schedules that it chooses from.
    """

    def __init__(self, variants: Variants, always: bool, original: Search | None = None) -> None:
        self.variants, boundary = variants, variants.boundary
        target = boundary.target
        super().__init__(target, REWRITTEN if original else "", original)
        self.runs, self.per_host = not compile_only(target.hardware[0]), target.per_host
        self._always, self._apart = always, target.quirks.separate_host_memory
        self._parks = variants.parks or any(boundary.pinned)
        self.fronts = Fronts(variants)
        self._built: dict[Choice, Built] = {}
        self._embedded = embedded_bytes(boundary.closed)
        inputs, outputs = boundary.pinned if self._apart else ((), ())
        self._held = closed_over_bytes(boundary.closed) + boundary.ends(
            set(boundary.arrays).difference(inputs),
            set(range(len(boundary.out_shardings))).difference(outputs),
        )

    def fingerprint(self) -> str:
        return digest([fingerprint_of(part.program.graph) for part in self.variants.parts.found])

    def built(self, choice: Choice) -> Built:
        """A choice, lowered. What is compiled from that serves its jitted function too."""
        if choice not in self._built:
            boundary, program = self.variants.boundary, self.variants.program(choice)
            traced = boundary.trace(jitted := program.jitted(boundary), program.hosted)
            self._built[choice] = Built(program, jitted, traced.jaxpr.jaxpr, traced.lower())
        return self._built[choice]

    def release(self) -> None:
        """Frees the programs that were tried."""
        self._built.clear()
        self.trials.clear()

    def _compile(self, choice: Choice, run_in: int | None) -> Trial:
        boundary, (program, _, jaxpr, lowered) = self.variants.boundary, self.built(choice)
        types = [boundary.types[i] for i in boundary.arrays if i not in program.hosted]
        room = None if run_in is None else run_in - self._embedded
        compiled = self.target.measure(lowered, jaxpr, types, to_run=room is not None, limit=room)
        # A CPU's compiler reports no host bytes.
        state = boundary.ends(program.hosted, boundary.hosted_outputs(program.hosted))
        host = self.per_host * (compiled.host or state)
        return Trial(choice, compiled.total + self._embedded, host, compiled)

    def adopt(self, choice: Choice, limit: int) -> Trial:
        return self.measure(choice, run_in=limit if self.runs else None)

    def early(self, limit: int) -> int | None:
        """The `run_in` of a choice that is likely to win.

        On a CPU a trial takes half as long as a real compile, so it pays to start with that.
        """
        return limit if self.runs and self.target.quirks.assigns_buffers_before_llvm else None

    def expect_to_fit(self, limit: int) -> None:
        """Compiles the plain step as it will run, with no trial, if it is sure to fit."""
        # With several processes that compile is shared, and one with a cached plan isn't here.
        if not self.runs or self._always or jax.process_count() > 1:
            return
        if self._held + _all_results(self.variants.boundary.closed.jaxpr) <= limit:
            self.measure(PLAIN, run_in=limit)

    def rivals(self, best: Choice, hosted: Collection[int], limit: int) -> Iterator[Choice]:
        """Other choices that may fit and be as fast as the `best`, whose inputs are `hosted`."""
        if best.mode in (AS_WRITTEN, ORDERED):
            gradients = self.fronts.gradients if best.mode == AS_WRITTEN else 0
            room = (limit - self._held - gradients) / planner_tuning.OPTIMISM
            points = self.fronts.varied(room, microbatches=best.mode == AS_WRITTEN)
            choices = (best._replace(schedules=point.schedules) for point in points)
        else:
            points = (point for point in self.fronts.offloaded if point.memory <= limit)
            choices = (self._with_state_of(best, hosted, point, limit) for point in points)
        seen = {best.schedules}
        for choice in choices:
            if choice.schedules not in seen:
                seen.add(choice.schedules)
                yield choice

    def _with_state_of(
        self, best: Choice, hosted: Collection[int], point: Point, room: int
    ) -> Choice:
        """A point's choice that has the same inputs on the host as the `best`."""
        layout = self.variants.layout(point.schedules, best.mode)
        placer = layout.placer(best.ahead)
        state = {v for group in placer.groups if group.state for v in group.values}
        values = {*placer.within(room).hosted} - state | {layout.flow.inputs[i] for i in hosted}
        return best._replace(schedules=point.schedules, hosted=tuple(sorted(values)))

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        def fitting(trials: Iterable[Trial | None]) -> Trial | None:
            kept = (t for t in trials if t and t.fits(limit, host))
            return min(kept, key=lambda trial: trial.seconds, default=None)

        if self._always:
            return fitting([self._all_parked(limit)]) or fitting([self.least()])
        if fitting([self.baseline]):
            return self.baseline
        found: list[Trial | None] = []
        with self.dropping():
            if self._held <= limit:
                found.append(self._descend(self.fronts.any_batch, AS_WRITTEN, limit))
        with self.dropping():
            if self._may_gain(fitting(found)) and self.fronts.updates_early(limit - self._held):
                found.append(self._descend(self.fronts.whole_batch, ORDERED, limit))
        with self.dropping():
            if self._held <= limit and not fitting(found) and self.fronts.slices_update:
                found.append(self._descend(self.fronts.any_batch, ORDERED, limit))
        with self.dropping():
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
        cheapest = self.fronts.any_batch[0].cost
        return self.fronts.cost(found.choice.schedules) > cheapest * (1 + tuning.WORTH_COMPILING)

    def _choice(self, point: Point, mode: str) -> Choice:
        if mode in (AS_WRITTEN, ORDERED):
            return Choice(point.schedules, mode)
        hosted = self.variants.layout(point.schedules, mode).placer(True).everything().hosted
        return Choice(point.schedules, mode, hosted, ahead=True)

    def _descend(self, front: Sequence[Point], mode: str, limit: int) -> Trial | None:
        """The cheapest point of a front that fits, with nothing parked or everything."""
        apart = mode not in (AS_WRITTEN, ORDERED) and self._apart
        floor = 0 if apart else self._held
        offset = floor + (self.fronts.gradients if mode == AS_WRITTEN else 0)
        if floor + tuning.OPTIMISM * (offset - floor + front[-1].memory) > limit:
            return None
        run_in = self.early(limit)
        best, low, high, slope, aim = None, 0, len(front), 1.0, float(limit)
        for _ in range(tuning.MOST_TRIALS):
            fits = (i for i in range(low, high) if offset + slope * front[i].memory <= aim)
            index = next(fits, high - 1 if best is None and low < high else None)
            if index is None:
                break
            point = front[index]
            trial = self.attempt(functools.partial(self._choice, point, mode), run_in=run_in)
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
        fronts = self.fronts
        first = fronts.offloaded if self._apart else fronts.whole_batch
        return self._descend(first, TABLES, limit) or self._descend(fronts.any_batch, TABLES, limit)

    def _options(self, room: float, mode: str, *, lean: bool) -> Iterator[tuple[Choice, Placement]]:
        """Placements in `room`, for the few schedules that are most likely to be the best."""
        fronts = self.fronts
        # Micro-batches read the weights again and again, which pays only if those are few.
        several = 2 * fronts.gradients < room and fronts.any_batch[-1].memory < room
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
        return TABLES if self.fronts.table >= tuning.TABLE_SHARE * limit else STREAMED

    def _fastest_placed(self, limit: int, host: float) -> Trial | None:
        """As `_placed`, and then with the schedules that another one's error may have hidden."""
        best, mode = self._placed(limit, host), self._mode(limit)
        tried = {choice.schedules for choice in self.trials if choice.mode == mode}
        bar = self.fronts.cost(best.choice.schedules) if best else math.inf
        hopeful = [
            point
            for point in self.fronts.offloaded[-tuning.MOST_LAYOUTS :]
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
            if (trial := self.attempt(choose)) is None or trial.choice in tried:
                break
            tried.add(trial.choice)
            estimate, margin = estimates[trial.choice], tuning.MARGIN * limit
            log.info("estimated at %s and %.3g s", format_size(estimate.memory), estimate.seconds)
            if trial.fits(limit, host):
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
        fronts = self.fronts
        points = [(point, AS_WRITTEN) for point in fronts.smallest]
        with self.dropping():
            if fronts.updates_early(math.inf):
                points.append((fronts.whole_batch[-1], ORDERED))
            if fronts.slices_update:
                points.append((fronts.any_batch[-1], ORDERED))
        best = self.baseline
        for point, mode in points:
            if self._held + tuning.OPTIMISM * point.memory < best.memory:
                best = _smallest(best, self.attempt(functools.partial(self._choice, point, mode)))
        return best

    def least(self, host: float = math.inf) -> Trial:
        if self._always:
            return self._least_of_all_parked()
        found = self._least_parked(host) if self._parks else None
        if found and found.memory <= self._held:
            return found
        return _smallest(self._least_resident(), found)

    def _least_of_all_parked(self) -> Trial:
        fronts, choices = self.fronts, []
        for point in (
            (fronts.offloaded if self._apart else fronts.whole_batch)[-1],
            fronts.any_batch[-1],
        ):
            placer = self.variants.layout(point.schedules, STREAMED).placer(False)
            # On a CPU, a temporary that is parked is only held twice.
            groups = (g for g in placer.groups if g.movable and (g.state or self._apart))
            choices.append(Choice(point.schedules, STREAMED, placer.estimate(set(groups)).hosted))
        return _smallest(self.measure(choices[0]), self.attempt(lambda: choices[1]))

    def _least_parked(self, host: float) -> Trial | None:
        """The least of a few schedules: XLA may store more of one that recomputes more."""
        points = (*self.fronts.offloaded[-tuning.MOST_LAYOUTS :], self.fronts.any_batch[-1])
        options: list[tuple[int, Choice]] = []
        for point in points:
            with self.dropping():
                options += self._lean_enough(point, host)
        best = None
        for memory, choice in sorted(options, key=lambda option: option[0]):
            if best is None or memory * (1 + tuning.WORTH_ANOTHER_SEARCH) < best.memory:
                found = self.attempt(lambda choice=choice: choice)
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


def _all_results(jaxpr: Any) -> int:
    """The bytes of every value that a program computes, as if none were ever freed or fused."""
    own = sum(nbytes(var.aval) for eqn in jaxpr.eqns for var in eqn.outvars)
    return own + sum(_all_results(inner) for eqn in jaxpr.eqns for inner in inner_jaxprs(eqn))
