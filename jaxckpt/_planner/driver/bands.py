"""The search of a gradient under a budget, in which a larger budget never gives a dearer plan.

The front is grouped into bands: points of one scheme, whose estimates are close and so err alike.
The choice is the cheapest point that passes three tests. Each compares the budget with a number
that does not depend on it, which is what keeps that promise:

1. An optimistic estimate for the point's band. This needs no compile.
2. The point's estimate, corrected by how far off it was for the band's middle one. For a deep model
   that is compiled with only a few of its layers.
3. The compiler's figure for the point itself.

Say that a band is estimated at 100, 90 and 80 MiB, and its middle compiles to 99. For a budget of
95, the first two then fail the second test, and only the third is compiled.

If the middle one fits too, and its compiled program is the faster, it wins. If nothing passes, the
estimates may be at fault, and the smallest points of other schemes are compiled before the budget
is refused.
"""

import functools
import logging
import math
from collections.abc import Sequence

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.driver.faults import log, tolerating
from jaxckpt._planner.driver.fronts import Point
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.progress import say
from jaxckpt._planner.driver.search import Search, Trial, smallest
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.ir.choice import Choice
from jaxckpt._planner.ir.printer import pretty
from jaxckpt._planner.ir.replicas import stripped
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.repeats import Shallow


