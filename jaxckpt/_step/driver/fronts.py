"""The Pareto fronts of a step's gradient regions, joined. They take turns in the same memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.padding import Masked, Padding
from jaxckpt._planner.ir.schedule import ScanPass, Schedule
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.replicas import BatchSharding
from jaxckpt._planner.solve.settings import Candidate, Settings, unbeaten
from jaxckpt._step.driver.variants import ORDERED, Schedules, Variants

WHOLE_BATCH = Candidate._field_defaults["scheme"]


@dataclasses.dataclass(eq=False)
class Point:
    """A schedule for each region, with their estimated memory on one device, and their time."""

    memory: int
    cost: float
    build: Callable[[], Schedules]

    @property
    def schedules(self) -> Schedules:
        return self.build()


class Fronts:
    """The fronts of one step, each from the cheapest point to the smallest, solved on demand."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._estimates: dict[int, tuple[int, float]] = {}

    @functools.cached_property
    def _batches(self) -> list[BatchSharding]:
        """For each region, how its examples are spread over the devices."""
        boundary, found = self._variants.boundary, []
        shardings = boundary.in_shardings(())
        # Under automatic sharding, what is computed from an argument is taken to be like it.
        alike = {boundary.types[i].shape: shardings[i] for i in boundary.arrays}
        for region in self._variants.outline.regions:
            pairs = zip(region.ins, region.sources, strict=True)
            given = [alike.get(x.aval.shape) if i is None else shardings[i] for x, i in pairs]
            given = [None] * len(given) if region.manual else given
            found.append(BatchSharding(region.program.graph, given, region.parameters))
        return found

    def padding(self, held: int) -> Padding:
        """What these fronts offer for batches with rows to skip, beside so many `held` bytes."""
        variants, target = self._variants, self._variants.boundary.target
        masked = [
            Masked(batch, target.platform, 1 if region.manual else target.devices)
            if variants.options_of(region.program).skip_masked
            else None
            for region, batch in zip(variants.outline.regions, self._batches, strict=True)
        ]
        return Padding(
            masked, lambda: self.whole_batch, lambda: self.any_batch, lambda: held + self.gradients
        )

    def _candidates(self, *, microbatches: bool, offloaded: bool) -> list[list[Candidate]]:
        """Each region's, with their memory on one device."""
        found = []
        for region, batch in zip(self._variants.outline.regions, self._batches, strict=True):
            devices = 1 if region.manual else self._variants.costs.devices
            changes = {"devices": devices, "sharded": batch.gathered, "offloaded": offloaded}
            costs = dataclasses.replace(self._variants.costs, **changes)
            own = all_candidates(batch.graph, Settings(costs, devices, microbatches=microbatches))
            if not microbatches and any(node.loop for node in batch.graph.nodes):
                own = [candidate for candidate in own if not _is_nested(candidate.build())] or own
            found.append([each._replace(memory=each.memory // devices) for each in own])
        return found

    def _point(self, chosen: Sequence[Candidate]) -> Point:
        cost = sum(candidate.cost for candidate in chosen)
        memory = max((candidate.memory for candidate in chosen), default=0)

        @functools.cache
        def build() -> Schedules:
            schedules = tuple(candidate.build() for candidate in chosen)
            if self._variants.rewrites:
                schedules = tuple(map(BatchSharding.reduced_once, self._batches, schedules))
            self._estimates[hash(schedules)] = memory, cost
            return schedules

        return Point(memory, cost, build)

    def _joined(self, candidates: Sequence[list[Candidate]]) -> list[Point]:
        fronts = [unbeaten(each, tuning.FRONT_TOLERANCE) for each in candidates]
        least = max((front[-1].memory for front in fronts), default=0)
        levels = {least, *(c.memory for front in fronts for c in front if c.memory > least)}
        return [
            self._point([next(c for c in front if c.memory <= level) for front in fronts])
            for level in sorted(levels, reverse=True)
        ]

    def cost(self, schedules: Schedules) -> float:
        """The estimated time of the regions, for schedules from one of the points."""
        return self._estimates[hash(schedules)][1]

    def memory(self, schedules: Schedules) -> int:
        """The same for their memory."""
        return self._estimates[hash(schedules)][0]

    @functools.cached_property
    def _any(self) -> list[list[Candidate]]:
        return self._candidates(microbatches=True, offloaded=False)

    @functools.cached_property
    def any_batch(self) -> list[Point]:
        """With or without micro-batches."""
        return self._joined(self._any)

    @functools.cached_property
    def _whole(self) -> list[list[Candidate]]:
        return self._candidates(microbatches=False, offloaded=False)

    @functools.cached_property
    def whole_batch(self) -> list[Point]:
        """Without micro-batches, so that each layer's gradient is complete when it is born."""
        return self._joined(self._whole)

    def cost_of_whole_batch(self, room: float) -> float:
        """The least that a point of `whole_batch` can cost, if its estimate is in `room`.

        It needs no more solving: `any_batch` has those schedules too, wherever they could win.
        """

        def cheapest(candidates: list[Candidate]) -> float:
            whole = (c for c in candidates if c.scheme.startswith(WHOLE_BATCH))
            costs = (c.cost for c in whole if c.memory <= room)
            return min(costs, default=math.inf)

        return sum(map(cheapest, self._any))

    def varied(self, room: float, *, microbatches: bool) -> list[Point]:
        """The points in `room` that are worth timing, from the most promising.

        The time model errs alike within a kind of scheme, so the cheapest of each comes first,
        even if it is not on the front.
        """
        regions = self._any if microbatches else self._whole
        fitting = [[c for c in each if c.memory <= room] for each in regions]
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
    def offloaded(self) -> list[Point]:
        """The same, with residuals on the host."""
        return self._joined(self._candidates(microbatches=False, offloaded=True))

    @functools.cached_property
    def smallest(self) -> list[Point]:
        """The points that may compile to the least memory: estimates err alike within a scheme."""
        front = self.any_batch
        near = next(p for p in front if p.memory <= front[-1].memory * tuning.NEAR_LEAST)
        found = [front[-1], near]
        if len(self._any) == 1:
            ranked = sorted(self._any[0], key=lambda c: (-c.memory, -c.cost))
            ends = sorted({c.scheme: c for c in ranked}.values(), key=lambda c: c.memory)
            found += [self._point([c]) for c in ends[1 : 1 + tuning.MOST_FALLBACKS]]
        return found

    @functools.cached_property
    def gradients(self) -> int:
        """The bytes on one device of the largest region's gradients."""
        boundary = self._variants.boundary
        local = {boundary.types[i].shape: boundary.types[i].sharding for i in boundary.arrays}
        totals = [0]
        for graph in (region.program.graph for region in self._variants.outline.regions):
            values = (graph.values[v] for v in graph.step.gradients)
            shards = (
                v.resized(local[v.shape].shard_shape(v.shape)) for v in values if v.shape in local
            )
            totals.append(sum(value.size for value in shards))
        return max(totals)

    @functools.cached_property
    def table(self) -> int:
        """The bytes on one device of the largest matrix among the arguments."""
        boundary = self._variants.boundary
        return max(
            (boundary.size(i) for i in boundary.arrays if boundary.types[i].ndim == 2), default=0
        )

    def updates_early(self, room: float) -> bool:
        """Whether running the update in the backward pass is possible, and matters in `room`."""
        if room <= 0:
            return False
        least = self.any_batch[-1].memory
        if self.gradients < tuning.WORTH_COMPILING * min(room, least):
            return False
        if tuning.STEP_OPTIMISM * self.whole_batch[-1].memory > min(room, least + self.gradients):
            return False
        layout = self._variants.layout(self.whole_batch[-1].schedules, ORDERED)
        large = (any(map(layout.flow.is_large, work.outs)) for work in layout.early)
        return any(large) or bool(layout.savings)

    @functools.cached_property
    def slices_update(self) -> bool:
        """Whether ordering the step saves memory even with the schedules that need least."""
        return bool(self._variants.layout(self.any_batch[-1].schedules, ORDERED).savings)


def _is_nested(schedule: Schedule) -> bool:
    """Whether a loop runs in groups of steps, which hides its rows from the rest of the step."""
    loops = (step for step in schedule.backward if isinstance(step, ScanPass))
    return any(segment.inner for loop in loops for segment in loop.segments)
