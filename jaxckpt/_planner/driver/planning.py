"""From a traced call and a budget to a verified record, and from a record to functions."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Budget, parse_budget
from jaxckpt._planner.driver.search import Outcome, Search
from jaxckpt._planner.emit.step import PlannedStep, plain_step
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store import cache
from jaxckpt._planner.store.identity import Identity, identify, toolchain
from jaxckpt._planner.store.record import Record


class Planning:
    """All that is derived from one exact program. Calls that trace alike share it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._steps = cache.Recent[PlannedStep](4)

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.program.graph, self.program.step, self.program.parameters)

    @functools.cached_property
    def plain(self) -> Any:
        return jax.jit(plain_step(self.program.step, self.program.outputs))

    def step(self, schedule: Schedule) -> PlannedStep:
        return self._steps.get(schedule, lambda: PlannedStep(self.program.graph, schedule))

    def search(self, target: Target) -> Search:
        key = self.identity.fingerprint, target.describe(), toolchain()
        return _searches.get(key, lambda: Search(self.program, target))

    def record(self, target: Target, budget: Budget) -> Record:
        """The plan for a budget, which is found only once."""
        key = self.identity.fingerprint, target.describe(), toolchain()

        def find() -> Record:
            resolved = budget
            if budget.word == "auto":
                results = self.program.graph.step.outputs + self.program.graph.step.gradients
                reserved = sum(self.program.graph.sizes[v] for v in results)
                free = target.free_memory(reserved, self.program.parameters)
                resolved = Budget(budget.given, size=free)
            request = resolved.size, resolved.share, resolved.word
            return cache.on_disk((key, request), lambda: self._solve(target, resolved))

        return _records.get((key, budget.size, budget.share, budget.word), find)

    def _solve(self, target: Target, budget: Budget) -> Record:
        search = self.search(target)
        with search.progress():
            limit = budget.limit(search.baseline.memory)
            outcome = search.least() if limit is None else search.within(limit)
            if outcome is None:
                least = search.least()
                largest = explain.largest_values(self.program.graph, least.schedule)
                mostly = f", mostly {'; '.join(largest)}" if largest else ""
                raise BudgetError(
                    f"{budget} can't be kept: the least possible is {format_size(least.memory)} "
                    f"({least.memory} bytes){mostly}. Raise the budget or use a smaller batch.",
                    least.memory,
                )
        return self.describe(target, outcome, limit)

    def describe(self, target: Target, outcome: Outcome, limit: int | None) -> Record:
        return Record(
            budget=outcome.memory if limit is None else limit,
            memory=outcome.memory,
            baseline_memory=self.search(target).baseline.memory,
            extra_flops=outcome.extra_flops,
            device=target.name,
            actions=explain.actions(self.program.graph, outcome.schedule),
            argnums=0,
            has_aux=False,
            _least=limit is None,
            _placement=target.placement(),
            _toolchain=toolchain(),
            _identity=self.identity,
            _schedule=outcome.schedule,
        )

    def check(self, record: Record) -> bool:
        """Whether the record's schedule is valid here. Raises if it is for another function."""
        ours, theirs = self.identity, record._identity
        if ours.fingerprint == theirs.fingerprint:
            return True
        # Another version of JAX may write the same function in other primitives.
        same_jax = record._toolchain == toolchain()
        if ours.signature != theirs.signature or (
            same_jax and ours.operations != theirs.operations
        ):
            raise ValueError(
                "This plan doesn't match the loss that it is applied to: the function, or the "
                "shapes or dtypes of its arguments, differ from those it was made for. Make a new "
                "plan with jaxckpt.plan, or use jaxckpt.value_and_grad, which plans for each shape."
            )
        return False

    def verified(self, record: Record, target: Target) -> Record:
        """The record with the compiler's figure for `target`, or a new one if that is too high."""

        def verify() -> Record:
            search = self.search(target)
            if self.check(record):
                schedule = record._schedule
                outcome = search.baseline if schedule is None else search.measure(schedule)
                if outcome.memory <= record.budget:
                    return dataclasses.replace(record, memory=outcome.memory)
            new = self.record(target, parse_budget("min" if record._least else record.budget))
            if (record.device, record._toolchain) != (new.device, new._toolchain):
                warnings.warn(
                    f"This plan was made for {record.device} with {record._toolchain}, and does "
                    f"not carry over to {new.device} with {new._toolchain}. It was made again, and "
                    f"needs {format_size(new.memory)}. Call jaxckpt.plan here to save that work.",
                    stacklevel=2,
                )
            return new

        return _records.get((self.identity, target.describe(), toolchain(), record), verify)


_plannings = cache.Recent[Planning](16)
_searches = cache.Recent[Search](8)
_records = cache.Recent[Record](256)


def planning_of(program: Program) -> Planning:
    # The step has no derivative rules left to run, but it does hold its host callbacks.
    key: Any = jaxpr_key(program.step, rules=program.has_effects)
    return _plannings.get(key and (key, program.parameters), lambda: Planning(program))
