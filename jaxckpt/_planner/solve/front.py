"""The Pareto front: every schedule worth compiling, from the cheapest to the smallest.

    (MiB, ms):  (90, 10)  (60, 11)  (70, 12)  (30, 14)      the third is beaten by the second

Each scheme gives its own candidates: the whole batch at once, micro-batches if the examples are
independent, and two passes if only the loss couples them. Where those divide poorly, there are
tiles or several passes. The front is what nothing else beats in both estimated memory and cost. It
does not depend on the budget.
"""

import functools

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import accumulators
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.solve.bodies import solved
from jaxckpt._planner.solve.coupled import in_passes, in_tiles
from jaxckpt._planner.solve.microbatches import Microbatches, one_pass, separable
from jaxckpt._planner.solve.regions import Region, slice_size
from jaxckpt._planner.solve.settings import Candidate, Settings
from jaxckpt._planner.solve.twopass import two_passes


def all_candidates(graph: Graph, settings: Settings) -> list[Candidate]:
    """The candidates of every scheme that the step allows, in each of its forms."""
    found = _schemes(graph, settings)
    for form in (form for form in graph.forms if form.stacked >= settings.smallest):
        others = _schemes(graph.in_form(form), settings)
        found += (c._replace(scheme=f"{c.scheme}, in {form.name}", form=form) for c in others)
    return found


def _schemes(graph: Graph, settings: Settings) -> list[Candidate]:
    scheme = _scheme(graph, settings)
    found = _sized(graph, scheme, settings) if scheme else solved(graph, graph.step, settings)
    if settings.microbatches and (
        scheme is None
        or scheme.region.chunk.units < tuning.ENOUGH_UNITS
        or _leaves_large_values(graph, scheme.region)
    ):
        if tiles := in_tiles(graph, settings):
            return found + _sized(graph, tiles, settings, whole=False)
        found += in_passes(graph, settings)
    return found


def _leaves_large_values(graph: Graph, region: Region) -> bool:
    """Whether something that follows from the slices stays whole, and is nearly as large."""
    inside = set(graph.descend(region.inside))
    early = {*graph.descend(region.before), *inside}
    later = (n for n in graph.descend(graph.step.nodes) if n not in early)
    weights = {graph.values[v].elements for v in graph.step.gradients}
    whole = (*region.chunk.assembled, *(v for n in later for v in graph.nodes[n].outs))
    left = (graph.sizes[v] for v in whole if graph.values[v].elements not in weights)
    largest = max(graph.sizes[v] for n in inside for v in graph.nodes[n].outs)
    return max(left, default=0) > tuning.LEFT_WHOLE * largest


def _sized(
    graph: Graph, scheme: Microbatches, settings: Settings, *, whole: bool = True
) -> list[Candidate]:
    """A scheme's candidates at the sizes worth solving, with those of the `whole` batch."""

    def solve(size: int, settings: Settings) -> list[Candidate]:
        """Size 0 stands for the whole batch."""
        return scheme.candidates(size, settings) if size else solved(graph, graph.step, settings)

    sizes = (0, *scheme.sizes) if whole else scheme.sizes
    quick = {size: solve(size, settings._replace(thorough=False)) for size in sizes}
    # Smaller slices leave less to recompute, so larger ones can only win by costing less.
    chosen = [scheme.sizes[-1]]
    for size in reversed(quick):
        if quick[size][0].cost * (1 + tuning.WORTH_SOLVING) < quick[chosen[-1]][0].cost:
            chosen.append(size)
    chosen[1:] = _spread(chosen[1:], tuning.MOST_SOLVED_SIZES - 1)
    poor = _overhead(graph, scheme) > tuning.WELL_DIVIDED * quick[scheme.sizes[0]][0].memory
    if whole and (poor or _leaves_large_values(graph, scheme.region)):
        chosen.append(0)
    thorough = {size: solve(size, settings) for size in dict.fromkeys(chosen)}
    size, units = scheme.sizes[-1], scheme.region.chunk.units
    while whole and units > tuning.LARGE_BATCH and size > 1:
        coarser, size = thorough[size], slice_size(units, tuning.FINER * units / size)
        thorough[size] = solve(size, settings)
        if thorough[size][-1].memory * tuning.WORTH_FINER > coarser[-1].memory:
            break
    return [candidate for found in (*quick.values(), *thorough.values()) for candidate in found]


def _scheme(graph: Graph, settings: Settings) -> Microbatches | None:
    if not settings.microbatches:
        return None
    if region := separable(graph, settings):
        around = functools.partial(one_pass, graph, region)
        return Microbatches(graph, region, around, "micro-batches")
    return two_passes(graph, settings)


def _spread(sizes: list[int], most: int) -> list[int]:
    """Up to `most` of `sizes`, evenly spaced and with the last."""
    count = min(len(sizes), most)
    return [sizes[len(sizes) * (i + 1) // count - 1] for i in range(count)]


def _overhead(graph: Graph, scheme: Microbatches) -> int:
    """The most bytes that slices leave whole in one place."""
    chunk = scheme.region.chunk
    before = (v for n in scheme.region.before for v in graph.nodes[n].outs)
    sizes = (graph.sizes[v] for v in (*chunk.outputs, *before))
    return max(accumulators(graph, chunk), *sizes)
