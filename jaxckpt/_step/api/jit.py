"""`jit`, the `Step` that it returns, and a `StepPlan`."""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

import jax
from cachetools import LRUCache
from jax.core import Tracer

from jaxckpt._base.tables import Printable, Table
from jaxckpt._planner.api.gradients import deferral
from jaxckpt._planner.api.plans import READERS
from jaxckpt._planner.devices.placement import sharding_of
from jaxckpt._planner.devices.target import check_device
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.store.cache import remembered
from jaxckpt._step.api.tables import tables_of
from jaxckpt._step.driver.boundary import Boundary, is_on_host, settled
from jaxckpt._step.driver.planning import Planning
from jaxckpt._step.driver.record import SCOPE, StepRecord
from jaxckpt._step.driver.request import Request
from jaxckpt._step.driver.tracing import Call, Setting, Tracing
from jaxckpt._step.driver.variants import Program


@dataclasses.dataclass(frozen=True, repr=False)
class StepPlan(Printable, StepRecord):
    """A way to run a whole step in a named memory. `step.plan` makes it, and printing it reports.

    Attributes:
        budget: The memory that was named, in bytes.
        memory: The compiler's figure for all that the step holds on one device: temporaries,
            arguments and results, less what is donated.
        host_memory: The same for the pinned memory of one host, with all of its devices.
        baseline_memory: `memory` for the plain step.
        seconds: The step's time, modelled from its compiled schedule.
        baseline_seconds: The same for the plain step.
        overlapped_seconds: `seconds`, if transfers always ran beside arithmetic.
        transfer_seconds: The time of its copies to the card, and of those to the host.
        hidden: The share of the longer of those that the step does not wait for.
        device: The kind of device that the figures are for.
        actions: What the plan does, in words.
    """

    _shardings: Any = dataclasses.field(default=None, compare=False)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """Where each positional argument lives between steps. Static ones are left out."""
        return self._placed()[0]

    @property
    def keyword_shardings(self) -> dict[str, Any]:
        """The same for the arguments that were passed by keyword."""
        return self._placed()[1]

    def _placed(self) -> Any:
        if self._shardings is None:
            raise ValueError(
                "A plan from a file has no devices yet. Take the shardings from "
                "plan.apply(step).plan(*args)."
            )
        return self._shardings

    def apply(self, fun: Callable[..., Any], *, device: Any = None, **options: Any) -> "Step":
        """`jaxckpt.jit(fun, plan=self)`. Arguments are static and donated as they were.

        Calling it raises a `ValueError` if the shapes are not the plan's.
        """
        return jit(fun, plan=self, device=device, **options)

    def _tables(self) -> list[Table]:
        return tables_of(self)


READERS[SCOPE] = StepPlan.of


class _Planned:
    """One traced step with its plan."""

    def __init__(self, planning: Planning, record: StepRecord) -> None:
        self.boundary = boundary = planning.boundary
        self.program: Program = planning.program(record)
        self.jitted = self.program.jitted(boundary)
        shardings = boundary.in_tree.unflatten(boundary.in_shardings(self.program.hosted))
        self.plan = StepPlan(**record.fields(), _shardings=shardings)


class _Runner:
    """Runs a program on arguments that are where those of one call were."""

    def __init__(
        self,
        boundary: Boundary,
        program: Program,
        jitted: Any,
        leaves: Sequence[Any],
        *,
        moves: bool,
    ) -> None:
        self._tree, self._jitted = boundary.in_tree, jitted
        shardings = boundary.in_shardings(program.hosted)
        # If JAX would place the arguments in the same way, it is left to.
        moves |= bool(program.hosted) or len(boundary.target.hardware) > 1

        def is_misplaced(i: int) -> bool:
            if (now := sharding_of(leaves[i])) is None:
                return moves
            there = is_on_host(now) == (i in program.hosted)
            return not (there and now.is_equivalent_to(shardings[i], boundary.types[i].ndim))

        self.misplaced = {i: shardings[i] for i in boundary.arrays if is_misplaced(i)}
        self._donated = boundary.donated

    def place(self, leaves: Sequence[Any]) -> list[Any]:
        """The arguments, each where the program wants it."""
        placed = list(leaves)
        counts = collections.Counter(map(id, leaves)) if self.misplaced else {}
        for i, sharding in self.misplaced.items():
            x = leaves[i]
            placed[i] = jax.device_put(x, sharding)
            crosses = isinstance(x, jax.Array) and is_on_host(x.sharding) != is_on_host(sharding)
            if crosses and self._donated[i] and counts[id(x)] == 1:
                # It must not go on filling the memory that it has left.
                placed[i].block_until_ready()
                x.delete()
        return placed

    def __call__(self, placed: Sequence[Any]) -> Any:
        args, kwargs = self._tree.unflatten(placed)
        return self._jitted(*args, **kwargs)