class GradientSearch(Search):
    """Finds schedules of one gradient. Only its working memory counts."""

    def __init__(self, gradient: Gradient, objective: str, original: Search | None = None) -> None:
        super().__init__(gradient.target, gradient.variant, original, objective)
        self.gradient = gradient
        self._outcomes: dict[Point, Trial | None] = {}
        self._ratios: dict[Point, float | None] = {}

    @property
    def gradients(self) -> Sequence[Gradient]:
        return [self.gradient]

    def _compile(self, choice: Choice, run_in: int | None) -> Trial:
        program = self.gradient.program
        if (schedule := choice.schedule) is None:
            compiled = self.target.compile(plain_step(program.step, program.outputs))
        else:
            self.gradient.check(schedule, choice.padded_of())
            if log.isEnabledFor(logging.DEBUG):
                log.debug("compiling this schedule:\n%s", pretty(program.graph, schedule))
            step = planned_step(program.graph, schedule, self.target.quirks, choice.padded_of())
            compiled = self.target.compile_to_run(step.whole)
        return Trial(choice, compiled.memory, 0, compiled)

    def adopt(self, choice: Choice, limit: int) -> Trial:
        gradient = self.gradient

        def here(schedule: Schedule) -> Schedule:
            """The devices may be others than it was made for."""
            return gradient.on_devices(stripped(gradient.graph, schedule))

        if choice.schedule is None:
            return self.baseline
        if (padded := choice.padded_of()) is None:
            return self.placed(here(choice.schedule))
        padded = gradient.padded(here(padded.schedule))
        return self.measure(Choice((here(choice.schedule),), padded=(padded,)))

    def placed(self, schedule: Schedule) -> Trial:
        """Measures a schedule. If its devices can't each add up their own slices, XLA does that."""
        if (bare := stripped(self.gradient.graph, schedule)) != schedule:
            # A kernel with its own partitioning rule asks an abstract mesh for its devices.
            with tolerating("A plan has to reduce its gradients once for each slice"):
                return self.measure(Choice((schedule,)))
        return self.measure(Choice((bare,)))

    def _outcome(self, point: Point) -> Trial | None:
        """The compiler's figures for a point, or None if it is dropped."""
        if point not in self._outcomes:
            log.info("%s, estimated at %s", point.candidates[0].scheme, format_size(point.memory))
            self._outcomes[point] = self.attempt(lambda: self.placed(*point.schedules).choice)
        return self._outcomes[point]

    def _memory(self, point: Point) -> float:
        outcome = self._outcome(point)
        return outcome.memory if outcome else math.inf

    @functools.cached_property
    def _bands(self) -> dict[Point, list[Point]]:
        """The band of each point of the front."""
        bands: dict[Point, list[Point]] = {}
        last: dict[str, list[Point]] = {}
        for point in self.fronts.any_batch:
            band = last.get(kind := point.candidates[0].kind)
            if not band or point.memory * tuning.BAND < band[0].memory:
                band = last[kind] = []
            band.append(point)
            bands[point] = band
        return bands

    def _middle(self, point: Point) -> Point:
        band = self._bands[point]
        return band[len(band) // 2]

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        if self.baseline.fits(limit):
            return self.baseline
        if (found := self._first_to_pass(limit)) is None:
            return self._least if self._least.fits(limit) else None
        best, middle = self._outcome(found[0]), self._middle(found[0])
        is_compiled_whole = middle in self._ratios and self._ratios[middle] is None
        if self.objective == "time" and is_compiled_whole:
            trials = (best, self._outcomes.get(middle))
            return min((t for t in trials if t and t.fits(limit)), key=lambda trial: trial.seconds)
        return best

    def _first_to_pass(self, limit: float) -> tuple[Point, float] | None:
        """The cheapest point that passes the tests, and the least limit at which it does."""
        for point in self.fronts.any_batch:
            bar = 0.0
            if point not in self.fronts.last_resorts:
                bar = self._optimistic(self._bands[point][-1].memory)
                if bar <= limit:
                    bar = max(bar, self._predicted(point))
            if bar <= limit and self._memory(point) <= limit:
                return point, max(bar, self._memory(point))
        return None

    def _optimistic(self, estimate: int) -> float:
        graph = self.gradient.graph
        gradients = sum(graph.sizes[v] for v in graph.step.gradients) / self.target.devices
        borrowed = min(
            tuning.BORROWED_OF_ESTIMATE * estimate, tuning.BORROWED_OF_GRADIENTS * gradients
        )
        return tuning.OPTIMISM * estimate - borrowed

    def _predicted(self, point: Point) -> float:
        middle = self._middle(point)
        if middle not in self._ratios:
            self._ratios[middle] = self._shallow_ratio(middle)
        if ratio := self._ratios[middle]:
            return point.memory * ratio * tuning.CAUTION
        anchor = self._outcome(middle)
        if anchor is None:
            return 0
        # Two of a band differ mostly in what they save, which is estimated best. So the truth is
        # between the same error in bytes and the same as a share.
        slope = (1 + anchor.memory / max(middle.memory, 1)) / 2
        beyond = slope * (point.memory - middle.memory)
        if beyond > 0 and self._is_clearly_faster(point):
            beyond *= tuning.BENEFIT_OF_DOUBT
        return anchor.memory + beyond

    def _is_clearly_faster(self, point: Point) -> bool:
        """Whether it gains much over the next point of the front. It must not be the last."""
        front = self.fronts.any_batch
        return point.cost * (1 + tuning.WORTH_COMPILING) < front[front.index(point) + 1].cost

    def _shallow_ratio(self, point: Point) -> float | None:
        """The compiler's figure over the estimate, for a few repeats of a deep model's layers.

        It is None if the whole model has to be compiled instead.
        """
        gradient, (candidate,) = self.gradient, point.candidates
        whole, form = gradient.batch.graph, candidate.form
        shallow = whole.remember(
            lambda: Shallow(whole.in_form(form) if form else whole), "shallow", form
        )
        if shallow.share > tuning.SHALLOW or not (short := shallow.of(candidate.build())):
            return None
        say("compiling a plan for a few of the layers")
        graph = shallow.graph
        short = gradient.batch_of(graph).reduced_once(short)
        try:
            compiled = self.target.compile(PlannedStep(graph, short, self.target.quirks).whole)
        except Exception as error:
            log.info("Those layers don't compile by themselves: %s", error)
            return None
        used = usage(graph, short.steps, gradient.costs(self.objective), keep=graph.step.results)
        estimate = max(used.peak // self.target.devices, 1)
        log.info("estimated at %s: %s", format_size(estimate), format_size(compiled.memory))
        if abs(error := compiled.memory - estimate) > tuning.SHALLOW_ERROR * estimate:
            return None
        # As in `_predicted`: part of the error grows with the depth, and part doesn't.
        return 1 + error * (1 / estimate + 1 / max(point.memory, estimate)) / 2

    @functools.cached_property
    def _least(self) -> Trial:
        limit = min(self.baseline.memory - 1, *map(self._memory, self.fronts.last_resorts))
        best = self.baseline
        while found := self._first_to_pass(limit):
            best, limit = self._outcome(found[0]) or best, math.ceil(found[1]) - 1
        hopeful = [p for p in self.fronts.other_schemes if self._optimistic(p.memory) < best.memory]
        return functools.reduce(smallest, map(self._outcome, hopeful), best)

    def least(self, host: float = math.inf) -> Trial:
        return self._least
