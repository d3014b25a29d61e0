"""A whole training step in a named memory: outline, schedule, place, compile, verify."""

from jaxckpt._step.api.jit import JittedStep, Limits, StepPlan, jit, with_shardings
from jaxckpt._step.api.running import Moves, put
from jaxckpt._step.api.stages import Adapted
from jaxckpt._step.driver.trees import Filtered

__all__ = [
    "Adapted",
    "Filtered",
    "JittedStep",
    "Limits",
    "Moves",
    "StepPlan",
    "jit",
    "put",
    "with_shardings",
]