@jax.tree_util.register_static
class _Context:
    """Stands for the options of JAX that bear on a trace."""


# JAX traces this again whenever one of those has changed, or its caches are cleared.
_context = jax.jit(lambda: _Context())


class Step:
    """A function that runs in a named memory. `jaxckpt.jit` makes it."""

    def __init__(
        self, tracing: Tracing, request: Request, device: Any, saved: StepRecord | None
    ) -> None:
        functools.update_wrapper(self, tracing.function, updated=())
        self._tracing, self._device = tracing, device
        self._request, self._saved = request, saved
        self._plans: dict[Hashable, _Planned] = {}
        self._runners = LRUCache[Hashable, _Runner](64)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step. Arguments may be anywhere, and results are where the next call wants them.

        Raises:
            BudgetError: No plan keeps the limits. No argument has been touched.
        """
        if deferral.value is not None or jax.config.jax_disable_jit:
            return self._tracing.function(*args, **kwargs)
        call = self._tracing.split(args, kwargs)
        runner = self._runner(call)
        return runner(runner.place(call.leaves))

    def plan(self, *args: Any, **kwargs: Any) -> StepPlan:
        """The plan for these arguments, which may be `jax.ShapeDtypeStruct`s. Nothing is run.

        Raises:
            BudgetError: No plan keeps the limits.
        """
        return self._planned(self._tracing.split(args, kwargs)).plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The planned step, lowered for its device, with its arguments at `plan.in_shardings`."""
        planned = self._planned(self._tracing.split(args, kwargs))
        return planned.boundary.trace(planned.jitted, planned.program.hosted).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result. Nothing is planned."""
        call = self._tracing.split(args, kwargs)
        boundary = self._tracing.trace(call, self._tracing.setting(call, self._device))
        avals = boundary.closed.out_avals
        return boundary.out_tree.unflatten(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)

    def place(self, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `(args, kwargs)`, with each array moved to where the step wants it.

        A call moves them too, but every time. Place once what the step reads and doesn't return,
        such as frozen weights. Donated arguments that go to the host are consumed.
        """
        call = self._tracing.split(args, kwargs)
        return call.arguments(self._runner(call).place(call.leaves))

    def _planned(self, call: Call) -> _Planned:
        _check_outermost(call)
        setting = self._tracing.setting(call, self._device)
        key = _context.eval_shape(), call.static, call.tree, setting.key
        if key not in self._plans:
            boundary = self._tracing.trace(call, setting)
            planning = Planning(boundary, self._request, self._tracing.options, call.leaves)
            record = planning.verified(self._saved) if self._saved else planning.record()
            self._plans[key] = _Planned(planning, record)
        return self._plans[key]

    def _runner(self, call: Call) -> _Runner:
        def make() -> _Runner:
            planned, moves = self._planned(call), self._device is not None
            boundary, jitted = planned.boundary, planned.jitted
            if boundary.target.chip:
                # A plan for a card that is only named runs on the devices that are attached.
                boundary = _moved(boundary, self._tracing.setting(call, None))
                jitted = planned.program.jitted(boundary)
            moves |= "in_shardings" in self._tracing.options
            return _Runner(boundary, planned.program, jitted, call.leaves, moves=moves)

        _check_outermost(call)
        try:
            places = tuple((jax.typeof(x), sharding_of(x)) for x in call.leaves)
        except TypeError:
            return make()  # It says which argument is at fault.
        key = _context.eval_shape(), call.static, call.tree, places
        return remembered(self._runners, key, make)


