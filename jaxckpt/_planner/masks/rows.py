"""A loop over live rows, and how each of its values is cut into them.

Rows are numbered once for the loop. With 8 examples of 512 tokens, row `r` is at `r // 512` along
the batch and at `r % 512` along the sequence, wherever a value has those axes. So the cut of
activations is `((0, 512), (1, 1))`, and that of a table of positions is `((0, 1),)`.

A trip takes any rows, from any examples. It lays them along the axis of stride 1, and the other
axes of the cut shrink to 1. Attention can't do that, as each example has keys of its own. Its trips
take one block of neighbouring rows in one example.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Steps
from jaxckpt._planner.masks.algebra import Factor
from jaxckpt._planner.masks.needs import Liveness
from jaxckpt._planner.masks.spaces import RESHAPES, Space, reshape_groups

# The (axis, stride) of each axis of rows, from the largest stride down.
Cut = tuple[tuple[int, int], ...]
# Rows that must be computed: those where all these factors are true. Each is listed under its term
# and its strides, which say what it marks, with a value that it lies on and that value's cut.
Wanted = Mapping[tuple[int, tuple[int, ...]], tuple[int, Cut, Factor]]


class Member(NamedTuple):
    """A node in a loop, with the cuts of its values. If it `sums`, each trip gives only a part."""

    node: int
    ins: tuple[Cut, ...]
    outs: tuple[Cut, ...]
    sums: bool = False


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of one loop.

    Attributes:
        extents: Those of the axes that the first matmul has them along.
        in_blocks: Whether a trip takes one block of one example.
        height: The rows of that matmul itself, of which each of these may hold several.
    """

    graph: Graph
    liveness: Liveness
    extents: tuple[int, ...]
    in_blocks: bool
    height: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @classmethod
    def starts(cls, graph: Graph, liveness: Liveness, n: int) -> Iterator[tuple["Rows", Member]]:
        """Each way to run a matmul on its live rows."""
        node, seen = graph.nodes[n], set[Member]()
        if not ops.rule(node.op).multiplicative:
            return
        for place, v in enumerate((*node.ins, *node.outs)):
            shape = graph.values[v].shape
            factors = sorted(liveness.live.get(v, ()))
            # A pair of residues is live if both of them are, and each has a factor of its own.
            joint = {d for f in factors if liveness.algebra.of_batch([f]) for d in f.axes}
            for own in (*(factor.axes for factor in factors), joint):
                axes = [d for d in sorted(own) if shape[d] > 1]
                extents = tuple(shape[d] for d in axes)
                cut = tuple((d, math.prod(extents[i + 1 :])) for i, d in enumerate(axes))
                rows = cls(graph, liveness, extents, in_blocks=True)
                if not axes or (member := rows.member(n, place, cut)) is None or member in seen:
                    continue
                seen.add(member)
                rows = dataclasses.replace(rows, in_blocks=_is_per_example(graph, member))
                # Rows from anywhere can't be summed for each example, as a block's can.
                is_possible = rows.member(n, place, cut) == member
                if is_possible and rows.suits(member) and rows.wanted(member) is not None:
                    yield dataclasses.replace(rows, height=rows._height(member)), member

    def _height(self, member: Member) -> int:
        """The elements of the operand that has the rows, over those in one of its vectors."""
        node, values = self.graph.nodes[member.node], self.graph.values
        space, cuts = Space.of(node, values), (*member.ins, *member.outs)
        own = next(i for i in (0, 1) if self.covers(node.ins[i], cuts[i]))
        other = len(node.ins) if member.sums else 1 - own
        cut = {d for d, _ in cuts[own]}
        axes = zip(values[node.ins[own]].shape, space.axes[own], strict=True)
        return math.prod(
            extent
            for d, (extent, joint) in enumerate(axes)
            if d in cut or joint not in space.axes[other]
        )

    def matches(self, other: "Rows") -> bool:
        return (self.extents, self.in_blocks) == (other.extents, other.in_blocks)

    def covers(self, v: int, cut: Cut) -> bool:
        """Whether a value has something of its own for each row."""
        return math.prod(self.graph.values[v].shape[d] for d, _ in cut) == self.count

    def suits(self, member: Member) -> bool:
        """Whether a matmul's work divides among these rows, in trips of this kind."""
        node = self.graph.nodes[member.node]
        if not ops.rule(node.op).multiplicative:
            return False
        left, right = ({stride for _, stride in cut} for cut in member.ins[:2])
        if self.in_blocks and not (left ^ right) <= {1}:
            # Each query would be an example of its own, and a trip would multiply one vector.
            return False
        has_all = any(map(self.covers, node.ins, member.ins))
        return has_all and _is_per_example(self.graph, member) == self.in_blocks

    def member(self, n: int, place: int, cut: Cut) -> Member | None:
        """A node with this cut at a `place` among its operands and results, if it allows that."""
        node, values = self.graph.nodes[n], self.graph.values
        touched = (*node.ins, *node.outs)
        if ops.rule(node.op).opaque or any(values[touched[place]].shape[d] == 1 for d, _ in cut):
            return None
        if node.op in RESHAPES:
            other = _reshaped(cut, values[touched[place]].shape, values[touched[1 - place]].shape)
            cuts = None if other is None else [(cut, other), (other, cut)][place]
        else:
            cuts = self._joint(node, place, cut)
        if cuts is None or not all(map(self._can_take, touched, cuts)):
            return None
        by_value = dict(zip(touched, cuts, strict=True))
        if any(by_value[v] != own for v, own in zip(touched, cuts, strict=True)):
            return None
        ins, outs = tuple(cuts[: len(node.ins)]), tuple(cuts[len(node.ins) :])
        read, kept = ({stride for own in side for _, stride in own} for side in (ins, outs))
        if node.op in RESHAPES or all(read <= {s for _, s in own} for own in outs):
            return Member(n, ins, outs)
        # A sum over the examples alone would leave rows that several trips add to.
        return None if 1 in kept else Member(n, ins, outs, sums=True)

    def _joint(self, node: Node, place: int, cut: Cut) -> list[Cut] | None:
        values = self.graph.values
        space = Space.of(node, values)
        strides = {space.axes[place][d]: stride for d, stride in cut}
        if not space.independent.issuperset(strides):
            return None
        cuts = [
            _sorted((d, strides[joint]) for d, joint in enumerate(axes) if joint in strides)
            for axes in space.axes
        ]
        if node.op in ops.ELEMENTWISE and not self.in_blocks and cuts[-1]:
            # An operand with a number for each example has an axis of extent 1 to repeat it along.
            inner = cuts[-1][-1]
            cuts = [(*own, inner) if own and own[-1] != inner else own for own in cuts]
        return cuts

    def _can_take(self, v: int, cut: Cut) -> bool:
        """Whether a trip's part of a value is one array."""
        if not cut:
            return True
        (axis, stride), span = cut[-1], self.extents[-1]
        if not self.in_blocks:
            return stride == 1
        return (self.graph.values[v].shape[axis] if stride == 1 else stride) % span == 0

    def wanted(self, member: Member) -> list[Wanted] | None:
        """The rows that a member's results need, or None if the masks don't tell."""
        node = self.graph.nodes[member.node]
        found: list[Wanted]
        if not member.sums:
            found = [self.live(v, cut) for v, cut in zip(node.outs, member.outs, strict=True)]
        elif not any(member.ins):
            return []  # It only rearranges another member's sum, which says what that needs.
        else:
            # A row adds nothing to a product if either operand is dead there.
            rule = ops.rule(node.op)
            terms = range(2) if rule.multiplicative else range(len(node.ins))[rule.additive]
            each = [self.live(node.ins[i], member.ins[i]) for i in terms if member.ins[i]]
            found = (
                [{k: x for own in each for k, x in own.items()}] if rule.multiplicative else each
            )
        of_batch = self.liveness.algebra.of_batch
        told = all(of_batch(factor for _, _, factor in own.values()) for own in found)
        return found if found and told else None

    def live(self, v: int, cut: Cut) -> Wanted:
        """The live rows of a value."""
        shape, strides = self.graph.values[v].shape, dict(cut)
        found = {}
        for factor in sorted(self.liveness.live.get(v, ())):
            axes = [d for d in factor.axes if shape[d] > 1]
            if axes and all(d in strides for d in axes):
                found[factor.term, tuple(strides[d] for d in axes)] = v, cut, factor
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class RowLoop:
    """Runs `members` on the rows that are `wanted`, some at a time.

    Attributes:
        results: The values that are put together from their rows. Any other row is zero.
        sums: The values that each trip adds to.
    """

    rows: Rows
    members: tuple[Member, ...]
    results: tuple[tuple[int, Cut], ...]
    sums: tuple[tuple[int, Cut], ...]
    wanted: tuple[Wanted, ...]

    def reads(self, graph: Graph) -> Sequence[int]:
        return list(dict.fromkeys(v for v, _ in operands(graph, self.members)))

    def writes(self, graph: Graph) -> Sequence[int]:
        return [v for v, _ in (*self.results, *self.sums)]

    def nodes(self) -> Iterable[int]:
        return (member.node for member in self.members)

    def children(self) -> Iterable[Steps]:
        return ()

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "RowLoop":
        raise NotImplementedError("Row loops are chosen last, once a schedule has its own nodes.")


