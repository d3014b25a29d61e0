"""Giving a plan a second schedule, for batches with rows to skip.

A full batch runs fastest in micro-batches that recompute nothing. A padded one runs fastest whole,
so that each trip can be filled from any example. So the program holds both, and each batch takes
the one that suits it. They share their memory, and the compiler's figure covers both.
"""

import math
from collections.abc import Iterator, Sequence

from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.search import Search, Trial
from jaxckpt._planner.ir.choice import PLAIN, Choice, Schedules
from jaxckpt._planner.ir.padded import MOST_LIVE, Padded

# Micro-batches waste this much more of a padded batch's time, in their shorter trips.
_WHOLE_BATCH_GAIN = 1.35
# The schedules for a full batch may become this much slower, to make room for the masks.
_SLOWER = 1.05
# A branch at each loop cuts some of XLA's kernels in two, and may slow a full batch this much.
MOST_SLOWER = 1.15
# A batch seldom needs less than this share of the arithmetic, so a branch that pays only then goes.
_LEAST_LIVE = 0.25


def padded(
    gradients: Sequence[Gradient], schedules: Schedules, *, always: bool = False
) -> tuple[Padded | None, ...]:
    """How each gradient runs a padded batch by its schedule, or `always` runs."""
    pairs = zip(gradients, schedules, strict=False)
    return tuple(gradient.padded(schedule, always=always) for gradient, schedule in pairs)


def with_skipping(search: Search, found: Trial, limit: int, host: float = math.inf) -> Trial:
    """A trial that skips too, if one fits. Otherwise the one that was `found`."""
    if not any(gradient.skips for gradient in search.gradients):
        return found
    for full, other in _pairs(search, found, limit):
        choice = Choice(full, padded=padded(search.gradients, other))
        if not any(choice.padded):
            continue
        trial = search.attempt(lambda choice=choice: choice, run_in=search.early(limit))
        if trial and trial.fits(limit, host):
            trial = _only_where_faster(search, trial, limit)
        if trial and trial.fits(limit, host):
            return trial
    return found


def _pairs(search: Search, found: Trial, limit: int) -> Iterator[tuple[Schedules, Schedules]]:
    """Schedules for a full batch and for a padded one, from the fastest to the likeliest to fit."""
    room, front = limit - search.beside_fronts, search.fronts.any_batch
    usual = next((point for point in front if point.memory <= room), front[-1])
    # A plain step that fits has no schedule yet, and takes the cheapest.
    full = usual.schedules if found.choice == PLAIN else found.choice.schedules
    whole = [p for p in search.fronts.whole_batch if p.cost <= _WHOLE_BATCH_GAIN * usual.cost]
    for share in (1, 0.7):
        if point := next((each for each in whole if each.memory <= share * room), None):
            yield full, point.schedules
    yield full, full
    smaller = [point for point in front if point.cost <= _SLOWER * usual.cost][-1]
    if smaller.memory < usual.memory:
        yield smaller.schedules, smaller.schedules


def _only_where_faster(search: Search, trial: Trial, limit: int) -> Trial | None:
    """The trial, changed so that no batch takes its branch for padding and is slower for that.

    In a narrow model on a card, moving a row costs as much as its matmuls do.
    """
    # Rounded, so that a branch that nearly breaks even as usual is not compiled again.
    most = round(min(trial.compiled.break_even, 1), 1)
    if most >= MOST_LIVE:
        return trial
    if most < _LEAST_LIVE:
        return None
    rarer = tuple(each and each._replace(most_live=most) for each in trial.choice.padded)
    return search.attempt(lambda: trial.choice._replace(padded=rarer), run_in=search.early(limit))
