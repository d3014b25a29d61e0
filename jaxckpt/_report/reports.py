"""`Report`: the data, and how it prints."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxckpt._base.plots import plot_timelines
from jaxckpt._base.sizes import format_seconds, format_size
from jaxckpt._base.tables import Printable, Table
from jaxckpt._planner.analysis.survey import ArrayGroup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS = 8
# A block's place among its twins: "h_3" in Linen, "layers/3" in NNX and Equinox.
NUMBER = re.compile(r"(?<![^_/])\d+")


class Checkpoint(NamedTuple):
    """The checkpoints that one line of the loss calls, with any that are inside them.

    Attributes:
        source: The file and line.
        code: The text of that line.
        calls: How many times they run.
        memory_without: The compiler's figure for the step without them, or None if not measured.
    """

    source: str
    code: str
    calls: int
    memory_without: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Printable):
    """The working memory of a gradient step, and where it goes. `jaxckpt.report` makes it.

    Attributes:
        memory: The compiler's figure, in bytes per device.
        device: The kind of device that it is for.
        label: "plain step", "checkpointed step" or "planned step".
        extra_flops: The share of matmul and convolution FLOPs that checkpoints or the plan add.
        parameters: The bytes of the differentiated arguments, which `memory` leaves out.
        peak: The arrays in memory at the peak, largest first. An estimate, as are the next three.
        kept: The arrays that the forward pass leaves for the backward pass, for one micro-batch if
            the step runs in several.
        recomputed: The arrays that the backward pass makes again.
        timeline: The (share of the step's time gone, bytes in use), in order.
        checkpoints: The loss's own checkpoints, from `jax.checkpoint` too.
        warnings: What is not working as its author would expect.
        advice: What to try next.
        seconds: The step's time, modelled from its compiled program.
        baseline_seconds: The same without the plan or, if there is none, without the checkpoints.
        obstacles: The operations that keep a budget from slicing the step, and what to change.
    """

    memory: int
    device: str
    label: str
    extra_flops: float
    parameters: int
    peak: tuple[ArrayGroup, ...]
    kept: tuple[ArrayGroup, ...]
    recomputed: tuple[ArrayGroup, ...]
    timeline: tuple[tuple[float, int], ...]
    checkpoints: tuple[Checkpoint, ...]
    warnings: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    seconds: float = 0.0
    baseline_seconds: float = 0.0
    obstacles: tuple[str, ...] = ()

    def plot(self, *others: "Report", ax: "Axes | None" = None) -> "Axes":
        """Draws memory against the modelled time. Needs the `plot` extra.

        Args:
            *others: Reports to draw with it, as in `before.plot(after)`.
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        if wrong := [type(other).__name__ for other in others if not isinstance(other, Report)]:
            raise TypeError(
                f"Report.plot draws other reports, not a {wrong[0]}. For a plan, pass "
                "jaxckpt.report(loss, *args, plan=plan)."
            )
        steps = [(r.label, r.timeline, r.memory) for r in (self, *others)]
        return plot_timelines(steps, seconds=[r.seconds for r in (self, *others)], ax=ax)

    def _tables(self) -> list[Table]:
        ratio = self.seconds / self.baseline_seconds if self.baseline_seconds else 1.0
        slower = "" if self.label == "plain step" else f"; {ratio:.2f}x the plain step's"
        summary = [
            ("working memory", format_size(self.memory), "from the compiler"),
            ("time", format_seconds(self.seconds), f"modelled{slower}"),
            ("arrays at the peak", format_size(total(self.peak)), "estimate"),
            ("kept for the backward pass", format_size(total(self.kept)), "estimate"),
            ("recomputed, over the step", format_size(total(self.recomputed)), "estimate"),
            ("extra FLOPs", f"{self.extra_flops:.1%}", "counted"),
            ("parameters", format_size(self.parameters), "counted; not working memory"),
        ]
        return [
            Table(
                f"Memory of the {self.label} on {self.device}", ("text", "number", "text"), summary
            ),
            Table("Warnings", ("text", "text"), [("!", text) for text in self.warnings]),
            _by_line("At the peak, by source line (estimate)", self.peak, _ROWS),
            self._by_module(),
            self._by_name(),
            _by_line("Recomputed, by source line (estimate)", self.recomputed, _ROWS // 2),
            self._checkpoints(),
            Table("In the way of slicing", ("text", "text"), [("-", t) for t in self.obstacles]),
            Table("Next", ("text", "text"), [("-", text) for text in self.advice]),
        ]

    def _by_module(self) -> Table:
        groups = by_module(self.peak) if any(a.module for a in self.peak) else []
        rows = [
            (format_size(total(g)), total(g) / total(self.peak), *_module_labels(g))
            for g in groups[:_ROWS]
        ]
        if rest := [a for group in groups[_ROWS:] for a in group]:
            rows.append((format_size(total(rest)), total(rest) / total(self.peak), "(others)", ""))
        kinds, header = ("number", "share", "label", "label"), ("size", "share", "module", "")
        return Table("At the peak, by module (estimate)", kinds, rows, header)

    def _by_name(self) -> Table:
        lists = self.peak, self.kept, self.recomputed
        rows = [
            (
                *(format_size(total(a for a in each if a.name == first.name)) for each in lists),
                first.type,
                first.name,
            )
            for first, *_ in grouped(
                [a for each in lists for a in each if a.name], lambda a: a.name
            )
        ]
        header = "at the peak", "kept", "recomputed", "array", "name"
        return Table("By name (estimate)", ("number",) * 3 + ("label",) * 2, rows, header)

    def _checkpoints(self) -> Table:
        rows = [
            (
                "not measured" if c.memory_without is None else format_size(c.memory_without),
                str(c.calls),
                c.source,
                c.code,
            )
            for c in self.checkpoints
        ]
        kinds, header = (
            ("number", "number", "label", "code"),
            ("memory without", "calls", "source", ""),
        )
        return Table("Checkpoints (from the compiler)", kinds, rows, header)


def total(arrays: Iterable[ArrayGroup]) -> int:
    return sum(a.size for a in arrays)


def grouped(
    arrays: Iterable[ArrayGroup], key: Callable[[ArrayGroup], Hashable]
) -> list[list[ArrayGroup]]:
    """The arrays that share each key, largest group first."""
    groups = collections.defaultdict(list)
    for a in arrays:
        groups[key(a)].append(a)
    return sorted(groups.values(), key=total, reverse=True)


def by_module(arrays: Iterable[ArrayGroup]) -> list[list[ArrayGroup]]:
    """Groups the arrays of each module with those of its twins in other numbered blocks."""
    return grouped(arrays, lambda a: _unnumbered(a.module))


def _module_labels(group: Sequence[ArrayGroup]) -> tuple[str, str]:
    """What a group of modules is called, and which of them is the largest."""
    (largest, *_), *others = grouped(group, lambda a: a.module)
    if not others:
        return largest.module or "(no module)", ""
    return _unnumbered(largest.module), f"most in {largest.module}"


def _unnumbered(module: str) -> str:
    return NUMBER.sub("*", module, count=1)


def _by_line(title: str, arrays: Sequence[ArrayGroup], limit: int) -> Table:
    groups = grouped(arrays, lambda a: (a.source, a.code, a.type, a.role))
    limit = min(limit, sum(total(group) >= total(arrays) / 100 for group in groups))

    def row(group: Sequence[ArrayGroup], *text: str) -> tuple[str | float, ...]:
        return format_size(total(group)), total(group) / total(arrays), *text

    rows = [
        row(g, g[0].role, f"{sum(a.copies for a in g)} x {g[0].type}", g[0].source, g[0].code)
        for g in groups[:limit]
    ]
    if rest := [a for group in groups[limit:] for a in group]:
        rows.append(row(rest, "", f"{sum(a.copies for a in rest)} others", "", ""))
    kinds = "number", "share", "text", "label", "label", "code"
    return Table(title, kinds, rows, ("size", "share", "role", "arrays", "source", ""))
