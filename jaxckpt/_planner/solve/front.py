"""The Pareto front: every schedule worth compiling, from the cheapest to the smallest."""

import functools

import numpy as np

from jaxckpt._planner.costs.estimate import accumulators
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.solve.bodies import Candidate, SolvedBody
from jaxckpt._planner.solve.chain import pareto
from jaxckpt._planner.solve.chunking import Settings
from jaxckpt._planner.solve.microbatches import microbatch_candidates, one_pass, separable
from jaxckpt._planner.solve.twopass import two_pass_candidates


def pareto_front(graph: Graph, settings: Settings, *, tolerance: float = 0.02) -> list[Candidate]:
    """The candidates by rising cost, each about `tolerance` or more smaller than the one before."""
    candidates: list[Candidate] = []
    if region := separable(graph, settings):
        candidates += microbatch_candidates(
            graph, region, settings, functools.partial(one_pass, graph, region)
        )
        # Micro-batches divide everything at no cost, unless much of it stays whole.
        chunk = region.chunk
        whole = [*chunk.assembled, *(v for n in region.before for v in graph.nodes[n].outs)]
        overhead = max(accumulators(graph, chunk), *(graph.sizes[v] for v in (*whole, *chunk.sums)))
        settings = settings._replace(thorough=candidates[0].memory < 8 * overhead)
    else:
        candidates += two_pass_candidates(graph, settings)
    candidates += SolvedBody(graph, graph.step, settings, cotangent_known=False).candidates()
    memory, cost = np.array([candidate[:2] for candidate in candidates]).T
    return [candidates[i] for i in pareto(memory, cost, tolerance)[::-1]]
