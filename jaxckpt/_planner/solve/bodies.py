"""Solving a body: cut it into blocks, list each kind of block's options once, and chain them.

Blocks that differ only in their numbering share one menu, so the time to list options grows with
the kinds of layer, and only the chain's with the depth.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir import decisions
from jaxckpt._planner.ir.graph import Body, Graph, Node
from jaxckpt._planner.ir.schedule import Schedule, Steps, renamed
from jaxckpt._planner.solve import chain
from jaxckpt._planner.solve.barriers import barrier, stream_barrier
from jaxckpt._planner.solve.blocks import Block, Derived, cut
from jaxckpt._planner.solve.coarse import coarser
from jaxckpt._planner.solve.options import BlockSolver, Menu
from jaxckpt._planner.solve.settings import Candidate, Settings, unbeaten


def solved(
    graph: Graph, body: Body, settings: Settings, *, cotangent_known: bool = False
) -> list[Candidate]:
    """A body's candidates, from the cheapest to the smallest.

    Args:
        graph: The graph.
        body: The step, or one slice of it.
        settings: Unless they are `thorough`, a body with no loop just runs in order.
        cotangent_known: Whether the loss's cotangent is known during the forward half.
    """
    nodes = body.nodes
    if settings.thorough or any(graph.nodes[n].paired for n in nodes):
        fine = SolvedBody(graph, body, settings, cotangent_known=cotangent_known)
        found = fine.candidates()
        # In a micro-batch, which knows its cotangent, the largest values are sliced already.
        if settings.thorough and not cotangent_known and (blocks := coarser(graph, fine.blocks)):
            found += SolvedBody(graph, body, settings, blocks=blocks).candidates()
            found = unbeaten(found, 0)
        return found
    used = usage(graph, nodes, settings.costs, keep=body.results)
    return [Candidate(used.peak, used.cost, lambda: Schedule(body.forward, body.backward))]


class SolvedBody:
    """A body as a solved chain of `blocks`. A loop's is `nested`, and keeps its halves apart."""

    def __init__(
        self,
        graph: Graph,
        body: Body,
        settings: Settings,
        *,
        cotangent_known: bool = False,
        nested: bool = False,
        blocks: Sequence[Block] = (),
    ) -> None:
        self._graph = graph
        derived = Derived(graph, body)
        self.blocks = blocks or cut(graph, body, derived)
        self._menus: list[tuple[Menu, Callable[[Steps], Steps]]] = []
        menus: dict[Hashable, tuple[Menu, list[int], list[int]]] = {}
        stages = []
        for block in self.blocks:
            tail = block is self.blocks[-1]
            key, nodes, values = _pattern(graph, block, derived, unique=tail)
            if key not in menus:
                solver = BlockSolver(graph, block, derived, settings, chained=_chained)
                last = tail and not nested
                noise = settings.costs.noise * (_dilution(graph, body, block) if last else 1)
                menu = solver.menu(tail=last, cotangent_known=cotangent_known, noise=noise)
                menus[key] = menu, nodes, values
                self._menus.append((menu, lambda steps: steps))
            else:
                menu, their_nodes, their_values = menus[key]
                rename = functools.partial(
                    renamed,
                    nodes=dict(zip(their_nodes, nodes, strict=True)),
                    values=dict(zip(their_values, values, strict=True)),
                )
                self._menus.append((menu, rename))
            once = any(graph.nodes[n].effectful for n in block.forward)
            # What is saved for a later block waits on the host too, if residuals do.
            outputs = {} if settings.costs.offloaded else block.outputs
            stages.append(
                chain.Stage(
                    menu.options,
                    menu.run_usage.peak,
                    math.inf if once or not settings.thorough else menu.run_usage.cost,
                    [(graph.working_size([v]), until) for v, until in outputs.items()],
                    graph.working_size(block.before),
                )
            )
        self.distinct_blocks = len(menus)
        self._solution = chain.Solution(stages)

    def candidates(self) -> list[Candidate]:
        """The body's schedules, from the cheapest to the smallest."""
        solution, candidates = self._solution, []
        most = tuning.MOST_PASSES * max(len(self.blocks), tuning.SHORT_CHAIN)
        for point in reversed(range(len(solution.memory))):
            if candidates and solution.reruns[point] > most:
                break
            build = functools.partial(self._schedule, point)
            candidates.append(
                Candidate(int(solution.memory[point]), float(solution.cost[point]), build)
            )
        return candidates

    def _schedule(self, point: int) -> Schedule:
        return self._build(self._solution.moves(point), len(self.blocks))

    def _build(self, moves: Sequence[chain.Save | chain.Recompute], stop: int) -> Schedule:
        forward: list[Steps] = []
        backward: list[Steps] = []
        for move in moves:
            if isinstance(move, chain.Save):
                menu, rename = self._menus[move.stage]
                strategy = menu.strategies[move.option]
                ends_span = move.stage + 1 == stop < len(self.blocks)
                forward.append(rename(strategy.last if ends_span else strategy.forward))
                backward.append(rename(strategy.backward))
            else:
                for stage in range(move.start, move.stop):
                    menu, rename = self._menus[stage]
                    forward += [rename(menu.run), stream_barrier(self._graph, self.blocks[stage])]
                again = self._build(move.moves, move.stop)
                hide = barrier(self._graph, again.forward)
                backward.append((*hide, *again.forward, *again.backward))
        return Schedule(
            *(tuple(step for part in half for step in part) for half in (forward, backward[::-1]))
        )


