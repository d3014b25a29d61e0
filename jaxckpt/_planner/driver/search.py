"""A search proposes choices from the fronts of its gradients, and the compiler judges each once.

A gradient under a budget is the simplest case: one gradient, and nothing held beside it. A whole
step may have several, and more ways to run them.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxckpt._base.sizes import format_size
from jaxckpt._planner import tuning
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.devices.trials import Compiled
from jaxckpt._planner.driver.faults import log, tolerating
from jaxckpt._planner.driver.fronts import Fronts
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.driver.progress import say
from jaxckpt._planner.ir.choice import PLAIN, Choice
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store.identity import fingerprint_of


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
        objective: What it minimizes: "time" or "flops".

    Attributes:
        trials: Each choice that has been compiled, with None for one that was dropped.
        faults: The errors for which plans were dropped.
    """

    def __init__(
        self, target: Target, variant: str, original: "Search | None", objective: str = "time"
    ) -> None:
        self.target, self.variant, self._original = target, variant, original
        self.objective = objective
        self.trials: dict[Choice, Trial | None] = {}
        self.faults: list[Exception] = []

    @property
    @abc.abstractmethod
    def gradients(self) -> Sequence[Gradient]:
        """What a choice has a schedule for, in order."""

    @functools.cached_property
    def fronts(self) -> Fronts:
        return Fronts(self.gradients, self.objective)

    @property
    def beside_fronts(self) -> int:
        """The bytes that count against the limit, and are in no point's estimate."""
        return 0

    @abc.abstractmethod
    def within(self, limit: int, host: float = math.inf) -> Trial | None:
        """The best choice in `limit` bytes of each device, and `host` bytes of each host."""

    @abc.abstractmethod
    def least(self, host: float = math.inf) -> Trial:
        """The choice that needs least of each device, in `host` bytes of each host if any can."""

    def fingerprint(self) -> str:
        """A hash of the graphs whose nodes a choice numbers."""
        return fingerprint_of(gradient.graph for gradient in self.gradients)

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
