"""Tiles: slices that know where they are, and that may overlap.

In a plain slice every value has the same share of its axis. A shift or a convolution reads next to
what it writes, so in a tile each value has a window of its own. The tile of `size` units from unit
`first` holds a value's elements from `first * rate + low` up to `(first + size) * rate + high`.

A window may reach past the ends of its value, and holds anything at all there. Those elements are
masked wherever they could reach a true one: in padding, and in sums. In a cyclic chunk a position
counts modulo `units * rate`, which makes a roll, or circular padding, a shift like any other.

The terms of a sum come from windows that don't overlap, so each is added once.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.ops.record import SUM, Slide, Tap
from jaxckpt._planner.ir.schedule import Chunk


class Window(NamedTuple):
    """The part of an axis that each tile holds."""

    rate: int
    low: int
    high: int

    def length(self, size: int) -> int:
        return size * self.rate + self.high - self.low

    def near(self, low: float, ring: int) -> "Window":
        """The same elements of a ring of that many units, numbered from as near `low` as can be."""
        period = ring * self.rate
        turns = round((low - self.low) / period) * period if ring else 0
        return Window(self.rate, self.low + turns, self.high + turns)

    def joined(self, other: "Window", ring: int) -> "Window":
        """The least window that holds both."""
        other = other.near(self.low, ring)
        return Window(self.rate, min(self.low, other.low), max(self.high, other.high))


class Span(NamedTuple):
    """A window in one tile.

    Attributes:
        start: The position of its first element. It is a tracer while a tile is emitted.
        extent: That of the whole value.
        period: That of the ring, or 0.
        inside: Whether all its elements are true ones, in every tile.
    """

    axis: int
    start: Any
    length: int
    extent: int
    period: int
    inside: bool


class Tile(NamedTuple):
    """One node in one tile.

    Attributes:
        spans: What its primitive sees of each operand, and then gives of each result.
        crops: For each, (offset, length) to take of the operand or result. It is None for an
            operand that is there whole.
        padding: What the first operand's span lacks at each end.
        share: Its part of the node's work.
    """

    slide: Slide
    spans: tuple[Span | None, ...]
    crops: tuple[tuple[int, int] | None, ...]
    padding: tuple[int, int]
    share: float


def slide_of(graph: Graph, node: Node, axes: Mapping[int, int]) -> Slide | None:
    """How a node works if its values are cut along `axes`. It may cut a whole operand itself."""
    ins, outs = [axes.get(v) for v in node.ins], tuple(axes.get(v, SUM) for v in node.outs)
    fitting = [
        slide
        for slide in ops.slides(node, graph.values)
        if slide.outs == outs and all(a in (None, b) for a, b in zip(ins, slide.ins, strict=True))
    ]
    return min(fitting, key=lambda slide: -slide.ins.count(None), default=None)


def reach(tap: Tap, positions: Window) -> tuple[Window, tuple[int, int]]:
    """The elements that some positions touch, and the padding that stands for the rest."""
    step = tap.dilation
    low = positions.low * tap.stride + tap.offset
    high = (positions.high - 1) * tap.stride + tap.offset + tap.span
    # Between the elements of a dilated operand, a stride could otherwise find none at all.
    spare = max(tap.stride - tap.span, 0) if step > 1 else 0
    first, last = -(-low // step), (high + spare - 1) // step
    window = Window(positions.rate * tap.stride // step, first, last + 1)
    return window, (first * step - low, high - 1 - last * step)


def positions_of(slide: Slide, node: Node, windows: Mapping[int, Window], ring: int) -> Window:
    """The positions that a node must work on, to complete the windows that its results have."""
    found = []
    for v, axis, tap in zip(node.outs, slide.outs, slide.taps[len(node.ins) :], strict=True):
        if v in windows and axis == SUM:
            return windows[v]
        if v in windows:
            rate, low, high = windows[v]
            first = -((tap.offset + tap.span - 1 - low) // tap.stride)
            found.append(
                Window(rate // tap.stride, first, (high - 1 - tap.offset) // tap.stride + 1)
            )
    for other in found[1:]:
        found[0] = found[0].joined(other, ring)
    return found[0]


def least_ring(graph: Graph, node: Node, slide: Slide, rate: int) -> float:
    """The fewest units of a ring round which no position of a node touches another's elements."""
    # Indices and the sizes of groups count from a start, which a ring lacks.
    if slide.placed and None in slide.ins:
        return math.inf
    periods = [slide.extent / rate]
    ends = zip(node.ends, (*slide.ins, *slide.outs), slide.taps, strict=True)
    for v, axis, tap in ends:
        if axis is not None and axis != SUM:
            extent = graph.values[v].shape[axis] * tap.dilation
            high = (slide.extent - 1) * tap.stride + tap.offset + tap.span
            periods.append(max(extent, high, extent - tap.offset) / (rate * tap.stride))
    return math.ceil(max(periods))


