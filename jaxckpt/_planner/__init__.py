"""The planner: trace, build a graph, solve on plain numbers, rewrite, compile, verify."""

from jaxckpt._planner.api.frontiers import Frontier, frontier
from jaxckpt._planner.api.gradients import grad, value_and_grad
from jaxckpt._planner.api.plans import Plan, plan

__all__ = ["Frontier", "Plan", "frontier", "grad", "plan", "value_and_grad"]