def operands(graph: Graph, members: Iterable[Member]) -> Iterator[tuple[int, Cut]]:
    """What some members read and don't make, each with its cut."""
    made: set[tuple[int, Cut]] = set()
    for member in members:
        node = graph.nodes[member.node]
        yield from (key for key in zip(node.ins, member.ins, strict=True) if key not in made)
        made.update(zip(node.outs, member.outs, strict=True))


def _sorted(cut: Iterable[tuple[int, int]]) -> Cut:
    return tuple(sorted(cut, key=lambda pair: -pair[1]))


def _is_per_example(graph: Graph, member: Member) -> bool:
    """Whether a matmul has batch axes, and its rows lie along some other axis."""
    space = Space.of(graph.nodes[member.node], graph.values)
    batch = set(space.axes[-1]).intersection(*space.axes[:2])
    inner = (space.axes[i][d] for i in (0, 1) for d, stride in member.ins[i] if stride == 1)
    return bool(batch) and not batch.issuperset(inner)


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """A cut in another shape. Axes that are merged must all be of rows, and in the rows' order."""
    strides, found = dict(cut), []
    for ours, theirs in reshape_groups(old, new):
        if strides.keys().isdisjoint(ours):
            continue
        unit = strides.get(ours[-1], 0)
        if any(strides.get(d) != unit * math.prod(old[e] for e in ours if e > d) for d in ours):
            return None
        found += ((d, unit * math.prod(new[e] for e in theirs if e > d)) for d in theirs)
    return _sorted(found)
