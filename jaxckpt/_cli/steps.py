"""Two ways to compile a training step: its gradient within a budget, or all of it in a memory."""

import ctypes
import functools
import gc
import platform
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import optax

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt._base.sizes import format_size
from jaxckpt._cli import processes
from jaxckpt._cli.optimizer import whole_step
from jaxckpt._planner.devices.placement import bytes_per_device

_SAME = (
    "Give `jaxckpt plan` and `jaxckpt train` the same model, --batch-size, --seq-len, --dtype, "
    "--lora-rank, --bits, --devices and --sharding."
)


class Task(NamedTuple):
    """What to compile.

    Attributes:
        loss: Of the parameters and the inputs.
        held_out_loss: The same without dropout, or None if nothing is held out.
        optimizer: What makes the updates.
        shapes: The parameters, the optimizer's state and the inputs, with the layout's shardings.
    """

    loss: Callable[..., Any]
    held_out_loss: Callable[..., Any] | None
    optimizer: optax.GradientTransformation
    shapes: tuple[Any, ...]


class Stepper(Protocol):
    """A compiled step."""

    def places(self) -> tuple[Any, ...]:
        """The shardings that the task's arguments should be made with."""
        ...

    def prepare(self, params: Any, *inputs: Any) -> None:
        """Finishes what had to wait until the arguments exist."""
        ...

    def step(self, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        """Uses up `params` and `state`, and returns the next ones and the loss."""
        ...

    def evaluate(self, params: Any, *inputs: Any) -> float:
        """The held-out loss, in no more memory than a step."""
        ...


def _value_alone(loss: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The forward pass of a planned gradient, which is sliced as it is. XLA drops the rest."""
    both = jaxckpt.value_and_grad(loss, has_aux=True, **options)
    return lambda *args: both(*args)[0][1]


def _release_scratch() -> None:
    """Compiling leaves hundreds of MiB of freed blocks, which glibc would keep for good."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class WithinBudget:
    """`--budget` and `--plan`: the gradient is planned, and the update is a program of its own."""

    def __init__(self, task: Task, budget: str | None, saved: jaxckpt.Plan | None) -> None:
        self._task, self._budget, self._saved = task, budget, saved

        @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=self.places()[:2])
        def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = task.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._update = update

    def places(self) -> tuple[Any, ...]:
        return jax.tree.map(lambda like: like.sharding, self._task.shapes)

    def prepare(self, params: Any, *inputs: Any) -> None:
        """Plans only now, as "auto" is what the weights and the state leave free."""
        loss, saved = self._task.loss, self._saved
        with processes.in_agreement() as shared:
            plan = saved or self._plan(params, *inputs)
            shared["the plan"] = plan and plan._schedule
        if plan:
            print(f"\n{plan}\n")
        step = jax.jit(jax.value_and_grad(plan.apply(loss) if plan else loss, has_aux=True))
        try:
            self._gradient = step.lower(params, *inputs).compile()
        except ValueError as error:
            if not saved or isinstance(error, jaxckpt.BudgetError):
                raise
            raise ValueError(f"--plan was made for another step. {_SAME}") from error
        memory = working_memory(self._gradient)
        if saved and not saved._least and memory > saved.budget:
            raise ValueError(
                f"--plan needs {format_size(memory)} here, which is over budget. {_SAME}"
            )
        before = f"{format_size(plan.baseline_memory)} -> " if plan and not saved else ""
        print(f"Working memory: {before}{format_size(memory)}", flush=True)
        if (held_out := self._task.held_out_loss) is None:
            return
        budget = plan and max(plan.budget, memory)
        planned = plan.apply(loss) if plan and held_out is loss else None
        if planned:
            self._value = jax.jit(lambda *xs: jax.value_and_grad(planned, has_aux=True)(*xs)[0][1])
        else:
            self._value = jax.jit(_value_alone(held_out, budget=budget))

    def step(self, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        (_, value), grads = self._gradient(params, *inputs)
        # Waiting keeps two sets of gradients from being held at once.
        params, state = jax.block_until_ready(self._update(params, state, grads))
        return params, state, float(value)

    def evaluate(self, params: Any, *inputs: Any) -> float:
        return float(self._value(params, *inputs))

    def _plan(self, *example: Any) -> jaxckpt.Plan | None:
        plan = functools.partial(jaxckpt.plan, self._task.loss, *example, has_aux=True)
        if self._budget is not None:
            return None if self._budget.strip().lower() == "none" else plan(budget=self._budget)
        try:
            return plan(budget="50%")
        except jaxckpt.BudgetError as error:
            return plan(budget=error.minimum)


class WithinMemory:
    """`--memory`, or its `--plan`: the whole step is planned, before any weight is read."""

    def __init__(self, task: Task, **limits: Any) -> None:
        step = whole_step(task.loss, task.optimizer)
        self._step = jaxckpt.jit(step, donate_argnums=(0, 1), **limits)
        with processes.in_agreement():
            try:
                self._plan = plan = self._step.plan(*task.shapes)
            except ValueError as error:
                if "plan" not in limits or isinstance(error, jaxckpt.BudgetError):
                    raise
                raise ValueError(f"--plan was made for another step. {_SAME}") from error
        print(f"\n{plan}\n")
        before, after = format_size(plan.baseline_memory), format_size(plan.memory)
        print(f"Memory: {before} -> {after}", flush=True)
        placed = jax.tree.map(lambda s, at: s.update(sharding=at), task.shapes, self.places())
        self._step.lower(*placed).compile()
        if task.held_out_loss:
            self._value = self._evaluator(task.held_out_loss, *placed)
        _release_scratch()

    def _evaluator(self, loss: Callable[..., Any], params: Any, state: Any, *inputs: Any) -> Any:
        # The optimizer's state stays where it is meanwhile, and so counts against the memory.
        kept = (x for x in jax.tree.leaves(state) if x.sharding.memory_kind != "pinned_host")
        memory = self._plan.budget - sum(map(bytes_per_device, kept))
        value = jaxckpt.jit(lambda *args: loss(*args)[1], memory=memory)
        try:
            lowered = value.lower(params, *inputs)
        except jaxckpt.BudgetError:
            value = jaxckpt.jit(_value_alone(loss), memory=memory)
            lowered = value.lower(params, *inputs)
        lowered.compile()
        return value

    def places(self) -> tuple[Any, ...]:
        return tuple(self._plan.in_shardings)

    def prepare(self, params: Any, *inputs: Any) -> None:
        """Nothing had to wait."""

    def step(self, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        params, state, (_, value) = jax.block_until_ready(self._step(params, state, *inputs))
        return params, state, float(value)

    def evaluate(self, params: Any, *inputs: Any) -> float:
        return float(self._value(params, *inputs))
