"""From a traced step and its limits to a verified record."""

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
from jaxckpt._base.sizes import format_size, parse_size
from jaxckpt._planner.devices.placement import compile_only
from jaxckpt._planner.driver.budget import Budget, parse_budget
from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._planner.store.cache import on_disk, remembered
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.identity import constants_of, contents_of, identify, toolchain
from jaxckpt._step.driver.boundary import Boundary, is_on_host
from jaxckpt._step.driver.describe import Description, argument_places
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.search import Search, Trial
from jaxckpt._step.driver.tracing import SIGNATURE, listed
from jaxckpt._step.driver.variants import PLAIN, Variants


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for. A `host` of None is what the host has free."""

    memory: Budget
    host: int | None
    offload: bool | str

    @classmethod
    def parse(cls, memory: Any, host_memory: Any, offload: Any) -> "Request":
        if not isinstance(offload, bool) and offload != "auto":
            raise ValueError(f'offload={offload!r} must be True, False or "auto".')
        try:
            budget = parse_budget(memory)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("budget=", "memory=", 1)) from None
        free = isinstance(host_memory, str) and host_memory.strip().lower() == "auto"
        return cls(
            budget, None if free else parse_size(host_memory, argument="host_memory"), offload
        )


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
        self.variants, self._boundary, self._request = Variants(boundary), boundary, request
        self._search = Search(self.variants, request.offload)
        given = (key for key in SIGNATURE if options.get(key) is not None)
        self._signature = tuple((key, listed(options[key])) for key in given)
        # The bytes of arguments that are in place: off the host, and on it.
        self._present = [0, 0]
        for i in boundary.arrays:
            if isinstance(leaves[i], jax.Array) and not boundary.target.chip:
                self._present[is_on_host(leaves[i].sharding)] += boundary.size(i)

    @functools.cached_property
    def _types(self) -> str:
        closed = self._boundary.closed
        return digest([(a.shape, str(a.dtype)) for a in (*closed.in_avals, *closed.out_avals)])

    @functools.cached_property
    def _identity(self) -> str:
        boundary = self._boundary
        shardings = [
            s and (getattr(s, "spec", ()), getattr(getattr(s, "mesh", None), "shape_tuple", ()))
            for s in (*boundary.in_shardings(()), *boundary.out_shardings)
        ]
        return digest(
            contents_of(boundary.closed.jaxpr),
            constants_of(x for x in boundary.closed.consts if not isinstance(x, jax.Ref)),
            (boundary.target.name, shardings, [sorted(side) for side in boundary.pinned]),
            (boundary.donated, sorted(boundary.feeds.items()), boundary.names),
            sorted(boundary.options.items()),
            toolchain(),
        )

    def record(self) -> StepRecord:
        """The plan, which is found only once.

        Raises:
            BudgetError: No plan keeps the limits.
        """
        budget = self._request.memory
        if budget.word == "auto":
            budget = Budget(budget.given, size=self._boundary.target.free_memory(-self._present[0]))
        host = self._host_limit()
        # What is free on the host changes from run to run, and seldom changes the plan.
        for limit in dict.fromkeys((math.inf, host)):
            asked = budget.size, budget.share, budget.word, limit, self._request.offload
            key = self._identity, asked, _version()
            solve = functools.partial(self._solve, budget, limit)
            find = functools.partial(on_disk, key, solve, StepRecord.load)
            found = remembered(_records, key, find)
            if found.host_memory <= host:
                break
        given = "auto" if self._request.host is None else self._request.host
        request = self._request.memory.word or found.budget, given, self._request.offload
        return dataclasses.replace(found, _request=request, _signature=self._signature)

    def _host_limit(self) -> float:
        target = self._boundary.target
        if self._request.host is not None:
            return self._request.host
        if compile_only(target.hardware[0]) or not (
            self._search.may_park or self._request.offload is True
        ):
            return math.inf
        free = available_host_memory() + self._present[1] * self._search.per_host
        if len({device.process_index for device in target.hardware}) > 1:
            # Every process must arrive at the same plan.
            free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
        return free

    def _solve(self, budget: Budget, host: float) -> StepRecord:
        search = self._search
        with search.progress():
            limit = budget.limit(search.baseline.memory)
            found = search.least(host) if limit is None else search.within(limit, host)
            if found is None or found.host > host:
                raise self._refusal(budget, limit, host)
            return self._described(found, found.memory if limit is None else limit)

    def _refusal(self, budget: Budget, limit: int | None, host: float) -> BudgetError:
        search, request = self._search, self._request
        asked = str(budget).replace("budget=", "memory=", 1)
        lean = None
        if host < math.inf:
            lean = search.least(host) if limit is None else search.leanest(limit)
        if lean:
            given = "host_memory" if request.host is not None else 'host_memory="auto"'
            places = Description(self.variants, lean.choice).places()
            lines = (f"{format_size(n * search.per_host)}: {name}" for name, _, n in places if n)
            fix = 'use offload="auto"' if request.offload is True else "give the card more"
            return BudgetError(
                f"{given} of {format_size(host)} can't be kept with {asked}: the least possible is "
                f"{format_size(lean.host)} ({lean.host} bytes) on each host, which holds:"
                f"{_listed(lines)}Raise host_memory, or {fix}.",
                lean.host,
            )
        least, boundary = search.least(host), self._boundary
        fixes = ["Raise memory, or use a smaller batch."]
        if any(
            not boundary.donated[i] and boundary.size(i) > least.memory / 100
            for i in boundary.feeds.values()
        ):
            fixes.append("Donate the state that the step replaces, with donate_argnums.")
        if request.offload is False and boundary.target.quirks.separate_host_memory:
            fixes.append('With offload="auto", state can wait on the host.')
        if self.variants.parts.stock:
            fixes.append(
                "The step takes a gradient with jax.grad or jax.value_and_grad: change that one "
                "name to jaxckpt.grad or jaxckpt.value_and_grad, which get every technique."
            )
        described = Description(self.variants, least.choice)
        if blocked := described.obstacles():
            fixes.append(f"In the way of slicing:{_listed(blocked).rstrip()}")
        return BudgetError(
            f"{asked} can't be kept: the least possible is {format_size(least.memory)} "
            f"({least.memory} bytes), mostly:"
            f"{_listed(described.fills())}{' '.join(fixes)}",
            least.memory,
        )

    def _described(self, trial: Trial, limit: int) -> StepRecord:
        choice, baseline, compiled = trial.choice, self._search.baseline, trial.compiled
        timing = compiled.workload.timing(compiled.calibrate())
        # The longer direction sets the time, as both run at once.
        moving = max(timing.to_device, timing.to_host)
        exposed = timing.seconds - timing.compute - timing.collectives
        actions, timeline, graphs = ("runs the plain step",), (), ()
        places = argument_places(self.variants, self._boundary.pinned[0])
        if choice != PLAIN:
            said = Description(self.variants, choice)
            actions, places, timeline = tuple(said.actions()), said.places(), said.timeline()
            graphs = self._graphs()
        return StepRecord(
            budget=limit,
            memory=trial.memory,
            host_memory=trial.host,
            baseline_memory=baseline.memory,
            device=self._boundary.target.name,
            actions=actions,
            _request=(),
            _signature=(),
            _toolchain=toolchain(),
            _types=self._types,
            _identity=self._identity,
            _graphs=graphs,
            _choice=choice,
            _places=places,
            _timeline=timeline,
            seconds=timing.seconds,
            baseline_seconds=baseline.compiled.forecast(),
            overlapped_seconds=timing.overlapped,
            transfer_seconds=(timing.to_device, timing.to_host),
            hidden=float(np.clip(1 - exposed / moving, 0, 1)) if moving else 0.0,
        )

    def _graphs(self) -> tuple[str, ...]:
        return tuple(identify(part.program).fingerprint for part in self.variants.parts.found)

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
        obstacle = "the step traces differently"
        if saved._choice == PLAIN or saved._graphs == self._graphs():
            try:
                trial = self._search.measure(saved._choice)
            except ScheduleError as error:
                obstacle = f"its schedule would give wrong gradients, as {error}"
            else:
                if trial.memory <= saved.budget and trial.host <= self._host_limit():
                    if saved._identity == self._identity and saved.memory == trial.memory:
                        return saved
                    found = self._described(trial, saved.budget)
                    return dataclasses.replace(
                        found, _request=saved._request, _signature=self._signature
                    )
                obstacle = (
                    f"it needs {format_size(trial.memory)}, and {format_size(trial.host)} of the "
                    f"host, here on {self._boundary.target.name}"
                )
        found = self.record()
        warnings.warn(
            f"This plan was made for {saved.device} with {saved._toolchain}, and does not carry "
            f"over: {obstacle}. It was made again, and needs {format_size(found.memory)}.",
            stacklevel=2,
        )
        return found


_records = LRUCache[Hashable, StepRecord](64)


def forget() -> None:
    """Empties this process's cache of plans."""
    _records.clear()


@functools.cache
def _version() -> str:
    """A hash of this package's source, as the numbers in a choice depend on it."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def _listed(lines: Any) -> str:
    return "".join(f"\n  {line}" for line in lines) + "\n"
