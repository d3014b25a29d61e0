"""The fewest values to hide from the compiler so that recomputation happens, and happens late.

    h = x @ w;  ...;  x = barrier(x);  h = x @ w      the second product is now another one

XLA merges two equal computations, and starts each as soon as it can. So every repeated node must
depend on a value that has passed a barrier. One walk over the steps hides the smallest operand of
each node that doesn't yet.
"""

from collections.abc import Container, Iterable

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Barrier, Step, Steps, nodes_of, writes
from jaxckpt._planner.solve.blocks import Block


def with_barriers(
    graph: Graph, steps: Steps, repeated: Container[int], *, first: bool, fuses: bool = False
) -> Steps:
    """A block's backward steps, with a barrier before each large stage of recomputation.

    Args:
        graph: The graph.
        steps: The steps.
        repeated: The nodes that the forward pass has run already.
        first: Whether the first stage needs one too, as it could be merged with that pass.
        fuses: Whether the compiler fuses all that it can. Such a node can't start too soon, and a
            barrier before it would only cut kernels in two.
    """
    sizes = {
        n: sum(graph.sizes[v] for v in graph.nodes[n].outs)
        for n in nodes_of(steps)
        if graph.nodes[n].op not in (ops.FUSIBLE if fuses else ops.VIEWS)
    }
    large, worked = max(sizes.values(), default=0) / 2, False
    stages: list[list[Step]] = [[]]
    for step in steps:
        nodes = list(nodes_of([step]))
        if worked and any(n in repeated and sizes.get(n, 0) >= large for n in nodes):
            # The small values that lead up to this one go with it.
            stage, start = stages[-1], len(stages[-1])
            while isinstance(last := stage[start - 1], int) and last in repeated:
                start -= 1
            stages[-1:], worked = [stage[:start], stage[start:]], False
        stages[-1].append(step)
        # A split is the transpose of a concatenation, so all that read the latter is done.
        own = (graph.nodes[n] for n in nodes if n not in repeated)
        worked |= any(node.flops or node.op == "split" for node in own)

    found: list[Step] = []
    spread: set[int] = set()
    for stage in stages:
        if first or found:
            again = [n for n in nodes_of(stage) if n in repeated]
            hidden = (*_sources(graph, again, spread), *_spread_weights(graph, stage))
            found += _barrier(hidden)
        found += stage
        nodes = (graph.nodes[n] for n in nodes_of(stage))
        spread.update(node.outs[0] for node in nodes if node.op == "broadcast_in_dim")
    return tuple(found)


def barrier(graph: Graph, repeated: Steps) -> Steps:
    """A barrier that each of the `repeated` steps depends on, or nothing if none is needed."""
    return _barrier((*_sources(graph, nodes_of(repeated), ()), *_spread_weights(graph, repeated)))


def stream_barrier(graph: Graph, block: Block) -> Steps:
    """A barrier on the outputs of a block that are elementwise in its inputs, as a residual sum is.

    XLA would fuse such sums across blocks, and so hold every block's term in place of one total.
    """
    made = writes(graph, block.forward).union(graph.inputs)
    stream: set[int] = set()
    for node in (graph.nodes[n] for n in block.forward):
        if node.op in ops.ELEMENTWISE:
            whole = (
                v for v in node.ins if graph.values[v].shape == graph.values[node.outs[0]].shape
            )
            if any(v in stream or v not in made for v in whole):
                stream.update(node.outs)
    return _barrier(v for v in block.outputs if v in stream and graph.values[v].shape)


def _barrier(hidden: Iterable[int]) -> Steps:
    values = tuple(dict.fromkeys(hidden))
    return (Barrier(values),) if values else ()


def _sources(graph: Graph, repeated: Iterable[int], unstored: Container[int]) -> list[int]:
    """Values such that each of the `repeated` nodes depends on one."""
    hidden: list[int] = []
    fresh: set[int] = set()
    roots: dict[int, list[int]] = {}
    arguments = graph.arguments
    for n in repeated:
        node = graph.nodes[n]
        sources = [r for v in node.ins for r in roots.get(v, [v]) if r not in graph.literals]
        if fresh.isdisjoint(sources) and (node.op in ops.VIEWS or not sources):
            # XLA folds a view into its reader, and a constant is the same each time.
            roots.update(dict.fromkeys(node.outs, sources))
            continue
        if fresh.isdisjoint(sources):
            # Hiding a value may copy it, and weights are large and live anyway.
            hidden.append(
                min(sources, key=lambda v: (v in unstored, v in arguments, graph.sizes[v]))
            )
            fresh.add(hidden[-1])
        fresh.update(node.outs)
    return hidden


def _spread_weights(graph: Graph, steps: Iterable[Step]) -> list[int]:
    """The small arguments that `steps` broadcast. XLA on CPU may store that from the very start."""
    roots: dict[int, int] = {}
    found = []
    for node in (graph.nodes[step] for step in steps if isinstance(step, int)):
        if node.op in ops.ELEMENTWISE or node.op in ops.VIEWS:
            given = (roots.get(v, v) for v in node.ins)
            weights = [
                v
                for v in given
                if v in graph.arguments and graph.values[v].shape and graph.sizes[v]
            ]
            found += [
                v for v in weights if tuning.SPREAD * graph.sizes[v] <= graph.sizes[node.outs[0]]
            ]
            if weights and len(node.ins) == 1:
                roots[node.outs[0]] = weights[0]
    return found
