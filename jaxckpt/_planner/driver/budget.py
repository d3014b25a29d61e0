"""Reading a request: a budget, and the limits and options that go with it."""

import dataclasses
import math
import numbers
import re
from fractions import Fraction
from typing import Any

from jaxckpt._base.sizes import LARGEST_SIZE, parse_size
from jaxckpt._planner.store.record import Record

_FORMS = 'Give bytes, a size such as "2GiB", a share such as "25%", "min" or "auto".'


@dataclasses.dataclass(frozen=True)
class Budget:
    """A budget as it was given: `size` bytes, a `share` of the plain step's, "min" or "auto".

    It was the value of the `argument` that is named, for messages.
    """

    given: Any
    size: int | None = None
    share: Fraction | None = None
    word: str | None = None
    argument: str = "budget"

    def __str__(self) -> str:
        shown = f'"{self.given}"' if isinstance(self.given, str) else self.given
        return f"{self.argument}={shown}"

    def limit(self, baseline: int) -> int | None:
        """The bytes allowed, given the plain step's; None for as few as possible."""
        if self.share is None:
            return self.size
        return min(math.floor(self.share * baseline), LARGEST_SIZE)


@dataclasses.dataclass(frozen=True)
class Options:
    """How a plan is chosen. `jaxckpt.plan` describes each."""

    objective: str = "time"
    fuse_attention: bool | str = "auto"
    skip_masked: bool = True

    def __post_init__(self) -> None:
        if self.objective not in ("time", "flops"):
            raise ValueError(f'objective={self.objective!r} must be "time" or "flops".')
        if not isinstance(self.fuse_attention, bool) and self.fuse_attention != "auto":
            raise ValueError(
                f'fuse_attention={self.fuse_attention!r} must be "auto", True or False.'
            )
        if not isinstance(self.skip_masked, bool):
            raise TypeError(f"skip_masked={self.skip_masked!r} must be True or False.")

    def over(self, outer: "Options") -> "Options":
        """A gradient's options inside a step: its own where they are not the defaults.

        Examples:
            >>> Options(fuse_attention=False).over(Options(skip_masked=False))
            Options(objective='time', fuse_attention=False, skip_masked=False)
        """
        own = dataclasses.asdict(self).items()
        return dataclasses.replace(outer, **{k: v for k, v in own if v != getattr(DEFAULTS, k)})


DEFAULTS = Options()


def parse_budget(budget: Any, argument: str = "budget") -> Budget:
    """Reads a budget, or says what is wrong with it.

    Examples:
        >>> parse_budget("25 %").limit(1000), parse_budget("2 GB").limit(1000)
        (250, 2000000000)
    """
    text = budget.strip().lower() if isinstance(budget, str) else ""
    if text in ("min", "auto"):
        return Budget(budget, word=text, argument=argument)
    if text.endswith("%"):
        if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*%", text):
            raise ValueError(f"{argument}={budget!r} is not a percentage of 0 or more. {_FORMS}")
        return Budget(budget, share=Fraction(text[:-1].strip()) / 100, argument=argument)
    try:
        return Budget(budget, size=parse_size(budget, argument=argument), argument=argument)
    except (TypeError, ValueError) as error:
        cause = str(error).rpartition(". Give ")[0]
        raise type(error)(f"{cause}. {_FORMS}") from None


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for. `jaxckpt.jit` describes each part.

    Attributes:
        host: The bytes that each host may hold, or None for what it has free.
    """

    memory: Budget
    host: int | None = None
    offload: bool | str = False
    options: Options = DEFAULTS
    tune: int = 0

    @classmethod
    def parse(
        cls,
        memory: Any,
        host_memory: Any = "auto",
        offload: Any = "auto",
        *,
        options: Options = DEFAULTS,
        tune: Any = 0,
        argument: str = "memory",
    ) -> "Request":
        """Reads a request, or says what is wrong with it. `argument` is the name of `memory`."""
        if isinstance(tune, bool) or not isinstance(tune, numbers.Integral) or int(tune) < 0:
            raise ValueError(f"tune={tune!r} must be the number of plans to try, or 0 for none.")
        if not isinstance(offload, bool) and offload != "auto":
            raise ValueError(f'offload={offload!r} must be True, False or "auto".')
        free = isinstance(host_memory, str) and host_memory.strip().lower() == "auto"
        host = None if free else parse_size(host_memory, argument="host_memory")
        return cls(parse_budget(memory, argument), host, offload, options, int(tune))

    @classmethod
    def of(cls, saved: Record, *, tune: Any = 0) -> "Request":
        """What a plan was asked for."""
        asked = dict(saved._request)
        names = (field.name for field in dataclasses.fields(Options))
        options = Options(**{name: asked[name] for name in names if name in asked})
        limits = asked["memory"], asked.get("host_memory", "auto"), asked["offload"]
        argument = "budget" if saved._SCOPE == Record._SCOPE else "memory"
        return cls.parse(*limits, options=options, tune=tune, argument=argument)

    def as_saved(self, limit: int) -> tuple[tuple[str, Any], ...]:
        """The request as a plan keeps it. A share of the plain step has become `limit` bytes."""
        limits = {
            "memory": self.memory.word or limit,
            "host_memory": "auto" if self.host is None else self.host,
            "offload": self.offload,
        }
        return tuple((limits | dataclasses.asdict(self.options)).items())