class Tiling:
    """The windows of a chunk, as its tiles of `size` units from unit `first` have them."""

    def __init__(self, graph: Graph, chunk: Chunk, size: int, first: Any = 0) -> None:
        self._graph, self._chunk, self._size, self._first = graph, chunk, size, first
        self._axes, self._ring = dict(chunk.axes), chunk.units if chunk.cyclic else 0
        self._windows = {v: Window(*window) for v, *window in chunk.windows}
        self._slides = graph.remember(dict[int, Slide | None], "slides", chunk.axes)

    def span(self, v: int) -> Span:
        """What the tile holds of a value."""
        return self._span(v, self._axes[v], self._windows[v])

    def _span(self, v: int, axis: int, window: Window) -> Span:
        rate, low, high = window
        extent, period = self._graph.values[v].shape[axis], self._ring * rate
        end = self._chunk.count * self._chunk.size * rate + high
        inside = extent == period if period else low >= 0 and end <= extent
        start = self._first * rate + low
        return Span(axis, start, window.length(self._size), extent, period, inside)

    def tile(self, n: int) -> Tile | None:
        """A node that touches the sliced values, or None if the windows don't let it run."""
        graph, ring, node = self._graph, self._ring, self._graph.nodes[n]
        if n not in self._slides:
            self._slides[n] = slide_of(graph, node, self._axes)
        slide = self._slides[n]
        if slide is None or not all(v in self._windows for v in node.outs):
            return None
        positions = positions_of(slide, node, self._windows, ring)
        if ring and ring < least_ring(graph, node, slide, positions.rate):
            return None
        if SUM in slide.outs and not self._partitions(positions, slide.extent):
            return None
        spans, crops = [], []
        ends = zip(node.ends, (*slide.ins, *slide.outs), slide.taps, strict=True)
        for i, (v, axis, tap) in enumerate(ends):
            span, crop = None, None
            if axis is not None and axis != SUM:
                if positions.rate * tap.stride % tap.dilation:
                    return None
                touched = reach(tap, positions)[0]
                span = self._span(v, axis, touched)
                if v in self._axes:
                    held = self._windows[v]
                    outer, inner = (held, touched) if i < len(node.ins) else (touched, held)
                    if (crop := self._crop(outer, inner)) is None:
                        return None
            spans.append(span)
            crops.append(crop)
        share = positions.length(self._size) / slide.extent
        return Tile(slide, tuple(spans), tuple(crops), reach(slide.taps[0], positions)[1], share)

    def _crop(self, outer: Window, inner: Window) -> tuple[int, int] | None:
        period = self._ring * outer.rate
        offset = (inner.low - outer.low) % period if period else inner.low - outer.low
        length = inner.length(self._size)
        fits = outer.rate == inner.rate and 0 <= offset <= outer.length(self._size) - length
        return (offset, length) if fits else None

    def _partitions(self, window: Window, extent: int) -> bool:
        return window.low == window.high and self._covers(window, extent)

    def _covers(self, window: Window, extent: int) -> bool:
        rate, low, high = window
        if low > high:
            return False
        total = self._chunk.units * rate
        return extent <= total if self._ring else low <= 0 and extent <= total + high

    def covers(self, v: int) -> bool:
        """Whether each of a value's elements is in some tile."""
        return self._covers(self._windows[v], self._graph.values[v].shape[self._axes[v]])
