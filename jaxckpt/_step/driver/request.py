"""Reading a step's limits."""

import dataclasses
import numbers
from typing import Any

from jaxckpt._base.sizes import parse_size
from jaxckpt._planner.driver.budget import DEFAULTS, Budget, Options, parse_budget
from jaxckpt._step.driver.record import StepRecord


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for. A `host` of None is what the host has free."""

    memory: Budget
    host: int | None
    offload: bool | str
    options: Options = DEFAULTS
    tune: int = 0

    @classmethod
    def of(cls, saved: StepRecord, *, tune: Any = 0) -> "Request":
        """What a saved plan was asked for."""
        return cls.parse(*saved._request, options=Options(*saved._options), tune=tune)

    @classmethod
    def parse(
        cls,
        memory: Any,
        host_memory: Any,
        offload: Any,
        *,
        options: Options = DEFAULTS,
        tune: Any = 0,
    ) -> "Request":
        if isinstance(tune, bool) or not isinstance(tune, numbers.Integral) or tune < 0:
            raise ValueError(f"tune={tune!r} must be the number of plans to try, or 0 for none.")
        if not isinstance(offload, bool) and offload != "auto":
            raise ValueError(f'offload={offload!r} must be True, False or "auto".')
        try:
            budget = parse_budget(memory)
        except (TypeError, ValueError) as error:
            raise type(error)(_renamed(error)) from None
        if isinstance(host_memory, str) and host_memory.strip().lower() == "auto":
            return cls(budget, None, offload, options, int(tune))
        host = parse_size(host_memory, argument="host_memory")
        return cls(budget, host, offload, options, int(tune))

    def __str__(self) -> str:
        return _renamed(self.memory)


def _renamed(text: object) -> str:
    return str(text).replace("budget=", "memory=", 1)
