"""Following an axis from one value to all that can be cut in step with it.

    h = x @ w          from axis 0 of h:   x 0, h 0, t 0, and a sum for s
    t = tanh(h)        from axis 1 of h:   w 1, h 1, t 1, s 0
    s = t.sum(0)

Each node that the axis reaches takes the first of its splits that agrees with what is known. A node
with no such split is left out, and the axis goes round it. So the answer is a set of nodes that can
share slices, found in linear time. `solve/axes.py` asks the stricter question: whether all of some
given nodes can.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops import SUM, Slide, Split

S = TypeVar("S", bound=Split | Slide)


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
    found = Followed(dict([start]), {})
    queue = [start[0]]
    for v in queue:
        for key in neighbours(v):
            if key in found.splits:
                continue
            node = nodes[key]
            split = agreeing(node, splits(node, v, found.axes[v]), found.axes)
            if split is None:
                continue
            found.splits[key] = split
            for u, axis in cut_values(node, split):
                if u not in found.axes and goes_on(node, u):
                    found.axes[u] = axis
                    queue.append(u)
    return found
