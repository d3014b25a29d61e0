"""Choosing a program for a whole step, with the compiler as the judge.

There are three schemes, each along the Pareto front of the step's regions: the step as written;
the same with the update inside the backward pass; and that with values on the host. `descent.py`
and `offloading.py` walk those fronts, and the fastest program that fits is taken.

The least memory, and the least host memory, come from programs that do not depend on the limit
that they are reported for. So a budget of exactly that much is kept.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._planner import tuning
from jaxckpt._planner.devices.placement import compile_only
from jaxckpt._planner.driver.fronts import Point
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.search import Search, Trial, smallest
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice
from jaxckpt._step.driver.constants import closed_over_bytes, embedded_bytes
from jaxckpt._step.driver.descent import descend
from jaxckpt._step.driver.offloading import Offloading
from jaxckpt._step.driver.plain import least_temporaries, most_temporaries
from jaxckpt._step.driver.variants import ORDERED, TABLES, StepProgram, Variants

# The variant in which attention is fused, and gradients are reduced once over the devices.
REWRITTEN = "rewritten"
# The same, in which every program skips masked rows. A step that is rewritten around its gradients
# needs this, as it can't see into the branch between a full batch and a padded one.
SKIPPING = "skipping"


class Built(NamedTuple):
    """A choice as a program, as a jitted function, and traced and lowered from that."""

    program: StepProgram
    jitted: Any
    jaxpr: Any
    lowered: Any


class StepSearch(Search):
    """Finds programs for one step.

    Args:
        variants: The step's programs.
        always: Whether to offload all that can be, even if less would do.
        original: The search of the step without rewrites, if `variants` has them.
        variant: The name of those rewrites.

    Attributes:
        runs: Whether the devices are attached, so that a program can be compiled to run.
        held: The bytes of arguments, constants and results on each card, with nothing offloaded.
    """

    def __init__(
        self, variants: Variants, always: bool, original: Search | None = None, variant: str = ""
    ) -> None:
        self.variants, boundary = variants, variants.boundary
        target = boundary.target
        super().__init__(target, variant, original)
        self.runs, self.per_host = not compile_only(target.hardware[0]), target.per_host
        self._always, self._apart = always, target.quirks.separate_host_memory
        self._offloads = variants.offloads or any(boundary.pinned)
        self._built: dict[Choice, Built] = {}
        self._embedded = embedded_bytes(boundary.closed)
        inputs, outputs = boundary.pinned if self._apart else ((), ())
        self.held = closed_over_bytes(boundary.closed) + boundary.ends(
            set(boundary.arrays).difference(inputs),
            set(range(len(boundary.out_shardings))).difference(outputs),
        )

    @property
    def gradients(self) -> Sequence[Gradient]:
        return self.variants.gradients

    @property
    def beside_fronts(self) -> int:
        return self.held + self.variants.gradient_bytes

    @property
    def _offloading(self) -> Offloading:
        return Offloading(self, self.variants)

    def built(self, choice: Choice) -> Built:
        """A choice, lowered. What is compiled from that serves its jitted function too."""
        if choice not in self._built:
            boundary, program = self.variants.boundary, self.variants.program(choice)
            traced = boundary.trace(jitted := program.jitted(boundary), program.hosted)
            self._built[choice] = Built(program, jitted, traced.jaxpr.jaxpr, traced.lower())
        return self._built[choice]

    def release(self) -> None:
        """Frees the programs that were tried."""
        self._built.clear()
        self.trials.clear()

    def _compile(self, choice: Choice, run_in: int | None) -> Trial:
        boundary, (program, _, jaxpr, lowered) = self.variants.boundary, self.built(choice)
        types = [boundary.types[i] for i in boundary.arrays if i not in program.hosted]
        room = None if run_in is None else run_in - self._embedded
        compiled = self.target.measure(lowered, jaxpr, types, to_run=room is not None, limit=room)
        # A CPU's compiler reports no host bytes.
        state = boundary.ends(program.hosted, boundary.hosted_outputs(program.hosted))
        host = self.per_host * (compiled.host or state)
        return Trial(choice, compiled.total + self._embedded, host, compiled)

    def adopt(self, choice: Choice, limit: int) -> Trial:
        return self.measure(choice, run_in=limit if self.runs else None)

    def early(self, limit: int) -> int | None:
        # On a CPU a trial takes half as long as a real compile.
        return limit if self.runs and self.target.quirks.assigns_buffers_before_llvm else None

    @functools.cached_property
    def _skips(self) -> bool:
        """Whether the winner is likely to be replaced by one that skips masked rows."""
        with self.dropping():
            if self.variant == REWRITTEN and self.variants.options.skip_masked:
                return any(gradient.skips for gradient in self.gradients)
        return False

    def expect_to_fit(self, limit: int) -> None:
        """Compiles the plain step as it will run, with no trial, if it is sure to be the plan."""
        # With several processes that compile is shared, and one with a cached plan isn't here.
        if not self.runs or self._always or jax.process_count() > 1:
            return
        fits = self.held + most_temporaries(self.variants.boundary.closed.jaxpr) <= limit
        with self.dropping():
            fits = fits and not self._skips and not self.variants.fuses
        if fits:
            self.measure(PLAIN, run_in=limit)

    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        def fitting(trials: Iterable[Trial | None]) -> Trial | None:
            kept = (t for t in trials if t and t.fits(limit, host))
            return min(kept, key=lambda trial: trial.seconds, default=None)

        if self._always:
            return fitting([self._all_offloaded(limit)]) or fitting([self.least()])
        if self._may_fit_as_it_is(limit) and fitting([self.baseline]):
            return self._worth_fusing(limit, host) or self.baseline
        found: list[Trial | None] = []
        with self.dropping():
            if self.held <= limit:
                found.append(self._descend(self.fronts.any_batch, AS_WRITTEN, limit))
        with self.dropping():
            found.append(self._updating_early(limit, fitting(found)))
        with self.dropping():
            if self.held <= limit and not fitting(found) and self._slices_update:
                found.append(self._descend(self.fronts.any_batch, ORDERED, limit))
        with self.dropping():
            if self._offloads and self._may_gain(fitting(found)):
                found.append(self._offloading.fastest(limit, host, fitting(found)))
        return (
            fitting(found)
            or fitting([self.leanest(limit)] if host < math.inf else [])
            or fitting([self.least(host)])
        )

    def _may_fit_as_it_is(self, limit: int) -> bool:
        """Whether the plain step is worth a compile, or has had one."""
        if self.has_baseline:
            return True
        with self.dropping():
            return self.held + least_temporaries(self.variants) <= limit
        return True

    def _worth_fusing(self, limit: int, host: float) -> Trial | None:
        """For a step that fits as it is, a program whose fused kernels make it clearly faster."""
        bar = tuning.WORTH_FUSING * self.baseline.seconds
        with self.dropping():
            if self.variant and sum(g.seconds_saved_by_fusing() for g in self.gradients) > bar:
                found = self._descend(self.fronts.any_batch, AS_WRITTEN, limit)
                faster = found and found.seconds <= self.baseline.seconds - bar
                return found if found and faster and found.fits(limit, host) else None
        return None

    def _updating_early(self, limit: int, rival: Trial | None) -> Trial | None:
        """The best program with the update in the backward pass, if it may beat its `rival`."""
        fronts, room, bar, hope = self.fronts, limit - self.held, math.inf, math.inf
        if rival:
            # It has the gradients' memory for its schedules, and need not write and read them.
            own, gradients = fronts.built[rival.choice.schedules], self.variants.gradient_bytes
            bar = own.cost + self.variants.costs.speeds.fusion(2 * gradients)
            hope = room / tuning.STEP_OPTIMISM
            if gradients < tuning.FEW_GRADIENTS * room:
                # It is then much like its rival, whose compile tells which estimates can fit.
                needed = max(rival.memory - self.held - gradients, 1)
                hope = min(hope, room * own.memory / needed)
                bar /= 1 + tuning.WORTH_COMPILING
            if not self._may_gain(rival) or fronts.cost_of_whole_batch(hope) >= bar:
                return None
        if not self._updates_early(room):
            return None
        points = [
            point for point in fronts.whole_batch if point.cost < bar and point.memory <= hope
        ]
        return self._descend(points, ORDERED, limit) if points else None

    def _may_gain(self, found: Trial | None) -> bool:
        """Whether a program with more room for its regions could be faster."""
        if found is None:
            return True
        own, cheapest = self.fronts.built[found.choice.schedules], self.fronts.any_batch[0]
        return own.cost > cheapest.cost * (1 + tuning.WORTH_COMPILING)

    def _updates_early(self, room: float) -> bool:
        """Whether running the update in the backward pass is possible, and matters in `room`."""
        if room <= 0:
            return False
        least, gradients = self.fronts.any_batch[-1].memory, self.variants.gradient_bytes
        if gradients < tuning.WORTH_COMPILING * min(room, least):
            return False
        point = self.fronts.whole_batch[-1]
        if tuning.STEP_OPTIMISM * point.memory > min(room, least + gradients):
            return False
        layout = self.variants.layout(point.schedules, ORDERED)
        large = (any(map(layout.flow.is_large, work.outs)) for work in layout.early)
        return any(large) or bool(layout.savings)

    @functools.cached_property
    def _slices_update(self) -> bool:
        """Whether ordering the step saves memory even with the schedules that need least."""
        return bool(self.variants.layout(self.fronts.any_batch[-1].schedules, ORDERED).savings)

    def _choice(self, point: Point, mode: str) -> Choice:
        if mode in (AS_WRITTEN, ORDERED):
            return Choice(point.schedules, mode)
        hosted = self.variants.layout(point.schedules, mode).placer(True).everything().hosted
        return Choice(point.schedules, mode, hosted, ahead=True)

    def _descend(self, front: Sequence[Point], mode: str, limit: int) -> Trial | None:
        """The cheapest point of a front that fits, with nothing offloaded or everything."""
        apart = mode not in (AS_WRITTEN, ORDERED) and self._apart
        beside = self.variants.gradient_bytes if mode == AS_WRITTEN else 0

        def compiled(point: Point) -> Trial | None:
            run_in = None if self._skips else self.early(limit)
            return self.attempt(functools.partial(self._choice, point, mode), run_in=run_in)

        return descend(front, compiled, limit, held=0 if apart else self.held, beside=beside)

    def _all_offloaded(self, limit: int) -> Trial | None:
        fronts = self.fronts
        first = fronts.offloaded if self._apart else fronts.whole_batch
        return self._descend(first, TABLES, limit) or self._descend(fronts.any_batch, TABLES, limit)

    def leanest(self, limit: int) -> Trial | None:
        """The program in `limit` bytes that needs least of the host, or None if none fits."""
        if self._always:
            return self.within(limit)
        found = [self._least_resident() if self.held <= limit else None]
        if self._offloads and not (found[0] and found[0].memory <= limit):
            found += [self._offloading.placed(limit, math.inf, lean=True), self.within(limit)]
        kept = (trial for trial in found if trial and trial.memory <= limit)
        return min(kept, key=lambda trial: (trial.host, trial.seconds), default=None)

    def _least_resident(self) -> Trial:
        fronts = self.fronts
        points = [(point, AS_WRITTEN) for point in (*fronts.last_resorts, *fronts.other_schemes)]
        with self.dropping():
            if self._updates_early(math.inf):
                points.append((fronts.whole_batch[-1], ORDERED))
            if self._slices_update:
                points.append((fronts.any_batch[-1], ORDERED))
        best = self.baseline
        for point, mode in points:
            if self.held + tuning.STEP_OPTIMISM * point.memory < best.memory:
                best = smallest(best, self.attempt(functools.partial(self._choice, point, mode)))
        return best

    def least(self, host: float = math.inf) -> Trial:
        if self._always:
            return self._offloading.least_of_all()
        found = self._offloading.least(host) if self._offloads else None
        if found and found.memory <= self.held:
            return found
        return smallest(self._least_resident(), found)
