"""Drawing how a gradient or a step runs, as if nothing were too small to slice, fuse or skip."""

import collections
import contextlib
import dataclasses
from unittest import mock

import jax

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.model import FLOPS, Roofline
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.devices.target import target_of
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver import gradient as gradient_region
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.driver.fronts import Fronts
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.padding import padded as padded_by
from jaxckpt._planner.driver.programs import Planning
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.attention import rewrite
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.masks import trips
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._step.driver.variants import AS_WRITTEN, Choice, Variants
from jaxckpt.layers._attention import tiles as attention_tiles
from tests.planner.checks import loops_in

SKIPS, FUSES = "skips rows", "fuses attention"
# How many programs did each thing. A fuzzer that never gets to a rewrite proves nothing about it.
met = collections.Counter()


@contextlib.contextmanager
def _at_any_size(rng):
    tiles = {"_SHORTEST_ON_CPU": 2, "_SMALL_TILE": rng.choice([4, 5, 8, 16]), "_LARGE_TILE": 16}
    with (
        mock.patch.multiple(rewrite, **tiles),
        mock.patch.object(attention_tiles, "_FILLS_CACHE", 8 * 8),
        mock.patch.dict(trips.ROWS_PER_TRIP, cpu=rng.choice([1, 2])),
        mock.patch.object(gradient_region, "WORTH_SKIPPING", 1e-9),
    ):
        yield


def _drawn(rng, batch, devices, *, checked=True, sliced=True):
    """A schedule, with a loop if there is such a one. Several others are `checked`."""
    costs = rng.choice([FLOPS, FLOPS, Roofline(REFERENCE["cpu"])])
    whole = Settings(costs, devices, thorough=False, microbatches=False)
    # One schedule runs, so a number of slices is drawn for each use, and the others go unsolved.
    names = "MICROBATCHES", "SLICE_LEVELS", "FUSED_LEVELS"
    with mock.patch.multiple(tuning, **{n: (rng.choice(getattr(tuning, n)),) for n in names}):
        settings = Settings(costs, devices, smallest=0) if sliced else whole
        candidates = all_candidates(batch.graph, settings)
    # Each scheme is as likely as any other, and its smallest candidate has the most rewrites.
    schemes = {}
    for candidate in sorted(candidates, key=lambda each: each.memory):
        schemes.setdefault(candidate.kind, []).append(candidate)
    schedules = [
        batch.reduced_once(each.build())
        for group in schemes.values()
        for each in (group[0], rng.choice(group))
    ]
    for schedule in schedules if checked else ():
        check(batch.step, schedule)
    return rng.choice([s for s in schedules if any(loops_in(sum(s, ())))] or schedules)


def gradient(rng, program, shardings, *, skips=False, **options):
    """A traced gradient by a drawn schedule. Its attention is usually fused.

    Args:
        rng: Draws it.
        program: The gradient.
        shardings: That of each input, or None on one device.
        skips: Whether it skips the rows that a mask discards.
        **options: `sliced=False` keeps the batch whole, and `checked=False` trusts the solver.
    """
    devices = max(sharding.num_devices if sharding else 1 for sharding in shardings)
    with _at_any_size(rng):
        planning, name = Planning(program), rng.choice(["", fusing.XLA, fusing.CPU, fusing.CPU])
        one = target_of((), None, arguments=0)
        target = dataclasses.replace(one, hardware=tuple(jax.devices()[:devices]))
        region = Gradient(planning, target, name, shardings=shardings)
        schedule, always = _drawn(rng, region.batch, devices, **options), rng.random() < 0.5
        padded = region.padded(schedule, always=always) if skips else None
    _note(fuses=planning.variant(name).kernels, skips=padded)
    return PlannedStep(region.graph, schedule, padded=padded)


@contextlib.contextmanager
def step(rng, boundary, mode, *, skips=False, front=None, **options):
    """The programs of a step, and a choice among them, which must be run inside the block.

    The options are those of `gradient`. A `front` of the search may give the schedules.
    """
    fuses = rng.choice([False, True, "auto", "auto"])
    # As in a search, a step that is rewritten around its gradients has no second schedule.
    always = mode != AS_WRITTEN or rng.random() < 0.3
    with _at_any_size(rng):
        variants = Variants(boundary, Options(fuse_attention=fuses), always_skips=skips and always)
        gradients, devices = variants.gradients, boundary.target.devices
        if front:
            schedules = rng.choice(getattr(Fronts(gradients), front)).schedules
        else:
            schedules = tuple(_drawn(rng, each.batch, devices, **options) for each in gradients)
        padded = padded_by(gradients, schedules) if skips and not always else ()
        choice = Choice(schedules, mode, padded=padded)
        _note(fuses=variants.fuses, skips=any(variants.padded(choice).padded))
        yield variants, choice


def _note(*, fuses, skips):
    met.update(name for name, done in ((FUSES, fuses), (SKIPS, skips)) if done)
