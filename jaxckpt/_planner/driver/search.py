"""Choosing a gradient's schedule from the Pareto front, with the compiler as the judge.

The front is grouped into bands: candidates of one scheme, whose estimates are close and so err
alike. The choice is the cheapest candidate that passes three tests. Each compares the budget with a
number that does not depend on it, so a larger budget never gives a dearer one:

1. An optimistic estimate for the candidate's band. This needs no compile.
2. The candidate's estimate, corrected by how far off it was for the band's middle one. For a deep
   model that is compiled with only a few of its layers.
3. The compiler's figure for the candidate itself.

If the middle one fits too, and its compiled program is the faster, it wins. If nothing passes, the
estimates may be at fault, and the smallest candidates of every scheme are compiled before the
budget is refused.
"""

import functools
import logging
import math
from collections.abc import Iterator

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.costs.model import FLOPS, CostModel, Roofline
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.faults import log, tolerating
from jaxckpt._planner.driver.judging import Search, Trial, say
from jaxckpt._planner.driver.padding import Masked, Padding, check_choice, options_of
from jaxckpt._planner.emit.step import PlannedStep, plain_step, planned_step
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.choice import Choice
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.printer import pretty
from jaxckpt._planner.ir.replicas import stripped
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.repeats import Shallow
from jaxckpt._planner.solve.replicas import BatchSharding
from jaxckpt._planner.solve.settings import Candidate, Settings, unbeaten
from jaxckpt._planner.store.identity import fingerprint_of


def batch_of(graph: Graph, target: Target) -> BatchSharding:
    """How the examples are spread over a target's devices."""
    shardings = [None if target.manual else getattr(x, "sharding", None) for x in target.types]
    return graph.remember(
        lambda: BatchSharding(graph, shardings, len(graph.step.gradients)),
        "batch",
        target.describe(),
    )


def cost_model(graph: Graph, target: Target, objective: str) -> CostModel:
    """What the solver minimizes for an objective."""
    if objective == "flops":
        return FLOPS
    sharded = batch_of(graph, target).gathered
    return Roofline(target.speeds, target.devices, sharded, target.platform != "cpu")