def _dilution(graph: Graph, body: Body, block: Block) -> float:
    """How many times less the cost of a block that has no repeats matters to the whole body."""
    whole, own = (sum(graph.nodes[n].flops for n in each.forward) for each in (body, block))
    return min(max(whole / max(2 * own, 1), 1), tuning.MOST_DILUTION)


def _chained(graph: Graph, body: Body, settings: Settings) -> list[Candidate]:
    return SolvedBody(graph, body, settings, nested=True).candidates()


def _outline(node: Node) -> tuple[Hashable, list[int]]:
    """All that sets a loop apart besides its nodes, and the values of its ports."""
    loop, ports = node.loop, node.half()[0]
    assert loop is not None
    sizes = [len(field) for group in (ports, *loop.bodies) for field in group]
    values = [*itertools.chain(*ports.carries, *ports.xs, *ports.ys), *ports.control]
    return (loop.kind, loop.length, loop.reverse, node.paired, *sizes), values


def _pattern(
    graph: Graph, block: Block, derived: Derived, *, unique: bool
) -> tuple[Hashable, list[int], list[int]]:
    """A key that is equal for blocks with the same options, and their nodes and values in order."""
    listed = list(graph.descend((*block.forward, *block.backward)))
    nodes = list(dict.fromkeys(listed))
    if unique:
        return object(), nodes, []
    numbers: dict[int, int] = {}
    key = []
    for n in listed:
        node = graph.nodes[n]
        settings, ports = _outline(node) if node.loop else (node.settings, ())
        if node.op == "slice":
            # Each layer takes its own flag, or weight, from a stack. Which one changes no option.
            extents = zip(*(graph.values[v].shape for v in node.ends), strict=True)
            settings = "" if all(new in (1, old) for old, new in extents) else settings
        ends = tuple(numbers.setdefault(v, len(numbers)) for v in (*node.ins, *node.outs, *ports))
        key.append((node.op, settings, node.flops, node.effectful, n in derived.nodes, ends))
    roles = (
        block.outputs,
        block.results,
        block.before,
        block.after,
        graph.external,
        graph.partial_sums,
        graph.literals,
    )
    # Whether a node makes an index depends on later blocks.
    routers = tuple(n in decisions.routing(graph) for n in nodes)
    values = tuple(
        (graph.values[v], v in graph.arguments, *(v in role for role in roles)) for v in numbers
    )
    passing = graph.working_size(v for v in block.before if v not in numbers)
    return (len(block.forward), tuple(key), values, passing, routers), nodes, list(numbers)
