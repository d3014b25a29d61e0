"""From a request to a record that the compiler has verified, for a gradient or a whole step.

A program has variants, such as one with fused attention, and each has its search. The first that
finds a choice within the limit wins. Its record is cached, and a record from the cache or from a
file is used only after it has been checked against today's program.
"""

import abc
import dataclasses
import math
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from jaxckpt._base.costs import flops
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Budget, Request
from jaxckpt._planner.driver.faults import our_fault, tolerating
from jaxckpt._planner.driver.progress import collecting_seldom, progress
from jaxckpt._planner.driver.refusal import Floor, refusal
from jaxckpt._planner.driver.search import Search, Trial
from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store import cache
from jaxckpt._planner.store.identity import Identity, toolchain
from jaxckpt._planner.store.record import Record


class Planner(abc.ABC):
    """Plans one program on one target, for one request."""

    def __init__(self, target: Target, request: Request) -> None:
        self.target, self.request = target, request

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Hashes of the program."""

    @abc.abstractmethod
    def search(self, variant: str) -> Search:
        """The search of one variant of the program."""

    @abc.abstractmethod
    def searches(self) -> Iterator[Search]:
        """Those that are worth trying, from the most promising."""

    @abc.abstractmethod
    def choose(self) -> Record:
        """The plan for the request, which is found only once.

        Raises:
            BudgetError: No plan keeps the limits.
            ValueError: The memory that was named is more than the device can give.
        """

    @abc.abstractmethod
    def _surroundings(self) -> Hashable:
        """All that bears on the plan, besides the program's identity and the request."""

    @abc.abstractmethod
    def _plain_flops(self) -> int:
        """The FLOPs of the plain step."""

    @abc.abstractmethod
    def _floor(self, least: Trial) -> Floor:
        """Why a trial needs no less."""

    @property
    def baseline(self) -> Trial:
        return self.search("").baseline

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        """The best choice in `limit` bytes of each device, and `host` bytes of each host."""
        for search in self.searches():
            with search.dropping():
                if found := search.within(limit, host):
                    with search.dropping():
                        return self._skipping(search, found, limit, host)
                    return found
        return None

    @abc.abstractmethod
    def _skipping(self, search: Search, found: Trial, limit: int, host: float) -> Trial:
        """A trial in the same limits that skips masked rows too, or else the one that was found."""

    def least(self, host: float = math.inf) -> Trial:
        """The choice that needs least of each device, in `host` bytes of each host if any can.

        Raises:
            RuntimeError: Every plan has failed inside jaxckpt.
        """
        plain, found = self.baseline, list[Trial]()
        for search in self.searches():
            with search.dropping():
                found.append(search.least(host))
        faults = self._faults()
        if not found or (faults and not any(search.has_plans for search in self.searches())):
            first = faults[0]
            raise our_fault(self.request.memory, first, format_size(plain.memory)) from first
        return min(found, key=lambda trial: trial.memory)

    def _faults(self) -> list[Exception]:
        return [fault for search in self.searches() for fault in search.faults]

    def key(self, budget: Budget, host: float) -> Hashable:
        """What a plan is cached by."""
        request = self.request
        asked = budget.size, budget.share, budget.word, host, request.offload, request.options
        return self.identity(), self._surroundings(), asked, toolchain()

    def find(self, budget: Budget, host: float = math.inf, *, afresh: bool = False) -> Record:
        """The plan for a size, a share or "min". It comes from the cache, unless found `afresh`.

        Raises:
            BudgetError: No plan keeps the limits.
        """
        key = self.key(budget, host)
        if afresh or (record := self.recall(key)) is None:
            with progress(), collecting_seldom():
                record = self._solve(budget, host)
            cache.keep(key, record)
        return dataclasses.replace(record, _request=self.request.as_saved(record.budget))

    def recall(self, key: Hashable) -> Record | None:
        """The cached record for a key, if there is one that holds."""
        record = cache.look_up(key)
        return record if record and self._has_graphs_of(record) else None

    def _has_graphs_of(self, record: Record) -> bool:
        """Whether a record's choice can be read, and numbers the nodes of today's graphs."""
        if record._choice is None or record._choice == PLAIN:
            return record._choice == PLAIN
        search = self.search(record._variant)
        with search.dropping():
            return record._fingerprint == search.fingerprint()
        return False

    def _limit(self, budget: Budget) -> int | None:
        """The bytes that a budget allows, or None for as few as possible."""
        return budget.limit(self.baseline.memory)

    def _solve(self, budget: Budget, host: float) -> Record:
        limit = self._limit(budget)
        if limit is not None and (found := self.within(limit, host)):
            return self.as_record(found, limit)
        least = self.least(host)
        if limit is None and least.host <= host:
            return self.as_record(least, least.memory)
        raise self._refusal(budget, limit, host, least)

    def _refusal(self, budget: Budget, limit: int | None, host: float, least: Trial) -> Exception:
        floor = Floor()
        with tolerating("A plan can't be described in full"):
            floor = self._floor(least)
        return refusal(budget, limit or 0, least.memory, floor, len(self._faults()))

    def as_record(self, trial: Trial, limit: int) -> Record:
        """The plan that a trial is, for a limit in bytes."""
        return Record(
            budget=limit,
            _request=self.request.as_saved(limit),
            **self.figures(trial),
            **self._baseline_figures(),
        )

    def _baseline_figures(self) -> dict[str, Any]:
        plain = self.baseline
        return {"baseline_memory": plain.memory, "baseline_seconds": plain.compiled.forecast()}

    def figures(self, trial: Trial) -> dict[str, Any]:
        """A record's fields that follow from its trial."""
        timing = trial.compiled.workload.timing(trial.compiled.calibrate())
        # The longer direction sets the time, as both run at once.
        moving = max(timing.to_device, timing.to_host)
        exposed = timing.seconds - timing.compute - timing.collectives
        fields = {
            "memory": trial.memory,
            "host_memory": trial.host,
            "seconds": timing.seconds,
            "overlapped_seconds": timing.overlapped,
            "transfer_seconds": (timing.to_device, timing.to_host),
            "hidden": min(max(1 - exposed / moving, 0.0), 1.0) if moving else 0.0,
            "device": self.target.name,
            "_identity": self.identity(),
            "_toolchain": toolchain(),
            "_choice": trial.choice,
        }
        if trial.choice == PLAIN:
            return fields
        plain = self._plain_flops()
        return fields | {
            # A schedule can drop dead work, or the user's own recomputation. That is no extra.
            "extra_flops": max(flops(trial.compiled.jaxpr) - plain, 0) / max(plain, 1),
            "_variant": trial.variant,
            "_fingerprint": self.search(trial.variant).fingerprint(),
        }

    def verified(self, saved: Record, host: float = math.inf) -> Record:
        """A plan from elsewhere with the compiler's figures here, or a new one, with a warning."""
        found = self._carried_over(saved, host)
        if isinstance(found, Record):
            return found
        again = self.choose()
        warnings.warn(
            f"This plan was made for {saved.device} with {saved._toolchain}, and does not carry "
            f"over: {found}. It was made again from its own limits and options, and needs "
            f"{format_size(again.memory)}. Save a plan that is made here to avoid that work.",
            stacklevel=2,
        )
        return again

    def _carried_over(self, saved: Record, host: float) -> Record | str:
        """The plan with its figures here, or else why it doesn't hold."""
        if saved._choice is None:
            return "its schedule is for another version of jaxckpt"
        if not self._has_graphs_of(saved):
            return "the function traces differently here"
        search = self.search(saved._variant)
        if saved._choice == PLAIN:
            search.adopt(PLAIN, saved.budget)  # An error here is the user's own.
        with search.dropping():
            try:
                trial = search.adopt(saved._choice, saved.budget)
            except ScheduleError as error:
                return f"its schedule would give wrong gradients, as {error}"
            if trial.fits(saved.budget, host):
                return dataclasses.replace(saved, **self.figures(trial))
            of_the_host = f", and {format_size(trial.host)} of the host," if trial.host else ""
            return f"it needs {format_size(trial.memory)}{of_the_host} here, on {self.target.name}"
        return "its schedule doesn't compile here"
