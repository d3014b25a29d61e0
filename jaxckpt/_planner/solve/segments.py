"""A loop's segments: different strategies for different steps, and nested groups of steps.

The candidates are each strategy throughout, each two neighbours mixed, and groups of steps that
save only their first carry, up to a few levels deep. With l levels, n steps hold about
(l + 1) n^(1 / (l + 1)) carries, for l more forward passes. The segments of each cover the loop.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner import tuning
from jaxckpt._planner.ir.schedule import Segment, Steps


class Strategy(NamedTuple):
    """A block's steps. `last` replaces `forward` when it is run again, for its residuals alone."""

    forward: Steps
    backward: Steps
    last: Steps


def segmentations(
    length: int, bodies: Sequence[Strategy], plain: tuple[Steps, Steps] | None, body_nodes: int
) -> Iterator[tuple[Segment, ...]]:
    """Candidate segments for a loop.

    Args:
        length: The number of steps.
        bodies: Strategies to run one step, from the cheapest to the one that keeps least.
        plain: One step that saves nothing, with and without its stacked results; or None if a
            step may run only once.
        body_nodes: The size of the body.
    """
    yield from ((Segment(length, *body[:2]),) for body in bodies)
    for large, small in itertools.pairwise(bodies):
        for count in sorted({length * i // tuning.MIXES for i in range(1, tuning.MIXES)} - {0}):
            yield Segment(count, *small[:2]), Segment(length - count, *large[:2])
    if plain is None:
        return

    depth = min(tuning.MOST_LEVELS, int(math.log2(max(2, tuning.MOST_LOOP_NODES / body_nodes))))
    strides: set[tuple[int, ...]] = set()
    stride = float(length)
    while stride > 1:
        stride = min(stride / tuning.STRIDE_RATIO, length / 2)
        strides.add((math.ceil(stride),))
    for levels in range(2, depth + 1):
        radix = math.ceil(length ** (1 / (levels + 1)))
        strides.add(tuple(radix**level for level in range(levels, 0, -1)))
    for sizes in sorted(strides):
        if length > sizes[0] and length <= tuning.SMALLEST_GROUP * sizes[0] ** 2:
            yield from (_nested(length, sizes, body, plain) for body in bodies)


def _nested(
    length: int, strides: Sequence[int], body: Strategy, plain: tuple[Steps, Steps]
) -> tuple[Segment, ...]:
    """Groups of `strides[0]` steps. The last is saved at once, as its turn comes first."""
    if not strides:
        return (Segment(length, body.forward, body.backward),)
    groups = (length - 1) // strides[0]
    last = _nested(length - groups * strides[0], strides[1:], body, plain)
    if not groups:
        return last
    again = _nested(strides[0], strides[1:], body._replace(forward=body.last), (plain[1], plain[1]))
    return Segment(groups, plain[0], inner=again), *last
