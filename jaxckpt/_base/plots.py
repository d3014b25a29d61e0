"""Plots of plain numbers. Text and axes take their colours from matplotlib's current style."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxckpt._base.errors import import_extra
from jaxckpt._base.sizes import format_seconds, format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Coordinates = tuple[float, float]

# Distinct on white and on black, and to colour-blind readers.
_COLOURS = ("#3b8bd4", "#e08a1e", "#1fa67a", "#cc6fa8", "#d5522d", "#8a8a8a")
_MARKERS = "s^DvPX"


def plot_frontier(
    plans: Sequence[Coordinates],
    others: Mapping[str, Coordinates],
    *,
    timed: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws time, or extra FLOPs, against memory.

    Args:
        plans: The bytes of each plan, with its seconds or its share of extra FLOPs.
        others: The same for each alternative, by its label.
        timed: Whether those are seconds.
        ax: Where to draw. By default, in a new figure.
    """
    ax = _axes(ax)
    points = [*plans, *others.values()]
    sizes = [memory for memory, _ in points]
    unit, scale = _unit(max(sizes))
    factor, ylabel = (1000, "modelled time (ms)") if timed else (100, "extra FLOPs (%)")
    x, y = zip(*((memory / scale, factor * extra) for memory, extra in sorted(plans)), strict=True)
    # Between two plans, a budget is kept by the smaller one.
    ax.plot(x, y, "o-", drawstyle="steps-post", color=_COLOURS[0], label="jaxckpt plans", zorder=3)
    styles = zip(itertools.cycle(_COLOURS[1:]), itertools.cycle(_MARKERS))
    for (label, (memory, extra)), (colour, marker) in zip(others.items(), styles, strict=False):
        at = memory / scale, factor * extra
        ax.plot(*at, marker, color=colour, fillstyle="none", ms=9, mew=2, label=_plain(label))
    if max(sizes) > 8 * min(sizes) > 0:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
    else:
        ax.set_xlim(left=0)
    top = factor * max(extra for _, extra in points) or 1
    ax.set_ylim(-0.05 * top, 1.1 * top)
    ax.set(xlabel=f"working memory, from the compiler ({unit})", ylabel=ylabel)
    return _finish(ax, 2)


def plot_timelines(
    steps: Sequence[tuple[str, Sequence[Coordinates], int]],
    *,
    seconds: Sequence[float],
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws memory over the course of some steps.

    Args:
        steps: For each: its label, its (share of the time gone, estimated bytes) in order, and
            the compiler's figure for its peak.
        seconds: The time that each takes.
        ax: Where to draw. By default, in a new figure.
    """
    ax = _axes(ax)
    unit, scale = _unit(max(peak for _, _, peak in steps))
    tick = format_seconds(max(seconds)).split()[1]
    spans = [time * {"s": 1, "ms": 1e3}.get(tick, 1e6) for time in seconds]
    for (label, points, peak), span, colour in zip(steps, spans, itertools.cycle(_COLOURS)):
        x, y = [span * done for done, _ in points], [size / scale for _, size in points]
        ax.fill_between(x, y, color=colour, alpha=0.2, linewidth=0)
        ax.plot(x, y, color=colour, linewidth=1.2, label=f"{_plain(label)}, estimate")
        ax.axhline(peak / scale, color=colour, ls="--", label=f"compiler: {format_size(peak)}")
    ax.set(xlabel=f"modelled time ({tick})", ylabel=f"working memory ({unit})")
    ax.set_xlim(0, max(spans) or None)
    ax.set_ylim(bottom=0)
    return _finish(ax, len(steps))


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", extra="plot", needed_by="Plotting")
    return pyplot.subplots(figsize=(7, 4), layout="constrained")[1]


def _finish(ax: "Axes", columns: int) -> "Axes":
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize="small"
    )
    return ax


def _unit(size: float) -> tuple[str, int]:
    unit = format_size(size).split()[1]
    return unit, 1024 ** "BKMGT".index(unit[0])


def _plain(label: str) -> str:
    return label.replace("$", r"\$")