def _moved(boundary: Boundary, setting: Setting) -> Boundary:
    asked = boundary.out_shardings
    here = settled([*asked, *(getattr(t, "sharding", None) for t in setting.types)], setting.target)
    shardings = [
        s and ours.with_memory_kind(s.memory_kind or "device")
        for s, ours in zip(asked, here, strict=False)
    ]
    return dataclasses.replace(
        boundary, target=setting.target, types=setting.types, out_shardings=shardings
    )


def _check_outermost(call: Call) -> None:
    if any(isinstance(x, Tracer) for x in call.leaves):
        raise TypeError(
            "A jaxckpt.jit step was called under another JAX transformation, where its memory "
            "can't be kept. Put jaxckpt.jit around the outermost function, or use step.eval_shape "
            "for its shapes."
        )


def maker(
    memory: Any,
    host_memory: Any,
    offload: Any,
    device: Any,
    plan: StepPlan | None,
    choices: Options,
    tune: int,
) -> Callable[..., Step]:
    """Checks the limits. The result takes a function, and its options of `jax.jit`."""
    if plan is None:
        request = Request.parse(memory, host_memory, offload, options=choices, tune=tune)
    elif not isinstance(plan, StepPlan):
        raise TypeError(f"plan is a {type(plan).__name__}. Give one that step.plan has made.")
    elif (memory, host_memory, offload, choices) != ("auto", "auto", "auto", DEFAULTS):
        raise ValueError(
            "A plan has its own memory, host_memory, offload, fuse_attention and skip_masked. "
            "Leave them out."
        )
    else:
        request = Request.of(plan, tune=tune)
    device = check_device(device)

    def make(fun: Callable[..., Any], options: Mapping[str, Any], hidden: str = "") -> Step:
        signature = dict(plan._signature) if plan else {}
        return Step(Tracing(fun, signature | dict(options), hidden), request, device, plan)

    return make


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> Step: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Step]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    memory: int | float | str = "auto",
    host_memory: int | float | str = "auto",
    offload: bool | str = "auto",
    device: Any = None,
    plan: StepPlan | None = None,
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
    tune: int = 0,
    **options: Any,
) -> Any:
    """As `jax.jit`, with a limit on all that the step holds on each device.

    A step that fits is left as it is. Otherwise its gradients are recomputed and sliced, its update
    runs with the backward pass, and what still doesn't fit waits on the host. The step is planned
    once for each set of shapes, and the compiler's figure proves the limit.

    Args:
        fun: The step. Inside it, `jaxckpt.value_and_grad` and `jaxckpt.grad` need no budget.
        memory: Temporaries, arguments and results, less what is donated: bytes, a size such as
            `"22GiB"`, a share of the plain step's such as `"25%"`, `"min"` for the least possible,
            or `"auto"` for what the device has free.
        host_memory: The most that is parked on each host: bytes, a size, or `"auto"` for what it
            has free. A card that is only named has no host, and so no limit by default.
        offload: `"auto"` parks only what must go or what saves time, and nothing on a CPU. `False`
            never does. `True` parks all that it can, even on a CPU, where that frees nothing.
        device: A JAX device, or the name of a card that is not attached, such as `"h100"`.
        plan: A saved plan, which takes the place of the three limits and of the search. It is
            verified with one compile, and made again, with a warning, if it no longer holds.
        fuse_attention: As for `jaxckpt.plan`, for every gradient in the step.
        skip_masked: The same.
        tune: How many of the best plans to try, one after another, on the first calls. The fastest
            is kept. All give the same result.
        **options: Those of `jax.jit`, such as `donate_argnums` and `static_argnames`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxckpt
        >>> def loss(weights, x):
        ...     for w in weights:
        ...         x = jnp.tanh(x @ w)
        ...     return x.mean()
        >>> @jaxckpt.jit(memory="50%", donate_argnums=0)
        ... def step(weights, x):
        ...     gradients = jaxckpt.grad(loss)(weights, x)
        ...     return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)
        >>> weights, x = [jnp.eye(64) for _ in range(6)], jnp.ones((1024, 64))
        >>> plan = step.plan(weights, x)
        >>> plan.memory <= plan.baseline_memory / 2
        True
        >>> weights = step(weights, x)
    """
    choices = Options(fuse_attention=fuse_attention, skip_masked=skip_masked)
    make = maker(memory, host_memory, offload, device, plan, choices, tune)
    return functools.partial(make, options=options) if fun is None else make(fun, options)
