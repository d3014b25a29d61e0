"""Planning a derivative of a planned step, such as a Hessian-vector product."""

import contextlib
import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from jax.extend.core import Jaxpr

from jaxckpt._base.costs import flops
from jaxckpt._base.errors import BudgetError
from jaxckpt._planner.devices.placement import InputShardings
from jaxckpt._planner.devices.target import Target, target_of
from jaxckpt._planner.driver.budget import Budget, Options, Request, parse_budget
from jaxckpt._planner.driver.planning import GradientPlanner
from jaxckpt._planner.driver.programs import Planning, planning_of
from jaxckpt._planner.frontend.program import Program, is_staged
from jaxckpt._planner.store.record import Record


@dataclasses.dataclass(frozen=True)
class DerivedPlanner:
    """Gives a derivative the `share` of its own plain memory that the step has, or the least.

    Attributes:
        share: None if the step has the least memory, and so must its derivatives.
        size: The step's budget, in bytes.
        placement: The step's shardings. A lowering rule can't see those of its operands.
        is_gradient: Whether the derivative is another gradient of the loss, which must fit `size`.
    """

    share: Fraction | None
    size: int
    device: Any
    options: Options
    placement: InputShardings
    is_gradient: bool = False

    @classmethod
    def of(cls, record: Record, device: Any = None) -> "DerivedPlanner":
        share = None if record._least else Fraction(record.budget, max(record.baseline_memory, 1))
        return cls(share, record.budget, device, Request.of(record).options, record._placement)

    def for_gradient(self) -> "DerivedPlanner":
        return dataclasses.replace(self, is_gradient=True)

    def _record(self, planning: Planning, target: Target) -> Record:
        def within(budget: Budget) -> Record:
            return GradientPlanner(planning, target, budget, self.options).choose()

        if self.share is not None and self.is_gradient:
            return within(parse_budget(self.size))
        if self.share is not None:
            # No budget was named for this derivative, so there is none to refuse.
            with contextlib.suppress(BudgetError):
                return within(Budget(self.share, share=self.share))
        return within(parse_budget("min"))

    def __call__(self, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        # Every result counts as a gradient, as any may come from the backward half.
        planning = planning_of(Program(lambda *_: [], jaxpr, len(jaxpr.outvars), flops(jaxpr)))
        target = target_of(operands, self.device, arguments=0 if is_staged() else len(operands))
        target = target.placed_like(self.placement)
        record = self._record(planning, target)
        if record._schedule is None:
            return planning.plain(*operands)[1]
        step = planning.step_of(record, target.quirks)
        return step.whole(*operands)[1]
