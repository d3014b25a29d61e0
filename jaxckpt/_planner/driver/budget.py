"""Reading a budget, and the options that go with it."""

import dataclasses
import math
import re
from fractions import Fraction
from typing import Any

from jaxckpt._base.sizes import LARGEST_SIZE, parse_size

_FORMS = 'Give bytes, a size such as "2GiB", a share such as "25%", "min" or "auto".'


@dataclasses.dataclass(frozen=True)
class Budget:
    """A budget as it was given: `size` bytes, a `share` of the plain step's, "min" or "auto"."""

    given: Any
    size: int | None = None
    share: Fraction | None = None
    word: str | None = None

    def __str__(self) -> str:
        return f'budget="{self.given}"' if isinstance(self.given, str) else f"budget={self.given}"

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


def parse_budget(budget: Any) -> Budget:
    """Reads a budget, or says what is wrong with it.

    Examples:
        >>> parse_budget("25 %").limit(1000), parse_budget("2 GB").limit(1000)
        (250, 2000000000)
    """
    text = budget.strip().lower() if isinstance(budget, str) else ""
    if text in ("min", "auto"):
        return Budget(budget, word=text)
    if text.endswith("%"):
        if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*%", text):
            raise ValueError(f"budget={budget!r} is not a percentage of 0 or more. {_FORMS}")
        return Budget(budget, share=Fraction(text[:-1].strip()) / 100)
    try:
        return Budget(budget, size=parse_size(budget, argument="budget"))
    except (TypeError, ValueError) as error:
        cause = str(error).rpartition(". Give ")[0]
        raise type(error)(f"{cause}. {_FORMS}") from None
