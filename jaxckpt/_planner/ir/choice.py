"""A choice: all that the planner decides about one program."""

from typing import NamedTuple

from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.ir.schedule import Schedule

# The mode in which all that is around a step's gradients stays as it is.
AS_WRITTEN = "as written"
# One for each gradient.
Schedules = tuple[Schedule, ...]


class Choice(NamedTuple):
    """One way to compute a gradient or a whole step. The default is the plain one.

    Attributes:
        schedules: The schedule of each gradient, or nothing to leave them as they are.
        mode: How far a whole step is rewritten around them.
        hosted: The values of a whole step that wait on the host.
        ahead: Whether their transfers run beside the work before their use.
        padded: For each gradient, how it runs a padded batch, or None if it skips nothing.
    """

    schedules: Schedules = ()
    mode: str = AS_WRITTEN
    hosted: tuple[int, ...] = ()
    ahead: bool = False
    padded: tuple[Padded | None, ...] = ()

    @property
    def schedule(self) -> Schedule | None:
        """That of a gradient by itself, or None for the plain step."""
        return self.schedules[0] if self.schedules else None

    def padded_of(self, gradient: int = 0) -> Padded | None:
        return self.padded[gradient] if self.padded else None


PLAIN = Choice()
