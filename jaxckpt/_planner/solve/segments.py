"""A loop's segments: different strategies for different steps, and nested groups of steps.

    64 steps, each saving its residuals          holds the residuals of 64 steps
    8 groups of 8 steps                          holds 7 carries, and the residuals of 8 steps

The candidates are each strategy throughout, each two neighbours mixed, and groups of steps that
save only their first carry, up to a few levels deep. With l levels, n steps hold about
(l + 1) n^(1 / (l + 1)) carries, for l more forward passes. The segments of each cover the loop.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import pass_work, residual_size
from jaxckpt._planner.costs.model import CostModel
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Segment, Steps
from jaxckpt._planner.solve.chain import StageOption, undominated
from jaxckpt._planner.solve.regions import slice_size

T = TypeVar("T")


class Strategy(NamedTuple):
    """A block's steps. `last` replaces `forward` when it is run again, for its residuals alone."""

    forward: Steps
    backward: Steps
    last: Steps

    @property
    def halves(self) -> tuple[Steps, Steps]:
        return self.forward, self.backward


def segmentations(
    length: int,
    bodies: Sequence[Strategy],
    plain: tuple[Steps, Steps] | None,
    body_nodes: int,
    *,
    nests: bool = False,
    nested: bool = False,
) -> Iterator[tuple[Segment, ...]]:
    """Candidate segments for a loop.

    Args:
        length: The number of steps.
        bodies: Strategies to run one step, from the cheapest to the one that keeps least.
        plain: One step that saves nothing, with and without its stacked results; or None if a
            step may run only once.
        body_nodes: The size of the body.
        nests: Whether it has loops with residuals, which only running a step again does without.
        nested: Whether the loop is inside another, each of whose segments has a copy of it.
    """
    yield from ((Segment(length, *body.halves),) for body in bodies)
    if plain:
        # A checkpoint on each step. Any other strategy also saves the step's statistics.
        yield (Segment(length, plain[0], (*bodies[0].last, *bodies[0].backward)),)
    if not (nests or nested):
        for large, small in itertools.pairwise(bodies):
            for count in sorted({length * i // tuning.MIXES for i in range(1, tuning.MIXES)} - {0}):
                yield Segment(count, *small.halves), Segment(length - count, *large.halves)
    if plain is None:
        return

    # Just under the memory of a carry for each step, only the first few steps run in groups.
    if not (nests or nested):
        for share in tuning.GROUPED_SHARES:
            if groups := int(length * share) // tuning.FEW_STEPS:
                grouped = _nested(tuning.FEW_STEPS + 1, [tuning.FEW_STEPS], bodies[-1], plain)[0]
                rest = Segment(length - groups * tuning.FEW_STEPS, *bodies[-1].halves)
                yield dataclasses.replace(grouped, count=groups), rest

    depth = min(tuning.MOST_LEVELS, int(math.log2(max(2, tuning.MOST_LOOP_NODES / body_nodes))))
    strides: set[tuple[int, ...]] = set()
    stride = float(length)
    while stride > 1:
        stride = min(stride / tuning.STRIDE_RATIO, length / 2)
        strides.add((math.ceil(stride),))
    for levels in range(2, depth + 1):
        radix = math.ceil(length ** (1 / (levels + 1)))
        if radix >= tuning.NESTED_RADIX or not (nests or nested):
            strides.add(tuple(radix**level for level in range(levels, 0, -1)))
    # A size near each that divides the steps leaves no shorter group to compile.
    strides |= {(slice_size(length, length / sizes[0]),) for sizes in strides if len(sizes) == 1}
    for sizes in sorted(strides):
        if length > sizes[0] and (nests or length <= tuning.SMALLEST_GROUP * sizes[0] ** 2):
            yield from (_nested(length, sizes, body, plain) for body in bodies)


def _nested(
    length: int, strides: Sequence[int], body: Strategy, plain: tuple[Steps, Steps]
) -> tuple[Segment, ...]:
    """Groups of `strides[0]` steps. The last is saved at once, as its turn comes first.

    If it is one of many, that saves too little to be worth two more copies of the body.
    """
    if not strides:
        return (Segment(length, body.forward, body.backward),)
    groups = (length - 1) // strides[0]
    if groups >= tuning.MANY_GROUPS and length % strides[0] == 0:
        groups += 1
    rest = length - groups * strides[0]
    last = _nested(rest, strides[1:], body, plain) if rest else ()
    if not groups:
        return last
    again = _nested(strides[0], strides[1:], body._replace(forward=body.last), (plain[1], plain[1]))
    return Segment(groups, plain[0], inner=again), *last


def useful(
    graph: Graph, node: int, found: Sequence[tuple[Segment, ...]], costs: CostModel
) -> list[tuple[Segment, ...]]:
    """The segmentations of a loop that no other beats, from the most memory to the least."""
    options = []
    for segments in found:
        there = back = pass_work(graph, node, segments, True, costs)
        if graph.nodes[node].paired:
            back = pass_work(graph, node, segments, False, costs)
        residuals, cost = residual_size(graph, node, segments, costs), there.cost + back.cost
        peaks = residuals + there.scratch, residuals + back.scratch
        options.append(StageOption(residuals, *peaks, cost, cost))
    best = set(undominated(options, slack=tuning.FRONT_TOLERANCE))
    # One strategy throughout is what users write by hand, and budgets are often exactly its memory.
    best |= {i for i in undominated(options) if len(found[i]) == 1 and not found[i][0].inner}
    return [
        found[i] for i in sorted(best, key=lambda i: (-options[i].backward, -options[i].held, i))
    ]


def in_step(lists: Sequence[Sequence[T]], most: float = math.inf) -> list[tuple[T, ...]]:
    """Up to `most` choices of one item from each list, from all their first to all their last."""
    count = int(min(most, max(map(len, lists), default=1)))
    return [
        tuple(each[i * (len(each) - 1) // max(1, count - 1)] for each in lists)
        for i in range(count)
    ]


def spaced(items: Sequence[T], most: int) -> list[T]:
    """Up to `most` of `items`, with the first and the last."""
    return [item for (item,) in in_step([items], most)]
