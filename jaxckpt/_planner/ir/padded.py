"""The second schedule of a gradient that skips masked rows."""

from typing import Any, NamedTuple

from jaxckpt._planner.ir.schedule import Schedule


class Padded(NamedTuple):
    """How a gradient runs a batch that has rows to skip. See `masks/`.

    Attributes:
        trip: What a trip of a loop over the live rows costs, in rows.
        spread: If the batch is on several devices, its `Replicas`.
        always: Whether a full batch runs this way too, and so the step has no branch.
    """

    schedule: Schedule
    trip: int
    spread: tuple[Any, ...] = ()
    always: bool = False
