"""Which values a block keeps, and which it recomputes: a minimum cut for each price of memory.

At a given price per byte, the best choice is a minimum cut between the values that the backward
pass reads and the nodes' costs. Bisecting on the price finds each corner of the lower convex hull
of (bytes kept, cost). Choices between two corners are left to the chain, which mixes blocks.
"""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """A node. Its cost is infinite if it can't be run again."""

    ins: Sequence[int]
    outs: Sequence[int]
    cost: float


class Choice(NamedTuple):
    """The values kept, the indices of the tasks run again, and the totals of both."""

    kept: frozenset[int]
    recomputed: tuple[int, ...]
    size: int
    cost: float


def choices(
    tasks: Sequence[Task], sizes: Mapping[int, int], needed: Collection[int], *, most: int = 10
) -> list[Choice]:
    """Up to `most` corners of the hull, from the cheapest to the smallest.

    Args:
        tasks: The forward nodes, in order.
        sizes: The bytes of each value that takes memory to keep. Any other value is free.
        needed: The values that the backward pass reads.
    """
    total = sum(task.cost for task in tasks if task.cost < math.inf) + 1
    least = min((task.cost for task in tasks if task.cost > 0), default=1.0)
    prices = (min(least, 1.0) / (2 * sum(sizes.values()) + 1), total)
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
    tasks: Sequence[Task], sizes: Mapping[int, int], needed: Collection[int], price: float
) -> Choice:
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
    side = _source_side(room)

    recomputed, wanted = [], {v for v in needed if v in sizes}
    for i in reversed(range(len(tasks))):
        if ("task", i) in side and not wanted.isdisjoint(tasks[i].outs):
            recomputed.append(i)
            wanted.difference_update(tasks[i].outs)
            wanted.update(v for v in tasks[i].ins if v in sizes)
    size, cost = sum(sizes[v] for v in wanted), sum(tasks[i].cost for i in recomputed)
    return Choice(frozenset(wanted), tuple(reversed(recomputed)), size, cost)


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
