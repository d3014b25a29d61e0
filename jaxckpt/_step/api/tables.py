"""How a whole step's plan prints."""

from jaxckpt._base.sizes import format_size
from jaxckpt._base.tables import Table
from jaxckpt._planner.api.summary import summary
from jaxckpt._step.driver.record import StepRecord


def tables_of(plan: StepRecord) -> list[Table]:
    title = f"Whole step for {plan.device} (all of its memory, as the compiler reports it)"
    places = [(name, *map(_size, sizes)) for name, *sizes in plan._places]
    phases = [(float(time), *map(_size, sizes), name) for name, time, *sizes in plan._timeline]
    return [
        summary(plan, title, "less"),
        Table(
            "What lives where, for each device",
            ("label", "number", "number"),
            places,
            ("", "card", "host"),
        ),
        Table(
            "Timeline (estimates)",
            ("share", "number", "number", "number", "text"),
            phases,
            ("time", "card", "fetched", "stored", "phase"),
        ),
    ]


def _size(size: int) -> str:
    return format_size(size) if size else "-"
