"""Choosing a candidate of the Pareto front, with the compiler as the judge.

The choice is the cheapest candidate that passes three tests. Each compares the budget with a
number that does not depend on it, so a larger budget can never cost more:

1. An optimistic estimate for the candidate's band of the Pareto front. This needs no compile.
2. The candidate's estimate, corrected by how far off it was for a compiled one of that band.
3. The compiler's figure for the candidate itself.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tqdm.auto import tqdm

from jaxckpt._base.costs import flops
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.emit.step import PlannedStep, plain_step
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.bodies import Candidate
from jaxckpt._planner.solve.chunking import Settings
from jaxckpt._planner.solve.front import pareto_front

_BAND = 1.5  # The ratio of the largest estimate in a band to the smallest.
_OPTIMISM = 0.9
_PATIENCE = 5.0  # Seconds before progress is shown.


class Outcome(NamedTuple):
    """A schedule, or None for the plain step, with the compiler's figure and its extra FLOPs."""

    schedule: Schedule | None
    memory: int
    extra_flops: float


class Search:
    """Finds schedules of one program on one target. Nothing is solved or compiled twice."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self._outcomes: dict[int, Outcome] = {}
        self._bar: tqdm | None = None

    @contextlib.contextmanager
    def progress(self) -> Iterator[None]:
        """Shows each stage on stderr, once planning has taken a while."""
        layout = "jaxckpt: {desc} [{elapsed}]"
        with tqdm(
            delay=_PATIENCE, bar_format=layout, file=sys.stderr, leave=False, mininterval=0
        ) as bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def _say(self, stage: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.update()

    @functools.cached_property
    def baseline(self) -> Outcome:
        self._say("compiling the plain step")
        memory = self.target.compile(plain_step(self.program.step, self.program.outputs)).memory
        return Outcome(None, memory, 0.0)

    @functools.cached_property
    def _candidates(self) -> list[Candidate]:
        self._say("choosing what to recompute")
        return pareto_front(self.program.graph, Settings(devices=self.target.devices))

    def measure(self, schedule: Schedule) -> Outcome:
        """Compiles a schedule."""
        self._say(f"compiling plan {len(self._outcomes) + 1}")
        memory, jaxpr, *_ = self.target.compile(PlannedStep(self.program.graph, schedule).whole)
        # A schedule can drop dead work, or the user's own recomputation; that counts as no extra.
        extra = max(flops(jaxpr) - self.program.flops, 0) / max(self.program.flops, 1)
        return Outcome(schedule, memory, extra)

    def _outcome(self, candidate: int) -> Outcome:
        if candidate not in self._outcomes:
            self._outcomes[candidate] = self.measure(self._candidates[candidate].build())
        return self._outcomes[candidate]

    @functools.cached_property
    def _bands(self) -> list[list[int]]:
        bands: list[list[int]] = []
        for i, candidate in enumerate(self._candidates):
            if not bands or candidate.memory * _BAND < self._candidates[bands[-1][0]].memory:
                bands.append([])
            bands[-1].append(i)
        return bands

    @functools.cached_property
    def _last_resorts(self) -> list[int]:
        """The candidates that are tried whatever their estimates say."""
        least = self._candidates[-1].memory
        near = (
            next(i for i, candidate in enumerate(self._candidates) if candidate.memory <= least * k)
            for k in (1.15, 1)
        )
        return sorted(set(near))

    def within(self, limit: int) -> Outcome | None:
        """The cheapest schedule that needs at most `limit` bytes."""
        found = self._first_to_pass(limit)
        if found is None and self.least().memory <= limit:
            return self.least()
        return found and found[0]

    def _first_to_pass(self, limit: float) -> tuple[Outcome, float] | None:
        """The cheapest candidate that passes the tests, and the least limit at which it does."""
        if self.baseline.memory <= limit:
            return self.baseline, self.baseline.memory
        for band in self._bands:
            hope = self._optimistic(self._candidates[band[-1]].memory)
            for i in band:
                bar = 0 if i in self._last_resorts else hope
                if bar <= limit and i not in self._last_resorts:
                    bar = max(bar, self._predicted(i, band))
                if bar <= limit and self._outcome(i).memory <= limit:
                    return self._outcome(i), max(bar, self._outcome(i).memory)
        return None

    def _optimistic(self, estimate: int) -> float:
        # XLA borrows the gradients' buffers until it writes them.
        graph = self.program.graph
        borrowed = min(0.4 * estimate, 0.2 * sum(graph.sizes[v] for v in graph.step.gradients))
        return (_OPTIMISM * estimate - borrowed) / self.target.devices

    def _predicted(self, candidate: int, band: list[int]) -> int:
        anchor = band[len(band) // 2]
        estimate = max(self._candidates[anchor].memory, 1)
        return math.floor(
            self._candidates[candidate].memory * self._outcome(anchor).memory // estimate
        )

    def least(self) -> Outcome:
        """The schedule that needs the least memory."""
        resorts = (self.baseline, *map(self._outcome, self._last_resorts))
        found = self._first_to_pass(min(outcome.memory for outcome in resorts))
        assert found is not None
        while smaller := self._first_to_pass(math.ceil(found[1]) - 1):
            found = smaller
        return found[0]
