"""What is known about a whole step's plan: the fields that are cached and saved."""

import dataclasses
import os
from typing import Any, Self

from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store import planfile
from jaxckpt._step.driver.variants import Choice

SCOPE = "step"
Rows = tuple[tuple[Any, ...], ...]


@dataclasses.dataclass(frozen=True)
class StepRecord:
    """A plan's data. `StepPlan` documents the public fields.

    A field's name, less its underscore, is its key in a plan file, and so never changes.

    Attributes:
        _request: The memory, the host memory and the offloading, as they were asked for.
        _options: The fields of its `Options`.
        _signature: The options of `jax.jit` that make arguments static or donate them.
        _types: A hash of the arguments' and results' shapes and dtypes.
        _identity: A hash of all that bears on the compiler's figure.
        _graphs: The fingerprint of each part, which its schedule refers to.
        _rewrites: Whether those parts were rewritten. See `Variants`.
        _places: For each argument and each kind of parked temporary: its name, and its bytes on
            the card and on the host.
        _timeline: For each phase: its name, its share of the time, its estimated bytes on the
            card, and the bytes that it fetches and stores.
    """

    budget: int
    memory: int
    host_memory: int
    baseline_memory: int
    device: str
    actions: tuple[str, ...]
    _request: tuple[Any, ...]
    _signature: Rows
    _toolchain: str
    _types: str
    _identity: str
    _graphs: tuple[str, ...]
    _choice: Choice
    _rewrites: bool
    _places: Rows
    # Times are corrected by each host's own speeds, and the hosts' plans are equal all the same.
    _timeline: Rows = dataclasses.field(compare=False)
    seconds: float = dataclasses.field(compare=False)
    baseline_seconds: float = dataclasses.field(compare=False)
    overlapped_seconds: float = dataclasses.field(compare=False)
    transfer_seconds: tuple[float, float] = dataclasses.field(compare=False)
    hidden: float = dataclasses.field(compare=False)
    _options: tuple[Any, ...] = ()

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(StepRecord)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. An interrupted save leaves any earlier file as it was."""
        planfile.write(
            path, {"scope": SCOPE} | {k.lstrip("_"): v for k, v in self.fields().items()}
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a plan that `save` wrote.

        Raises:
            ValueError: The file is damaged, is not a whole step's plan, or has a newer format.
        """
        saved = planfile.read(path)
        if saved.get("scope") != SCOPE:
            raise ValueError(f"{path} is the plan of one gradient. Read it with jaxckpt.Plan.load.")
        return cls.of(saved)

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        keys = {f.name: f.name.lstrip("_") for f in dataclasses.fields(StepRecord)}
        fields = {name: saved[key] for name, key in keys.items() if key in saved}
        schedules, *rest = fields["_choice"]
        fields["_choice"] = Choice(tuple(Schedule(*each) for each in schedules), *rest)
        return cls(**fields)
