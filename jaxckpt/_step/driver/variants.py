"""The programs that compute one step: each choice, as a function to compile."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from cachetools import LRUCache
from jax.core import eval_jaxpr
from jax.ref import AbstractRef

from jaxckpt._base.private.classes import is_ordered
from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.devices.options import OVERLAPPING
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.driver.deferring import options_of
from jaxckpt._planner.driver.gradient import Gradient, roofline
from jaxckpt._planner.driver.padding import padded
from jaxckpt._planner.driver.programs import Planning
from jaxckpt._planner.emit.buffers import weak_as
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice, Schedules
from jaxckpt._planner.store.cache import remembered
from jaxckpt._step.driver.boundary import Boundary, moved
from jaxckpt._step.emit.step import run_flow
from jaxckpt._step.flow.arrange import arrange
from jaxckpt._step.flow.check import Check
from jaxckpt._step.flow.flatten import flatten
from jaxckpt._step.flow.ir import Flow, UpdatePass
from jaxckpt._step.flow.order import drop_unread
from jaxckpt._step.flow.placement import Ends, Placer
from jaxckpt._step.flow.profile import Profile
from jaxckpt._step.flow.transfers import Transfers
from jaxckpt._step.outline import GradientRegion, Outline

# The modes after `AS_WRITTEN`: how far the step around its regions is rewritten. Each takes in
# those before it. Saved plans hold these words.
ORDERED = "ordered"  # Each piece of the update runs as soon as it can.
STREAMED = "streamed"  # Large pieces run in slices, so that their state can be on the host.
TABLES = "tables"  # So do the gradient's own uses of the largest tables.


class ArrangedFlow:
    """A flow in its final order, with its estimates.

    Attributes:
        early: The passes that run before the last gradient is known.
        savings: What else saves memory with nothing on the host, as phrases for the user.
    """

    def __init__(self, flow: Flow, ends: Ends, costs: Roofline, mode: str) -> None:
        self.flow, self.early, self.savings = flow, list[UpdatePass](), list[str]()
        if mode != AS_WRITTEN:
            reuses = {flow.outputs[o]: flow.inputs[i] for o, i in ends.reuses.items()}
            slicing = {"streamed": mode != ORDERED, "tables": mode == TABLES}
            check = Check(flow)
            self.early, self.savings = arrange(flow, reuses, **slicing)
            check()
        drop_unread(flow)
        self.profile = Profile(flow, costs)
        self.placer = functools.cache(
            lambda ahead: Placer(flow, self.profile, ends, costs.speeds, ahead=ahead)
        )


class StepProgram(NamedTuple):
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
        offloads: Whether values may wait on the host that the user has not put there.
        rewrites: Whether attention is fused, and gradients are reduced once over the devices.
        always_skips: Whether every program skips masked rows, whatever its batch.

    Attributes:
        can_offload: Whether JAX allows this step to have values on the host.
    """

    def __init__(
        self,
        boundary: Boundary,
        options: Options = DEFAULTS,
        *,
        offloads: bool = True,
        rewrites: bool = True,
        always_skips: bool = False,
    ) -> None:
        self.boundary, self.options, self.offloads = boundary, options, offloads
        self._rewrites, self._always_skips = rewrites, always_skips
        self.costs = roofline(boundary.target)
        # JAX can't lower a program that has values on the host, and refs or ordered effects too.
        jaxpr = boundary.closed.jaxpr
        refs = any(isinstance(var.aval, AbstractRef) for var in (*jaxpr.constvars, *jaxpr.invars))
        ordered = any(map(is_ordered, jaxpr.effects))
        self.can_offload = not (refs or ordered)
        fixed = set(range(len(boundary.types))).difference(boundary.arrays)
        fixed.update([] if boundary.anchor is None else [boundary.anchor])
        self._ends = Ends(
            boundary.feeds, boundary.reuses, boundary.pinned, fixed, offloads and self.can_offload
        )
        self._jaxprs = LRUCache[Hashable, Any](8)
        self._layouts = LRUCache[Hashable, ArrangedFlow](12)

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.boundary.closed, self._gradient)

    @property
    def gradients(self) -> list[Gradient]:
        return list(self.outline.regions.values())

    @property
    def fuses(self) -> bool:
        """Whether any attention is fused."""
        return any(gradient.variant for gradient in self.gradients)

    def _gradient(self, region: GradientRegion) -> Gradient:
        boundary, mesh = self.boundary, jax.sharding.get_abstract_mesh()
        target = dataclasses.replace(boundary.target, manual=mesh if mesh.manual_axes else None)
        planning, options = Planning(region.program), options_of(region.eqns, self.options)
        if not self._rewrites:
            options = dataclasses.replace(options, fuse_attention=False)
        given = boundary.in_shardings(())
        # Under automatic sharding, what is computed from an argument is taken to be like it.
        alike = {boundary.types[i].shape: given[i] for i in boundary.arrays}
        pairs = zip(region.ins, region.sources, strict=True)
        gradient = Gradient(
            planning,
            target,
            planning.fused(boundary.target, options),
            options,
            shardings=[alike.get(x.aval.shape) if i is None else given[i] for x, i in pairs],
            parameters=region.parameters,
            reduces_once=self._rewrites,
        )
        _ = gradient.graph  # Building it traces, and so needs these mesh axes too.
        return gradient

    def padded(self, choice: Choice) -> Choice:
        """A choice that says how each of its gradients skips rows."""
        if not self._always_skips or choice.padded:
            return choice
        return choice._replace(padded=padded(self.gradients, choice.schedules, always=True))

    def _jaxpr(self, choice: Choice) -> Any:
        def trace() -> Any:
            own, functions = self.padded(choice), {}
            regions = zip(self.outline.regions.items(), own.schedules, strict=False)
            for i, ((region, gradient), schedule) in enumerate(regions):
                gradient.check(schedule, own.padded_of(i))
                quirks = gradient.target.quirks
                step = PlannedStep(gradient.graph, schedule, quirks, own.padded_of(i))
                functions[region] = step.whole
            return self.outline.traced(functions)

        return remembered(self._jaxprs, (choice.schedules, choice.padded), trace)

    @functools.cached_property
    def gradient_bytes(self) -> int:
        """The bytes on one device of the largest region's gradients."""
        boundary, totals = self.boundary, [0]
        local = {boundary.types[i].shape: boundary.types[i].sharding for i in boundary.arrays}
        for graph in (gradient.graph for gradient in self.gradients):
            values = (graph.values[v] for v in graph.step.gradients)
            shards = (
                v.resized(local[v.shape].shard_shape(v.shape)) for v in values if v.shape in local
            )
            totals.append(sum(value.size for value in shards))
        return max(totals)

    def layout(self, schedules: Schedules, mode: str) -> ArrangedFlow:
        def make() -> ArrangedFlow:
            boundary = self.boundary
            shards = [
                like.sharding.shard_shape(like.shape)
                if isinstance(like, jax.ShapeDtypeStruct)
                else like.shape
                for like in boundary.types
            ]
            flow = flatten(self._jaxpr(Choice(schedules)), shards, boundary.target.devices)
            return ArrangedFlow(flow, self._ends, self.costs, mode)

        return remembered(self._layouts, (schedules, mode), make)

    def program(self, choice: Choice) -> StepProgram:
        """The function of a choice.

        Raises:
            ScheduleError: One of its schedules would not compute its region.
        """
        streamed, options = set[int](), {}
        if choice.mode == AS_WRITTEN:
            closed = self._jaxpr(choice) if choice.schedules else self.boundary.closed
            run = functools.partial(eval_jaxpr, closed.jaxpr, closed.consts)
        else:
            layout = self.layout(choice.schedules, choice.mode)
            offloaded = layout.placer(choice.ahead).offloaded(choice.hosted)
            values = {v for group in offloaded for v in group.values}
            streamed = {i for i, v in enumerate(layout.flow.inputs) if v in values}
            transfers = Transfers(layout.flow, layout.profile.uses, values, ahead=choice.ahead)
            hinted = choice.ahead and bool(values) and self.boundary.target.platform == "gpu"
            options = OVERLAPPING if hinted else {}
            run = functools.partial(run_flow, transfers, hinted)

        def function(*inputs: Any) -> Sequence[Any]:
            results = run(*(moved(x, i in streamed) for i, x in enumerate(inputs)))
            return list(map(weak_as, results, self.boundary.closed.out_avals))

        return StepProgram(
            function, self.boundary.pinned[0].union(streamed), choice == PLAIN, options
        )
