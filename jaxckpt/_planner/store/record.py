"""What is known about a plan: the fields that are cached and saved."""

import dataclasses
import os
from typing import Any, Self

from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store import planfile
from jaxckpt._planner.store.identity import Identity


@dataclasses.dataclass(frozen=True)
class Record:
    """A plan's data. `Plan` documents the public fields."""

    budget: int
    memory: int
    baseline_memory: int
    extra_flops: float
    device: str
    actions: tuple[str, ...]
    argnums: int | tuple[int, ...]
    has_aux: bool
    _least: bool
    _placement: tuple[Any, ...]
    _toolchain: str
    _identity: Identity
    _schedule: Schedule | None = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. An interrupted save leaves any earlier file as it was."""
        fields = dataclasses.fields(Record)
        planfile.write(path, {f.name.lstrip("_"): getattr(self, f.name) for f in fields})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a plan that `save` wrote."""
        saved: dict[str, Any] = planfile.read(path)
        saved["identity"] = Identity(*saved["identity"])
        return cls(*(saved[f.name.lstrip("_")] for f in dataclasses.fields(Record)))
