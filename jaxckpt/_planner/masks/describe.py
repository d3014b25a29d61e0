"""What a plan skips, or what keeps its rows alive, in the user's terms."""

from collections.abc import Iterator

from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.masks.skipping import Skipping, skipping_of
from jaxckpt._planner.masks.trips import WORTH_SKIPPING, trip_cost

# If this share of the arithmetic skips, nobody need be told why the rest does not.
_NEARLY_ALL = 0.9


def skipped(graph: Graph, padded: Padded | None, platform: str) -> Iterator[str]:
    """Lines for a plan's actions. A step with no mask has none."""
    skipping = skipping_of(graph, padded) if padded else Skipping(graph, trip_cost(platform))
    if padded:
        head = next(work.node for work in reversed(skipping.work) if work.rows)
        mask = skipping.liveness.mask
        where = skipping.graph.locate(skipping.graph.nodes[head if mask is None else mask])
        yield (
            f"skips the rows that the mask at {where} discards, in {skipping.share:.0%} of its "
            "arithmetic"
        )
    elif skipping.share >= WORTH_SKIPPING:
        yield "skips no masked rows: no loop over them fits this memory and these shardings"
    if (keeper := skipping.liveness.keeper) is not None and 0 < skipping.share < _NEARLY_ALL:
        node = skipping.graph.nodes[keeper]
        yield f"computes masked rows too, as {node.op} at {skipping.graph.locate(node)} reads them"
