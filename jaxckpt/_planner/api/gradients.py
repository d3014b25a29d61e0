"""`value_and_grad` and `grad` within a budget."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.core import Tracer

from jaxckpt._planner.devices.target import check_device, target_of
from jaxckpt._planner.driver.budget import parse_budget
from jaxckpt._planner.driver.planning import planning_of
from jaxckpt._planner.emit.step import as_step, plain_step
from jaxckpt._planner.frontend.program import check_argnums, trace
from jaxckpt._planner.ir.schedule import Schedule


def value_and_grad(
    loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    budget: int | float | str,
    device: Any = None,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, within a memory budget.

    It works eagerly and under `jax.jit`, and plans once for each program and set of shapes.
    `jaxckpt.plan` describes `budget` and `device`.

    Raises:
        BudgetError: At the call, if no plan keeps the budget.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt
        >>> step = jaxckpt.value_and_grad(lambda w, x: (w * x).sum(), budget="1GiB")
        >>> value, gradient = step(2.0, jnp.ones(3))
        >>> float(value), float(gradient)
        (6.0, 3.0)
    """
    parsed, positions, device = parse_budget(budget), check_argnums(argnums), check_device(device)

    @functools.wraps(loss)
    def step(*args: Any, **kwargs: Any) -> Any:
        call = trace(loss, args, kwargs, positions, has_aux)
        try:
            program, planning = call.program, planning_of(call.program)
            # Under a jit, arrays that are not tracers become constants of the compiled program.
            traced = any(isinstance(x, Tracer) for x in call.inputs)
            target = target_of(call.inputs, device, arguments=0 if traced else len(call.inputs))
            schedule: Schedule | None = planning.record(target, parsed)._schedule
            if schedule is not None:
                function = as_step(planning.step(schedule), program.step, program.outputs)
            else:
                function = plain_step(program.step, program.outputs) if traced else planning.plain
            outputs, gradients = function(*call.inputs)
        except BaseException:
            call.capture.discard()
            raise
        aux = call.capture.finish(outputs)
        return (outputs[0], aux) if has_aux else outputs[0], call.gradient_tree.unflatten(gradients)

    return step


def grad(
    loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    budget: int | float | str,
    device: Any = None,
) -> Callable[..., Any]:
    """As `jax.grad`, within a memory budget. See `jaxckpt.value_and_grad`."""
    both = value_and_grad(loss, argnums, has_aux, budget=budget, device=device)

    @functools.wraps(loss)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
