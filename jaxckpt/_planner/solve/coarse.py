"""A coarser chain, for a model in which a few layers are far larger than the rest.

A graph network on a weather grid has an encoder, many small layers, and a decoder:

    edges [3M, 512] -> MLP -> [3M, 512] -> MLP -> sum into nodes [1M, 512]

Each of the encoder's matmuls is about as wide as its neighbours, and so becomes a block. What
passes between blocks is always whole. As one block, they can run on a slice of the edges at a time.
"""

import statistics
from collections.abc import Sequence

from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.solve.blocks import Block

# A value is too large to cut at if it is this many times what a typical block hands on.
_LARGE = 4
# One that passes over more blocks than this is a skip connection, which slices would not follow.
_REACH = 8


def coarser(graph: Graph, blocks: Sequence[Block]) -> list[Block] | None:
    """The chain with no cut across a very large value, or None if it has none as it is."""
    handed = [max((graph.sizes[v] for v in block.outputs), default=0) for block in blocks]
    large, dropped = _LARGE * statistics.median(handed), set[int]()
    for i, block in enumerate(blocks):
        for v, until in block.outputs.items():
            if not (0 < large < graph.sizes[v] and until - i <= _REACH):
                continue
            # A loop's segments are its options, so it stays a block by itself.
            spanned = (n for each in blocks[i : until + 1] for n in each.forward)
            if not any(graph.nodes[n].paired for n in spanned):
                dropped.update(range(i, until))
    if not dropped:
        return None
    groups: list[list[Block]] = []
    numbers = []
    for i, block in enumerate(blocks):
        if i - 1 not in dropped:
            groups.append([])
        groups[-1].append(block)
        numbers.append(len(groups) - 1)
    return [_joined(group, number, numbers) for number, group in enumerate(groups)]


def _joined(group: Sequence[Block], number: int, numbers: Sequence[int]) -> Block:
    """Neighbours as one block. `numbers` has the new number of each old block."""
    outputs = ((v, numbers[until]) for block in group for v, until in block.outputs.items())
    return Block(
        tuple(dict.fromkeys(n for block in group for n in block.forward)),
        tuple(dict.fromkeys(n for block in reversed(group) for n in block.backward)),
        {v: until for v, until in outputs if until > number},
        tuple(v for block in group for v in block.results),
        before=group[-1].before,
        after=group[0].after,
    )
