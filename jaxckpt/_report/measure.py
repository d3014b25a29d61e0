"""`report`: trace, compile, and survey the estimate."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.analysis.timeline import timeline
from jaxckpt._planner.api.plans import Plan, prepare
from jaxckpt._planner.driver.search import cost_model
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.program import check_argnums
from jaxckpt._planner.frontend.written import AsWritten, Named, in_order
from jaxckpt._report.advice import advice, warnings
from jaxckpt._report.checkpoints import measure_checkpoints
from jaxckpt._report.reports import Report
from jaxckpt._report.survey import Survey


def report(
    loss: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    device: Any = None,
    plan: Plan | None = None,
) -> Report:
    """Shows how much memory `jax.jit(jax.value_and_grad(loss))` works in, and what fills it.

    Nothing is computed, so `args` may be `jax.ShapeDtypeStruct`s of a model that would not fit.
    The step is compiled once, and again without the checkpoints of each line that has any.

    Args:
        loss: Any JAX function that returns a scalar.
        *args: Its arguments.
        kwargs: Its keyword arguments.
        argnums: As in `jax.grad`.
        has_aux: As in `jax.grad`.
        device: As in `jaxckpt.plan`.
        plan: A plan for this loss, to report the planned step. It sets `argnums` and `has_aux`.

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
    if plan is not None:
        argnums, has_aux = plan.argnums, plan.has_aux
    planning, target = prepare(loss, args, kwargs, check_argnums(argnums), has_aux, device)
    program = planning.program
    record = plan and planning.verified(plan, target)
    if record and record._schedule:
        program, schedule = planning.variant(record._variant).program, record._schedule
        flat = Named(program.step, program.outputs, released=program.released)
        label, memory, extra, checkpoints = "planned step", record.memory, record.extra_flops, ()
    else:
        flat = AsWritten(program.step, program.outputs)
        schedule = in_order(flat.graph)
        memory = target.compile(plain_step(program.step, program.outputs)).memory
        checkpoints, extra = measure_checkpoints(program, target)
        label = "checkpointed step" if checkpoints else "plain step"
    survey = Survey(flat.graph, schedule, flat.names)
    found = Report(
        memory=memory,
        device=target.name,
        label=label,
        extra_flops=extra,
        parameters=sum(nbytes(var.aval) for var in program.step.invars[: program.parameters]),
        peak=survey.peak,
        kept=survey.kept,
        recomputed=survey.recomputed,
        timeline=timeline(flat.graph, schedule, cost_model(flat.graph, target, "time")),
        checkpoints=checkpoints,
    )
    return dataclasses.replace(
        found, warnings=tuple(warnings(found, target.devices)), advice=tuple(advice(found))
    )
