"""Reading a step's limits."""

import dataclasses
from typing import Any

from jaxckpt._base.sizes import parse_size
from jaxckpt._planner.driver.budget import Budget, parse_budget


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for. A `host` of None is what the host has free."""

    memory: Budget
    host: int | None
    offload: bool | str

    @classmethod
    def parse(cls, memory: Any, host_memory: Any, offload: Any) -> "Request":
        if not isinstance(offload, bool) and offload != "auto":
            raise ValueError(f'offload={offload!r} must be True, False or "auto".')
        try:
            budget = parse_budget(memory)
        except (TypeError, ValueError) as error:
            raise type(error)(_renamed(error)) from None
        if isinstance(host_memory, str) and host_memory.strip().lower() == "auto":
            return cls(budget, None, offload)
        return cls(budget, parse_size(host_memory, argument="host_memory"), offload)

    def __str__(self) -> str:
        return _renamed(self.memory)


def _renamed(text: object) -> str:
    return str(text).replace("budget=", "memory=", 1)
