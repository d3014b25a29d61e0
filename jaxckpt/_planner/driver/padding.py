"""Giving a plan a second schedule, for batches with rows to skip.

A full batch runs fastest in micro-batches that recompute nothing. A padded one runs fastest whole,
so that each trip can be filled from any example. So the program holds both, and each batch takes
the one that suits it. They share their memory, and the compiler's figure covers both.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from jaxckpt._planner.driver.judging import Search, Trial
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.ir.choice import PLAIN, Choice
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import MOST_LIVE, Padded
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.masks.skipping import Skipping, in_scheduled_form
from jaxckpt._planner.masks.trips import WORTH_SKIPPING, trip_cost
from jaxckpt._planner.solve.replicas import BatchSharding
from jaxckpt._planner.solve.settings import Candidate

Schedules = tuple[Schedule, ...]
# Micro-batches waste this much more of a padded batch's time, in their shorter trips.
_WHOLE_BATCH_GAIN = 1.35
# The schedules for a full batch may become this much slower, to make room for the masks.
_SLOWER = 1.05
# A branch at each loop cuts some of XLA's kernels in two, and may slow a full batch this much.
MOST_SLOWER = 1.15
# A batch seldom needs less than this share of the arithmetic, so a branch that pays only then goes.
_LEAST_LIVE = 0.25


class Option(Protocol):
    """A schedule for each gradient, with their estimated memory and time."""

    @property
    def memory(self) -> int: ...

    @property
    def cost(self) -> float: ...

    @property
    def schedules(self) -> Schedules: ...


@dataclasses.dataclass(frozen=True)
class _OfOneGradient:
    memory: int
    cost: float
    build: Callable[[], Schedule]
    batch: BatchSharding

    @property
    def schedules(self) -> Schedules:
        return (self.batch.reduced_once(self.build()),)


def options_of(front: Iterable[Candidate], batch: BatchSharding, devices: int) -> list[Option]:
    """The front of one gradient, with its memory on each device."""
    return [_OfOneGradient(c.memory // devices, c.cost, c.build, batch) for c in front]


def check_choice(graph: Graph, schedule: Schedule, padded: Padded | None) -> None:
    """Raises a `ScheduleError` unless both of a gradient's schedules compute it."""
    for each in dict.fromkeys((schedule, padded.schedule if padded else schedule)):
        check(graph, each)


@dataclasses.dataclass(frozen=True)
class Masked:
    """A gradient that may skip rows on a `platform`, where `devices` share it."""

    batch: BatchSharding
    platform: str
    devices: int

    @functools.cached_property
    def is_worthwhile(self) -> bool:
        """Whether enough of its arithmetic has rows to skip, and each device can skip its own."""
        spread = self.batch.replicas
        if self.devices > 1 and (spread is None or spread.count < self.devices):
            return False
        return Skipping(self.batch.step, trip_cost(self.platform)).share >= WORTH_SKIPPING

    def padded(self, schedule: Schedule, *, always: bool = False) -> Padded | None:
        """How it runs a padded batch by a schedule, if that has rows to skip."""
        cost, spread = trip_cost(self.platform), self.batch.replicas
        if not self.is_worthwhile:
            return None
        if Skipping(in_scheduled_form(self.batch.step, schedule), cost).share < WORTH_SKIPPING:
            return None
        return Padded(schedule, cost, (*spread,) if spread and self.devices > 1 else (), always)


@dataclasses.dataclass(frozen=True)
class Padding:
    """What a search offers for padded batches.

    Attributes:
        gradients: Each of them, or None for one that must skip nothing.
        whole_batch: Gives the Pareto front with no micro-batches, from the cheapest.
        any_batch: Gives the front with them.
        held: The bytes that are held beside what those fronts count.
    """

    gradients: Sequence[Masked | None]
    whole_batch: Callable[[], Sequence[Option]]
    any_batch: Callable[[], Sequence[Option]]
    held: Callable[[], int] = int

    @property
    def is_worthwhile(self) -> bool:
        return any(each and each.is_worthwhile for each in self.gradients)

    def padded(self, schedules: Schedules, *, always: bool = False) -> tuple[Padded | None, ...]:
        pairs = zip(self.gradients, schedules, strict=False)
        return tuple(each and each.padded(schedule, always=always) for each, schedule in pairs)

    def improved(self, search: Search, found: Trial, limit: int, host: float = math.inf) -> Trial:
        """A trial that skips too, if one fits. Otherwise the one that was `found`."""
        if not self.is_worthwhile:
            return found
        for choice in self._choices(found, limit):
            trial = search.attempt(
                lambda choice=choice: choice if any(choice.padded) else None,
                run_in=search.early(limit),
            )
            if trial and trial.fits(limit, host):
                trial = _only_where_faster(search, trial, limit)
            if trial and trial.fits(limit, host):
                return trial
        return found

    def _choices(self, found: Trial, limit: int) -> Iterator[Choice]:
        """From the fastest to the most likely to fit."""
        room, front = limit - self.held(), self.any_batch()
        usual = next((option for option in front if option.memory <= room), front[-1])
        # A plain step that fits has no schedule yet, and takes the cheapest.
        full = usual.schedules if found.choice == PLAIN else found.choice.schedules
        whole = [each for each in self.whole_batch() if each.cost <= _WHOLE_BATCH_GAIN * usual.cost]
        for share in (1, 0.7):
            if option := next((each for each in whole if each.memory <= share * room), None):
                yield Choice(full, padded=self.padded(option.schedules))
        yield Choice(full, padded=self.padded(full))
        smaller = [each for each in front if each.cost <= _SLOWER * usual.cost]
        if smaller[-1].memory < usual.memory:
            yield Choice(smaller[-1].schedules, padded=self.padded(smaller[-1].schedules))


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
    padded = tuple(each and each._replace(most_live=most) for each in trial.choice.padded)
    return search.attempt(lambda: trial.choice._replace(padded=padded), run_in=search.early(limit))
