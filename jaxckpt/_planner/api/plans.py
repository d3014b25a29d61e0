"""`plan` and `Plan`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._base.quirks import quirks_of
from jaxckpt._base.tables import Printable, Table
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.analysis.obstacles import floor
from jaxckpt._planner.api.summary import summary
from jaxckpt._planner.devices.cards import platform_of
from jaxckpt._planner.devices.target import Target, check_device, target_of
from jaxckpt._planner.driver.budget import Options, Request, parse_budget
from jaxckpt._planner.driver.derived import DerivedPlanner
from jaxckpt._planner.driver.faults import described
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.planning import GradientPlanner
from jaxckpt._planner.driver.programs import Planning, planning_of
from jaxckpt._planner.driver.reuse import device_count, record_for
from jaxckpt._planner.emit.guard import expecting_devices
from jaxckpt._planner.emit.rules import as_loss
from jaxckpt._planner.frontend.program import TracedLoss, is_staged, trace
from jaxckpt._planner.frontend.selection import Selection, select, select_again
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store import planfile
from jaxckpt._planner.store.record import Record, incidental

# For a plan file of another scope, such as a whole step's: what makes a plan of its fields.
READERS: dict[str, Callable[[dict[str, Any]], Any]] = {}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Plan(Printable, Record):
    """A way to compute one loss's gradient within a budget. `jaxckpt.plan` makes it.

    Attributes:
        budget: The budget, in bytes.
        memory: The compiler's figure for the planned step's working memory, per device.
        baseline_memory: The same for the plain step.
        seconds: The planned step's time, modelled from its compiled program. It is None for a
            plan that was saved in format 1.
        baseline_seconds: The same for the plain step.
        objective: What the plan minimizes: "time" or "flops".
        extra_flops: The share of matmul and convolution FLOPs that is added; 0.12 is 12% more.
        device: The kind of device that the figures are for.
        actions: What the plan does, in words.
        obstacles: For `budget="min"`, what sets the floor and what blocks slicing, a line each.
        argnums: The arguments that it differentiates.
        has_aux: Whether the loss returns a pair.
    """

    argnums: int | tuple[int, ...] = 0
    has_aux: bool = False
    # The paths that are differentiated, if that is only part of the arguments.
    _trained: tuple[tuple[str, ...] | None, ...] = ()
    _loaded: bool = incidental(False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a saved plan. With another jaxckpt, JAX or device, `apply` verifies it again.

        Raises:
            ValueError: The file is damaged, is not a plan, or has a newer format.
        """
        saved = planfile.read(path)
        if saved.get("scope") in READERS:
            return READERS[saved["scope"]](saved)
        return dataclasses.replace(cls.of(saved), _loaded=True)

    def apply(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `loss` with the planned backward pass, for `jax.value_and_grad` or `jax.grad`.

        Calling it raises a `ValueError` if the function or the shapes are not the plan's. If the
        compiled program would differ in any other way, the plan is verified again, and is made
        again, with a warning, if it no longer holds.
        """

        @functools.wraps(loss)
        def planned(*args: Any, **kwargs: Any) -> Any:
            chosen = select_again(args, kwargs, self.argnums, self._trained)
            call = trace(*chosen.call(loss), self.has_aux)
            try:
                outputs = self._run(call)
            except BaseException:
                call.capture.discard()
                raise
            aux = call.finish(outputs)
            return (outputs[0], aux) if self.has_aux else outputs[0]

        return planned

    def _run(self, call: TracedLoss) -> list[Any]:
        program, planning, inputs = call.program, planning_of(call.program), list(call.inputs)
        record = record_for(self, planning, inputs, loaded=self._loaded)
        if (count := device_count(record._placement)) > 1 and is_staged():
            inputs[0] = expecting_devices(inputs[0], count)
        if record._schedule is None:
            return program.loss(*inputs)
        quirks = quirks_of(platform_of(record.device))
        step = planning.step_of(record, quirks)
        planner = DerivedPlanner.of(record)
        return as_loss(step, program.step, program.loss, program.parameters, planner)(*inputs)

    def _tables(self) -> list[Table]:
        title = f"Plan for {self.device} (working memory, as the compiler reports it)"
        return [summary(self, title, "less working memory")]


def as_plan(
    planning: Planning, target: Target, record: Record, chosen: Selection, has_aux: bool
) -> Plan:
    """A record as a plan. Its actions cite this program's lines, wherever the record came from."""
    schedule, padded = record._schedule, (record._choice or PLAIN).padded_of()
    gradient = Gradient(planning.cited(), target, record._variant, Request.of(record).options)
    actions = described(
        lambda: gradient.actions(schedule, padded) if schedule else [explain.PLAIN_STEP]
    )
    blocked = described(lambda: floor(gradient.graph, schedule)) if record._least else ()
    said = dataclasses.replace(record, actions=actions, obstacles=blocked)
    return Plan(**said.fields(), argnums=chosen.argnums, has_aux=has_aux, _trained=chosen.paths)


def prepare(
    loss: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    argnums: int | tuple[int, ...],
    has_aux: bool,
    device: Any,
) -> tuple[Planning, Target]:
    """Traces a loss as a jitted step would, and leaves its arguments as they were."""
    arrays, device = (jax.Array, jax.ShapeDtypeStruct), check_device(device)
    kwargs = kwargs or {}
    try:
        call = trace(loss, args, kwargs, argnums, has_aux, arrays=(*arrays, np.ndarray))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # The loss needs the contents of a NumPy argument, such as a mask that sets a shape.
        call = trace(loss, args, kwargs, argnums, has_aux, arrays=arrays)
    call.capture.discard()
    return planning_of(call.program), target_of(call.inputs, device, arguments=call.explicit)


def plan(
    loss: Callable[..., Any],
    *args: Any,
    budget: int | float | str,
    kwargs: Mapping[str, Any] | None = None,
    argnums: Any = 0,
    filter: Any = None,
    has_aux: bool = False,
    device: Any = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Plan:
    """Finds the fastest way to keep a budget, and has the compiler verify it.

    Nothing is computed, so `args` may be `jax.ShapeDtypeStruct`s.

    Args:
        loss: Any JAX function that returns a scalar.
        *args: Its arguments.
        budget: The working memory of `jax.jit(jax.value_and_grad(loss))` per device, besides its
            arguments and results: bytes, a size such as `"2GiB"`, a share of the plain step's such
            as `"25%"`, `"min"` for the least possible, or `"auto"` for what the device has free.
        kwargs: Its keyword arguments.
        argnums: As in `jax.grad`, or `nnx.DiffState`s. An NNX module stands for its `nnx.Param`s.
        filter: What is trained of a pytree such as an Equinox model, as `equinox.partition` takes
            it. By default, all of its floating-point arrays.
        has_aux: As in `jax.grad`.
        device: A JAX device to compile for, or the name of one that is not attached, such as
            `"h100"` or `"tpu-v5e"`. By default, the one that the arguments are on.
        objective: `"time"` for the fastest plan on that device, or `"flops"` for the one with the
            fewest extra FLOPs.
        fuse_attention: Whether attention that is written out may become a fused kernel. `"auto"`
            uses cuDNN's on an NVIDIA card, and tiles for long sequences on one CPU, if the
            objective is time. `True` uses tiles wherever there is no cuDNN.
        skip_masked: Whether rows that a mask discards, such as padding, may be skipped. The plan's
            memory and time are for a batch with nothing to skip.

    Raises:
        BudgetError: No plan keeps the budget.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt
        >>> def loss(weights, x):
        ...     for w in weights:
        ...         x = jnp.tanh(x @ w)
        ...     return x.mean()
        >>> weights, x = [jnp.eye(64)] * 6, jnp.ones((1024, 64))
        >>> plan = jaxckpt.plan(loss, weights, x, budget="50%")
        >>> plan.memory <= plan.baseline_memory / 2, plan.extra_flops
        (True, 0.0)
        >>> step = jax.jit(jax.value_and_grad(plan.apply(loss)))
    """
    parsed, options = parse_budget(budget), Options(objective, fuse_attention, skip_masked)
    chosen = select(args, kwargs, argnums, filter)
    planning, target = prepare(*chosen.call(loss), has_aux, device)
    record = GradientPlanner(planning, target, parsed, options).choose()
    return as_plan(planning, target, record, chosen, has_aux)
