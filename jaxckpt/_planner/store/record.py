"""What is known about a plan, of a gradient or of a whole step.

A plan is its request. The choice that met the request, and the compiler's figures for that choice,
are a cache: they hold only for the program, the devices and the toolchain that are named beside
them.
"""

import dataclasses
import os
from typing import Any, ClassVar, Self

from jaxckpt._planner.ir.choice import Choice
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.store import planfile
from jaxckpt._planner.store.identity import Identity

# Fields of subclasses that mean something in this process only.
_UNSAVED = ("_loaded", "_shardings")


def incidental(default: Any) -> Any:
    """A field that may differ between equal plans, as times do with each host's own speeds."""
    return dataclasses.field(default=default, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """A plan's data. `Plan` and `StepPlan` document the public fields.

    A field's name, less its underscore, is its key in a plan file. So it never changes, and a new
    field has a default.

    Attributes:
        _request: The (name, value) of each limit and option that it was made with.
        _identity: The program that it is for.
        _toolchain: The versions of jaxckpt and JAX, and the flags, that gave the figures.
        _choice: What it does, or None if this version can't read that.
        _variant: The rewrite of the program that the choice refers to, or "" for none.
        _fingerprint: A hash of the graphs whose nodes the choice numbers.
        _placement: The shardings that a gradient's plan was made for.
        _constants: A hash of the arrays that were compiled into a gradient's program.
    """

    _SCOPE: ClassVar[str] = "gradient"

    budget: int
    memory: int
    baseline_memory: int
    device: str
    host_memory: int = 0
    extra_flops: float = 0.0
    actions: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = incidental(())
    seconds: float | None = incidental(None)
    baseline_seconds: float | None = incidental(None)
    overlapped_seconds: float | None = incidental(None)
    transfer_seconds: tuple[float, float] = incidental((0.0, 0.0))
    hidden: float = incidental(0.0)
    _request: tuple[tuple[str, Any], ...]
    _identity: Identity
    _toolchain: str
    _choice: Choice | None = dataclasses.field(repr=False)
    _variant: str = ""
    _fingerprint: str = ""
    _placement: tuple[Any, ...] = ()
    _constants: str = ""

    @property
    def objective(self) -> str:
        """What the plan minimizes: "time" or "flops"."""
        return dict(self._request).get("objective", "time")

    @property
    def _least(self) -> bool:
        return dict(self._request)["memory"] == "min"

    @property
    def _schedule(self) -> Schedule | None:
        return self._choice.schedule if self._choice else None

    def fields(self) -> dict[str, Any]:
        """The fields that are saved, by name."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name not in _UNSAVED}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON. An interrupted save leaves any earlier file as it was."""
        keyed = {name.lstrip("_"): value for name, value in self.fields().items()}
        planfile.write(path, {"scope": self._SCOPE} | keyed)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a plan that `save` wrote.

        Raises:
            ValueError: The file is damaged, is another kind of plan, or has a newer format.
        """
        saved = planfile.read(path)
        if (scope := saved.get("scope", Record._SCOPE)) != cls._SCOPE:
            raise ValueError(f"{path} is the plan of a {scope}. Read it with jaxckpt.Plan.load.")
        return cls.of(saved)

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        """The plan that has the keys and values of a file."""
        keys = {field.name: field.name.lstrip("_") for field in dataclasses.fields(cls)}
        return cls(**{name: saved[key] for name, key in keys.items() if key in saved})
