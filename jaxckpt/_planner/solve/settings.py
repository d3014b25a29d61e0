"""What the solver is asked for, and what it answers with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.model import FLOPS, CostModel
from jaxckpt._planner.ir.graph import Form
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.chain import pareto

# The scheme that has no micro-batches.
WHOLE_BATCH = "whole batch"


class Settings(NamedTuple):
    """What the solver may assume.

    Attributes:
        costs: What it minimizes. With `costs.offloaded`, residuals are taken to wait on the host.
        devices: How many devices share the step.
        smallest: No value of fewer bytes is worth a loop.
        thorough: Whether to look beyond the options that cost no FLOPs and need no loop.
        microbatches: Whether the whole step may run in slices, each of which reads every weight.
    """

    costs: CostModel = FLOPS
    devices: int = 1
    smallest: int = tuning.SMALLEST_SLICED
    thorough: bool = True
    microbatches: bool = True


class Candidate(NamedTuple):
    """A schedule's estimated memory and cost, a function that builds it, and its scheme's name.

    Attributes:
        form: The form of the step that it runs, if not the step itself.
    """

    memory: int
    cost: float
    build: Callable[[], Schedule]
    scheme: str = WHOLE_BATCH
    form: Form | None = None

    @property
    def kind(self) -> str:
        """The scheme, however many slices it has."""
        return self.scheme.lstrip("0123456789 ")


def unbeaten(candidates: list[Candidate], tolerance: float) -> list[Candidate]:
    """Their Pareto front by rising cost, each about `tolerance` smaller than the one before."""
    memory, cost = np.array([(each.memory, each.cost) for each in candidates]).T
    return [candidates[i] for i in pareto(memory, cost, tolerance)[::-1]]
