"""Two ways to compile a training step: its gradient within a budget, or all of it in a memory.

A step is compiled for each of a few lengths of sequence. The longest is planned as the user asks,
and decides where the weights live. The others, and the loss alone, keep its memory and its places.
"""

import contextlib
import ctypes
import functools
import gc
import platform
from collections.abc import Callable, Iterable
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
# Processes that ran different programs would wait for one another for ever.
_PROGRAM = "the step that they planned"


class Task(NamedTuple):
    """What to compile.

    Attributes:
        loss: Of the parameters and the inputs.
        held_out_loss: The same without dropout, or None if nothing is held out.
        optimizer: What makes the updates.
        shapes_at: From a length, to the parameters, the optimizer's state and the inputs, with
            the layout's shardings.
        lengths: The lengths to compile a step for, rising.
        evaluated: The longest sequence whose loss alone is wanted, or 0 if none is.
    """

    loss: Callable[..., Any]
    held_out_loss: Callable[..., Any] | None
    optimizer: optax.GradientTransformation
    shapes_at: Callable[[int], tuple[Any, ...]]
    lengths: list[int]
    evaluated: int


class Stepper(Protocol):
    """A compiled step.

    Attributes:
        lengths: Those that it has a step for. A shorter one that can't keep the limit is left out.
        evaluated_length: The one that `evaluate` takes.
    """

    lengths: list[int]
    evaluated_length: int

    def places(self) -> tuple[Any, ...]:
        """The shardings that the task's arguments should be made with."""
        ...

    def prepare(self, params: Any, inputs_at: Callable[[int], tuple[Any, ...]]) -> None:
        """Finishes what had to wait until the arguments exist."""
        ...

    def step(self, length: int, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        """Uses up `params` and `state`, and returns the next ones and the loss."""
        ...

    def evaluate(self, params: Any, *inputs: Any) -> float:
        """The loss alone, in no more memory than a step."""
        ...


def shortest_for(needed: int, lengths: Iterable[int]) -> int:
    """The shortest of `lengths` that holds so many tokens."""
    return min(length for length in lengths if length >= needed)


def _value_alone(both: Callable[..., Any]) -> Callable[..., Any]:
    """The forward pass of a planned gradient, which is sliced as it is. XLA drops the rest."""
    return lambda *args: both(*args)[0][1]


def _release_scratch() -> None:
    """Compiling leaves hundreds of MiB of freed blocks, which glibc would keep for good."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class WithinBudget:
    """`--budget` and `--plan`: the gradient is planned, and the update is a program of its own."""

    def __init__(self, task: Task, budget: int | str | None, saved: jaxckpt.Plan | None) -> None:
        self._task, self._budget, self._saved = task, budget, saved
        self.lengths, self.evaluated_length = task.lengths, task.lengths[-1]

        @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=self.places()[:2])
        def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = task.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._update = update

    def places(self) -> tuple[Any, ...]:
        return jax.tree.map(lambda like: like.sharding, self._task.shapes_at(self.lengths[-1]))

    def prepare(self, params: Any, inputs_at: Callable[[int], tuple[Any, ...]]) -> None:
        """Plans only now, as "auto" is what the weights and the state leave free."""
        (*shorter, full), loss, saved = self.lengths, self._task.loss, self._saved
        with processes.in_agreement() as shared:
            plan = saved or self._plan(params, *inputs_at(full))
            functions = {full: _gradient(loss, plan)}
            try:
                lowered = {full: jax.jit(functions[full]).lower(params, *inputs_at(full))}
            except ValueError as error:
                if not saved or isinstance(error, jaxckpt.BudgetError):
                    raise
                raise ValueError(f"--plan was made for another step. {_SAME}") from error
            shared[_PROGRAM] = lowered[full].as_text()
        self._gradients = {full: lowered[full].compile()}
        memory = working_memory(self._gradients[full])
        _report_gradient(plan, memory, is_saved=bool(saved))

        def within_the_same(loss: Callable[..., Any], length: int) -> Callable[..., Any]:
            example, budget = (params, *inputs_at(length)), plan and max(plan.budget, memory)
            found = jaxckpt.plan(loss, *example, has_aux=True, budget=budget) if budget else None
            return _gradient(loss, found)

        with processes.in_agreement() as shared:
            for length in shorter:
                with contextlib.suppress(jaxckpt.BudgetError):
                    functions[length] = within_the_same(loss, length)
                    lowered[length] = jax.jit(functions[length]).lower(params, *inputs_at(length))
            shared[_PROGRAM] = [lowered[length].as_text() for length in lowered if length != full]
        self._gradients |= {n: lowered[n].compile() for n in lowered if n != full}
        self.lengths = sorted(self._gradients)
        self.evaluated_length = length = shortest_for(self._task.evaluated, self.lengths)
        if (held_out := self._task.held_out_loss) is None:
            # A few losses are not worth a compile.
            self._value = _value_alone(self._gradients[length])
        else:
            both = functions[length] if held_out is loss else within_the_same(held_out, length)
            self._value = jax.jit(_value_alone(both))

    def step(self, length: int, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        (_, value), grads = self._gradients[length](params, *inputs)
        # Waiting keeps two sets of gradients from being held at once.
        params, state = jax.block_until_ready(self._update(params, state, grads))
        return params, state, float(value)

    def evaluate(self, params: Any, *inputs: Any) -> float:
        return float(self._value(params, *inputs))

    def _plan(self, *example: Any) -> jaxckpt.Plan | None:
        plan = functools.partial(jaxckpt.plan, self._task.loss, *example, has_aux=True)
        if self._budget is not None:
            return (
                None if str(self._budget).strip().lower() == "none" else plan(budget=self._budget)
            )
        try:
            return plan(budget="50%")
        except jaxckpt.BudgetError as error:
            return plan(budget=error.minimum)


def _gradient(loss: Callable[..., Any], plan: jaxckpt.Plan | None) -> Callable[..., Any]:
    return jax.value_and_grad(plan.apply(loss) if plan else loss, has_aux=True)


def _report_gradient(plan: jaxckpt.Plan | None, memory: int, *, is_saved: bool) -> None:
    if plan and is_saved and not plan._least and memory > plan.budget:
        raise ValueError(f"--plan needs {format_size(memory)} here, which is over budget. {_SAME}")
    if plan:
        print(f"\n{plan}\n")
    before = f"{format_size(plan.baseline_memory)} -> " if plan and not is_saved else ""
    print(f"Working memory: {before}{format_size(memory)}", flush=True)


class WithinMemory:
    """`--memory`, or its `--plan`: the whole step is planned, before any weight is read."""

    def __init__(self, task: Task, **limits: Any) -> None:
        self._task, function = task, whole_step(task.loss, task.optimizer)
        *shorter, full = task.lengths
        self._steps = {full: jaxckpt.jit(function, donate_argnums=(0, 1), **limits)}
        self._host_memory = limits.get("host_memory", "auto")
        with processes.in_agreement() as shared:
            try:
                self._plan = plan = self._steps[full].plan(*task.shapes_at(full))
            except ValueError as error:
                if "plan" not in limits or isinstance(error, jaxckpt.BudgetError):
                    raise
                raise ValueError(f"--plan was made for another step. {_SAME}") from error
            print(f"\n{plan}\n")
            before, after = format_size(plan.baseline_memory), format_size(plan.memory)
            print(f"Memory: {before} -> {after}", flush=True)
            for length in shorter:
                if step := self._shorter(function, length):
                    self._steps[length] = step
            self.lengths = sorted(self._steps)
            self.evaluated_length = shortest_for(task.evaluated, self.lengths)
            lowered = [step.lower(*self._placed(length)) for length, step in self._steps.items()]
            if task.evaluated:
                params, _, *inputs = self._placed(self.evaluated_length)
                self._value = self._evaluator(task.held_out_loss or task.loss)
                lowered.append(self._value.lower(params, *inputs))
            shared[_PROGRAM] = [program.as_text() for program in lowered]
        for program in lowered:
            program.compile()
        _release_scratch()

    def _placed(self, length: int) -> tuple[Any, ...]:
        shapes = self._task.shapes_at(length)
        return jax.tree.map(lambda like, at: like.update(sharding=at), shapes, self.places())

    def _shorter(self, function: Callable[..., Any], length: int) -> Any:
        """A step for a shorter length that finds every argument in its place, or None."""
        places = self.places()
        for offload in (False, "auto"):
            step = jaxckpt.jit(
                function,
                memory=self._plan.budget,
                host_memory=self._host_memory,
                offload=offload,
                donate_argnums=(0, 1),
                in_shardings=places,
                out_shardings=(*places[:2], None),
            )
            with contextlib.suppress(jaxckpt.BudgetError):
                if _kinds(step.plan(*self._placed(length)).in_shardings) == _kinds(places):
                    return step
        return None

    def _evaluator(self, loss: Callable[..., Any]) -> Any:
        """The loss alone. It offloads nothing, as a weight would stay on the card all the same."""
        params, state, *inputs = self._placed(self.evaluated_length)
        # The optimizer's state stays where it is meanwhile, and so counts against the memory.
        kept = (x for x in jax.tree.leaves(state) if x.sharding.memory_kind != "pinned_host")
        jit = functools.partial(
            jaxckpt.jit,
            memory=self._plan.budget - sum(map(bytes_per_device, kept)),
            host_memory=self._host_memory,
            offload=False,
            in_shardings=jax.tree.map(lambda like: like.sharding, (params, *inputs)),
        )
        value = jit(lambda *args: loss(*args)[1])
        try:
            value.plan(params, *inputs)
        except jaxckpt.BudgetError:
            return jit(_value_alone(jaxckpt.value_and_grad(loss, has_aux=True)))
        return value

    def places(self) -> tuple[Any, ...]:
        return tuple(self._plan.in_shardings)

    def prepare(self, params: Any, inputs_at: Callable[[int], tuple[Any, ...]]) -> None:
        """Nothing had to wait."""

    def step(self, length: int, params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, float]:
        results = self._steps[length](params, state, *inputs)
        params, state, (_, value) = jax.block_until_ready(results)
        return params, state, float(value)

    def evaluate(self, params: Any, *inputs: Any) -> float:
        return float(self._value(params, *inputs))


def _kinds(shardings: Any) -> list[str | None]:
    return [sharding.memory_kind for sharding in jax.tree.leaves(shardings)]
