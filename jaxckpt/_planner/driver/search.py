"""Choosing a candidate of the Pareto front, with the compiler as the judge.

The front is grouped into bands: candidates of one family, whose estimates are close and so err
alike. The choice is the cheapest candidate that passes three tests. Each compares the budget with a
number that does not depend on it, so a larger budget never gives a dearer one:

1. An optimistic estimate for the candidate's band. This needs no compile.
2. The candidate's estimate, corrected by how far off it was for the band's middle one. For a deep
   model that is compiled with only a few of its layers. For a new batch size or length, the last
   one's correction is tried first.
3. The compiler's figure for the candidate itself.

If the middle one fits too, and its compiled program is the faster, it wins. If nothing passes, the
estimates may be at fault, and the smallest candidates of every scheme are compiled before the
budget is refused.
"""

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from tqdm.auto import tqdm

from jaxckpt._base.costs import flops
from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.costs.model import FLOPS, CostModel, Roofline
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.devices.trials import Compiled
from jaxckpt._planner.driver.lessons import Lessons
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.check import ScheduleError, check
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.printer import pretty
from jaxckpt._planner.ir.replicas import stripped
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.front import all_candidates, unbeaten
from jaxckpt._planner.solve.repeats import Shallow
from jaxckpt._planner.solve.replicas import Batch
from jaxckpt._planner.solve.settings import Candidate, Settings

log = logging.getLogger("jaxckpt.planner")


class Outcome(NamedTuple):
    """A schedule, or None for the plain step, with the compiler's figures.

    Attributes:
        seconds: Its time at the reference speeds, by which plans are chosen.
        forecast: Gives its time at the attached device's own speeds.
        variant: The rewrite of the program that the schedule refers to.
    """

    schedule: Schedule | None
    memory: int
    extra_flops: float
    seconds: float = 0.0
    forecast: Callable[[], float] = float
    variant: str = ""


def batch_of(graph: Graph, target: Target) -> Batch:
    """How the examples are spread over a target's devices."""
    shardings = [None if target.manual else getattr(x, "sharding", None) for x in target.types]
    return graph.remember(
        lambda: Batch(graph, shardings, len(graph.step.gradients)), "batch", target.describe()
    )


def cost_model(graph: Graph, target: Target, objective: str) -> CostModel:
    """What the solver minimizes for an objective."""
    if objective == "flops":
        return FLOPS
    sharded = batch_of(graph, target).gathered
    return Roofline(target.speeds, target.devices, sharded, target.platform != "cpu")


