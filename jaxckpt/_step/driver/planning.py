"""From a traced step and its limits to a verified record."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache
from jax.experimental import multihost_utils

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.memory import available_host_memory
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.placement import compile_only
from jaxckpt._planner.driver.budget import Budget
from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._planner.store.cache import on_disk, remembered
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.identity import constants_of, contents_of, identify, toolchain
from jaxckpt._step.driver.boundary import Boundary, is_on_host
from jaxckpt._step.driver.describe import Description, argument_places
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.refusal import refusal
from jaxckpt._step.driver.request import Request
from jaxckpt._step.driver.search import Search, Trial
from jaxckpt._step.driver.tracing import SIGNATURE, listed
from jaxckpt._step.driver.variants import PLAIN, Program, Variants


class Planning:
    """The plans of one traced step.

    Args:
        boundary: The step.
        request: Its limits.
        options: Its options of `jax.jit`.
        leaves: The arguments that it was first called with, which hold memory already.
    """

    def __init__(
        self,
        boundary: Boundary,
        request: Request,
        options: Mapping[str, Any],
        leaves: Sequence[Any],
    ) -> None:
        self.boundary, self._request = boundary, request
        separate = boundary.target.quirks.separate_host_memory
        self._parks = request.offload is True or (request.offload == "auto" and separate)
        self._searches: dict[bool, Search] = {}
        given = (key for key in SIGNATURE if options.get(key) is not None)
        self._signature = tuple((key, listed(options[key])) for key in given)
        # The bytes of arguments that are in place: off the host, and on it.
        self._present = [0, 0]
        for i in boundary.arrays:
            if isinstance(leaves[i], jax.Array) and not boundary.target.chip:
                self._present[is_on_host(leaves[i].sharding)] += boundary.size(i)

    @functools.cached_property
    def _types(self) -> str:
        closed = self.boundary.closed
        return digest([(a.shape, str(a.dtype)) for a in (*closed.in_avals, *closed.out_avals)])

    @functools.cached_property
    def _identity(self) -> str:
        boundary = self.boundary
        shardings = [
            s and (getattr(s, "spec", ()), getattr(getattr(s, "mesh", None), "shape_tuple", ()))
            for s in (*boundary.in_shardings(()), *boundary.out_shardings)
        ]
        return digest(
            contents_of(boundary.closed.jaxpr),
            constants_of(x for x in boundary.closed.consts if not isinstance(x, jax.Ref)),
            (boundary.target.name, shardings, [sorted(side) for side in boundary.pinned]),
            (boundary.donated, sorted(boundary.feeds.items()), boundary.names),
            (sorted(boundary.options.items()), list(boundary.marks.options.values())),
            toolchain(),
        )

    def _search(self, rewrites: bool) -> Search:
        if rewrites not in self._searches:
            variants = Variants(
                self.boundary, self._request.options, parks=self._parks, rewrites=rewrites
            )
            first = next(iter(self._searches.values()), None)
            self._searches[rewrites] = Search(variants, self._request.offload is True, first)
        return self._searches[rewrites]

    def program(self, record: StepRecord) -> Program:
        return self._search(record._rewrites).variants.program(record._choice)

    def record(self) -> StepRecord:
        """The plan, which is found only once.

        Raises:
            BudgetError: No plan keeps the limits.
        """
        request, host = self._request, self._host_limit()
        budget = request.memory
        if budget.word == "auto":
            budget = Budget(budget.given, size=self.boundary.target.free_memory(-self._present[0]))

        def find(host: float) -> StepRecord:
            asked = budget.size, budget.share, budget.word, host, request.offload, request.options
            key, solve = (self._identity, asked, _version()), lambda: self._solve(budget, host)
            return remembered(_records, key, lambda: on_disk(key, solve, StepRecord.load))

        # What is free on the host changes from run to run, and seldom changes the plan.
        found = None
        with contextlib.suppress(*[BudgetError] * (host < math.inf)):
            found = find(math.inf)
        if found is None or found.host_memory > host:
            found = find(host)
        given = "auto" if request.host is None else request.host
        asked = request.memory.word or found.budget, given, request.offload
        options = dataclasses.astuple(request.options)
        return dataclasses.replace(
            found, _request=asked, _options=options, _signature=self._signature
        )

    def _host_limit(self) -> float:
        hardware = self.boundary.target.hardware
        if self._request.host is not None:
            return self._request.host
        if compile_only(hardware[0]) or not self._parks:
            return math.inf
        free = available_host_memory() + self._present[1] * self._search(True).per_host
        if len({device.process_index for device in hardware}) > 1:
            # Every process must arrive at the same plan.
            free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
        return free

    def _solve(self, budget: Budget, host: float) -> StepRecord:
        search = self._search(True)
        with search.progress():
            limit = budget.limit(search.baseline.memory)
            found = search.least(host) if limit is None else search.within(limit, host)
            # The compiler may refuse a fused kernel, as it does for a sharded sequence.
            if search.has_failed and (found is None or found.choice == PLAIN):
                search = self._search(False)
                found = search.least(host) if limit is None else search.within(limit, host)
            if found is None or found.host > host:
                raise refusal(search, self._request, limit, host)
            return self._described(search, found, found.memory if limit is None else limit)

    def _described(self, search: Search, trial: Trial, limit: int) -> StepRecord:
        choice, baseline, compiled = trial.choice, search.baseline, trial.compiled
        timing = compiled.workload.timing(compiled.calibrate())
        # The longer direction sets the time, as both run at once.
        moving = max(timing.to_device, timing.to_host)
        exposed = timing.seconds - timing.compute - timing.collectives
        actions, timeline, graphs = ("runs the plain step",), (), ()
        places = argument_places(search.variants, self.boundary.pinned[0])
        if choice != PLAIN:
            said = Description(search.variants, choice)
            actions, places, timeline = tuple(said.actions()), said.places(), said.timeline()
            graphs = _graphs(search)
        return StepRecord(
            budget=limit,
            memory=trial.memory,
            host_memory=trial.host,
            baseline_memory=baseline.memory,
            device=self.boundary.target.name,
            actions=actions,
            _request=(),
            _signature=(),
            _toolchain=toolchain(),
            _types=self._types,
            _identity=self._identity,
            _graphs=graphs,
            _choice=choice,
            _rewrites=search.variants.rewrites,
            _places=places,
            _timeline=timeline,
            seconds=timing.seconds,
            baseline_seconds=baseline.compiled.forecast(),
            overlapped_seconds=timing.overlapped,
            transfer_seconds=(timing.to_device, timing.to_host),
            hidden=float(np.clip(1 - exposed / moving, 0, 1)) if moving else 0.0,
        )

    def verified(self, saved: StepRecord) -> StepRecord:
        """A saved plan with the compiler's figures here, or a new one if it does not carry over.

        Raises:
            ValueError: It is for other arguments or results.
        """
        if saved._types != self._types:
            raise ValueError(
                "This plan doesn't match the step that it is applied to: the shapes or dtypes of "
                "its arguments or results differ from those it was made for. Use jaxckpt.jit, "
                "which plans for each shape."
            )
        obstacle, search = "the step traces differently", self._search(saved._rewrites)
        if saved._choice == PLAIN or saved._graphs == _graphs(search):
            try:
                trial = search.measure(saved._choice)
            except ScheduleError as error:
                obstacle = f"its schedule would give wrong gradients, as {error}"
            else:
                if trial.memory <= saved.budget and trial.host <= self._host_limit():
                    if saved._identity == self._identity and saved.memory == trial.memory:
                        return saved
                    found = self._described(search, trial, saved.budget)
                    return dataclasses.replace(
                        found,
                        _request=saved._request,
                        _options=saved._options,
                        _signature=self._signature,
                    )
                obstacle = (
                    f"it needs {format_size(trial.memory)}, and {format_size(trial.host)} of the "
                    f"host, here on {self.boundary.target.name}"
                )
        found = self.record()
        warnings.warn(
            f"This plan was made for {saved.device} with {saved._toolchain}, and does not carry "
            f"over: {obstacle}. It was made again, and needs {format_size(found.memory)}.",
            stacklevel=2,
        )
        return found


def _graphs(search: Search) -> tuple[str, ...]:
    return tuple(identify(part.program).fingerprint for part in search.variants.parts.found)


_records = LRUCache[Hashable, StepRecord](64)


def forget() -> None:
    """Empties this process's cache of plans."""
    _records.clear()


@functools.cache
def _version() -> str:
    """A hash of this package's source, as the numbers in a choice depend on it."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
