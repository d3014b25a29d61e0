"""Where a recomputed value must not meet a saved one.

    top = x.max();  found = x == top        a tie, which forks at `x`: if `top` is saved and `x` is
                                            computed again, `found` may be false everywhere

A value that is computed again is not bit for bit the first, as other slices and fusions round
differently. That is harmless in arithmetic, and not in a decision. The derivative of a maximum
looks for the elements that equal it, and finds none if only one side was recomputed. It divides by
how many there are, and a saved count may not be that of a recomputed search. A routing index that
comes out differently no longer matches the rows that were saved under the first.
"""

import collections
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node, by_value

_COUNTERS = frozenset({"reduce_sum", "scatter-add"})
_MOVERS = ops.ELEMENTWISE | ops.VIEWS | {"gather"}


def _op(node: Node) -> str:
    """Its op, whatever its parameters. A comparison that has no rule must still see one copy."""
    return node.op.removeprefix(ops.UNPROVED)


class Tie(NamedTuple):
    """A node whose two sides come from the same values, and must see one copy of each.

    Attributes:
        decision: A comparison, or the node at which a comparison's result meets its count.
        forks: The values at which the two sides part.
        between: The nodes from there to the decision.
    """

    decision: int
    forks: frozenset[int]
    between: frozenset[int]


def ties(graph: Graph, nodes: Iterable[int]) -> list[Tie]:
    """The ties whose decisions are among `nodes`."""
    found, counted = [], graph.remember(lambda: _counted(graph), "counted")
    for n in nodes:
        node = graph.nodes[n]
        found += counted.get(n, ())
        if ops.rule(_op(node)).compares and _op(node) in ops.ELEMENTWISE:
            found += _compared(graph, n)
    return found


def _compared(graph: Graph, decision: int) -> list[Tie]:
    return graph.remember(lambda: list(_ties_at(graph, decision)), "ties", decision)


def _counted(graph: Graph) -> dict[int, list[Tie]]:
    """The ties between the elements that an equality finds and their count, by decision."""
    searches = [
        n for n, node in enumerate(graph.nodes) if _op(node) == "eq" and _compared(graph, n)
    ]
    readers = by_value((n, node.ins) for n, node in enumerate(graph.nodes if searches else ()))
    found = collections.defaultdict(list)
    for search in searches:
        for tie in _meetings(graph, graph.nodes[search].outs[0], readers):
            found[tie.decision].append(tie)
    return found


def _meetings(graph: Graph, flags: int, readers: Mapping[int, list[int]]) -> Iterator[Tie]:
    """Follows `flags` and the sums of them, each with its path, to where the two meet."""
    masks, counts = {flags: frozenset[int]()}, dict[int, frozenset[int]]()
    heap, seen = sorted(readers[flags]), set[int]()
    while heap:
        if (n := heapq.heappop(heap)) in seen:
            continue
        seen.add(n)
        node = graph.nodes[n]
        mask, count = ([side[v] for v in node.ins if v in side] for side in (masks, counts))
        if mask and count:
            yield Tie(n, frozenset([flags]), frozenset[int]().union(*mask, *count))
            continue
        if mask and _passes_flags(graph, node):
            side = masks
        elif _op(node) in (_COUNTERS if mask else _MOVERS):
            side = counts
        else:
            continue
        side[node.outs[0]] = frozenset([n]).union(*mask, *count)
        for reader in readers[node.outs[0]]:
            heapq.heappush(heap, reader)


def _passes_flags(graph: Graph, node: Node) -> bool:
    """Whether a node gives the flags that it reads again, perhaps fewer, or as numbers."""
    if _op(node) != "select_n":
        return _op(node) in ops.VIEWS or _op(node) in ("and", "convert_element_type")
    made = (
        graph.nodes[graph.producers[v]].ins if v in graph.producers else (v,) for v in node.ins[1:]
    )
    return all(v in graph.literals for sources in made for v in sources)


def _ties_at(graph: Graph, decision: int) -> Iterator[Tie]:
    """Looks at the comparison, and at the arithmetic just before it, as in `x - x.max() == 0`."""
    queue = [(decision, frozenset[int]())]
    seen = {decision}
    for n, path in queue:
        operands = [v for v in dict.fromkeys(graph.nodes[n].ins) if _is_computed(graph, v)]
        forks, between = _forks(graph, operands)
        if forks and (n == decision or _selects(graph, forks, between)):
            yield Tie(decision, forks, between | path)
        for m in (graph.producers[v] for v in operands):
            if m not in seen and _op(graph.nodes[m]) in ops.ELEMENTWISE | ops.VIEWS:
                seen.add(m)
                queue.append((m, path | {m}))


def _selects(graph: Graph, forks: Iterable[int], between: Iterable[int]) -> bool:
    """Whether one side picks among the forks' elements. A norm that clips its variance doesn't."""
    elements, summed = set(forks), set[int]()
    for node in (graph.nodes[n] for n in sorted(between)):
        clips = _op(node) in ops.ELEMENTWISE and elements.isdisjoint(node.ins)
        if ops.rule(_op(node)).selects and not clips:
            return True
        sums = _op(node) == "reduce_sum" or not summed.isdisjoint(node.ins)
        (summed if sums else elements).update(node.outs)
    return False


