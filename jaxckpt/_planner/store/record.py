"""What is known about a plan: the fields that are cached and saved."""

import dataclasses
import os
from typing import Any, Self

from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store import planfile
from jaxckpt._planner.store.identity import Identity

# The graph that a format 1 schedule refers to. See `Planning.variant`.
FORMAT_1 = "format 1"

# Each field's key in a plan file. Keys never change, whatever the fields are called.
_KEYS = {
    "budget": "budget",
    "memory": "memory",
    "baseline_memory": "baseline_memory",
    "extra_flops": "extra_flops",
    "device": "device",
    "actions": "actions",
    "argnums": "argnums",
    "has_aux": "has_aux",
    "_least": "least",
    "_placement": "placement",
    "_toolchain": "toolchain",
    "_identity": "identity",
    "_schedule": "schedule",
    "seconds": "seconds",
    "baseline_seconds": "baseline_seconds",
    "objective": "objective",
    "obstacles": "obstacles",
    "_variant": "variant",
    "_constants": "constants",
    "_fuse_attention": "fuse_attention",
    "_trained": "trained",
    "_skip_masked": "skip_masked",
}


@dataclasses.dataclass(frozen=True)
class Record:
    """A plan's data. `Plan` documents the public fields. The defaults are for format 1.

    Attributes:
        _least: Whether the budget was "min".
        _placement: The shardings that it was made for.
        _variant: Which rewrite of the program the schedule refers to.
        _constants: A hash of the arrays that were compiled into the program.
        _fuse_attention: The option that it was made with, and is made again with.
        _skip_masked: The same.
        _trained: The paths that are differentiated, if that is only part of the arguments.
    """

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
    # Times are corrected by each host's own speeds, and the hosts' plans are equal all the same.
    seconds: float | None = dataclasses.field(default=None, compare=False)
    baseline_seconds: float | None = dataclasses.field(default=None, compare=False)
    objective: str = "flops"
    _variant: str = FORMAT_1
    _constants: str = ""
    _fuse_attention: bool | str = "auto"
    _skip_masked: bool = True
    obstacles: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    _trained: tuple[tuple[str, ...] | None, ...] = dataclasses.field(default=(), repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. An interrupted save leaves any earlier file as it was."""
        planfile.write(path, {key: getattr(self, name) for name, key in _KEYS.items()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a plan that `save` wrote."""
        return cls._of(planfile.read(path))

    @classmethod
    def _of(cls, saved: dict[str, Any]) -> Self:
        fields = {name: saved[key] for name, key in _KEYS.items() if key in saved}
        fields["extra_flops"] = float(fields["extra_flops"])
        fields["_identity"] = Identity(*fields["_identity"])
        fields["_schedule"] = fields["_schedule"] and Schedule(*fields["_schedule"])
        return cls(**fields)
