"""The ladder: every schedule worth compiling, from the cheapest to the smallest."""

import functools

import numpy as np

from jaxckpt._planner.costs.estimate import accumulators
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.solve.chain import pareto
from jaxckpt._planner.solve.chunking import Settings
from jaxckpt._planner.solve.microbatches import microbatch_rungs, one_pass, separable
from jaxckpt._planner.solve.sections import Rung, SolvedSection
from jaxckpt._planner.solve.twopass import two_pass_rungs


def ladder(graph: Graph, settings: Settings, *, tolerance: float = 0.02) -> list[Rung]:
    """The rungs by rising cost, each about `tolerance` or more smaller than the one before."""
    rungs: list[Rung] = []
    if region := separable(graph, settings):
        rungs += microbatch_rungs(
            graph, region, settings, functools.partial(one_pass, graph, region)
        )
        # Micro-batches divide everything at no cost, unless much of it stays whole.
        chunk = region.chunk
        whole = [*chunk.assembled, *(v for n in region.before for v in graph.nodes[n].outs)]
        overhead = max(accumulators(graph, chunk), *(graph.sizes[v] for v in (*whole, *chunk.sums)))
        settings = settings._replace(thorough=rungs[0].memory < 8 * overhead)
    else:
        rungs += two_pass_rungs(graph, settings)
    rungs += SolvedSection(graph, graph.step, settings, seeded=False).rungs()
    memory, cost = np.array([rung[:2] for rung in rungs]).T
    return [rungs[i] for i in pareto(memory, cost, tolerance)[::-1]]
