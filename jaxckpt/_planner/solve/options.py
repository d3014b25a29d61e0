"""The strategies for one block: what it saves, how finely it is sliced, and how its loops run.

    an MLP:  save its hidden layer;  or recompute that;  or recompute it in 4, 16 or 64 slices

Each minimum cut gives a forward list of nodes, and a backward list with its recomputation. Each
pair is sliced at a few levels, and combined with each segmentation of its loops. The last block
also gets strategies that slice both halves together. All are priced by following their buffers, and
those that nothing beats are the block's menu: some tens of estimates, each linear in its size.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import Usage, usage
from jaxckpt._planner.ir import decisions, ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, SCAN, SHARD_MAP, Body, Graph, Node
from jaxckpt._planner.ir.linearity import can_run_early
from jaxckpt._planner.ir.schedule import (
    ScanPass,
    Segment,
    Step,
    Steps,
    bare_pass,
    nodes_of,
    opened,
    reads,
    writes,
)
from jaxckpt._planner.solve import mincut
from jaxckpt._planner.solve.barriers import barrier, with_barriers
from jaxckpt._planner.solve.blocks import Block, Derived, cut
from jaxckpt._planner.solve.chain import StageOption, worth_their_memory
from jaxckpt._planner.solve.chunking import Chunker
from jaxckpt._planner.solve.segments import Strategy, in_step, segmentations, spaced, useful
from jaxckpt._planner.solve.settings import Candidate, Settings


class Menu(NamedTuple):
    """A block's options with their steps, and its forward pass with no residuals."""

    options: list[StageOption]
    strategies: list[Strategy]
    run: Steps
    run_usage: Usage


