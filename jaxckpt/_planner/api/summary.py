"""The table with which every plan prints."""

from jaxckpt._base.sizes import format_seconds, format_size
from jaxckpt._base.tables import Table
from jaxckpt._planner.store.record import Record


def summary(plan: Record, title: str, saving: str) -> Table:
    """A plan's figures and what it does. `saving` ends the phrase "4.0x ...", for its memory."""
    ratio = plan.baseline_memory / max(plan.memory, 1)
    rows = [
        ("budget", format_size(plan.budget)),
        ("plain step", format_size(plan.baseline_memory)),
        ("planned step", f"{format_size(plan.memory)} ({ratio:.1f}x {saving})"),
    ]
    if plan.host_memory:
        rows.append(("on each host", format_size(plan.host_memory)))
    if plan.seconds and plan.baseline_seconds:
        slower = f"{plan.seconds / plan.baseline_seconds:.2f}x the plain step's"
        rows.append(("modelled time", f"{format_seconds(plan.seconds)} ({slower})"))
    if any(plan.transfer_seconds) and plan.overlapped_seconds:
        there, back = map(format_seconds, plan.transfer_seconds)
        rows.append(("transfers", f"{there} to the card and {back} back, {plan.hidden:.0%} hidden"))
        rows.append(("if all were hidden", format_seconds(plan.overlapped_seconds)))
    rows.append(("extra FLOPs", f"{plan.extra_flops:.1%}"))
    rows += (("" if i else "the plan", action) for i, action in enumerate(plan.actions))
    rows += (("" if i else "the floor", line) for i, line in enumerate(plan.obstacles))
    return Table(title, ("text", "text"), rows)
