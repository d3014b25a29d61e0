"""One step, compiled and surveyed: all that a report needs of the planner."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.analysis.survey import Survey
from jaxckpt._planner.analysis.timeline import timeline
from jaxckpt._planner.api.frontiers import gradient_step
from jaxckpt._planner.api.plans import Plan, prepare
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import parse_budget
from jaxckpt._planner.driver.faults import described
from jaxckpt._planner.driver.gradient import roofline
from jaxckpt._planner.driver.planning import GradientPlanner, verified
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.frontend.selection import select, select_again
from jaxckpt._planner.frontend.written import AsWritten, NamingBuilder, in_order


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A gradient step on its target.

    Attributes:
        plan: The plan that it follows, with its figures here. None if it runs as written.
        memory: The compiler's figure.
        seconds: Its modelled time.
        baseline_seconds: That of the step as written.
        timeline: The (share of the time gone, bytes in use), in order.
        obstacles: What blocks slicing, a line each.
    """

    program: Program
    target: Target
    plan: Any
    memory: int
    seconds: float
    baseline_seconds: float
    survey: Survey
    timeline: tuple[tuple[float, int], ...]
    obstacles: tuple[str, ...]

    def step_of(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """The gradient step of another function of the program's inputs."""
        return gradient_step(loss, self.program.parameters)


def inspect_step(
    loss: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    argnums: Any,
    filter: Any,
    has_aux: bool,
    device: Any,
    plan: Plan | None,
) -> Inspection:
    """Traces and compiles a loss's step. `jaxckpt.report` describes the arguments."""
    if plan is None:
        chosen = select(args, kwargs, argnums, filter)
    elif plan._trained:
        chosen = select_again(args, kwargs, plan.argnums, plan._trained)
    else:
        chosen = select(args, kwargs, plan.argnums)
    planning, target = prepare(*chosen.call(loss), plan.has_aux if plan else has_aux, device)
    latest, planner = planning.cited(), GradientPlanner(planning, target, parse_budget("100%"))
    record = plan and verified(planning, plan, target)
    if record and record._schedule:
        program, schedule = latest.variant(record._variant).program, record._schedule
        flat = program.flattened(NamingBuilder)
        memory, seconds = record.memory, record.seconds or 0.0
        baseline = record.baseline_seconds if record.device == getattr(plan, "device", "") else None
        baseline = baseline or planner.baseline.compiled.forecast()
    else:
        record, program = None, latest.program
        flat = AsWritten(program.step, program.outputs, target.quirks)
        schedule, plain = in_order(flat.graph), planner.baseline
        memory, seconds = plain.memory, plain.compiled.forecast()
        baseline = seconds
    survey = Survey(flat.graph, schedule, flat.names)
    points = timeline(flat.graph, schedule, roofline(target))
    # The planner's own graph, as the one that is written has the user's checkpoints as barriers.
    planned, least = record._schedule if record else None, bool(plan and plan._least)
    blocked = described(lambda: obstacles(program.graph, planned, least=least))
    return Inspection(program, target, record, memory, seconds, baseline, survey, points, blocked)
