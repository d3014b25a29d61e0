"""`jit`, the `JittedStep` that it returns, and a `StepPlan`."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
from jax.sharding import AbstractMesh

from jaxckpt._base.tables import Printable, Table
from jaxckpt._planner.api.plans import READERS
from jaxckpt._planner.devices.placement import sharding_of
from jaxckpt._planner.devices.target import check_device
from jaxckpt._planner.driver.budget import DEFAULTS, Options, Request, parse_budget
from jaxckpt._step.api import nested
from jaxckpt._step.api.calls import Calls, has_symbolic_shapes
from jaxckpt._step.api.stages import with_trees
from jaxckpt._step.api.tables import tables_of
from jaxckpt._step.driver.boundary import is_on_host
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.record import SCOPE, StepRecord
from jaxckpt._step.driver.shardings import ambient_mesh
from jaxckpt._step.driver.tracing import StepCall, Tracing


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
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
        extra_flops: The share of matmul and convolution FLOPs that is added; 0.12 is 12% more.
        device: The kind of device that the figures are for.
        actions: What the plan does, in words.
    """

    _shardings: "_Shardings | None" = dataclasses.field(default=None, compare=False)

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
        return self._shardings.arranged()

    def apply(self, fun: Callable[..., Any], *, device: Any = None, **options: Any) -> "JittedStep":
        """`jaxckpt.jit(fun, plan=self)`. Arguments are static and donated as they were.

        Calling it raises a `ValueError` if the shapes are not the plan's.
        """
        return jit(fun, plan=self, device=device, **options)

    def _tables(self) -> list[Table]:
        return tables_of(self)


READERS[SCOPE] = StepPlan.of


class _Shardings(NamedTuple):
    """Where a plan's inputs live. They are arranged only on request, as not every pytree can.

    Attributes:
        arrange: From the `leaves` to (args, kwargs).
        reserve: Pins the host's memory in one piece, before people create their state in it.
    """

    leaves: Sequence[Any]
    arrange: Callable[[Sequence[Any]], Any]
    reserve: Callable[[], None]

    def arranged(self) -> Any:
        self.reserve()
        return self.arrange(self.leaves)


def with_shardings(plan: StepPlan, arrange: Callable[[Sequence[Any]], Any]) -> StepPlan:
    """The plan of a wrapper, with its own way from each input's sharding to (args, kwargs)."""
    assert plan._shardings
    return dataclasses.replace(plan, _shardings=plan._shardings._replace(arrange=arrange))


