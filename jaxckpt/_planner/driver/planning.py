"""From a traced gradient and a budget to a record that the compiler has verified."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from cachetools import LRUCache

from jaxckpt._base.sizes import format_size, nbytes
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.bands import GradientSearch
from jaxckpt._planner.driver.budget import DEFAULTS, Budget, Options, Request
from jaxckpt._planner.driver.faults import described
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.padding import with_skipping
from jaxckpt._planner.driver.planner import Planner
from jaxckpt._planner.driver.programs import Planning, plannings, shared
from jaxckpt._planner.driver.refusal import Floor
from jaxckpt._planner.driver.search import Search, Trial
from jaxckpt._planner.emit.step import planned_step
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store.cache import records, remembered
from jaxckpt._planner.store.identity import Identity, constants_of, toolchain
from jaxckpt._planner.store.record import Record

_searches = LRUCache[Hashable, GradientSearch](8)
_verified = LRUCache[Hashable, Record](64)


class GradientPlanner(Planner):
    """Plans a gradient. Only its working memory counts."""

    def __init__(
        self, planning: Planning, target: Target, budget: Budget, options: Options = DEFAULTS
    ) -> None:
        super().__init__(target, Request(budget, options=options))
        self._planning, self._constants = planning, constants_of(target.constants.values())
        self._searches: dict[str, GradientSearch] = {}
        self._setting = target.describe(), self._constants, toolchain()

    @functools.cached_property
    def _fused(self) -> str:
        return self._planning.fused(self.target, self.request.options)

    def identity(self) -> Identity:
        return self._planning.identity

    def search(self, variant: str) -> GradientSearch:
        planning, options = self._planning, self.request.options
        variant = variant if planning.variant(variant).kernels else ""

        def make() -> GradientSearch:
            gradient = Gradient(planning, self.target, variant, options)
            return GradientSearch(gradient, options.objective, self.search("") if variant else None)

        if variant not in self._searches:
            key = shared((self.key_of(variant), options))
            self._searches[variant] = remembered(_searches, key, make)
        return self._searches[variant]

    def searches(self) -> Iterator[Search]:
        # Written out, attention can be sliced along its queries, which a kernel can't.
        return map(self.search, dict.fromkeys((self._fused, "")))

    def _skipping(self, search: Search, found: Trial, limit: int, host: float) -> Trial:
        # A budget that the plain step meets changes nothing.
        return found if found.choice == PLAIN else with_skipping(search, found, limit)

    def choose(self) -> Record:
        budget, program = self.request.memory, self._planning.program
        if budget.word == "auto":
            results = sum(nbytes(v.aval) for v in program.step.outvars)
            free = self.target.free_memory(results, program.parameters)
            sized = dataclasses.replace(budget, size=free, word=None)
            planner = GradientPlanner(self._planning, self.target, sized, self.request.options)
            return planner.find(sized)
        found = self.find(budget)
        if budget.size is not None:
            asked = f"The plan for {budget}, of {format_size(found.memory)},"
            self.target.check_memory(found.memory, asked)
        return found

    def _carried_over(self, saved: Record, host: float) -> Record | str:
        kernels = self._planning.variant(saved._variant).kernels
        obstacle = fusing.obstacle(saved._variant, kernels, self.target)
        return obstacle or super()._carried_over(saved, host)

    def key_of(self, variant: str) -> Hashable:
        """All that bears on the compiler's figures for a variant."""
        fingerprint = self._planning.variant(variant).fingerprint
        return self.identity(), variant, fingerprint, self._setting

    def _surroundings(self) -> Hashable:
        return self.key_of(self._fused)

    def _plain_flops(self) -> int:
        return self._planning.program.flops

    def figures(self, trial: Trial) -> dict[str, Any]:
        placed = {"_placement": self.target.placement(), "_constants": self._constants}
        return super().figures(trial) | placed

    def _floor(self, least: Trial) -> Floor:
        graph = self._planning.cited().variant(least.variant).program.graph
        schedule = least.schedule
        weights = {graph.values[v].shape for v in graph.step.gradients} - {()}
        held = explain.at_peak(graph, schedule.steps if schedule else graph.step.nodes)
        fixed = sum(size for _, v, size in held if graph.values[v].shape in weights)
        return Floor(
            explain.largest_values(graph, schedule),
            min(fixed // self.target.devices, least.memory),
            obstacles=described(lambda: obstacles(graph, schedule, least=True)),
        )


def verified(planning: Planning, saved: Record, target: Target) -> Record:
    """A plan with the compiler's figure for `target`, or a new one if it doesn't hold there.

    Raises:
        ValueError: The plan is for another function.
    """
    planning.check_model(saved)
    request = Request.of(saved)
    planner = GradientPlanner(planning, target, request.memory, request.options)
    key = planner.key_of(saved._variant), saved
    return remembered(_verified, key, lambda: planner.verified(saved))


def forget() -> None:
    """Empties the caches of this process."""
    for cache in (plannings, _searches, records, _verified):
        cache.clear()
    planned_step.cache_clear()
