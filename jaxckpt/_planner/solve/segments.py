"""A loop's segments: different strategies for different steps, and nested groups of steps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir.schedule import Segment, Steps

_MIXES = 8
_MOST_NODES = 2400  # Each level of nesting doubles the copies of the body that are compiled.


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
        for count in sorted({length * i // _MIXES for i in range(1, _MIXES)} - {0}):
            yield Segment(count, *small[:2]), Segment(length - count, *large[:2])
    if plain is None:
        return

    depth = min(4, int(math.log2(max(2, _MOST_NODES / body_nodes))))
    strides: set[tuple[int, ...]] = set()
    stride = float(length)
    while stride > 1:
        stride = min(stride / 1.3, length / 2)
        strides.add((math.ceil(stride),))
    for levels in range(2, depth + 1):
        radix = math.ceil(length ** (1 / (levels + 1)))
        strides.add(tuple(radix**level for level in range(levels, 0, -1)))
    for sizes in sorted(strides):
        if length > sizes[0] and length <= 16 * sizes[0] ** 2:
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
