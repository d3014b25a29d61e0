"""The programs that compute one step: each choice, as a function to compile."""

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
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.driver.padding import Padding, Schedules, check_choice
from jaxckpt._planner.driver.planning import Planning
from jaxckpt._planner.emit.buffers import weak_as
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.attention.rewrite import FusedAttention
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice
from jaxckpt._planner.store.cache import remembered
from jaxckpt._step.driver.boundary import Boundary, moved
from jaxckpt._step.emit.step import run_flow
from jaxckpt._step.flow.arrange import arrange
from jaxckpt._step.flow.flatten import flatten
from jaxckpt._step.flow.ir import Flow, UpdatePass
from jaxckpt._step.flow.order import drop_unread
from jaxckpt._step.flow.placement import Ends, Placer
from jaxckpt._step.flow.profile import Profile
from jaxckpt._step.flow.transfers import Transfers
from jaxckpt._step.outline import Outline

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
            self.early, self.savings = arrange(flow, reuses, **slicing)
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
        padding: If every program skips masked rows, whatever its batch, gives what can.

    Attributes:
        can_offload: Whether JAX allows this step to have values on the host.
        fused: The attention that is fused in the regions so far, in words.
    """

    def __init__(
        self,
        boundary: Boundary,
        options: Options = DEFAULTS,
        *,
        offloads: bool = True,
        rewrites: bool = True,
        padding: Callable[[], Padding] | None = None,
    ) -> None:
        self.boundary, self.offloads, self.rewrites = boundary, offloads, rewrites
        self.options, self._padding, target = options, padding, boundary.target
        self.costs = Roofline(target.speeds, target.devices, frozenset(), target.platform != "cpu")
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
        self.fused: list[str] = []
        self._written: dict[Program, Program] = {}

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.boundary.closed, self.boundary.marks, self._rewritten)

    def options_of(self, program: Program) -> Options:
        """A gradient's options: the step's, unless it is `jaxckpt.grad` and was given others."""
        written = self._written.get(program, program)
        return self.boundary.marks.options.get(written, DEFAULTS).over(self.options)

    def seconds_saved_by_fusing(self) -> float:
        """An estimate for one device, with nothing recomputed or sliced."""
        programs = (
            region.program for region in self.outline.regions if region.program in self._written
        )
        return sum(fusing.seconds_saved(self._written[p], p, self.costs) for p in programs)

    def _rewritten(self, program: Program) -> Program:
        if not self.rewrites:
            return program
        planning, boundary = Planning(program), self.boundary
        if name := planning.fused(boundary.target, self.options_of(program)):
            self.fused += FusedAttention(program, fusing.IMPLEMENTATIONS[name]).done()
            self._written[planning.variant(name).program] = program
        return planning.variant(name).program

    def padded(self, choice: Choice) -> Choice:
        """A choice that says how each of its gradients skips rows."""
        if self._padding is None or choice.padded:
            return choice
        return choice._replace(padded=self._padding().padded(choice.schedules, always=True))

    def _jaxpr(self, choice: Choice) -> Any:
        def trace() -> Any:
            functions, quirks, own = {}, self.boundary.target.quirks, self.padded(choice)
            for i, (region, schedule) in enumerate(
                zip(self.outline.regions, own.schedules, strict=False)
            ):
                graph, padded = region.program.graph, own.padded_of(i)
                check_choice(graph, schedule, padded)
                functions[region] = PlannedStep(graph, schedule, quirks, padded).whole
            return self.outline.traced(functions)

        return remembered(self._jaxprs, (choice.schedules, choice.padded), trace)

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
