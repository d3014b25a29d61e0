"""Planning a derivative of a planned step, such as a Hessian-vector product."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from jax.extend.core import Jaxpr

from jaxckpt._base.costs import flops
from jaxckpt._base.errors import BudgetError
from jaxckpt._planner.devices.target import target_of
from jaxckpt._planner.driver.budget import Budget, Options, parse_budget
from jaxckpt._planner.driver.planning import planning_of
from jaxckpt._planner.driver.reuse import device_count
from jaxckpt._planner.frontend.program import Program, is_staged
from jaxckpt._planner.store.record import Record


@dataclasses.dataclass(frozen=True)
class DerivedPlanner:
    """Gives a derivative the `share` of its own plain memory that the step has, or the least."""

    share: Fraction | None
    device: Any
    options: Options

    @classmethod
    def of(cls, record: Record, device: Any = None) -> "DerivedPlanner | None":
        """That for a plan. A sharded one has none, as a lowering rule can't see its shardings."""
        if device_count(record._placement) > 1:
            return None
        share = None if record._least else Fraction(record.budget, max(record.baseline_memory, 1))
        return cls(share, device, Options(record.objective))

    def __call__(self, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        # Every result counts as a gradient, as any may come from the backward half.
        planning = planning_of(Program(lambda *_: [], jaxpr, len(jaxpr.outvars), flops(jaxpr)))
        target = target_of(operands, self.device, arguments=0 if is_staged() else len(operands))
        least = parse_budget("min")
        try:
            budget = Budget(self.share, share=self.share) if self.share else least
            record = planning.record(target, budget, self.options)
        except BudgetError:
            record = planning.record(target, least, self.options)
        if record._schedule is None:
            return planning.plain(*operands)[1]
        step = planning.variant(record._variant).step(record._schedule, target.quirks)
        return step.whole(*operands)[1]