@dataclasses.dataclass(frozen=True)
class BlockSolver:
    """Lists the options of one block.

    Attributes:
        derived: The body's derived values.
        carried: If the block is a loop's body, the carries, which take memory to keep.
        leaving: The carries that it hands on.
        chained: Solves the body of a loop as a chain of blocks.
    """

    graph: Graph
    block: Block
    derived: Derived
    settings: Settings
    carried: Sequence[int] | None = None
    leaving: Sequence[int] = ()
    chained: Callable[[Graph, Body, Settings], list[Candidate]] | None = None
    _chunkers: dict[tuple[int, ...], Chunker] = dataclasses.field(default_factory=dict)
    _known_segmentations: dict[int, list[tuple[Segment, ...]]] = dataclasses.field(
        default_factory=dict
    )

    def menu(self, *, tail: bool, cotangent_known: bool, noise: float) -> Menu:
        """All the options worth having.

        Args:
            tail: Whether the block's backward nodes come straight after its forward ones.
            cotangent_known: Whether the loss's cotangent is known during the forward pass.
            noise: The share of the block's cost that is not worth any memory.
        """
        strategies = [strategy for level in self.levels() for strategy in level]
        if tail:
            strategies += self._fused(cotangent_known)
        strategies = [
            variant
            for strategy in dict.fromkeys(strategies)
            for variant in self._with_loops(strategy)
        ]
        options = [self._price(strategy) for strategy in strategies]
        best = worth_their_memory(options, noise)
        run = self.run()
        run_usage = usage(self.graph, run, self.settings.costs, keep=self._outputs)
        return Menu([options[i] for i in best], [strategies[i] for i in best], run, run_usage)

    @property
    def _outputs(self) -> list[int]:
        made = writes(self.graph, self.block.forward)
        return [*self.block.outputs, *(v for v in self.block.results if v in made)]

    @functools.cached_property
    def _least(self) -> int:
        """Slicing is no use on values of the size that crosses the block's ends anyway."""
        graph, ends = self.graph, self.carried
        if ends is None:
            ends = [v for v in reads(graph, self.block.forward) if v in graph.producers]
        return 2 * max((graph.sizes[v] for v in (*self.block.outputs, *ends)), default=0)

    def _chunker(self, nodes: Sequence[int], keep: Sequence[int]) -> Chunker:
        nodes = self.graph.needed(nodes, keep)
        key = *nodes, -1, *sorted(writes(self.graph, nodes).intersection(keep))
        if key not in self._chunkers:
            self._chunkers[key] = Chunker(self.graph, nodes, keep, self._least, self.settings)
        return self._chunkers[key]

    def run(self, wanted: Sequence[int] | None = None, count: int = tuning.TRIAL_SLICES) -> Steps:
        """The forward pass that saves nothing, in little memory; only up to `wanted`, if given."""
        chunker = self._chunker(self.block.forward, self._outputs if wanted is None else wanted)
        return tuple(map(self._without_residuals, chunker.steps(chunker.largest / count)))

    def _without_residuals(self, step: Step) -> Step:
        if not isinstance(step, int) or not self.graph.nodes[step].loop:
            return step
        bare = bare_pass(self.graph, step, lambda body: self._body(step, body).run())
        return step if bare == opened(self.graph, step) else bare

    def levels(self) -> list[list[Strategy]]:
        """For each level of chunking, the strategies from the cheapest to the smallest."""
        graph, block = self.graph, self.block
        finals = [*block.after, *(v for v in block.results if v not in self._outputs)]
        plans = []
        for choice in self._choices():
            own = [n for n in block.backward if n not in self.derived.nodes]
            backward = self._interleaved([block.forward[i] for i in choice.recomputed], own)
            wanted = reads(graph, backward)
            lists = (
                (block.forward, [*wanted, *self._outputs]),
                (backward, finals),
                (block.forward, [*wanted, *self.leaving]),
            )
            plans.append([self._chunker(*each) for each in lists])
        largest = max(chunker.largest for chunkers in plans for chunker in chunkers)
        # A loop's two directions are compiled apart, so nothing can be merged.
        guard = functools.partial(
            with_barriers,
            graph,
            repeated=self.derived.forward,
            first=self.carried is None,
            fuses=self.settings.costs.fuses_reductions,
        )
        limits = [math.inf, *(largest / count for count in tuning.SLICE_LEVELS if largest)]
        return [
            [
                Strategy(forward.steps(limit), guard(backward.steps(limit)), last.steps(limit))
                for forward, backward, last in plans
            ]
            for limit in limits
        ]

    def _interleaved(self, recomputed: Sequence[int], own: Sequence[int]) -> tuple[int, ...]:
        """The backward nodes, each after the recomputation that it is the first to need."""
        nodes = self.graph.nodes
        waiting = [n for n in recomputed if n not in self.derived.nodes]
        producer = {v: n for n in waiting for v in nodes[n].outs}
        order: list[int] = []
        for n in own:
            queue, due = [n], set()
            for m in queue:
                new = {producer[v] for v in self.derived.sources(m) if v in producer} - due
                due |= new
                queue += new
            order += [m for m in waiting if m in due] if due else []
            order.append(n)
            for m in due:
                for v in nodes[m].outs:
                    del producer[v]
        return self.derived.expand(order)

    def _tasks(self) -> list[mincut.CutNode]:
        """The forward nodes as the minimum cut sees them."""
        graph, block, derived = self.graph, self.block, self.derived
        own = {n: i for i, n in enumerate(block.forward) if n not in derived.nodes}
        brings: dict[int, set[int]] = {n: set() for n in own}
        for tie in decisions.ties(graph, (*block.forward, *block.backward)):
            # A decision of the backward pass always runs there, so what matters is its forks.
            forks = (derived.stored(v) for v in tie.forks)
            made = [graph.producers.get(v) for sources in forks for v in sources]
            if any(n in own for n in made):
                for n in [tie.decision] if tie.decision in own else own.keys() & made:
                    brings[n].update(tie.between & own.keys())
        tied, routing = set[int]().union(*brings.values()), decisions.routing(graph)
        tasks = []
        for n in block.forward:
            node = graph.nodes[n]
            if n not in own:
                tasks.append(mincut.CutNode((), (), 0.0))
                continue
            saved = n in routing or (self._is_statistic(node) and n not in tied)
            once = node.effectful or node.paired or saved
            cost = math.inf if once else self.settings.costs.repeat(graph, node)
            tasks.append(
                mincut.CutNode(derived.sources(n), node.outs, cost, [own[m] for m in brings[n]])
            )
        return tasks

    def _choices(self) -> list[mincut.MinimumCut]:
        graph, block, tasks = self.graph, self.block, self._tasks()
        made = (v for task in tasks for v in task.outs if v not in block.outputs)
        sizes = {v: graph.sizes[v] for v in (*(self.carried or ()), *made)}
        own = (n for n in block.backward if n not in self.derived.nodes)
        found = mincut.choices(tasks, sizes, {v for n in own for v in self.derived.sources(n)})
        if not self.settings.thorough:
            flops = [sum(graph.nodes[block.forward[i]].flops for i in c.recomputed) for c in found]
            return [found[flops.count(0) - 1]]
        # Each choice costs a search for regions, so near twins are left out.
        ends = sum(graph.sizes[v] for v in block.outputs)
        distinct = found[:1]
        for choice in found[1:]:
            if choice.size + ends < tuning.DISTINCT_CHOICE * (distinct[-1].size + ends):
                distinct.append(choice)
        return distinct

    def _is_statistic(self, node: Node) -> bool:
        """Such a result is nearly free to keep, and computing it again would prevent slicing."""
        sizes = self.graph.sizes
        return (
            node.op in ops.REDUCTIONS
            and tuning.STATISTIC * sizes[node.outs[0]] <= sizes[node.ins[0]]
        )

    def _fused(self, cotangent_known: bool) -> Iterator[Strategy]:
        """Strategies that slice both halves together, so that the gradient needs no second pass."""
        graph, block = self.graph, self.block
        nodes = tuple(dict.fromkeys((*block.forward, *block.backward)))
        if any(graph.nodes[n].paired for n in nodes):
            return
        chunker = self._chunker(nodes, [*block.after, *block.results])
        own = set(block.forward) - self.derived.nodes
        if chunker.largest and own:
            for count in tuning.FUSED_LEVELS:
                steps = chunker.steps(chunker.largest / count)
                ahead = (i for i, step in enumerate(steps) if own.intersection(nodes_of([step])))
                end = 1 + max(ahead, default=-1)
                if cotangent_known or can_run_early(graph, nodes_of(steps[:end])):
                    yield Strategy(steps[:end], steps[end:], steps[:end])

    def _body(self, node: int, body: Body) -> "BlockSolver":
        loop = self.graph.loop(node)
        derived = Derived(self.graph, body)
        (block,) = cut(self.graph, body, derived, whole=True)
        carries = loop.forward.carries
        # XLA inlines a `shard_map`, so its halves need barriers as any block's do.
        entering = None if loop.kind == SHARD_MAP else [c.enter for c in carries]
        leaving = [c.leave for c in carries]
        return BlockSolver(
            self.graph, block, derived, self.settings, entering, leaving, self.chained
        )

    def _with_loops(self, strategy: Strategy, *, most: float = math.inf) -> list[Strategy]:
        """`strategy` with each segmentation of its loops. Several loops change together."""
        graph, listed = self.graph, dict.fromkeys((*self.block.forward, *self.block.backward))
        loops = [n for n in listed if graph.nodes[n].op == LOOP_FORWARD]
        for n in loops:
            if n not in self._known_segmentations:
                self._known_segmentations[n] = self._segmentations(n)
        strategies = []
        for each in in_step([self._known_segmentations[n] for n in loops], most):
            chosen = {graph.nodes[n].outs[-1]: own for n, own in zip(loops, each, strict=True)}

            def swept(step: Step, chosen: dict[int, tuple[Segment, ...]] = chosen) -> Step:
                if not isinstance(step, int) or not (loop := graph.nodes[step].loop):
                    return step
                scan_pass = ScanPass(step, chosen[loop.residuals])
                return step if scan_pass == opened(graph, step) else scan_pass

            strategies.append(Strategy(*(tuple(map(swept, steps)) for steps in strategy)))
        return strategies

    def _segmentations(self, n: int) -> list[tuple[Segment, ...]]:
        """The useful segmentations of a loop, from the most memory to the least."""
        loop = self.graph.loop(n)
        each = [
            useful(self.graph, n, list(dict.fromkeys(self._segments(n, body))), self.settings.costs)
            for body in loop.bodies
        ]
        return [sum(segments, ()) for segments in in_step(each)]

    def _segments(self, n: int, body: Body) -> Iterator[tuple[Segment, ...]]:
        """The ways to run one body of a loop."""
        graph, node, solver = self.graph, self.graph.nodes[n], self._body(n, body)
        assert node.loop is not None
        length, thorough = node.loop.length, self.settings.thorough
        if not node.paired:
            yield (Segment(length, body.forward),)
            if thorough:
                for count in tuning.SLICE_LEVELS:
                    yield (Segment(length, solver.run(count=count)),)
            return
        size = sum(1 for _ in graph.descend(body.nodes))
        depth = {"nests": solver._has_pairs, "nested": self.carried is not None}
        for count, level in solver._body_levels(body, chain_only=node.loop.kind != SCAN):
            plain = None
            if thorough and not node.effectful:
                plain = solver.run(count=count), solver.run(solver.leaving, count)
            if node.loop.kind == SCAN:
                yield from segmentations(length, level, plain, size, **depth)
                continue
            yield from ((Segment(1, each.forward, each.backward),) for each in level)
            if plain:
                for each in level:
                    again = (*barrier(graph, each.last), *each.last, *each.backward)
                    yield (Segment(1, plain[0] if plain else (), again),)

    @property
    def _has_pairs(self) -> bool:
        return any(self.graph.nodes[n].paired for n in self.block.forward)

    def _body_levels(self, body: Body, *, chain_only: bool) -> Iterator[tuple[int, list[Strategy]]]:
        """As `levels`, each with its slices. A body that is a model by itself is also a chain."""
        if self.chained and self.settings.thorough:
            blocks = len(cut(self.graph, body, self.derived))
            if blocks >= tuning.CHAINED_BLOCKS or (blocks > 1 and self._has_pairs):
                front = spaced(self.chained(self.graph, body, self.settings), tuning.MOST_CHAINED)
                halves = (candidate.build() for candidate in front)
                yield (
                    tuning.TRIAL_SLICES,
                    [Strategy(there, back, there) for there, back in halves],
                )
                if chain_only and blocks > 2 * tuning.CHAINED_BLOCKS:
                    return
        for count, level in zip((1, *tuning.SLICE_LEVELS), self.levels(), strict=False):
            most = tuning.MOST_INNER_SEGMENTATIONS
            variants = (each for one in level for each in self._with_loops(one, most=most))
            yield count, list(dict.fromkeys(variants))

    def _price(self, strategy: Strategy) -> StageOption:
        graph, block, costs = self.graph, self.block, self.settings.costs
        made, wanted = writes(graph, strategy.forward), reads(graph, strategy.backward, block.after)
        forward = usage(graph, strategy.forward, costs, keep=[*wanted, *self._outputs])
        residuals = [b for b in forward.buffers if b.dies == len(strategy.forward)]
        held = [*(v for v in wanted if v in made), *block.before]
        results = [*block.after, *block.results]
        backward = usage(graph, strategy.backward, costs, held=held, keep=results)
        # A loop's residuals are one value with no size of its own.
        stacks = sum(b.size for b in residuals if not graph.sizes[b.value])
        last = usage(graph, strategy.last, costs, keep=wanted)
        waiting, moving, exposed = forward.timeline[-1], 0, 0.0
        if costs.offloaded:
            # A neighbour's residuals are on their way while this block runs.
            waiting, moving = stacks, waiting - stacks
            exposed = costs.exposed(moving, forward.cost) + costs.exposed(moving, backward.cost)
        return StageOption(
            waiting,
            forward.peak + moving,
            backward.peak + stacks + moving,
            forward.cost + backward.cost + exposed,
            last.cost + backward.cost + exposed,
        )
