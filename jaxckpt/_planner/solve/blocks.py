"""Cutting a body into a chain of blocks, where few bytes cross.

    x -> up -> gelu -> down -> x -> up -> gelu -> down -> x      widths 4, 1, 4: the cut is at the 1

Between each two heavy nodes of the forward half, the narrowest place is a possible cut. It is made
if it is about as narrow as its neighbours, which finds a model's layers without knowing them. Each
is paired with a cut in the backward half, so that no block's backward nodes read what a later
block's forward nodes make. That is what lets the chain free or repeat each block by itself.

The time taken is linear in the nodes, but for the values that live across many places.
"""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import decisions, ops
from jaxckpt._planner.ir.graph import Body, Graph

# A value that waits across more gaps than this, only to be concatenated, is a skip connection. The
# halves of a rotated query wait for two: the products that make the keys and the values.
_JOINED_SKIP = 2


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive nodes of the forward pass, with the backward nodes that read it.

    Attributes:
        outputs: For each value that it makes and a later block reads, the last such block.
        results: The values that it makes and the body returns.
        before: The cotangents that are live when its backward nodes start.
        after: Those that are live when they end.
    """

    forward: tuple[int, ...]
    backward: tuple[int, ...]
    outputs: dict[int, int]
    results: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


class Derived:
    """The values that are never worth keeping, and so are computed again wherever they are read.

    They are views and widenings of other values, and cheap functions of the body's inputs, such
    as masks and casts of weights.

    Attributes:
        nodes: The nodes that compute them.
        forward: All of the body's forward nodes.
    """

    def __init__(self, graph: Graph, body: Body) -> None:
        self._graph = graph
        self._recipes: dict[int, tuple[int, ...]] = {}
        self.nodes: set[int] = set()
        self.forward = set(body.forward)
        results, computed = set(body.results), set()
        for n in body.nodes:
            node = graph.nodes[n]
            recipe = (*dict.fromkeys(m for v in node.ins for m in self._recipes.get(v, ())), n)
            moves = node.op in ops.VIEWS or node.op in ("concatenate", "convert_element_type")
            widens = moves and graph.sizes[node.outs[0]] >= sum(graph.sizes[v] for v in node.ins)
            static = computed.isdisjoint(node.ins) and node.op in ops.FUSIBLE - {"gather"}
            cheap = (widens or static) and len(recipe) <= tuning.MOST_DERIVED
            if cheap and results.isdisjoint(node.outs):
                self.nodes.add(n)
                self._recipes.update(dict.fromkeys(node.outs, recipe))
            if n not in self.nodes or not static:
                computed.update(node.outs)

    def expand(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """`nodes`, each after the derived nodes that it is the first to read."""
        found: dict[int, None] = {}
        for n in nodes:
            for v in self._graph.nodes[n].ins:
                found.update(dict.fromkeys(self._recipes.get(v, ())))
            found[n] = None
        return tuple(found)

    def stored(self, v: int) -> list[int]:
        """The value or, if it is derived, the values that it is derived from."""
        return self.sources(self._recipes[v][-1]) if v in self._recipes else [v]

    def joined(self, n: int) -> set[int]:
        """The values that a node reads as pieces of a concatenation."""
        nodes = (self._graph.nodes[m] for m in self.expand([n]))
        pieces = (v for node in nodes if node.op == "concatenate" for v in node.ins)
        return {u for v in pieces for u in self.stored(v)}

    def sources(self, n: int) -> list[int]:
        """The values that a node reads, looking through the derived ones."""
        nodes = self._graph.nodes
        return [v for m in self.expand([n]) for v in nodes[m].ins if v not in self._recipes]


class _Lifetimes:
    """Where each value is made and read, by position in the forward and backward halves."""

    def __init__(self, graph: Graph, body: Body, derived: Derived) -> None:
        self.forward = [n for n in body.forward if n not in derived.nodes]
        self.backward = [n for n in body.backward if n not in derived.nodes]
        self.made, self.made_back = (
            {v: i for i, n in enumerate(half) for v in graph.nodes[n].outs}
            for half in (self.forward, self.backward)
        )
        self.read, self.read_back = (
            [derived.sources(n) for n in half] for half in (self.forward, self.backward)
        )
        self.last, self.last_back = (
            {v: i for i, sources in enumerate(half) for v in sources}
            for half in (self.read, self.read_back)
        )
        self.last_unjoined = {
            v: i
            for i, n in enumerate(self.forward)
            for v in set(self.read[i]).difference(derived.joined(n))
        }


def cut(graph: Graph, body: Body, derived: Derived, *, whole: bool = False) -> list[Block]:
    """The blocks of a body; a single one if `whole`."""
    lives = _Lifetimes(graph, body, derived)
    cuts = [] if whole else _backward_cuts(graph, lives, _forward_cuts(graph, lives))
    starts = [0, *(p for p, _ in cuts), len(lives.forward)]
    stops = [len(lives.backward), *(q for _, q in cuts), 0]
    results = set(body.results)
    until: dict[int, int] = {}
    for i in range(len(cuts) + 1):
        sources = (
            *lives.read[starts[i] : starts[i + 1]],
            *lives.read_back[stops[i + 1] : stops[i]],
        )
        until.update((v, i) for v in itertools.chain(*sources))

    blocks, waiting = [], ()
    for i in reversed(range(len(cuts) + 1)):
        forward = lives.forward[starts[i] : starts[i + 1]]
        backward = lives.backward[stops[i + 1] : stops[i]]
        made, back = (
            [v for n in half for v in graph.nodes[n].outs] for half in (forward, backward)
        )
        after = tuple(v for v in (*waiting, *back) if lives.last_back.get(v, -1) >= stops[i])
        outputs = {v: until[v] for v in made if until.get(v, i) > i}
        own = tuple(v for v in (*made, *back) if v in results)
        halves = derived.expand(forward), derived.expand(backward)
        blocks.append(Block(*halves, outputs, own, waiting, after))
        waiting = after
    return blocks[::-1]


def _crossing(count: int, lifetimes: Iterable[tuple[int, int, int]]) -> list[int]:
    """The bytes live before each position, from (made at, last read at, bytes)."""
    change = [0] * (count + 2)
    for made, last, size in lifetimes:
        change[made + 1] += size
        change[max(made, last) + 1] -= size
    return list(itertools.accumulate(change))


def _without_skips(
    graph: Graph, lives: _Lifetimes, heavy: Sequence[int]
) -> Iterator[tuple[int, int, int]]:
    """The lifetimes that bear on where to cut. A skip connection crosses all places alike."""

    def gaps(start: int, stop: int) -> int:
        return bisect.bisect(heavy, stop) - bisect.bisect(heavy, start)

    for v, made in lives.made.items():
        last = lives.last.get(v)
        if last is None or gaps(made, last) > tuning.SKIP:
            continue
        # As in a U-Net, a value that has gone on through other layers may be joined in again.
        unjoined = lives.last_unjoined.get(v, last)
        yield made, unjoined if gaps(unjoined, last) > _JOINED_SKIP else last, graph.sizes[v]


def _forward_cuts(graph: Graph, lives: _Lifetimes) -> list[int]:
    """The narrowest place between each two heavy nodes, where that is a natural boundary."""
    heavy: list[int] = []
    for i, n in enumerate(lives.forward):
        node = graph.nodes[n]
        if (
            node.flops
            or node.loop
            or node.effectful
            or i - max(heavy[-1:], default=0) > tuning.LONGEST_GAP
        ):
            heavy.append(i)
    lifetimes = list(_without_skips(graph, lives, heavy))
    width = _crossing(len(lives.forward), lifetimes)
    places = []
    for a, b in itertools.pairwise(heavy):
        narrowest = min(width[a + 1 : b + 1])
        # The earliest of the near ties leaves the cheap nodes to the block that can recompute them.
        places.append(next(p for p in range(a + 1, b + 1) if width[p] <= tuning.TIE * narrowest))
    widths = [width[p] for p in places]
    largest = [0] * len(places)
    for made, last, size in lifetimes:
        for i in range(bisect.bisect(places, made), bisect.bisect(places, last)):
            largest[i] = max(largest[i], size)

    cuts = set()
    for i, place in enumerate(places):
        sides = (
            widths[max(0, i - tuning.NEIGHBOURS) : i][::-1],
            widths[i + 1 : i + 1 + tuning.NEIGHBOURS],
        )
        narrow = widths[i] <= tuning.NARROW * max(min(side, default=0) for side in sides)
        bulge = any(sides) and widths[i] > tuning.BULGE * max(side[0] for side in sides if side)
        bulge |= all(
            side and widths[i] > tuning.DEEP_BULGE * min(side[: tuning.BULGE_REACH])
            for side in sides
        )
        dip = all(side and tuning.NARROW * widths[i] <= side[0] for side in sides)
        # A cut in a bulge would split a layer, and hold its widest value between the halves.
        if narrow or dip or (largest[i] >= tuning.ONE_VALUE * widths[i] and not bulge):
            cuts.add(place)
    cuts.difference_update(_before_counts(graph, lives))
    for i, n in enumerate(lives.forward):
        if graph.nodes[n].paired:  # Its segments are its options, so it is a block by itself.
            cuts |= {i, i + 1}
    return sorted(cuts - {0, len(lives.forward)})


def _before_counts(graph: Graph, lives: _Lifetimes) -> Iterator[int]:
    """The places between a search, as for a maximum's elements, and the count of what it found.

    The chain may repeat the block before a cut and not the one after it. The count would then be
    that of another copy.
    """
    places = {n: i for i, n in enumerate(lives.forward)}
    for tie in decisions.ties(graph, lives.backward):
        last = max((places[n] for n in tie.between if n in places), default=0)
        for v in tie.forks:
            if v in lives.made and not graph.values[v].is_float:
                yield from range(lives.made[v] + 1, last + 1)


def _backward_cuts(graph: Graph, lives: _Lifetimes, cuts: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs each cut with the narrowest place after the backward pass last reads beyond it."""
    count = len(lives.backward)
    lifetimes = [(i, lives.last_back.get(v, i), graph.sizes[v]) for v, i in lives.made_back.items()]
    width = _crossing(count, lifetimes)
    done = [0] * (len(lives.forward) + 1)
    for v, position in lives.last_back.items():
        if v in lives.made:
            done[lives.made[v]] = max(done[lives.made[v]], position + 1)
    stacks = collections.deque(
        (lives.made[loop.residuals], lives.last_back[loop.residuals])
        for n in lives.backward
        if (loop := graph.nodes[n].loop) and graph.nodes[n].paired
    )

    pairs, low, previous = [], 0, len(lives.forward)
    for place in reversed(cuts):
        low, previous = max(low, *done[place:previous]), place
        if any(made < place and read < low for made, read in stacks):
            continue  # It would part a loop from its transpose.
        high = low
        while high < count and not any(
            lives.made.get(v, math.inf) < place and lives.last.get(v, 0) < place
            for v in lives.read_back[high]
        ):
            high += 1
        # Past the point where the cotangent narrows again, the nodes are an earlier block's.
        low = min(range(low, min(high, low + tuning.LONGEST_GAP) + 1), key=width.__getitem__)
        pairs.append((place, low))
    return pairs[::-1]
