"""A whole training step in a named memory: outline, schedule, place, compile, verify."""

from jaxckpt._step.api.jit import Step, StepPlan, jit, maker

__all__ = ["Step", "StepPlan", "jit", "maker"]
