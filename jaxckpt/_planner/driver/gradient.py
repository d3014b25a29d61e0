"""One gradient region on its devices: all that a search and a report ask of it.

It is the whole program under a `budget`, and one of any number in a step under `jaxckpt.jit`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt._planner.analysis import explain
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.costs.model import FLOPS, CostModel, Roofline
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.driver.programs import Planning
from jaxckpt._planner.frontend.written import in_order
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.masks.describe import skipped
from jaxckpt._planner.masks.skipping import Skipping, in_scheduled_form
from jaxckpt._planner.masks.trips import WORTH_SKIPPING, trip_cost
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.replicas import BatchSharding
from jaxckpt._planner.solve.settings import Candidate, Settings


def roofline(
    target: Target, gathered: frozenset[int] = frozenset(), *, offloaded: bool = False
) -> Roofline:
    """The time model of a target. `Roofline` describes the other arguments."""
    return Roofline(target.speeds, target.devices, gathered, target.platform != "cpu", offloaded)


class Gradient:
    """A program that is to be scheduled.

    Args:
        planning: The program as the user wrote it.
        target: Its devices.
        variant: The attention that is fused in it, or "" for none.
        options: Those that it was given.
        shardings: That of each input, or None. By default, those of the target's types.
        parameters: This many of its first inputs are no examples. By default, one for each of its
            gradients.
        reduces_once: Whether each device adds up its own slices, wherever that is sound.

    Attributes:
        program: The program with that attention.
    """

    def __init__(
        self,
        planning: Planning,
        target: Target,
        variant: str = "",
        options: Options = DEFAULTS,
        *,
        shardings: Sequence[Any] | None = None,
        parameters: int | None = None,
        reduces_once: bool = True,
    ) -> None:
        self._planning, self.program = planning, planning.variant(variant).program
        self.target, self.variant, self._options = target, variant, options
        if shardings is None:
            shardings = [getattr(like, "sharding", None) for like in target.types]
        # In a `shard_map`, the inputs are one device's own.
        self._shardings = [None] * len(shardings) if target.manual else shardings
        self._parameters = self.program.parameters if parameters is None else parameters
        self._reduces_once = reduces_once

    @property
    def graph(self) -> Graph:
        return self.program.graph

    def batch_of(self, graph: Graph) -> BatchSharding:
        """How the examples are spread over the devices, in a graph with this one's inputs."""
        return BatchSharding(graph, self._shardings, self._parameters)

    @functools.cached_property
    def batch(self) -> BatchSharding:
        return self.batch_of(self.graph)

    def costs(self, objective: str = "time", *, offloaded: bool = False) -> CostModel:
        """What the solver minimizes for an objective."""
        if objective == "flops":
            return FLOPS
        return roofline(self.target, self.batch.gathered, offloaded=offloaded)

    def candidates(self, objective: str, *, microbatches: bool, offloaded: bool) -> list[Candidate]:
        """The solver's schedules, each with its memory on one device."""
        costs, devices = self.costs(objective, offloaded=offloaded), self.target.devices
        settings = Settings(costs, devices, microbatches=microbatches)
        return [
            each._replace(
                memory=each.memory // devices, cost=each.cost + costs.holding(each.memory)
            )
            for each in all_candidates(self.batch.graph, settings)
        ]

    def on_devices(self, schedule: Schedule) -> Schedule:
        """One of the solver's schedules, as these devices are to run it."""
        return self.batch.reduced_once(schedule) if self._reduces_once else schedule

    def check(self, schedule: Schedule, padded: Padded | None) -> None:
        """Raises a `ScheduleError` unless a schedule, and any for a padded batch, compute it."""
        for each in dict.fromkeys((schedule, padded.schedule if padded else schedule)):
            check(self.graph, each)

    def seconds_saved_by_fusing(self) -> float:
        """An estimate for one device, with nothing recomputed or sliced. It needs no compile."""

        def seconds(graph: Graph) -> float:
            steps, results = in_order(graph).steps, graph.step.results
            return usage(graph, steps, roofline(self.target), keep=results).cost

        return seconds(self._planning.program.graph) - seconds(self.graph) if self.variant else 0.0

    @property
    def _is_spread(self) -> bool:
        """Whether several devices share its rows. In a `shard_map` it has those of one."""
        return self.target.devices > 1 and not self.target.manual

    def _gains_by_skipping(self, graph: Graph) -> bool:
        return Skipping(graph, trip_cost(self.target.platform)).share >= WORTH_SKIPPING

    @functools.cached_property
    def skips(self) -> bool:
        """Whether enough of its arithmetic has rows to skip, and each device can skip its own."""
        if not self._options.skip_masked:
            return False
        replicas = self.batch.replicas
        if self._is_spread and (replicas is None or replicas.count < self.target.devices):
            return False
        return self._gains_by_skipping(self.graph)

    def padded(self, schedule: Schedule, *, always: bool = False) -> Padded | None:
        """How it runs a padded batch by a schedule, if that has rows to skip."""
        if not self.skips or not self._gains_by_skipping(in_scheduled_form(self.graph, schedule)):
            return None
        replicas = self.batch.replicas if self._is_spread else None
        return Padded(schedule, trip_cost(self.target.platform), tuple(replicas or ()), always)

    def actions(self, schedule: Schedule, padded: Padded | None) -> Iterator[str]:
        """What a schedule does, and which attention it leaves as written, in words."""
        name = self.variant or fusing.wanted(self.target, self._options)
        self._planning.variant(name)  # That tries the fusion, unless it has been tried.
        fusion = self._planning.fusions.get(name)
        if fusion and self.variant:
            yield from fusion.done()
        yield from explain.actions(self.graph, schedule)
        yield from self.skipped(padded)
        if fusion:
            yield from fusion.left()

    def skipped(self, padded: Padded | None) -> Iterator[str]:
        """What it skips, or why it can't, in words."""
        if self._options.skip_masked:
            yield from skipped(self.graph, padded, self.target.platform)