class GradientSearch(Search):
    """Finds schedules of one gradient, which minimize an `objective`: "time" or "flops"."""

    def __init__(
        self,
        program: Program,
        target: Target,
        objective: str,
        variant: str = "",
        original: Search | None = None,
    ) -> None:
        super().__init__(target, variant, original)
        self.program, self.objective = program, objective
        self._outcomes: dict[int, Trial | None] = {}
        self._ratios: dict[int, float | None] = {}

    def fingerprint(self) -> str:
        return fingerprint_of(self.program.graph)

    @functools.cached_property
    def _all(self) -> list[Candidate]:
        say("choosing what to recompute")
        return self._solved(microbatches=True)

    def _solved(self, *, microbatches: bool) -> list[Candidate]:
        graph, target = self.program.graph, self.target
        costs = cost_model(graph, target, self.objective)
        settings = Settings(costs, target.devices, microbatches=microbatches)
        found = all_candidates(batch_of(graph, target).graph, settings)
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

    def _compile(self, choice: Choice, run_in: int | None) -> Trial:
        program, target = self.program, self.target
        if (schedule := choice.schedule) is None:
            compiled = target.compile(plain_step(program.step, program.outputs))
        else:
            check_choice(program.graph, schedule, choice.padded_of())
            if log.isEnabledFor(logging.DEBUG):
                log.debug("compiling this schedule:\n%s", pretty(program.graph, schedule))
            step = planned_step(program.graph, schedule, target.quirks, choice.padded_of())
            compiled = target.compile_to_run(step.whole)
        return Trial(choice, compiled.memory, 0, compiled)

    def adopt(self, choice: Choice, limit: int) -> Trial:
        if choice.schedule is None:
            return self.baseline
        if (padded := choice.padded_of()) is None:
            return self.placed(choice.schedule)
        # The devices may be others than it was made for.
        batch = batch_of(self.program.graph, self.target)
        full, other = (
            batch.reduced_once(stripped(batch.step, s)) for s in (choice.schedule, padded.schedule)
        )
        return self.measure(Choice((full,), padded=self.padding().padded((other,))))

    def padding(self) -> Padding:
        """What this search offers for batches with rows to skip."""
        graph, target = self.program.graph, self.target
        batch = batch_of(graph, target)

        def whole_batch() -> list[Candidate]:
            return unbeaten(self._solved(microbatches=False), tuning.FRONT_TOLERANCE)

        return Padding(
            [Masked(batch, target.platform, 1 if target.manual else target.devices)],
            lambda: options_of(whole_batch(), batch, target.devices),
            lambda: options_of(self.candidates, batch, target.devices),
        )

    def placed(self, schedule: Schedule) -> Trial:
        """Measures a schedule, with each gradient reduced once over the devices if it can be."""
        graph = self.program.graph
        bare = stripped(graph, schedule)
        once = batch_of(graph, self.target).reduced_once(bare)
        if once != bare:
            # A kernel with its own partitioning rule asks an abstract mesh for its devices.
            with tolerating("A plan has to reduce its gradients once for each slice"):
                return self.measure(Choice((once,)))
        return self.measure(Choice((bare,)))

    def outcome(self, candidate: Candidate) -> Trial | None:
        """The compiler's figures for a candidate, or None if it is dropped."""
        if id(candidate) not in self._outcomes:
            log.info("%s, estimated at %s", candidate.scheme, format_size(candidate.memory))
            found = self.attempt(lambda: self.placed(candidate.build()).choice)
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
            band = last.get(candidate.kind)
            if not band or candidate.memory * tuning.BAND < band[0].memory:
                band = last[candidate.kind] = []
            band.append(candidate)
            bands[id(candidate)] = band
        return bands

    @functools.cached_property
    def _last_resorts(self) -> list[Candidate]:
        """The candidates that are tried whatever their estimates say."""
        front, least = self.candidates, self.candidates[-1].memory
        near = next(each for each in front if each.memory <= least * tuning.NEAR_LEAST)
        return [near, front[-1]]

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        if self.baseline.fits(limit):
            return self.baseline
        if (found := self._first_to_pass(limit)) is None:
            return self._least if self._least.fits(limit) else None
        best, middle = self.outcome(found[0]), self._outcomes.get(id(self._middle(found[0])))
        if self.objective == "time" and self._is_compiled_whole(self._middle(found[0])):
            fitting = (trial for trial in (best, middle) if trial and trial.fits(limit))
            return min(fitting, key=lambda trial: trial.seconds)
        return best

    def _is_compiled_whole(self, middle: Candidate) -> bool:
        """Whether the middle of a band has corrected its estimates with all of its layers."""
        return id(middle) in self._ratios and self._ratios[id(middle)] is None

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

    def _shallow_ratio(self, candidate: Candidate) -> float | None:
        """The compiler's figure over the estimate, for a few repeats of a deep model's layers."""
        whole, form = batch_of(self.program.graph, self.target).graph, candidate.form
        shallow = whole.remember(
            lambda: Shallow(whole.in_form(form) if form else whole), "shallow", form
        )
        if shallow.share > tuning.SHALLOW or not (short := shallow.of(candidate.build())):
            return None
        say("compiling a plan for a few of the layers")
        graph = shallow.graph
        short = batch_of(graph, self.target).reduced_once(short)
        try:
            compiled = self.target.compile(PlannedStep(graph, short, self.target.quirks).whole)
        except Exception as error:
            log.info("Those layers don't compile by themselves: %s", error)
            return None
        costs = cost_model(graph, self.target, self.objective)
        estimate = usage(graph, short.steps, costs, keep=graph.step.results).peak
        log.info("estimated at %s: %s", format_size(estimate), format_size(compiled.memory))
        # As in `_predicted`: part of the error grows with the depth, and part doesn't.
        exact = 1 / self.target.devices
        error = compiled.memory - exact * estimate
        return exact + error * (1 / max(estimate, 1) + 1 / max(candidate.memory, estimate, 1)) / 2

    @functools.cached_property
    def _least(self) -> Trial:
        limit, best = min(self.baseline.memory - 1, *map(self._memory, self._last_resorts)), None
        while found := self._first_to_pass(limit):
            best, limit = self.outcome(found[0]), math.ceil(found[1]) - 1
        best = best or self.baseline
        for candidate in self._other_schemes(best.memory):
            if self._memory(candidate) < best.memory:
                best = self.outcome(candidate) or best
        return best

    def least(self, host: float = math.inf) -> Trial:
        return self._least

    def _other_schemes(self, memory: int) -> Iterator[Candidate]:
        """The smallest candidate of each other scheme that could still need less than `memory`."""
        smallest = {c.scheme: c for c in sorted(self._all, key=lambda c: (-c.memory, -c.cost))}
        del smallest[self.candidates[-1].scheme]
        hopeful = (c for c in smallest.values() if self._optimistic(c.memory) < memory)
        return iter(sorted(hopeful, key=lambda c: c.memory)[: tuning.MOST_FALLBACKS])
