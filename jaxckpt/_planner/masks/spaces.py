"""One set of axes for all the operands and results of a node.

In `einsum("btd,de->bte")` those are b, t, d and e. A mask on one operand is lifted to them, joined
with others there, and lowered to another operand or to the result.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.masks.algebra import (
    NOWHERE,
    Algebra,
    Mask,
    both,
    long_axes,
    renamed,
)

RESHAPES = ("reshape", "squeeze")
# Each device has masks of its own, which say nothing of what the other devices send or need.
_BETWEEN_DEVICES = frozenset({
    "all_gather", "pmax", "pmin", "ppermute", "psum", "psum_invariant", "pvary", "pxor",
    "reduce_scatter",
})  # fmt: skip


def is_opaque(node: Node) -> bool:
    """Whether a node must have all of its operands, whatever is wanted of its results."""
    return node.effectful or node.loop is not None or node.op in _BETWEEN_DEVICES


def is_heavy(node: Node) -> bool:
    """Whether a node does the arithmetic that is worth skipping."""
    return node.loop is None and bool(ops.rule(node.op).unit)


class Space(NamedTuple):
    """The joint axes of a node.

    Attributes:
        axes: For each operand and then each result, the joint axis that each of its own axes is.
        independent: The joint axes along which the node's work divides. Any other is the axis of
            one operand or result alone.
    """

    axes: tuple[tuple[int, ...], ...]
    independent: frozenset[int]

    @classmethod
    def of(cls, node: Node, values: Sequence[Value]) -> "Space":
        shapes = [values[v].shape for v in (*node.ins, *node.outs)]
        found: dict[tuple[int, int], int] = {}
        splits = [] if is_opaque(node) else ops.splits(node, values)
        for joint, split in enumerate(splits):
            cut = enumerate((*split.ins, *split.outs))
            places = [(i, d) for i, d in cut if d is not None and d != ops.SUM]
            if len({shapes[i][d] for i, d in places}) == 1 and found.keys().isdisjoint(places):
                found.update(dict.fromkeys(places, joint))
        fresh = itertools.count(len(splits))
        axes = tuple(
            tuple(found[i, d] if (i, d) in found else next(fresh) for d in range(len(shape)))
            for i, shape in enumerate(shapes)
        )
        return cls(axes, frozenset(found.values()))

    def lifted(self, mask: Mask, place: int) -> Mask:
        return renamed(mask, self.axes[place])

    def lowered(self, algebra: Algebra, mask: Mask, place: int) -> Mask:
        return algebra.projected(mask, {joint: d for d, joint in enumerate(self.axes[place])})


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other.

    Examples:
        >>> list(reshape_groups((2, 3, 8), (6, 1, 2, 4)))
        [([0, 1], [0]), ([2], [2, 3])]
    """
    if 0 in old:
        return
    left, right = iter(long_axes(old)), iter(long_axes(new))
    for first in left:
        ours, theirs, size, other = [first], [], old[first], 1
        while size != other:
            if other < size:
                theirs.append(next(right))
                other *= new[theirs[-1]]
            else:
                ours.append(next(left))
                size *= old[ours[-1]]
        yield ours, theirs


def reshaped(algebra: Algebra, mask: Mask, old: Sequence[int], new: Sequence[int]) -> Mask:
    """The mask of a value, for the same elements in a new shape."""
    if mask == NOWHERE or 0 in old:
        return NOWHERE
    found, groups = [], list(reshape_groups(old, new))
    for factor in sorted(mask):
        own = [group for group in groups if not set(group[0]).isdisjoint(factor.axes)]
        if all(len(ours) == len(theirs) == 1 for ours, theirs in own):
            found.append(renamed(frozenset({factor}), {a: b for (a,), (b,) in own}))
        else:
            before = {d: old[d] for ours, _ in own for d in ours}
            after = {d: new[d] for _, theirs in own for d in theirs}
            found.append(algebra.reshaped(factor, before, after))
    return both(*found)
