"""Giving each value of a tiled chunk its window. `ir/tiles.py` says what a window is.

    y = conv(x, width 3);  z = pool(y, stride 2)
    a tile that owns z[4:8] needs y[8:16], and so x[7:17]: rates 1, 2 and 2

One walk gives each value a rate, and the place in it that lies opposite the start of the others.
The sums and the assembled values are shared out among the tiles from those places. A second walk,
from the results back, widens each window to all that its readers touch. So the windows are right
wherever the places are, and good places only keep them narrow. Both walks are linear in the nodes.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import tiles
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.ops.record import SUM, Slide, Tap
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.ir.tiles import Window

# A rate, and the position that lies opposite unit 0. A node's own is under the key `~n`.
_Frames = dict[int, tuple[Fraction, float]]


def tiled(graph: Graph, chunk: Chunk) -> Chunk | None:
    """`chunk` with its windows and units, unless its tiles would hold most of their values."""
    axes, slides = dict(chunk.axes), {}
    for n in chunk.nodes():
        node = graph.nodes[n]
        if not axes.keys().isdisjoint(node.ends):
            slides[n] = tiles.slide_of(graph, node, axes)
    if not slides or None in slides.values() or not (frames := _frames(graph, slides, axes)):
        return None
    chunk = dataclasses.replace(chunk, axes=tuple(p for p in chunk.axes if p[0] in frames))
    best, least = None, math.inf
    for cyclic in (False, True):
        found = _with_windows(graph, dataclasses.replace(chunk, cyclic=cyclic), slides, frames)
        # A ring reads and writes twice, so it must narrow the tiles by more than a little.
        if found and 2 * (share := _share(graph, found)) < least:
            best, least = found, share
    return best if least <= tuning.WIDEST_TILE else None


def _ends(node: Node, slide: Slide, axes: Mapping[int, int]) -> Iterator[tuple[int, Tap]]:
    """The sliced values of a node, operands first."""
    pairs = zip(node.ends, slide.taps, strict=True)
    return ((v, tap) for v, tap in pairs if v in axes)


def _frames(graph: Graph, slides: Mapping[int, Slide], axes: Mapping[int, int]) -> _Frames | None:
    """The frames, with the least rates that are whole numbers. None if two rates disagree."""
    edges = collections.defaultdict(list)
    for n, slide in slides.items():
        for v, tap in _ends(graph.nodes[n], slide, axes):
            # The middle of the elements that a position touches lies opposite that position.
            ratio = Fraction(tap.stride, tap.dilation)
            shift = (tap.offset + (tap.span - tap.stride - 1) / 2) / tap.dilation + 0.5
            edges[~n].append((v, ratio, shift))
            edges[v].append((~n, 1 / ratio, -shift / ratio))
    frames: _Frames = {}
    for root in edges:
        queue = [] if root in frames else [root]
        frames.setdefault(root, (Fraction(1), 0.0))
        for here in queue:
            rate, place = frames[here]
            for there, ratio, shift in edges[here]:
                if there not in frames:
                    frames[there] = rate * ratio, place * ratio + shift
                    queue.append(there)
                elif frames[there][0] != rate * ratio:
                    return None
    scale = math.lcm(*(rate.denominator for rate, _ in frames.values()))
    return {key: (rate * scale, place) for key, (rate, place) in frames.items()}


def _with_windows(
    graph: Graph, chunk: Chunk, slides: Mapping[int, Slide], frames: _Frames
) -> Chunk | None:
    axes = dict(chunk.axes)
    extents = {v: graph.values[v].shape[axis] for v, axis in axes.items()}
    extents |= {~n: slide.extent for n, slide in slides.items()}
    rates = {key: int(rate) for key, (rate, _) in frames.items()}
    places = {key: math.floor(place + 0.5) for key, (_, place) in frames.items()}
    owners = {v: v for v in chunk.assembled if v in axes}
    owners |= {
        v: ~n for n, slide in slides.items() if SUM in slide.outs for v in graph.nodes[n].outs
    }
    if not owners:
        return None
    start = min(-places[key] // rates[key] for key in owners.values())
    units = max(-((places[key] - extents[key]) // rates[key]) for key in owners.values()) - start
    if chunk.cyclic:
        rings = (tiles.least_ring(graph, graph.nodes[n], s, rates[~n]) for n, s in slides.items())
        if (least := max(rings)) == math.inf:
            return None
        units = int(least)
    places = {key: place + start * rates[key] for key, place in places.items()}
    windows = {v: Window(rates[key], places[key], places[key]) for v, key in owners.items()}
    ring = units if chunk.cyclic else 0
    for n, slide in reversed(list(slides.items())):
        node = graph.nodes[n]
        positions = tiles.positions_of(slide, node, windows, ring)
        for v, tap in _ends(node, slide, axes):
            touched = tiles.reach(tap, positions)[0].near(places[v], ring)
            if v in node.outs:
                windows.setdefault(v, touched)
            else:
                # A stride skips the end of its window, but what comes before must not run dry.
                touched = touched._replace(high=max(touched.low, touched.high))
                windows[v] = windows[v].joined(touched, ring) if v in windows else touched
    rows = tuple((v, int(w.rate), int(w.low), int(w.high)) for v, w in windows.items())
    return dataclasses.replace(chunk, shards=1, units=int(units), windows=rows)


def _share(graph: Graph, chunk: Chunk) -> float:
    """The share of its values' bytes that a tile of one unit holds."""
    windows = {v: Window(*window) for v, *window in chunk.windows}
    held = sum(
        graph.sizes[v] * windows[v].length(1) / graph.values[v].shape[axis]
        for v, axis in chunk.axes
    )
    return held / max(sum(graph.sizes[v] for v, _ in chunk.axes), 1)


def distance(graph: Graph, node: Node, axes: Mapping[int, int]) -> int:
    """How far from a position a node reads or writes."""
    slide = tiles.slide_of(graph, node, axes)
    return max(abs(tap.offset) + tap.span - tap.stride for tap in slide.taps) if slide else 0
