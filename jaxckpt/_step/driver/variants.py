"""The programs that compute one step: each choice, as a function to compile."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from cachetools import LRUCache
from jax.core import eval_jaxpr
from jax.ref import AbstractRef

from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.driver.planning import Planning
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.attention.rewrite import Fusion
from jaxckpt._planner.frontend.program import Program as Gradient
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store.cache import remembered
from jaxckpt._step.driver.boundary import Boundary, moved
from jaxckpt._step.emit.step import run_flow
from jaxckpt._step.flow.families import find_passes
from jaxckpt._step.flow.flatten import flatten
from jaxckpt._step.flow.ir import Flow, Pass, is_heavy
from jaxckpt._step.flow.order import drop_unread, order
from jaxckpt._step.flow.placement import Ends, Placer
from jaxckpt._step.flow.profile import Profile
from jaxckpt._step.flow.slicing import own_loops
from jaxckpt._step.flow.transfers import Transfers
from jaxckpt._step.parts import Parts

# How far the step around its parts is rewritten. Each takes in those before it. Saved plans hold
# these words.
AS_WRITTEN = "as written"
ORDERED = "ordered"  # Each piece of the update runs as soon as it can.
STREAMED = "streamed"  # Large pieces run in slices, so that their state can be on the host.
TABLES = "tables"  # So do the gradient's own uses of the largest tables.

# By default XLA's GPU scheduler has only two copies in flight, where a layer has a dozen. It counts
# the stacks on the host as pressure on the card, and so starts copies late. And its estimator for
# collectives would take a copy's latency for work.
_OVERLAPPING = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_experimental_parallel_async_compute_limit": 256,
    "xla_gpu_memory_limit_slop_factor": 100_000,
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
}

Schedules = tuple[Schedule, ...]


class Choice(NamedTuple):
    """One program for a step. The default is the plain one.

    Attributes:
        schedules: The schedule of each part, or nothing to leave them as they are.
        hosted: The values of the flow that wait on the host.
        ahead: Whether transfers run beside the work before their use.
    """

    schedules: Schedules = ()
    mode: str = AS_WRITTEN
    hosted: tuple[int, ...] = ()
    ahead: bool = False


PLAIN = Choice()


class Layout:
    """A flow in its final order, with its estimates.

    Attributes:
        early: The passes that run before the last gradient is known.
    """

    def __init__(self, flow: Flow, ends: Ends, costs: Roofline, mode: str) -> None:
        self.flow, self.early = flow, list[Pass]()
        if mode != AS_WRITTEN:
            self._arrange(ends, mode)
        drop_unread(flow)
        self.profile = Profile(flow, costs)
        self.placer = functools.cache(
            lambda ahead: Placer(flow, self.profile, ends, costs.speeds, ahead=ahead)
        )

    def _arrange(self, ends: Ends, mode: str) -> None:
        flow = self.flow
        seeds = [v for v in (*flow.inputs, *flow.outputs) if flow.is_large(v)]
        matrices = [v for v in flow.inputs if flow.is_large(v) and len(flow.values[v].shape) == 2]
        largest = max([2 * flow.piece + 1, *(flow.values[v].size for v in matrices)])
        tables = [v for v in matrices if mode == TABLES and flow.size(v) >= largest]
        reuses = {flow.outputs[o]: flow.inputs[i] for o, i in ends.reuses.items()}
        drop_unread(flow)
        sunk = order(flow, *find_passes(flow, seeds, reuses, tables))
        last = max((i for i, unit in enumerate(flow.units) if is_heavy(unit)), default=0)
        ahead = (unit for unit in flow.units[:last] if isinstance(unit, Pass))
        results = flow.planned.union(flow.outputs)
        self.early = [*sunk, *(w for w in ahead if not results.isdisjoint((*w.ins, *w.made)))]
        if mode != ORDERED:
            flow.units = [
                each
                for unit in flow.units
                for each in (own_loops(flow, unit) if isinstance(unit, Pass) else [unit])
            ]


class Program(NamedTuple):
    """A choice as a function of flat inputs, of which the `hosted` ones arrive on the host."""

    function: Callable[..., Sequence[Any]]
    hosted: frozenset[int]
    plain: bool
    compiler_options: dict[str, Any]

    def jitted(self, boundary: Boundary) -> Any:
        return boundary.jitted(self.function, self.hosted, self.compiler_options, plain=self.plain)


class Variants:
    """Builds the programs of a step, and remembers the latest.

    Args:
        boundary: The step.
        options: The step's own options.
        parks: Whether values may wait on the host that the user has not put there.
        rewrites: Whether attention is fused, and gradients are reduced once over the devices.
    """

    def __init__(
        self,
        boundary: Boundary,
        options: Options = DEFAULTS,
        *,
        parks: bool = True,
        rewrites: bool = True,
    ) -> None:
        self.boundary, self.parks, self.rewrites = boundary, parks, rewrites
        self.options, target = options, boundary.target
        self.costs = Roofline(target.speeds, target.devices, frozenset(), target.platform != "cpu")
        # JAX can't lower a program that has both refs and values on the host.
        jaxpr = boundary.closed.jaxpr
        refs = any(isinstance(var.aval, AbstractRef) for var in (*jaxpr.constvars, *jaxpr.invars))
        fixed = set(range(len(boundary.types))).difference(boundary.arrays)
        fixed.update([] if boundary.anchor is None else [boundary.anchor])
        self._ends = Ends(
            boundary.feeds, boundary.reuses, boundary.pinned, fixed, parks and not refs
        )
        self._jaxprs = LRUCache[Hashable, Any](8)
        self._layouts = LRUCache[Hashable, Layout](12)
        self.fused: list[str] = []

    @functools.cached_property
    def parts(self) -> Parts:
        return Parts(self.boundary.closed, self.boundary.marks, self._rewritten)

    def options_of(self, program: Gradient) -> Options:
        """A gradient's options: the step's, unless it is `jaxckpt.grad` and was given others."""
        return self.boundary.marks.options.get(program, DEFAULTS).over(self.options)

    def _rewritten(self, program: Gradient) -> Gradient:
        if not self.rewrites:
            return program
        planning, boundary = Planning(program), self.boundary
        if name := planning.fused(boundary.target, self.options_of(program)):
            self.fused += Fusion(program, fusing.IMPLEMENTATIONS[name]).done()
        return planning.variant(name).program

    def _jaxpr(self, schedules: Schedules) -> Any:
        def trace() -> Any:
            functions, quirks = {}, self.boundary.target.quirks
            for part, schedule in zip(self.parts.found, schedules, strict=False):
                check(part.program.graph, schedule)
                functions[part] = PlannedStep(part.program.graph, schedule, quirks).whole
            return self.parts.traced(functions)

        return remembered(self._jaxprs, schedules, trace)

    def layout(self, schedules: Schedules, mode: str) -> Layout:
        def make() -> Layout:
            boundary = self.boundary
            shards = [
                like.sharding.shard_shape(like.shape)
                if isinstance(like, jax.ShapeDtypeStruct)
                else like.shape
                for like in boundary.types
            ]
            flow = flatten(self._jaxpr(schedules), shards, boundary.target.devices)
            return Layout(flow, self._ends, self.costs, mode)

        return remembered(self._layouts, (schedules, mode), make)

    def program(self, choice: Choice) -> Program:
        """The function of a choice.

        Raises:
            ScheduleError: One of its schedules would not compute its part.
        """
        streamed, options = set[int](), {}
        if choice.mode == AS_WRITTEN:
            closed = self._jaxpr(choice.schedules) if choice.schedules else self.boundary.closed
            run = functools.partial(eval_jaxpr, closed.jaxpr, closed.consts)
        else:
            layout = self.layout(choice.schedules, choice.mode)
            parked = layout.placer(choice.ahead).parked(choice.hosted)
            values = {v for group in parked for v in group.values}
            streamed = {i for i, v in enumerate(layout.flow.inputs) if v in values}
            transfers = Transfers(layout.flow, layout.profile.uses, values, ahead=choice.ahead)
            hinted = choice.ahead and bool(values) and self.boundary.target.platform == "gpu"
            options = _OVERLAPPING if hinted else {}
            run = functools.partial(run_flow, transfers, hinted)

        def function(*inputs: Any) -> Sequence[Any]:
            return run(*(moved(x, i in streamed) for i, x in enumerate(inputs)))

        return Program(function, self.boundary.pinned[0].union(streamed), choice == PLAIN, options)
