"""A traced step with its plan, and the program to call.

With `tune=N`, the N best plans all give the same result, so they take turns on the user's own
steps. For `tune=3`, steps 1 and 2 run the plan that the model ranks first, 3 and 4 the second, and
5 and 6 the third. From then on every step runs the one that was fastest, and so does a later job.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._planner import tuning
from jaxckpt._planner.devices import processes
from jaxckpt._planner.driver.budget import Request
from jaxckpt._planner.driver.faults import log
from jaxckpt._planner.driver.progress import collecting_seldom, progress
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store import cache
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.record import Record
from jaxckpt._step.driver.boundary import Boundary
from jaxckpt._step.driver.planning import StepPlanner
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.rivals import rivals
from jaxckpt._step.driver.variants import StepProgram


class _Ready(NamedTuple):
    """A plan with its program, which has no `executable` for a card that is only named."""

    record: Record
    program: StepProgram
    jitted: Any
    executable: Any


class Planned:
    """Plans a step, or verifies a `saved` plan for it. `StepPlanner` describes the other arguments.

    Attributes:
        boundary: The step.
        program: The plan's program. Tuning never changes which of its inputs are on the host.
        jitted: That as a jitted function.
        executable: What to call, with the arguments of `jitted`. It is the program that was
            checked, or None for a card that is only named.
        is_settled: Whether calling `jitted` would run that same executable, now and later.
    """

    def __init__(
        self,
        boundary: Boundary,
        request: Request,
        options: Mapping[str, Any],
        leaves: Sequence[Any],
        saved: Record | None = None,
    ) -> None:
        self.boundary = boundary
        self._planning = planning = StepPlanner(boundary, request, options, leaves)
        self._times: list[float] = []
        with progress(), collecting_seldom():
            record = planning.from_file(saved) if saved else planning.choose()
            tunes = request.tune > 1 and planning.runs and record._choice != PLAIN
            self._key = record._identity, record._toolchain, record._request, record.device
            self._key += record.budget, request.tune
            tuned = self._tuned_before() if tunes else None
            self._plans = [self._ready(planning.compiled_to_run(tuned or record))]
            if tunes and tuned is None:
                self._plans += self._rivals(request.tune - 1)
        planning.release()
        self._use(self._plans[0])
        if len(self._plans) > 1:
            self.executable, self.is_settled = self._timed, False

    def record(self) -> StepRecord:
        """The plan that is in use, with what it does."""
        if self._described is None:
            self._described = self._planning.describe(self._record)
        return self._described

    def reserve_host(self) -> None:
        """Pins the host memory that the plan needs. Do so before any argument moves there."""
        needed = max(plan.record.host_memory for plan in self._plans)
        self.boundary.target.reserve_host(needed, self._planning.on_host)

    def _ready(self, record: Record) -> _Ready:
        search = self._planning.search(record._variant)
        if not search.runs:
            program = search.variants.program(record._choice or PLAIN)
            return _Ready(record, program, program.jitted(self.boundary), None)
        executable = self._planning.trial_of(record).compiled.executable
        program, jitted, *_ = search.built(record._choice or PLAIN)
        return _Ready(record, program, jitted, executable)

    def _use(self, plan: _Ready) -> None:
        self._record, self.program, self.jitted, _ = plan
        self.executable: Callable[..., Any] | None = plan.executable
        self.is_settled = plan.executable is not None and not plan.executable.fell_back
        self._described: StepRecord | None = None

    def _tuned_before(self) -> Record | None:
        """The plan that an earlier run found fastest, if every process knows of the same one."""
        found = self._planning.recall(self._key)
        name = int(digest(found and found._choice)[:7], 16)
        return found if len(set(self._of_each_process(name))) == 1 else None

    def _rivals(self, count: int) -> list[_Ready]:
        """Up to `count` more plans within the limits, whose inputs are where the best one's are."""
        planning, (best, program, *_) = self._planning, self._plans[0]
        search, limits = planning.search(best._variant), (best.budget, planning.host.size)
        found: dict[Any, _Ready] = {}
        with search.dropping():
            choices = rivals(search, best._choice or PLAIN, program.hosted, best.budget)
            for choice in itertools.islice(choices, tuning.TRIALS_FOR_A_RIVAL * count):
                trial = search.attempt(
                    lambda choice=choice: choice, run_in=search.early(best.budget)
                )
                if not (trial and trial.fits(*limits)):
                    continue
                trial = search.adopt(choice, best.budget)
                ready = self._ready(dataclasses.replace(best, **planning.figures(trial)))
                if trial.fits(*limits) and ready.program.hosted == program.hosted:
                    found[choice] = ready
                if len(found) == count:
                    break
        return list(found.values())

    def _timed(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one step with the plan whose turn it is. After the last turn, the fastest stays."""
        if len(self._plans) == 1:  # The caller has kept this method.
            return self._plans[0].executable(*args, **kwargs)
        plan = self._plans[len(self._times) // tuning.TIMED_STEPS]
        jax.block_until_ready((args, kwargs))
        start = time.perf_counter()
        results = jax.block_until_ready(plan.executable(*args, **kwargs))
        self._times.append(time.perf_counter() - start)
        if len(self._times) == len(self._plans) * tuning.TIMED_STEPS:
            self._keep_the_fastest()
        return results

    def _keep_the_fastest(self) -> None:
        steps, microseconds = tuning.TIMED_STEPS, []
        for start in range(0, len(self._times), steps):
            # A step is over when the slowest process is. They share numbers of 31 bits.
            own = min(round(1e6 * min(self._times[start : start + steps])), 2**31 - 1)
            microseconds.append(max(self._of_each_process(own)))
        log.info("The plans took %s microseconds for a step.", microseconds)
        fastest = self._plans[microseconds.index(min(microseconds))]
        self._plans = [fastest]
        self._use(fastest)
        cache.keep(self._key, fastest.record)

    def _of_each_process(self, number: int) -> list[int]:
        owners = {device.process_index for device in self.boundary.target.hardware}
        return processes.gathered(number) if len(owners) > 1 else [number]
