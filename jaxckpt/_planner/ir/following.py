"""Following an axis from one value to all that can be cut in step with it.

    h = x @ w          from axis 0 of h:   x 0, h 0, t 0, and a sum for s
    t = tanh(h)        from axis 1 of h:   w 1, h 1, t 1, s 0
    s = t.sum(0)

Every search for slices is a `Walk`: breadth first, in time linear in the nodes, and never revised.
They differ only in which split a node may take. `follow` takes the first that agrees with what is
known, and goes round a node that has none. `solve/axes.py` asks whether all of some given nodes can
share slices, `time_blocks.py` cuts between a scan's steps, and `frontend/pairs.py` looks for values
that are wanted along two axes.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops import SUM, Slide, Split

K = TypeVar("K", bound=Hashable)
S = TypeVar("S", bound=Split | Slide)


class Walk(Generic[K]):
    """Gives each (node, value, axis) by which an axis reaches a node that has not joined it yet.

    Args:
        starts: Values, each with its axis.
        neighbours: The keys of the nodes to try from a value and its axis.

    Attributes:
        reached: Each value and axis so far, in order.
    """

    def __init__(
        self, starts: Iterable[tuple[int, int]], neighbours: Callable[[int, int], Iterable[K]]
    ) -> None:
        self.reached, self._neighbours = list(dict.fromkeys(starts)), neighbours
        self._seen, self._joined = set(self.reached), set[K]()

    def __iter__(self) -> Iterator[tuple[K, int, int]]:
        for v, axis in self.reached:
            for key in self._neighbours(v, axis):
                if key not in self._joined:
                    yield key, v, axis

    def join(self, key: K, onward: Iterable[tuple[int, int]]) -> None:
        """Is done with a node, and goes on from these values and axes of it."""
        self._joined.add(key)
        for pair in onward:
            if pair not in self._seen:
                self._seen.add(pair)
                self.reached.append(pair)


class Followed(NamedTuple):
    """The axis of each value that was reached, and the split of each node, by its key."""

    axes: dict[int, int]
    splits: dict[int, Split]


def cut_values(node: Node, split: Split | Slide) -> list[tuple[int, int]]:
    """The operands and results that a split cuts, each with its axis."""
    ends = zip(node.ends, split.ins + split.outs, strict=True)
    return [(v, axis) for v, axis in ends if axis is not None and axis != SUM]


def agreeing(node: Node, splits: Iterable[S], axes: Mapping[int, int]) -> S | None:
    """The first of a node's `splits` that cuts each value in `axes` along its axis there."""
    for split in splits:
        ends = zip(node.ends, split.ins + split.outs, strict=True)
        if all(axes.get(v, axis) == axis for v, axis in ends):
            return split
    return None


def follow(
    nodes: Mapping[int, Node] | Sequence[Node],
    start: tuple[int, int],
    neighbours: Callable[[int], Iterable[int]],
    splits: Callable[[Node, int, int], Iterable[Split]],
    goes_on: Callable[[Node, int], bool] = lambda node, v: True,
) -> Followed:
    """Follows an axis as far as it goes.

    Args:
        nodes: The nodes, by any keys.
        start: A value and its axis.
        neighbours: The keys of the nodes to try from a value.
        splits: The allowed splits of a node that is reached by a value and its axis.
        goes_on: Whether the axis goes on from a value that a node cuts. If not, each of the
            value's readers may cut it in its own way.
    """
    found, walk = Followed(dict([start]), {}), Walk([start], lambda v, _: neighbours(v))
    for key, v, axis in walk:
        node = nodes[key]
        if split := agreeing(node, splits(node, v, axis), found.axes):
            found.splits[key] = split
            onward = (pair for pair in cut_values(node, split) if goes_on(node, pair[0]))
            walk.join(key, [(u, found.axes.setdefault(u, own)) for u, own in onward])
    return found