class JittedStep(Calls):
    """A function that runs in a named memory. `jaxckpt.jit` makes it."""

    def __init__(
        self, tracing: Tracing, request: Request, device: Any, saved: StepRecord | None
    ) -> None:
        functools.update_wrapper(self, tracing.function, updated=())
        if isinstance(tracing.function, types.FunctionType):
            vars(self).update(vars(tracing.function) | vars(self))
        super().__init__(tracing, request, device, saved)
        self._plans: dict[Planned, tuple[StepRecord, StepPlan]] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jaxckpt.jit of {self._tracing.name}, {self._request.memory}>"

    def __reduce__(self) -> tuple[Any, ...]:
        tracing = self._tracing
        given = tracing.function, tracing.options, tracing.forwards
        return _unpickled, (given, self._request, self._device, self._saved)

    def clear_cache(self) -> None:
        super().clear_cache()
        self._plans.clear()

    def plan(self, /, *args: Any, **kwargs: Any) -> StepPlan:
        """The plan for these arguments, which may be `jax.ShapeDtypeStruct`s. Nothing is run.

        Raises:
            BudgetError: No plan keeps the limits.
        """
        planned = self._planned(self._tracing.split(args, kwargs))
        record, (known, plan) = planned.record(), self._plans.get(planned, (None, None))
        if plan is None or known is not record:
            boundary = planned.boundary
            shardings = _Shardings(
                boundary.in_shardings(planned.program.hosted),
                boundary.in_tree.unflatten,
                planned.reserve_host,
            )
            plan = StepPlan(**record.fields(), _shardings=shardings)
            self._plans[planned] = record, plan
        return plan

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The planned step, traced, with its arguments at `plan.in_shardings`.

        Raises:
            BudgetError: No plan keeps the limits.
            ValueError: A memory is named, and the shapes are symbolic.
        """
        call, is_named = self._tracing.split(args, kwargs), self._request.memory.word != "auto"
        is_symbolic = has_symbolic_shapes(call)
        if is_symbolic and is_named:
            raise ValueError(
                f"{self._request.memory} can't be kept for symbolic shapes, as the memory depends "
                "on them. Give fixed shapes, or leave memory out."
            )
        # With no memory named and no devices to ask, there is no limit.
        is_unlimited = not is_named and self._device is None and _has_no_devices(call)
        if is_symbolic or is_unlimited:
            return self._tracing.stock.trace(*args, **kwargs)
        planned = self._planned(call)
        boundary = planned.boundary
        return with_trees(boundary.trace(planned.jitted, planned.program.hosted), boundary)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The planned step, lowered for its device, with its arguments at `plan.in_shardings`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result. Nothing is planned."""
        call = self._tracing.split(args, kwargs)
        if not any(is_on_host(sharding_of(x)) for x in call.leaves):
            return self._tracing.stock.eval_shape(*args, **kwargs)
        # The step is written for arrays on the card, and JAX would trace it for those on the host.
        boundary = self._tracing.trace(call, self._tracing.setting(call, self._device))
        return boundary.result.tree.unflatten(
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
            for aval in boundary.result_avals
        )

    def dynamic_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """The `(args, kwargs)` without the static ones."""
        return self._tracing.split(args, kwargs).dynamic

    def place(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `(args, kwargs)`, with each array moved to where the step wants it.

        A call moves them too, but every time. Place once what the step reads and doesn't return,
        such as frozen weights. Donated arguments that go to the host are consumed.
        """
        call = self._tracing.split(args, kwargs)
        return call.arguments(self._runner(call).place(self._tracing, call))


def _has_no_devices(call: StepCall) -> bool:
    """Whether a call is part of another program, or for a mesh that nothing attached can fill."""

    def is_absent(mesh: Any) -> bool:
        if not isinstance(mesh, AbstractMesh) or mesh.empty:
            return False
        here = jax.devices()[0].device_kind
        kind = mesh.abstract_device.device_kind if mesh.abstract_device else here
        return mesh.size > jax.device_count() or kind != here

    meshes = {ambient_mesh(), *(getattr(sharding_of(x), "mesh", None) for x in call.leaves)}
    return nested.is_transformed() or any(map(is_absent, meshes))


def _unpickled(given: tuple[Any, ...], *limits: Any) -> JittedStep:
    return JittedStep(Tracing(*given), *limits)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The options that `jaxckpt.jit` and its stand-ins have beyond those of `jax.jit`, checked."""

    request: Request
    device: Any
    saved: StepPlan | None

    @classmethod
    def split(cls, options: Mapping[str, Any]) -> tuple["Limits", dict[str, Any]]:
        """The limits among some options, and the other options."""
        names = inspect.signature(cls.of).parameters
        limits = cls.of(**{key: value for key, value in options.items() if key in names})
        return limits, {key: value for key, value in options.items() if key not in names}

    @classmethod
    def of(
        cls,
        *,
        memory: Any = "auto",
        host_memory: Any = "auto",
        offload: Any = "auto",
        device: Any = None,
        backend: str | None = None,
        plan: StepPlan | None = None,
        fuse_attention: Any = "auto",
        skip_masked: Any = True,
        tune: Any = 0,
    ) -> "Limits":
        choices = Options(fuse_attention=fuse_attention, skip_masked=skip_masked)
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
        if backend is not None:
            if device is not None:
                raise ValueError("device and backend both say where to run. Give only device.")
            device = jax.local_devices(backend=backend)[0]
        return cls(request, check_device(device), plan)

    @property
    def signature(self) -> dict[str, Any]:
        """The options with which a saved plan made arguments static, or donated them."""
        return dict(self.saved._signature) if self.saved else {}

    def step(
        self, fun: Callable[..., Any], options: Mapping[str, Any], forwards: Collection[int] = ()
    ) -> JittedStep:
        """A step within these limits. `Tracing` describes the arguments."""
        tracing = Tracing(fun, self.signature | dict(options), forwards)
        return JittedStep(tracing, self.request, self.device, self.saved)

    def in_bytes(self, plan: StepPlan | None, *, less: int = 0) -> "Limits":
        """For other steps than the one with this `plan`: a share becomes the bytes that it gave."""
        request, budget = self.request, self.request.memory
        size = plan.budget if plan and budget.share is not None else budget.size
        if size is not None:
            request = dataclasses.replace(
                request, memory=parse_budget(max(size - less, 0), "memory")
            )
        return Limits(request, self.device, None)


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> JittedStep: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JittedStep]: ...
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

    A step that fits is left as it is, unless skipping its padding or fusing its attention makes it
    clearly faster. Otherwise its gradients are recomputed and sliced, its update runs with the
    backward pass, and what still doesn't fit waits on the host. The step is planned once for each
    set of shapes, and the compiler's figure proves the limit.

    Args:
        fun: The step. Its gradients may come from `jax.grad` or any wrapper of it.
        memory: Temporaries, arguments and results, less what is donated: bytes, a size such as
            `"22GiB"`, a share of the plain step's such as `"25%"`, `"min"` for the least possible,
            or `"auto"` for what the device has free.
        host_memory: The most that is offloaded on each host: bytes, a size, or `"auto"` for what it
            has free. A card that is only named has no host, and so no limit by default.
        offload: `"auto"` moves to the host only what must go or what saves time, and nothing on a
            CPU. `False` never does. `True` moves all that it can, even on a CPU, to no gain.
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
    limits = Limits.of(
        memory=memory,
        host_memory=host_memory,
        offload=offload,
        device=device,
        backend=options.pop("backend", None),
        plan=plan,
        fuse_attention=fuse_attention,
        skip_masked=skip_masked,
        tune=tune,
    )
    make = functools.partial(limits.step, options=options)
    return make if fun is None else make(fun)
