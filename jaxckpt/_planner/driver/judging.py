"""What every search has in common: it proposes choices, and the compiler judges each one once."""

import abc
import contextlib
import contextvars
import gc
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tqdm.auto import tqdm

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.devices.trials import Compiled
from jaxckpt._planner.driver.faults import log, tolerating
from jaxckpt._planner.ir.choice import PLAIN, Choice
from jaxckpt._planner.ir.schedule import Schedule

_bar = contextvars.ContextVar[tqdm | None]("progress", default=None)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Shows each stage on stderr, once planning has taken a while."""
    if _bar.get() is not None:
        yield
        return
    layout, delay = "jaxckpt: {desc} [{elapsed}]", tuning.PATIENCE
    with tqdm(delay=delay, bar_format=layout, file=sys.stderr, leave=False, mininterval=0) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Runs Python's cycle collector less often inside the block.

    Planning makes millions of small objects that stay alive, and each full collection visits all.
    """
    young, *older = before = gc.get_threshold()
    gc.set_threshold(young and max(young, tuning.OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def say(stage: str) -> None:
    """Logs a stage of planning, and shows it if `progress` does."""
    log.info("%s", stage)
    if (bar := _bar.get()) is not None:
        bar.set_description_str(stage, refresh=False)
        bar.update()


class Trial(NamedTuple):
    """A choice with the compiler's figures.

    Attributes:
        memory: The bytes on each device that count against the limit.
        host: The bytes on each host.
        variant: The rewrite of the program that the choice refers to, or "" for none.
    """

    choice: Choice
    memory: int
    host: int
    compiled: Compiled
    variant: str = ""

    @property
    def schedule(self) -> Schedule | None:
        return self.choice.schedule

    @property
    def seconds(self) -> float:
        """Its time at the reference speeds, by which plans are chosen."""
        return self.compiled.seconds

    def fits(self, limit: float, host: float = math.inf) -> bool:
        return self.memory <= limit and self.host <= host


def smallest(first: Trial, other: Trial | None) -> Trial:
    return other if other and other.memory < first.memory else first


class Search(abc.ABC):
    """Finds choices for one variant of a program, on one target.

    Args:
        target: Where the program runs.
        variant: The rewrite of the program that is searched, or "" for none.
        original: The search of the program as the user wrote it, if this is of a rewrite.

    Attributes:
        trials: Each choice that has been compiled, with None for one that was dropped.
        faults: The errors for which plans were dropped.
    """

    def __init__(self, target: Target, variant: str, original: "Search | None") -> None:
        self.target, self.variant, self._original = target, variant, original
        self.trials: dict[Choice, Trial | None] = {}
        self.faults: list[Exception] = []

    @abc.abstractmethod
    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        """The best choice in `limit` bytes of each device, and `host` bytes of each host."""

    @abc.abstractmethod
    def least(self, host: float = math.inf) -> Trial:
        """The choice that needs least of each device, in `host` bytes of each host if any can."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A hash of the graphs whose nodes a choice numbers."""

    @abc.abstractmethod
    def _compile(self, choice: Choice, run_in: int | None) -> Trial:
        """Checks, emits and compiles a choice. See `measure`."""

    def measure(self, choice: Choice, *, run_in: int | None = None) -> Trial:
        """The compiler's figures for a choice.

        Args:
            choice: The choice.
            run_in: If it is to be compiled as it will run, the bytes that it may take. Otherwise
                it is only measured, which is quicker.

        Raises:
            ScheduleError: It would not compute the step.
        """
        if choice == PLAIN and self._original:
            return self._original.measure(PLAIN, run_in=run_in)
        found = self.trials.get(choice)
        if found is None or (run_in is not None and found.compiled.executable is None):
            number = sum(each not in (PLAIN, choice) for each in self.trials) + 1
            say("compiling the plain step" if choice == PLAIN else f"compiling plan {number}")
            found = self._compile(choice, run_in)._replace(variant=self.variant)
            sizes = format_size(found.memory), format_size(found.host)
            log.info("%s: %s, %s on the host, and %.3g s", choice.mode, *sizes, found.seconds)
            self.trials[choice] = found
        return found

    @abc.abstractmethod
    def adopt(self, choice: Choice, limit: int) -> Trial:
        """As `measure`, for a choice that was made elsewhere, to run in `limit` bytes."""

    def early(self, limit: int) -> int | None:
        """The `run_in` of a choice that is likely to win: `limit`, where a trial saves little."""
        return None

    @property
    def baseline(self) -> Trial:
        """The plain step, as the user wrote it. An error in compiling that is the user's own."""
        return self.measure(PLAIN)

    @property
    def has_baseline(self) -> bool:
        """Whether the plain step has been compiled."""
        return PLAIN in (self._original or self).trials

    @property
    def has_plans(self) -> bool:
        """Whether anything but the plain step has compiled."""
        return any(trial and trial.choice != PLAIN for trial in self.trials.values())

    def dropping(self) -> contextlib.AbstractContextManager[None]:
        """An error in this block drops the plans that it was for."""
        return tolerating("A plan was dropped", self.faults)

    def attempt(
        self, choose: Callable[[], Choice | None], *, run_in: int | None = None
    ) -> Trial | None:
        """Makes a choice and measures it. If either fails, the plan is dropped."""
        # If the compiler refuses a rewrite, as a kernel for a sharded sequence, it always does.
        if self._original and len(self.faults) >= tuning.MOST_REFUSALS and not self.has_plans:
            return None
        choice = None
        with self.dropping():
            choice = choose()
            if choice is None or (choice in self.trials and self.trials[choice] is None):
                return None
            return self.measure(choice, run_in=run_in)
        if choice is not None:
            self.trials[choice] = None
        return None
