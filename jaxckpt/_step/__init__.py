"""A whole training step in a named memory: outline, schedule, place, compile, verify."""

from jaxckpt._step.api.jit import Limits, Step, StepPlan, jit, with_shardings
from jaxckpt._step.api.running import Moves, put
from jaxckpt._step.api.stages import Adapted
from jaxckpt._step.driver.trees import Filtered

__all__ = [
    "Adapted",
    "Filtered",
    "Limits",
    "Moves",
    "Step",
    "StepPlan",
    "jit",
    "put",
    "with_shardings",
]
