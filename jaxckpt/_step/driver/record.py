"""What a whole step's plan has besides a `Record`."""

import dataclasses
from typing import Any, ClassVar

from jaxckpt._planner.store.record import Record

SCOPE = "step"
TableRows = tuple[tuple[Any, ...], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRecord(Record):
    """A step's plan, described.

    Attributes:
        _signature: The options of `jax.jit` that make arguments static or donate them.
        _places: For each argument and each kind of offloaded temporary: its name, and its bytes on
            the card and on the host.
        _timeline: For each phase: its name, its share of the time, its estimated bytes on the
            card, and the bytes that it fetches and stores.
    """

    _SCOPE: ClassVar[str] = SCOPE

    _signature: TableRows = ()
    _places: TableRows = ()
    _timeline: TableRows = dataclasses.field(default=(), compare=False)
