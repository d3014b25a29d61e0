"""Micro-batches for a model whose examples are independent until its loss couples them.

A first pass keeps only what the loss reads, such as the embeddings of a contrastive loss. Once the
loss has given their gradients, a second pass runs each micro-batch forward again and back. That
costs one forward pass:

    z = [encode(x[i]) for i in slices]
    dz = grad(loss)(z)
    g = sum(pull_back(encode, x[i], dz[i]) for i in slices)
"""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.ir.graph import Body, Graph
from jaxckpt._planner.ir.schedule import Chunk, Schedule, Step, Steps, bare_pass, reads, writes
from jaxckpt._planner.solve.bodies import solved
from jaxckpt._planner.solve.microbatches import Microbatches, widest_region
from jaxckpt._planner.solve.regions import Region, slice_size
from jaxckpt._planner.solve.settings import Candidate, Settings


def two_passes(graph: Graph, settings: Settings) -> Microbatches | None:
    """This scheme, if the step allows it."""
    nodes = graph.nodes
    if any(nodes[n].effectful for n in graph.step.backward):
        return None
    heavy = [n for n in graph.step.forward if nodes[n].flops or nodes[n].paired]
    done = list(itertools.accumulate(nodes[n].flops for n in heavy))
    counts = (1 + bisect.bisect_left(done, (1 - tail) * done[-1]) for tail in tuning.LOSS_TAILS)
    # With a large batch, the one product that pairs the examples may be any share of the work.
    counts = (*counts, max(len(heavy) - 1, 1)) if heavy else ()
    # A scalar may be a sum over all examples, which the second pass could not compute again.
    arrays = (v for v in reads(graph, graph.step.backward) if graph.sizes[v])
    keep = (*graph.step.outputs, *(v for v in arrays if not graph.values[v].shape))
    regions = (
        widest_region(graph, graph.step.forward, heavy[:count], keep, settings)
        for count in dict.fromkeys(counts)
    )
    for first in sorted(filter(None, regions), key=lambda r: len(set(heavy) - set(r.inside))):
        if second := _second_pass(graph, first, settings):
            return _scheme(graph, first, *second, settings)
    return None


def _second_pass(
    graph: Graph, first: Region, settings: Settings
) -> tuple[list[int], Region] | None:
    """The loss's backward nodes, and the region of all the others with the first pass's."""
    nodes, backward = graph.nodes, graph.step.backward
    dropped = writes(graph, first.inside).difference(first.chunk.outputs)
    readers = [n for n in backward if not dropped.isdisjoint(nodes[n].ins)]
    model = set()
    for n in backward:
        if not dropped.isdisjoint(nodes[n].ins):
            model.add(n)
            dropped.update(nodes[n].outs)
    read_by_loss = {*first.chunk.outputs, *writes(graph, first.after)}
    starts = [n for n in backward if n not in model and not read_by_loss.isdisjoint(nodes[n].ins)]
    loss = graph.needed(backward, writes(graph, starts))
    rest = [*first.inside, *itertools.filterfalse(set(loss).__contains__, backward)]
    heavy = [n for n in (*first.inside, *readers) if nodes[n].flops or nodes[n].paired]
    region = widest_region(
        graph, graph.needed(rest, graph.step.gradients), heavy, graph.step.gradients, settings
    )
    if region is None:
        return None
    # Only a loop that has both directions in the slices is given segments.
    outside = (*first.before, *first.after, *loss, *region.before, *region.after)
    return None if any(nodes[n].paired for n in outside) else (loss, region)


def _scheme(
    graph: Graph, first: Region, loss: Sequence[int], second: Region, settings: Settings
) -> Microbatches:
    bare = tuple(_without_residuals(graph, n) for n in first.body)
    losses = _losses(graph, first, loss, second, settings)

    def around(chunk: Chunk) -> Schedule:
        size = slice_size(first.chunk.units, chunk.count)
        ahead = dataclasses.replace(first.chunk, size=size, steps=bare)
        # The loss shrinks as the micro-batches do, as far as it can.
        share = max(losses[0].memory / chunk.count, losses[-1].memory)
        there, back = next(each for each in losses if each.memory <= share).build()
        # If only the gradient is wanted, the first pass may have nothing to give.
        forward = (*first.before, ahead, *there) if bare else (*first.before, *there)
        return Schedule(forward, (*back, *second.before, chunk, *second.after))

    return Microbatches(graph, second, around, "micro-batches in two passes")


def _losses(
    graph: Graph, first: Region, loss: Sequence[int], second: Region, settings: Settings
) -> list[Candidate]:
    """The ways to run what is between the passes. It is solved only if it has large values."""
    later = (*second.before, *second.inside, *second.after)
    wanted = reads(graph, later, graph.step.results)
    made = [writes(graph, half) for half in (first.after, loss)]
    body = Body(first.after, tuple(loss), *(tuple(v for v in wanted if v in own) for own in made))
    largest, given = (
        max((graph.sizes[v] for v in values), default=0)
        for values in (made[0], first.chunk.outputs)
    )
    large = largest > tuning.SLICE_LEVELS[0] * max(given, settings.smallest)
    return solved(graph, body, settings._replace(thorough=large))


def _without_residuals(graph: Graph, n: int) -> Step:
    def steps(body: Body) -> Steps:
        return tuple(_without_residuals(graph, m) for m in graph.needed(body.forward, body.outputs))

    return bare_pass(graph, n, steps) if graph.nodes[n].paired else n
