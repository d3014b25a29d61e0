"""`report`: trace, compile, and survey the estimate."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.api.inspection import inspect_step
from jaxckpt._planner.api.plans import Plan
from jaxckpt._report.advice import advice, warnings
from jaxckpt._report.checkpoints import measure_checkpoints
from jaxckpt._report.reports import Report


def report(
    loss: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: Any = 0,
    filter: Any = None,
    has_aux: bool = False,
    device: Any = None,
    plan: Plan | None = None,
) -> Report:
    """Shows the memory and time of `jax.jit(jax.value_and_grad(loss))`, and what fills the memory.

    Nothing is computed, so `args` may be `jax.ShapeDtypeStruct`s of a model that would not fit.
    The step is compiled once, and again without the checkpoints of each line that has any.

    Args:
        loss: Any JAX function that returns a scalar.
        *args: Its arguments.
        kwargs: Its keyword arguments.
        argnums: As in `jaxckpt.plan`.
        filter: As in `jaxckpt.plan`.
        has_aux: As in `jax.grad`.
        device: As in `jaxckpt.plan`.
        plan: A plan for this loss, to report the planned step. It sets what is trained, and
            `has_aux`.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss(weights, x):
        ...     for w in weights:
        ...         x = jnp.tanh(x @ w)
        ...     return x.mean()
        >>> largest = report(loss, [jnp.eye(64)] * 6, jnp.ones((1024, 64))).kept[0]
        >>> largest.shape, largest.dtype
        ((1024, 64), 'float32')
    """
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan={plan!r} is not a Plan. Make one with jaxckpt.plan.")
    options = {"argnums": argnums, "filter": filter, "has_aux": has_aux, "device": device}
    step = inspect_step(loss, args, kwargs, plan=plan, **options)
    program, target, survey = step.program, step.target, step.survey
    if step.plan:
        checkpoints, extra, baseline = (), step.plan.extra_flops, step.baseline_seconds
        label = "planned step"
    else:
        checkpoints, extra, baseline = measure_checkpoints(step)
        label = "checkpointed step" if checkpoints else "plain step"
    found = Report(
        memory=step.memory,
        device=target.name,
        label=label,
        extra_flops=extra,
        parameters=sum(nbytes(var.aval) for var in program.step.invars[: program.parameters]),
        peak=survey.peak,
        kept=survey.kept,
        recomputed=survey.recomputed,
        timeline=step.timeline,
        checkpoints=checkpoints,
        seconds=step.seconds,
        baseline_seconds=baseline,
        obstacles=step.obstacles,
    )
    return dataclasses.replace(
        found,
        warnings=tuple(warnings(found, target.devices, target.quirks)),
        advice=tuple(advice(found)),
    )
