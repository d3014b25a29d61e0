"""How a whole step's plan prints."""

from jaxckpt._base.sizes import format_seconds, format_size
from jaxckpt._base.tables import Table
from jaxckpt._step.driver.record import StepRecord


def tables_of(plan: StepRecord) -> list[Table]:
    ratio = plan.baseline_memory / max(plan.memory, 1)
    slower = plan.seconds / plan.baseline_seconds if plan.baseline_seconds else 1.0
    rows = [
        ("budget", format_size(plan.budget)),
        ("plain step", format_size(plan.baseline_memory)),
        ("planned step", f"{format_size(plan.memory)} ({ratio:.1f}x less)"),
        *([("on each host", format_size(plan.host_memory))] if plan.host_memory else []),
        ("modelled time", f"{format_seconds(plan.seconds)} ({slower:.2f}x the plain step's)"),
    ]
    if any(plan.transfer_seconds):
        there, back = map(format_seconds, plan.transfer_seconds)
        rows.append(("transfers", f"{there} to the card and {back} back, {plan.hidden:.0%} hidden"))
        rows.append(("if all were hidden", format_seconds(plan.overlapped_seconds)))
    rows += (("" if i else "the plan", action) for i, action in enumerate(plan.actions))
    places = [(name, *map(_size, sizes)) for name, *sizes in plan._places]
    phases = [(float(time), *map(_size, sizes), name) for name, time, *sizes in plan._timeline]
    return [
        Table(
            f"Whole step for {plan.device} (all of its memory, as the compiler reports it)",
            ("text", "text"),
            rows,
        ),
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
