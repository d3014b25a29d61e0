"""From a call to its plan, in about the time that `jax.jit` takes to find its executable.

Comparing each argument's type and place with a plan's takes longer in Python than all of a stock
call. But a jitted program does just that in C++, for the arguments that it has run on before. So a
call first tries the likeliest program, with JAX forbidden to trace. If the arguments are new to it,
JAX says so before anything has run, and the call takes the long way: it finds or makes its plan.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from cachetools import LRUCache
from jax.core import Tracer, eval_context

from jaxckpt._base.private import messages
from jaxckpt._planner.devices.placement import sharding_of
from jaxckpt._planner.driver.budget import Request
from jaxckpt._planner.driver.deferring import deferral
from jaxckpt._step.api import nested
from jaxckpt._step.api.running import Runner
from jaxckpt._step.driver.boundary import Boundary
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.tracing import Setting, StepCall, Tracing, placed


@jax.tree_util.register_static
class _TraceContext:
    """Stands for the options of JAX that bear on a trace."""


# JAX traces this again whenever one of those has changed, or its caches are cleared.
_context = jax.jit(lambda: _TraceContext())


@dataclasses.dataclass
class _StepCache:
    """What a step has made in one context, by the static arguments, the structure and the types.

    Attributes:
        plans: For calls that are committed to their devices, and for those that are not.
        inner: For calls under another transformation.
    """

    plans: dict[Hashable, dict[bool, Planned]] = dataclasses.field(default_factory=dict)
    inner: dict[Hashable, tuple[Boundary, Any]] = dataclasses.field(default_factory=dict)
    runners: LRUCache[Hashable, Runner] = dataclasses.field(default_factory=lambda: LRUCache(256))


class _Guesses:
    """The runners with a shortcut for one structure of arguments, told apart by a few shapes."""

    def __init__(self) -> None:
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._varying: list[int] = []
        self._by_varying: dict[tuple[Any, ...], Runner] = {}

    def find(self, leaves: Sequence[Any]) -> Runner | None:
        if not self._varying:
            return self._by_varying.get(())
        return self._by_varying.get(tuple([getattr(leaves[i], "shape", ()) for i in self._varying]))

    def note(self, runner: Runner, leaves: Sequence[Any]) -> None:
        """Notes the runner that the latest call with these shapes needed."""
        if self.find(leaves) is runner:
            return
        self._runners[tuple(getattr(x, "shape", ()) for x in leaves)] = runner
        columns = enumerate(zip(*self._runners, strict=True))
        self._varying = [i for i, shapes in columns if len(set(shapes)) > 1]
        self._by_varying = {
            tuple(shapes[i] for i in self._varying): each for shapes, each in self._runners.items()
        }


class Calls:
    """Calls a function within its limits, and keeps its plans."""

    def __init__(
        self, tracing: Tracing, request: Request, device: Any, saved: StepRecord | None
    ) -> None:
        self._tracing, self._device = tracing, device
        self._request, self._saved = request, saved
        self._contexts = weakref.WeakKeyDictionary[_TraceContext, _StepCache]()
        self._guesses: dict[tuple[Hashable, Any], _Guesses] = {}

    def clear_cache(self) -> None:
        """Forgets this step's traces and executables."""
        self._contexts.clear()
        self._guesses.clear()
        self._tracing.stock.clear_cache()

    def _cache_size(self) -> int:
        """How many plans it has. Trainers such as Tunix's ask a jitted function for this."""
        plans = (each for known in self._contexts.values() for each in known.plans.values())
        return sum(len(set(each.values())) for each in plans)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the step. Arguments may be anywhere, and results are where the next call wants them.

        Raises:
            BudgetError: No plan keeps the limits. No argument has been touched.
            OutOfMemoryError: The device or the host could not give the memory after all.
        """
        if jax.config.jax_disable_jit:
            return self._tracing.stock(*args, **kwargs)
        runner, leaves = self._guess(args, kwargs)
        if runner and runner.shortcut:
            try:
                with jax.no_tracing(True):
                    outputs = runner.shortcut(*leaves)
            except (RuntimeError, ValueError) as error:
                if not messages.is_from_no_tracing(error):
                    with runner.boundary.target.explaining():
                        raise
            else:
                return runner.boundary.result.of(outputs, leaves)
        call = self._tracing.split(args, kwargs)
        if nested.is_transformed():
            return self._call_inside(call, args, kwargs)
        runner = self._runner(call)
        self._guesses.setdefault((call.static, call.tree), _Guesses()).note(runner, call.leaves)
        return runner(self._tracing, call)

    def _guess(self, args: Any, kwargs: Any) -> tuple[Runner | None, Sequence[Any]]:
        """The likeliest runner for a call, if any, and the call's leaves."""
        if len(self._guesses) != 1:
            call = self._tracing.split(args, kwargs)
            guesses = self._guesses.get((call.static, call.tree))
            return guesses and guesses.find(call.leaves), call.leaves
        # Most steps have one structure. Checking for it takes half as long as finding it anew.
        [((known, tree), guesses)] = self._guesses.items()
        static, dynamic = self._tracing.divide(args, kwargs)
        try:
            if static == known:
                leaves = tree.flatten_up_to(dynamic)
                return guesses.find(leaves), leaves
        except (TypeError, ValueError):
            pass
        return None, ()

    def _known(self) -> _StepCache:
        context = _context.eval_shape()
        return self._contexts.get(context) or self._contexts.setdefault(context, _StepCache())

    def _planned(self, call: StepCall) -> Planned:
        setting, known = self._tracing.setting(call, self._device), self._known()
        key = call.static, call.tree, setting.key
        plans = known.plans.get(key, {})
        if setting.committed in plans:
            return plans[setting.committed]
        # One trace serves both, unless the step's own shardings have chosen other devices.
        other = plans.get(not setting.committed)
        if other and other.boundary.target.hardware == setting.target.hardware:
            boundary = dataclasses.replace(other.boundary, committed=setting.committed)
        else:
            boundary = self._tracing.trace(call, setting)
        with eval_context():
            options = self._tracing.options
            planned = Planned(
                boundary, self._request, options, _concrete(call, boundary), self._saved
            )
        # A program that has state on the host commits its arguments itself.
        serves = (True, False) if planned.program.hosted else (setting.committed,)
        known.plans[key] = dict.fromkeys(serves, planned) | plans
        return planned

    def _runner(self, call: StepCall) -> Runner:
        try:
            places = tuple([(jax.typeof(x), sharding_of(x)) for x in call.leaves])
        except (TypeError, OverflowError):
            self._tracing.setting(call, self._device)  # It says which argument is at fault.
            raise
        runners, key = self._known().runners, (call.static, call.tree, places)
        if (runner := runners.get(key)) is None:
            planned, attached = self._planned(call), None
            if planned.boundary.target.chip:
                # A plan for a card that is only named runs on the devices that are attached.
                attached = placed(planned.boundary, self._tracing.setting(call, None))
            runners[key] = runner = Runner(planned, call.leaves, attached)
        return runner

    def _call_inside(self, call: StepCall, args: Any, kwargs: Any) -> Any:
        """A call under another transformation."""
        tracing = self._tracing
        # An outer step plans this one as part of itself. And what the device has free says nothing
        # about a part of a program.
        if deferral.value or self._request.memory.word == "auto":
            return tracing.stock(*args, **kwargs)
        if has_symbolic_shapes(call):
            raise nested.refusal(tracing.name, self._request, "with symbolic shapes")
        setting, inner = tracing.setting(call, self._device), self._known().inner
        if (key := (call.static, call.tree, setting.key)) not in inner:
            boundary = tracing.trace(call, setting)
            if obstacle := nested.obstacle(boundary):
                nested.check_unplanned(tracing.name, self._request, obstacle, boundary.closed.jaxpr)
                return tracing.stock(*args, **kwargs)
            inner[key] = boundary, self._transformable(boundary, setting)
        boundary, function = inner[key]
        return boundary.run(function, call.leaves)

    def _transformable(self, boundary: Boundary, setting: Setting) -> Callable[..., Any]:
        # Where the arguments and results live is for the outer program to say.
        request = dataclasses.replace(self._request, offload=False, tune=0)
        with eval_context():
            planned = Planned(boundary, request, self._tracing.options, boundary.types, None)
        again = functools.partial(_calls, request=request, device=self._device)
        function = nested.transformable(boundary, planned.program.function, request, again)
        given = [asked.sharding for asked in setting.asked]
        return jax.jit(function, in_shardings=given, out_shardings=list(boundary.out_shardings))


def _calls(function: Callable[..., Any], request: Request, device: Any) -> Calls:
    return Calls(Tracing(function, {}), request, device, None)


def _concrete(call: StepCall, boundary: Boundary) -> Sequence[Any]:
    """The leaves, with a type in the place of each tracer."""
    pairs = zip(call.leaves, boundary.types, strict=True)
    return [like if isinstance(x, Tracer) else x for x, like in pairs]


def has_symbolic_shapes(call: StepCall) -> bool:
    sizes = (size for x in call.leaves for size in getattr(x, "shape", ()))
    return any(map(jax.export.is_symbolic_dim, sizes))