def _is_computed(graph: Graph, v: int) -> bool:
    return v in graph.producers and graph.values[v].is_float


def _forks(graph: Graph, operands: Sequence[int]) -> tuple[frozenset[int], frozenset[int]]:
    """The nearest values that two of `operands` come from, and the nodes on the way.

    The walk stops at a matmul or a loop: sides that part before one are never meant to be equal.
    """
    sides = {v: {v} for v in operands}
    # Values are numbered in the order that they are made, so each is popped after its readers.
    heap, forks, walked = sorted(-v for v in operands), set[int](), []
    while len(heap) > 1 or (heap and len(sides[-heap[0]]) > 1):
        v = -heapq.heappop(heap)
        node = graph.nodes[graph.producers[v]]
        if len(sides[v]) > 1:
            forks.add(v)
        elif not node.flops and not node.loop:
            walked.append(graph.producers[v])
            for u in (u for u in node.ins if _is_computed(graph, u)):
                if u not in sides:
                    heapq.heappush(heap, -u)
                sides.setdefault(u, set()).update(sides[v])
        if len(set().union(*(sides[-u] for u in heap))) < 2:
            break
    below, between = set(forks), set[int]()
    for n in reversed(walked):
        if not below.isdisjoint(graph.nodes[n].ins):
            below.update(graph.nodes[n].outs)
            between.add(n)
    return frozenset(forks), frozenset(between)


def routing(graph: Graph) -> frozenset[int]:
    """The nodes whose results are saved, as decisions rest on them.

    They turn floats into integers or flags that end up as indices, pick a winner, or feed a loop
    that has a tie.
    """

    def find() -> frozenset[int]:
        queue = [v for node in graph.nodes for v in node.ins[ops.rule(_op(node)).indices]]
        queue += [v for node in graph.nodes if node.loop for v in node.loop.forward.control]
        seen, found = set(queue), {*_feeding_ties(graph), *_winners(graph)}
        for v in queue:
            if (n := graph.producers.get(v)) is None:
                continue
            floats = {u for u in graph.nodes[n].ins if graph.values[u].is_float}
            if not floats.isdisjoint(graph.producers):
                found.add(n)
            new = set(graph.nodes[n].ins) - floats - seen
            seen |= new
            queue += new
        return frozenset(found)

    return graph.remember(find, "routing")


def _winners(graph: Graph) -> Iterator[int]:
    """Each `argmax` that the gradients depend on, as they do on `one_hot(scores.argmax())`.

    Equal inputs give equal scores, and in other slices another of them may come out ahead.
    """
    needed = graph.descend(graph.needed(graph.step.nodes, graph.step.gradients))
    return (n for n in needed if _op(graph.nodes[n]) in ("argmax", "argmin"))


def _feeding_ties(graph: Graph) -> Iterator[int]:
    """The nodes behind the operands of each loop that tests floats for equality.

    What such a loop saved may meet those operands again in its other direction.
    """
    queue: list[int] = []
    for node in graph.nodes:
        inner = (graph.nodes[n] for n in graph.descend(node.half()[1] if node.loop else ()))
        if any(_op(each) == "eq" and graph.values[each.ins[0]].is_float for each in inner):
            queue += node.ins if node.op == LOOP_FORWARD else ()
    for v in queue:
        if _is_computed(graph, v):
            yield (n := graph.producers[v])
            if _op(graph.nodes[n]) in (*ops.VIEWS, "concatenate", "convert_element_type"):
                queue += graph.nodes[n].ins


class Copy(NamedTuple):
    """One computation of a value: its node's number, and the copies that the node read."""

    node: int
    sources: Mapping[int, "Copy"]


def is_mixed(graph: Graph, tie: Tie, decision: Copy) -> bool:
    """Whether a run of a tie's decision sees two copies of one of its forks."""
    copies: dict[int, Copy] = {}
    queue, seen = [decision], set[int]()
    for copy in queue:
        for v, source in copy.sources.items():
            if v in tie.forks and not _alike(graph.nodes, copies.setdefault(v, source), source):
                return True
            if v not in tie.forks and source.node in tie.between and id(source) not in seen:
                seen.add(id(source))
                queue.append(source)
    return False


def _alike(nodes: Sequence[Node], a: Copy, b: Copy) -> bool:
    """Whether two copies are one, or differ only by fused nodes, which XLA itself repeats."""
    queue, seen = [(a, b)], set[tuple[int, int]]()
    for a, b in queue:
        if a is not b and (id(a), id(b)) not in seen:
            if nodes[a.node].op not in ops.FUSIBLE:
                return False
            seen.add((id(a), id(b)))
            queue += [(a.sources[v], b.sources[v]) for v in a.sources.keys() & b.sources.keys()]
    return True
