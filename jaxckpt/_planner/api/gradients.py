"""`value_and_grad` and `grad` within a budget."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._planner.devices.target import check_device, target_of
from jaxckpt._planner.driver.budget import Budget, Options, parse_budget
from jaxckpt._planner.driver.derived import DerivedPlanner
from jaxckpt._planner.driver.planning import planning_of
from jaxckpt._planner.emit.rules import as_step
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.program import Call, is_staged, trace
from jaxckpt._planner.frontend.selection import check_choice, has_diff_state, select

# While `jaxckpt.jit` traces a step, this holds what a gradient with no budget hands its program and
# options to, for a function from the inputs to (outputs, gradients). It keys JAX's trace caches.
deferral = jax.make_user_context(default_value=None)


def value_and_grad(
    loss: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    budget: int | float | str | None = None,
    filter: Any = None,
    device: Any = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, within a memory budget.

    It works eagerly and under `jax.jit`, and plans once for each program and set of shapes.
    `jaxckpt.plan` describes `budget` and the other options. With no budget, `jaxckpt.jit` plans it
    as part of the whole step, and anywhere else it is the plain gradient.

    Raises:
        BudgetError: At the call, if no plan keeps the budget.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt
        >>> step = jaxckpt.value_and_grad(lambda w, x: (w * x).sum(), budget="1GiB")
        >>> value, gradient = step(2.0, jnp.ones(3))
        >>> float(value), float(gradient)
        (6.0, 3.0)
    """
    return _stepper(
        loss,
        argnums,
        filter,
        has_aux,
        budget,
        device,
        Options(objective, fuse_attention, skip_masked),
        value=True,
    )


def _stepper(
    loss: Callable[..., Any],
    argnums: Any,
    filter: Any,
    has_aux: bool,
    budget: int | float | str | None,
    device: Any,
    options: Options,
    *,
    value: bool,
) -> Callable[..., Any]:
    """As `value_and_grad`. Without the `value` it is another program, with another figure."""
    parsed = None if budget is None else parse_budget(budget)
    check_choice(argnums, filter)
    device = check_device(device)

    @functools.wraps(loss)
    def step(*args: Any, **kwargs: Any) -> Any:
        defer = deferral.value
        plain = parsed is None and defer is None
        if plain and has_diff_state(argnums):
            stock = sys.modules["flax.nnx"].value_and_grad
            return stock(loss, argnums=argnums, has_aux=has_aux)(*args, **kwargs)
        chosen = select(args, kwargs, argnums, filter, planning=False)
        ordinary, given, named, positions = chosen.call(loss)
        if plain:
            return jax.value_and_grad(ordinary, positions, has_aux)(*given, **named)
        call = trace(ordinary, given, named, positions, has_aux, with_value=value)
        try:
            if parsed:
                function = _within(parsed, call, device, options)
            else:
                assert defer
                function = defer(call.program, options)
            outputs, gradients = function(*call.inputs)
        except BaseException:
            call.capture.discard()
            raise
        aux = call.finish(outputs)
        return (outputs[0], aux) if has_aux else outputs[0], call.gradient_tree.unflatten(gradients)

    return step


def _within(budget: Budget, call: Call, device: Any, options: Options) -> Callable[..., Any]:
    """The call's step, from the inputs to the outputs and the gradients."""
    program, planning = call.program, planning_of(call.program)
    # Under a jit, arrays that are not tracers become constants of the compiled program.
    traced = is_staged()
    target = target_of(call.inputs, device, arguments=0 if traced else len(call.inputs))
    target = dataclasses.replace(target, runs=not traced and device is None)
    record = planning.record(target, budget, options)
    if record._schedule is None:
        return plain_step(program.step, program.outputs) if traced else planning.plain
    step = planning.variant(record._variant).step(record._schedule, target.quirks)
    return as_step(step, program.step, program.outputs, DerivedPlanner.of(record, device))


def grad(
    loss: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    budget: int | float | str | None = None,
    filter: Any = None,
    device: Any = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Callable[..., Any]:
    """As `jax.grad`, within a memory budget. See `jaxckpt.value_and_grad`."""
    both = _stepper(
        loss,
        argnums,
        filter,
        has_aux,
        budget,
        device,
        Options(objective, fuse_attention, skip_masked),
        value=False,
    )

    @functools.wraps(loss)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
