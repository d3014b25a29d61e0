"""The second schedule of a gradient that skips masked rows."""

from typing import Any, NamedTuple

from jaxckpt._planner.ir.schedule import Schedule

# Gathering and scattering rows usually makes a live one about a quarter dearer.
MOST_LIVE = 0.78


class Padded(NamedTuple):
    """How a gradient runs a batch that has rows to skip. See `masks/`.

    Attributes:
        trip: What a trip of a loop over the live rows costs, in rows.
        spread: If the batch is on several devices, its `Replicas`.
        always: Whether a full batch runs by this schedule too. Each loop then has a branch of its
            own, and the step has none.
        most_live: The largest share of the arithmetic that a batch may need, and still skip.
    """

    schedule: Schedule
    trip: int
    spread: tuple[Any, ...] = ()
    always: bool = False
    most_live: float = MOST_LIVE