class Search:
    """Finds schedules of one program on one target. Nothing is solved or compiled twice.

    Args:
        program: The program.
        target: Where it runs.
        objective: "time" or "flops".
        original: The search of the program as the user wrote it, if this is a rewrite of that.
    """

    def __init__(
        self, program: Program, target: Target, objective: str, original: "Search | None" = None
    ) -> None:
        self.program, self.target, self.objective = program, target, objective
        self._original = original
        self._outcomes: dict[int, Outcome | None] = {}
        self._ratios: dict[int, float | None] = {}
        self._bar: tqdm | None = None

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        """Shows each stage on stderr, once planning has taken a while."""
        layout = "jaxckpt: {desc} [{elapsed}]"
        with tqdm(
            delay=tuning.PATIENCE, bar_format=layout, file=sys.stderr, leave=False, mininterval=0
        ) as bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def _say(self, stage: str) -> None:
        log.info("%s", stage)
        if self._bar is not None:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.update()

    @functools.cached_property
    def baseline(self) -> Outcome:
        """The plain step, as the user wrote it."""
        if self._original:
            return self._original.baseline
        self._say("compiling the plain step")
        step = plain_step(self.program.step, self.program.outputs)
        return self._judged(None, self.target.compile(step))

    @functools.cached_property
    def _all(self) -> list[Candidate]:
        self._say("choosing what to recompute")
        graph, target = self.program.graph, self.target
        costs = cost_model(graph, target, self.objective)
        found = all_candidates(batch_of(graph, target).graph, Settings(costs, target.devices))
        return [each._replace(cost=each.cost + costs.holding(each.memory)) for each in found]

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """The Pareto front, from the cheapest to the smallest."""
        front, kept = unbeaten(self._all, tuning.FRONT_TOLERANCE), list[Candidate]()
        gain = tuning.WORTH_MEMORY if self.objective == "time" else 0.0
        for candidate in reversed(front):
            if not kept or candidate.cost * (1 + gain) <= kept[-1].cost:
                kept.append(candidate)
        return kept[::-1]

    def measure(self, schedule: Schedule) -> Outcome:
        """Checks and compiles a schedule.

        Raises:
            ScheduleError: It would not compute the step.
        """
        graph = self.program.graph
        check(graph, schedule)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("compiling this schedule:\n%s", pretty(graph, schedule))
        step = planned_step(graph, schedule, self.target.quirks)
        return self._judged(schedule, self.target.compile_to_run(step.whole))

    def placed(self, schedule: Schedule) -> Outcome:
        """As `measure`, with each gradient reduced once over the devices, if it can be."""
        graph = self.program.graph
        bare = stripped(graph, schedule)
        once = batch_of(graph, self.target).reduced_once(bare)
        if once != bare:
            try:
                return self.measure(once)
            # A kernel with its own partitioning rule asks an abstract mesh for its devices.
            except (ScheduleError, AttributeError, *_JAX_ERRORS) as error:
                log.warning("A plan has to reduce its gradients once for each slice: %s", error)
        return self.measure(bare)

    def _judged(self, schedule: Schedule | None, compiled: Compiled) -> Outcome:
        plain = (self._original or self).program.flops
        # A schedule can drop dead work, or the user's own recomputation; that counts as no extra.
        extra = max(flops(compiled.jaxpr) - plain, 0) / max(plain, 1) if schedule else 0.0
        return Outcome(schedule, compiled.memory, extra, compiled.seconds, compiled.forecast)

    def outcome(self, candidate: Candidate) -> Outcome | None:
        """The compiler's figures for a candidate, or None if it is dropped."""
        if id(candidate) not in self._outcomes:
            self._say(f"compiling plan {len(self._outcomes) + 1}")
            name = f"{candidate.scheme}, estimated at {format_size(candidate.memory)}"
            try:
                found = self.placed(candidate.build())
                log.info("%s: %s and %.3g s", name, format_size(found.memory), found.seconds)
            except (ScheduleError, *_JAX_ERRORS) as error:
                # The plain step compiles, so the fault is in this rewrite of it, and others remain.
                log.warning("A plan (%s) was dropped: %s", name, error)
                found = None
            self._outcomes[id(candidate)] = found
        return self._outcomes[id(candidate)]

    def _memory(self, candidate: Candidate) -> float:
        outcome = self.outcome(candidate)
        return outcome.memory if outcome else math.inf

    @functools.cached_property
    def _bands(self) -> dict[int, list[Candidate]]:
        """The band of each candidate of the front, by its identity."""
        bands: dict[int, list[Candidate]] = {}
        last: dict[str, list[Candidate]] = {}
        for candidate in self.candidates:
            band = last.get(candidate.family)
            if not band or candidate.memory * tuning.BAND < band[0].memory:
                band = last[candidate.family] = []
            band.append(candidate)
            bands[id(candidate)] = band
        return bands

    @functools.cached_property
    def _last_resorts(self) -> list[Candidate]:
        """The candidates that are tried whatever their estimates say."""
        front, least = self.candidates, self.candidates[-1].memory
        near = next(each for each in front if each.memory <= least * tuning.NEAR_LEAST)
        return [near, front[-1]]

    def within(self, limit: int) -> Outcome | None:
        """The cheapest schedule that needs at most `limit` bytes."""
        if self.baseline.memory <= limit:
            return self.baseline
        best = self._as_last_time(limit)
        if best is None and (found := self._first_to_pass(limit)):
            best = found[0]
            middle = self._middle(best)
            if self.objective == "time" and self._ratios.get(id(middle), 0) is None:
                fitting = (each for each in (best, middle) if self._memory(each) <= limit)
                best = min(fitting, key=lambda each: getattr(self.outcome(each), "seconds", 0))
        if best is None:
            return self.least() if self.least().memory <= limit else None
        self._lessons.learn(best.family, self._share(best), self._memory(best) / (best.memory or 1))
        return self.outcome(best)

    @functools.cached_property
    def _lessons(self) -> Lessons:
        return Lessons(self.program, self.target, self.objective)

    def _share(self, candidate: Candidate) -> float:
        return candidate.memory / max(self.baseline.memory, 1)

    def _as_last_time(self, limit: int) -> Candidate | None:
        """The choice, if the same model at another shape points to it and it does fit."""
        for candidate in self.candidates:
            if self._hope(candidate) <= limit:
                ratio = self._lessons.ratio(candidate.family, self._share(candidate))
                if ratio is None:
                    return None
                if candidate.memory * ratio * tuning.CAUTION <= limit:
                    return candidate if self._memory(candidate) <= limit else None
        return None

    def _first_to_pass(self, limit: float) -> tuple[Candidate, float] | None:
        """The cheapest candidate that passes the tests, and the least limit at which it does."""
        for candidate in self.candidates:
            resort = any(candidate is each for each in self._last_resorts)
            bar = 0 if resort else self._hope(candidate)
            if bar <= limit and not resort:
                bar = max(bar, self._predicted(candidate))
            if bar <= limit and self._memory(candidate) <= limit:
                return candidate, max(bar, self._memory(candidate))
        return None

    def _hope(self, candidate: Candidate) -> float:
        return self._optimistic(self._bands[id(candidate)][-1].memory)

    def _optimistic(self, estimate: int) -> float:
        graph = self.program.graph
        gradients = sum(graph.sizes[v] for v in graph.step.gradients)
        borrowed = min(
            tuning.BORROWED_OF_ESTIMATE * estimate, tuning.BORROWED_OF_GRADIENTS * gradients
        )
        return (tuning.OPTIMISM * estimate - borrowed) / self.target.devices

    def _middle(self, candidate: Candidate) -> Candidate:
        band = self._bands[id(candidate)]
        return band[len(band) // 2]

    def _predicted(self, candidate: Candidate) -> float:
        middle = self._middle(candidate)
        if id(middle) not in self._ratios:
            self._ratios[id(middle)] = self._shallow_ratio(middle)
        if ratio := self._ratios[id(middle)]:
            return candidate.memory * ratio * tuning.CAUTION
        anchor = self.outcome(middle)
        if anchor is None:
            return 0
        # Two of a band differ mostly in what they save, which is estimated best. So the truth is
        # between the same error in bytes and the same as a share.
        slope = (1 / self.target.devices + anchor.memory / max(middle.memory, 1)) / 2
        return anchor.memory + slope * (candidate.memory - middle.memory)

    @functools.cached_property
    def _shallow(self) -> Shallow | None:
        shallow = Shallow(batch_of(self.program.graph, self.target).graph)
        return shallow if shallow.share <= tuning.SHALLOW else None

    def _shallow_ratio(self, candidate: Candidate) -> float | None:
        """The compiler's figure over the estimate, for a few repeats of a deep model's layers."""
        whole, form = batch_of(self.program.graph, self.target).graph, candidate.form
        shallow = (
            whole.remember(lambda: Shallow(whole.in_form(form)), form) if form else self._shallow
        )
        short = shallow and shallow.share <= tuning.SHALLOW and shallow.of(candidate.build())
        if not shallow or not short:
            return None
        self._say("compiling a plan for a few of the layers")
        graph = shallow.graph
        short = batch_of(graph, self.target).reduced_once(short)
        try:
            compiled = self.target.compile(PlannedStep(graph, short, self.target.quirks).whole)
        except _JAX_ERRORS as error:
            log.info("Those layers don't compile by themselves: %s", error)
            return None
        costs = cost_model(graph, self.target, self.objective)
        estimate = usage(graph, sum(short, ()), costs, keep=sum(graph.step[2:], ())).peak
        log.info("estimated at %s: %s", format_size(estimate), format_size(compiled.memory))
        # As in `_predicted`: part of the error grows with the depth, and part doesn't.
        exact = 1 / self.target.devices
        error = compiled.memory - exact * estimate
        return exact + error * (1 / max(estimate, 1) + 1 / max(candidate.memory, estimate, 1)) / 2

    @functools.cached_property
    def _least(self) -> Outcome:
        limit, best = min(self.baseline.memory - 1, *map(self._memory, self._last_resorts)), None
        while found := self._first_to_pass(limit):
            best, limit = self.outcome(found[0]), math.ceil(found[1]) - 1
        best = best or self.baseline
        for candidate in self._other_schemes(best.memory):
            if self._memory(candidate) < best.memory:
                best = self.outcome(candidate) or best
        return best

    def least(self) -> Outcome:
        """The schedule that needs the least memory."""
        return self._least

    def _other_schemes(self, memory: int) -> Iterator[Candidate]:
        """The smallest candidate of each other scheme that could still need less than `memory`."""
        smallest = {c.scheme: c for c in sorted(self._all, key=lambda c: (-c.memory, -c.cost))}
        del smallest[self.candidates[-1].scheme]
        hopeful = (c for c in smallest.values() if self._optimistic(c.memory) < memory)
        return iter(sorted(hopeful, key=lambda c: c.memory)[: tuning.MOST_FALLBACKS])


# What JAX raises for a program that it can't trace, lower or compile.
_JAX_ERRORS = (TypeError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError)
