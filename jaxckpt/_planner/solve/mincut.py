"""Which values a block keeps, and which it recomputes: a minimum cut for each price of memory.

    h = x @ w;  t = tanh(h);  the backward pass reads `h` and `t`
    cheap memory: keep both;  dearer: keep `h`, and repeat the tanh;  dearest: repeat both

At a given price per byte, the best choice is a minimum cut between the values that the backward
pass reads and the nodes' costs. Bisecting on the price finds each corner of the lower convex hull
of (bytes kept, cost). Choices between two corners are left to the chain, which mixes blocks.

Each corner costs one maximum flow, on a graph the size of the block.
"""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner import tuning


class CutNode(NamedTuple):
    """A node. Its cost is infinite if it can't be run again, and `brings` runs again with it."""

    ins: Sequence[int]
    outs: Sequence[int]
    cost: float
    brings: Collection[int] = ()


class MinimumCut(NamedTuple):
    """The values kept, the indices of the tasks run again, and the totals of both."""

    kept: frozenset[int]
    recomputed: tuple[int, ...]
    size: int
    cost: float


def choices(
    tasks: Sequence[CutNode],
    sizes: Mapping[int, int],
    needed: Collection[int],
    *,
    most: int = tuning.MOST_CHOICES,
) -> list[MinimumCut]:
    """Up to `most` corners of the hull, from the cheapest to the smallest.

    Args:
        tasks: The forward nodes, in order.
        sizes: The bytes of each value that takes memory to keep. Any other value is free.
        needed: The values that the backward pass reads.
    """
    finite = [task.cost for task in tasks if 0 < task.cost < math.inf] or [1.0]
    # At the first price no task is worth all the bytes, and at the second a byte is worth them all.
    prices = (min(finite) / (2 * sum(sizes.values()) + 1), 2 * sum(finite))
    found = list(dict.fromkeys(_cut(tasks, sizes, needed, price) for price in prices))
    gaps = [(found[0], found[-1])]
    while gaps and len(found) < most:
        gaps.sort(key=lambda gap: gap[0].size - gap[1].size)
        large, small = gaps.pop()
        if large.size > small.size and large.cost < small.cost:
            price = (small.cost - large.cost) / (large.size - small.size)
            middle = _cut(tasks, sizes, needed, price)
            if small.size < middle.size < large.size:
                found.append(middle)
                gaps += [(large, middle), (middle, small)]
    return sorted(found, key=lambda choice: -choice.size)


def _cut(
    tasks: Sequence[CutNode], sizes: Mapping[int, int], needed: Collection[int], price: float
) -> MinimumCut:
    # On the source's side are the values that must exist, and the tasks that run again.
    room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)

    def join(a: Hashable, b: Hashable, capacity: float) -> None:
        room[a][b] = capacity
        room[b].setdefault(a, 0.0)

    producer = {v: ("task", i) for i, task in enumerate(tasks) for v in task.outs}
    for v, size in sizes.items():
        join(v, producer.get(v, "sink"), price * size)
        if v in needed:
            join("source", v, math.inf)
    for i, task in enumerate(tasks):
        join(("task", i), "sink", task.cost)
        for v in task.ins:
            if v in sizes:
                join(("task", i), v, math.inf)
        for other in task.brings:
            join(("task", i), ("task", other), math.inf)
    side = _source_side(room)

    # The cut's side may hold tasks that cost nothing, and that nothing needs.
    recomputed: set[int] = set()
    wanted = {v for v in needed if v in sizes}
    again = {v: i for i, task in enumerate(tasks) if ("task", i) in side for v in task.outs}
    queue = [again[v] for v in wanted if v in again]
    for i in queue:
        if i not in recomputed:
            recomputed.add(i)
            read = [v for v in tasks[i].ins if v in sizes]
            wanted.update(read)
            queue += [*(again[v] for v in read if v in again), *tasks[i].brings]
    kept = frozenset(wanted.difference(again))
    size, cost = sum(sizes[v] for v in kept), sum(tasks[i].cost for i in recomputed)
    return MinimumCut(kept, tuple(sorted(recomputed)), size, cost)


def _source_side(room: dict[Hashable, dict[Hashable, float]]) -> Collection[Hashable]:
    """Pushes a maximum flow along shortest paths, and returns what the source still reaches."""
    while True:
        parent: dict[Hashable, Hashable] = {"source": None}
        queue: list[Hashable] = ["source"]
        exits = []
        for a in queue:
            for b, capacity in room[a].items():
                if capacity > 0 and b == "sink":
                    exits.append(a)
                elif capacity > 0 and b not in parent:
                    parent[b] = a
                    queue.append(b)
        if not exits:
            return parent
        for last in exits:
            path = [(last, "sink")]
            while path[-1][0] != "source":
                path.append((parent[path[-1][0]], path[-1][0]))
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] += flow
