"""Solving a body: cut it into blocks, list each kind of block's options once, and chain them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir.graph import Body, Graph
from jaxckpt._planner.ir.schedule import Schedule, Steps, renamed
from jaxckpt._planner.solve import chain
from jaxckpt._planner.solve.barriers import barrier, stream_barrier
from jaxckpt._planner.solve.blocks import Block, Derived, cut
from jaxckpt._planner.solve.chunking import Settings
from jaxckpt._planner.solve.options import BlockSolver, Menu

# Recomputing everything from the start each time would make the program quadratically long.
_MOST_PASSES = 4


class Candidate(NamedTuple):
    """A schedule's estimated memory and cost, and a function that builds it."""

    memory: int
    cost: float
    build: Callable[[], Schedule]


class SolvedBody:
    """A body as a solved chain of blocks."""

    def __init__(
        self, graph: Graph, body: Body, settings: Settings, *, cotangent_known: bool
    ) -> None:
        self._graph = graph
        derived = Derived(graph, body)
        self._blocks = cut(graph, body, derived)
        self._menus: list[tuple[Menu, Callable[[Steps], Steps]]] = []
        solved: dict[Hashable, tuple[Menu, list[int], list[int]]] = {}
        stages = []
        for block in self._blocks:
            tail = block is self._blocks[-1]
            key, nodes, values = _pattern(graph, block, derived, unique=tail)
            if key not in solved:
                menu = BlockSolver(graph, block, derived, settings).menu(
                    tail=tail, cotangent_known=cotangent_known
                )
                solved[key] = menu, nodes, values
                self._menus.append((menu, lambda steps: steps))
            else:
                menu, their_nodes, their_values = solved[key]
                rename = functools.partial(
                    renamed,
                    nodes=dict(zip(their_nodes, nodes, strict=True)),
                    values=dict(zip(their_values, values, strict=True)),
                )
                self._menus.append((menu, rename))
            once = any(graph.nodes[n].effectful for n in block.forward)
            stages.append(
                chain.Stage(
                    menu.options,
                    menu.run_usage.peak,
                    math.inf if once or not settings.thorough else menu.run_usage.cost,
                    [(graph.working_size([v]), until) for v, until in block.outputs.items()],
                    graph.working_size(block.before),
                )
            )
        self.distinct_blocks = len(solved)
        self._solution = chain.Solution(stages)

    def candidates(self) -> list[Candidate]:
        """The body's schedules, from the cheapest to the smallest."""
        solution, candidates = self._solution, []
        # A short chain is cheap to compile however often it is run.
        most = _MOST_PASSES * max(len(self._blocks), 8)
        for point in reversed(range(len(solution.memory))):
            moves = solution.moves(point)
            if candidates and _rerun(moves) > most:
                break
            build = functools.partial(self._build, moves, len(self._blocks))
            candidates.append(
                Candidate(int(solution.memory[point]), float(solution.cost[point]), build)
            )
        return candidates

    def _build(self, moves: Sequence[chain.Save | chain.Recompute], stop: int) -> Schedule:
        forward: list[Steps] = []
        backward: list[Steps] = []
        for move in moves:
            if isinstance(move, chain.Save):
                menu, rename = self._menus[move.stage]
                strategy = menu.strategies[move.option]
                ends_stretch = move.stage + 1 == stop < len(self._blocks)
                forward.append(rename(strategy.last if ends_stretch else strategy.forward))
                backward.append(rename(strategy.backward))
            else:
                for stage in range(move.start, move.stop):
                    menu, rename = self._menus[stage]
                    forward += [rename(menu.run), stream_barrier(self._graph, self._blocks[stage])]
                again = self._build(move.moves, move.stop)
                hide = barrier(self._graph, again.forward)
                backward.append((*hide, *again.forward, *again.backward))
        return Schedule(
            *(tuple(step for part in half for step in part) for half in (forward, backward[::-1]))
        )


def _rerun(moves: Sequence[chain.Save | chain.Recompute]) -> int:
    recomputes = [move for move in moves if isinstance(move, chain.Recompute)]
    return sum(
        recompute.stop - recompute.start + _rerun(recompute.moves) for recompute in recomputes
    )


def _pattern(
    graph: Graph, block: Block, derived: Derived, *, unique: bool
) -> tuple[Hashable, list[int], list[int]]:
    """A key that is equal for blocks with the same options, and their nodes and values in order."""
    nodes = list(dict.fromkeys((*block.forward, *block.backward)))
    if unique or any(graph.nodes[n].loop for n in nodes):
        return object(), nodes, []
    numbers: dict[int, int] = {}
    key = []
    for n in (*block.forward, *block.backward):
        node = graph.nodes[n]
        ends = tuple(numbers.setdefault(v, len(numbers)) for v in (*node.ins, *node.outs))
        key.append((node.op, node.settings, node.flops, node.effectful, n in derived.nodes, ends))
    roles = (
        block.outputs,
        block.results,
        block.before,
        block.after,
        graph.external,
        graph.partial_sums,
        graph.literals,
    )
    arguments = graph.remember(lambda: set(graph.inputs), "inputs")
    values = tuple(
        (graph.values[v], v in arguments, *(v in role for role in roles)) for v in numbers
    )
    passing = graph.working_size(v for v in block.before if v not in numbers)
    return (len(block.forward), tuple(key), values, passing), nodes, list(numbers)
