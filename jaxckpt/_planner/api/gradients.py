"""`value_and_grad` and `grad` within a budget."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from jaxckpt._planner.api.widening import with_complex_output, with_integer_inputs
from jaxckpt._planner.devices.target import check_device, target_of
from jaxckpt._planner.driver.budget import Budget, Options, parse_budget
from jaxckpt._planner.driver.deferring import deferral, deferred
from jaxckpt._planner.driver.derived import DerivedPlanner
from jaxckpt._planner.driver.planning import GradientPlanner
from jaxckpt._planner.driver.programs import planning_of
from jaxckpt._planner.emit.rules import as_step
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.program import TracedLoss, is_staged, trace
from jaxckpt._planner.frontend.selection import check_choice, has_diff_state, select


def value_and_grad(
    loss: Callable[..., Any] | None = None,
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    fun: Callable[..., Any] | None = None,
    with_logs: bool = False,
    budget: int | float | str | None = None,
    filter: Any = None,
    device: Any = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, within a memory budget.

    It takes all that JAX's takes, and `fun` is JAX's name for `loss`. It works eagerly and under
    `jax.jit`, and plans once for each program and set of shapes. `jaxckpt.plan` describes `budget`
    and the other options. With no budget, `jaxckpt.jit` plans it as part of the whole step, and
    anywhere else it is the plain gradient.

    Raises:
        BudgetError: At the call, if no plan keeps the budget.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt
        >>> step = jaxckpt.value_and_grad(lambda w, x: (w * x).sum(), budget="1GiB")
        >>> value, gradient = step(2.0, jnp.ones(3))
        >>> float(value), float(gradient)
        (6.0, 3.0)
    """
    stock = _GradArguments.of(
        loss, fun, argnums, has_aux, holomorphic, allow_int, reduce_axes, with_logs
    )
    options = Options(objective, fuse_attention, skip_masked)
    return _stepper(stock, filter, budget, device, options, value=True)


class _GradArguments(NamedTuple):
    """The arguments that `jax.grad` has too."""

    loss: Callable[..., Any]
    argnums: Any
    has_aux: bool
    holomorphic: bool
    allow_int: bool
    with_logs: bool

    @classmethod
    def of(
        cls,
        loss: Any,
        fun: Any,
        argnums: Any,
        has_aux: bool,
        holomorphic: bool,
        allow_int: bool,
        reduce_axes: Sequence[Any],
        with_logs: bool,
    ) -> "_GradArguments":
        if loss is not None and fun is not None:
            raise TypeError("loss and fun are two names for the function. Give it once.")
        if not callable(loss := fun if loss is None else loss):
            raise TypeError(f"loss must be a function, not a {type(loss).__name__}.")
        if reduce_axes:
            raise NotImplementedError("JAX has dropped reduce_axes. Use lax.psum on the gradient.")
        return cls(loss, argnums, has_aux, holomorphic, allow_int, with_logs)

    def of_ordinary(self, loss: Callable[..., Any], argnums: Any) -> Callable[..., Any]:
        """JAX's own `value_and_grad`. Only newer versions of it have `with_logs`."""
        logs: dict[str, Any] = {"with_logs": True} if self.with_logs else {}
        flags = self.has_aux, self.holomorphic, self.allow_int
        return jax.value_and_grad(loss, argnums, *flags, **logs)


def _stepper(
    stock: _GradArguments,
    filter: Any,
    budget: int | float | str | None,
    device: Any,
    options: Options,
    *,
    value: bool,
) -> Callable[..., Any]:
    """As `value_and_grad`. Without the `value` it is another program, with another figure."""
    parsed = None if budget is None else parse_budget(budget)
    loss, argnums = stock.loss, stock.argnums
    check_choice(argnums, filter)
    device = check_device(device)
    if parsed and stock.with_logs:
        raise ValueError(
            "with_logs=True doesn't go with a budget. Leave the budget out, and give the whole "
            "step a memory with jaxckpt.jit."
        )

    def planned(loss: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., Any]:
        def step(*args: Any, **kwargs: Any) -> Any:
            call = trace(loss, args, kwargs, argnums, has_aux, with_value=value)
            try:
                if parsed:
                    function = _within(parsed, call, device, options)
                else:
                    function = functools.partial(deferred, call.program, options)
                outputs, gradients = function(*call.inputs)
            except BaseException:
                call.capture.discard()
                raise
            aux = call.finish(outputs)
            result = (outputs[0], aux) if has_aux else outputs[0]
            return result, call.gradient_tree.unflatten(gradients)

        return step

    differentiate = with_complex_output(planned) if stock.holomorphic else planned
    if stock.allow_int:
        differentiate = with_integer_inputs(differentiate)

    @functools.wraps(loss)
    def step(*args: Any, **kwargs: Any) -> Any:
        # `jaxckpt.jit` plans a stock gradient too, and only that has logs.
        plain = parsed is None and (not deferral.value or stock.with_logs)
        if plain and has_diff_state(argnums):
            flags = {key: getattr(stock, key) for key in ("has_aux", "holomorphic", "allow_int")}
            flax = sys.modules["flax.nnx"].value_and_grad(loss, argnums=argnums, **flags)
            return flax(*args, **kwargs)
        chosen = select(args, kwargs, argnums, filter, planning=False)
        ordinary, given, named, positions = chosen.call(loss)
        if plain:
            return stock.of_ordinary(ordinary, positions)(*given, **named)
        return differentiate(ordinary, positions, stock.has_aux)(*given, **named)

    return step


def _within(budget: Budget, call: TracedLoss, device: Any, options: Options) -> Callable[..., Any]:
    """The call's step, from the inputs to the outputs and the gradients."""
    program, planning = call.program, planning_of(call.program)
    # Under a jit, arrays that are not tracers become constants of the compiled program.
    traced = is_staged()
    target = target_of(call.inputs, device, arguments=0 if traced else len(call.inputs))
    target = dataclasses.replace(target, runs=not traced and device is None)
    record = GradientPlanner(planning, target, budget, options).choose()
    if record._schedule is None:
        # The cached step has the derivative rules of an earlier call, which a transform would use.
        transformed = traced or any(isinstance(x, Tracer) for x in call.inputs)
        return plain_step(program.step, program.outputs) if transformed else planning.plain
    step = planning.step_of(record, target.quirks)
    return as_step(step, program.step, program.outputs, DerivedPlanner.of(record, device))


def grad(
    loss: Callable[..., Any] | None = None,
    argnums: Any = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    fun: Callable[..., Any] | None = None,
    with_logs: bool = False,
    budget: int | float | str | None = None,
    filter: Any = None,
    device: Any = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Callable[..., Any]:
    """As `jax.grad`, within a memory budget. See `jaxckpt.value_and_grad`."""
    stock = _GradArguments.of(
        loss, fun, argnums, has_aux, holomorphic, allow_int, reduce_axes, with_logs
    )
    options = Options(objective, fuse_attention, skip_masked)
    both = _stepper(stock, filter, budget, device, options, value=False)

    @functools.wraps(stock.loss)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
