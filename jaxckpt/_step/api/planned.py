"""One traced step with its plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt._step.driver.boundary import Boundary
from jaxckpt._step.driver.planning import Planning
from jaxckpt._step.driver.record import StepRecord
from jaxckpt._step.driver.request import Request


class Planned:
    """Plans a step, or verifies a `saved` plan, and compiles it as it will run."""

    def __init__(
        self,
        boundary: Boundary,
        request: Request,
        options: Mapping[str, Any],
        leaves: Sequence[Any],
        saved: StepRecord | None,
    ) -> None:
        planning = Planning(boundary, request, options, leaves)
        self._record = record = planning.verified(saved) if saved else planning.record()
        self.boundary, self.program = boundary, planning.program(record)
        self.jitted = self.program.jitted(boundary)
        self.executable: Any = None
        if not boundary.target.chip:
            lowered = boundary.trace(self.jitted, self.program.hosted).lower()
            self.executable = boundary.target.executable(lowered, record.budget)
        self.is_settled = self.executable is not None and not self.executable.fell_back

    def record(self) -> StepRecord:
        return self._record
