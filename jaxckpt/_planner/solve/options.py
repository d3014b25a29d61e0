"""The strategies for one block: what it saves, how finely it is sliced, and how its loops run."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner.costs.estimate import TRAFFIC_WEIGHT, Usage, pass_work, residual_size, usage
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node
from jaxckpt._planner.ir.linearity import can_run_early
from jaxckpt._planner.ir.schedule import (
    ScanPass,
    Segment,
    Step,
    Steps,
    nodes_of,
    reads,
    writes,
)
from jaxckpt._planner.solve import mincut
from jaxckpt._planner.solve.barriers import with_barriers
from jaxckpt._planner.solve.blocks import Block, Derived, cut
from jaxckpt._planner.solve.chain import Option, undominated
from jaxckpt._planner.solve.chunking import Chunker, Settings
from jaxckpt._planner.solve.segments import Strategy, segmentations

# Slices per region, at each level of chunking.
_LEVELS = (4, 16, 64)


class Menu(NamedTuple):
    """A block's options with their steps, and its forward pass with no residuals."""

    options: list[Option]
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
    """

    graph: Graph
    block: Block
    derived: Derived
    settings: Settings
    carried: Sequence[int] | None = None
    leaving: Sequence[int] = ()
    _chunkers: dict[tuple[int, ...], Chunker] = dataclasses.field(default_factory=dict)
    _known_segmentations: dict[int, list[tuple[Segment, ...]]] = dataclasses.field(
        default_factory=dict
    )

    def menu(self, *, tail: bool, cotangent_known: bool) -> Menu:
        """All the options worth having.

        Args:
            tail: Whether the block's backward nodes come straight after its forward ones.
            cotangent_known: Whether the loss's cotangent is known during the forward pass.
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
        best = undominated(options)
        run = self.run()
        run_usage = usage(self.graph, run, keep=self._outputs)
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
            given = {*graph.inputs, *graph.literals}
            ends = [v for v in reads(graph, self.block.forward) if v not in given]
        return 2 * max((graph.sizes[v] for v in (*self.block.outputs, *ends)), default=0)

    def _chunker(self, nodes: Sequence[int], keep: Sequence[int]) -> Chunker:
        nodes = self.graph.needed(nodes, keep)
        key = *nodes, -1, *sorted(writes(self.graph, nodes).intersection(keep))
        if key not in self._chunkers:
            self._chunkers[key] = Chunker(self.graph, nodes, keep, self._least, self.settings)
        return self._chunkers[key]

    def run(self, wanted: Sequence[int] | None = None) -> Steps:
        """The forward pass that saves nothing, in little memory; only up to `wanted`, if given."""
        chunker = self._chunker(self.block.forward, self._outputs if wanted is None else wanted)
        return tuple(map(self._without_residuals, chunker.steps(chunker.largest / _LEVELS[-2])))

    def _without_residuals(self, step: Step) -> Step:
        if isinstance(step, int) and (loop := self.graph.nodes[step].loop):
            return ScanPass(step, (Segment(loop.length, self._body(step).run()),))
        return step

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
            with_barriers, graph, repeated=self.derived.forward, first=self.carried is None
        )
        limits = [math.inf, *(largest / count for count in _LEVELS if largest)]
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

    def _choices(self) -> list[mincut.Choice]:
        graph, block = self.graph, self.block
        tasks, sizes = [], {v: graph.sizes[v] for v in self.carried or ()}
        for n in block.forward:
            node = graph.nodes[n]
            if n in self.derived.nodes:
                tasks.append(mincut.Task((), (), 0.0))
                continue
            # A fused node costs little more than reading what it would otherwise have stored.
            moved = sum(graph.sizes[v] for v in node.outs) * (1 if node.op in ops.FUSIBLE else 8)
            once = node.effectful or node.loop or self._is_statistic(node)
            cost = math.inf if once else node.flops + TRAFFIC_WEIGHT * moved
            tasks.append(mincut.Task(self.derived.sources(n), node.outs, cost))
            sizes.update((v, graph.sizes[v]) for v in node.outs if v not in block.outputs)
        own = (n for n in block.backward if n not in self.derived.nodes)
        found = mincut.choices(tasks, sizes, {v for n in own for v in self.derived.sources(n)})
        if not self.settings.thorough:
            flops = [sum(graph.nodes[block.forward[i]].flops for i in c.recomputed) for c in found]
            return [found[flops.count(0) - 1]]
        # Each choice costs a search for regions, so near twins are left out.
        ends = sum(graph.sizes[v] for v in block.outputs)
        distinct = found[:1]
        for choice in found[1:]:
            if choice.size + ends < 0.97 * (distinct[-1].size + ends):
                distinct.append(choice)
        return distinct

    def _is_statistic(self, node: Node) -> bool:
        """Such a result is nearly free to keep, and computing it again would prevent slicing."""
        sizes = self.graph.sizes
        return node.op in ops.REDUCTIONS and 32 * sizes[node.outs[0]] <= sizes[node.ins[0]]

    def _fused(self, cotangent_known: bool) -> Iterator[Strategy]:
        """Strategies that slice both halves together, so that the gradient needs no second pass."""
        graph, block = self.graph, self.block
        nodes = tuple(dict.fromkeys((*block.forward, *block.backward)))
        if any(graph.nodes[n].loop for n in nodes):
            return
        chunker = self._chunker(nodes, [*block.after, *block.results])
        own = set(block.forward) - self.derived.nodes
        for count in _LEVELS if chunker.largest and own else ():
            steps = chunker.steps(chunker.largest / count)
            end = 1 + max(i for i, step in enumerate(steps) if own.intersection(nodes_of([step])))
            if cotangent_known or can_run_early(graph, nodes_of(steps[:end])):
                yield Strategy(steps[:end], steps[end:], steps[:end])

    def _body(self, node: int) -> "BlockSolver":
        loop = self.graph.nodes[node].loop
        assert loop is not None
        derived = Derived(self.graph, loop.body)
        (block,) = cut(self.graph, loop.body, derived, whole=True)
        carries = loop.forward.carries
        entering, leaving = [c.enter for c in carries], [c.leave for c in carries]
        return BlockSolver(self.graph, block, derived, self.settings, entering, leaving)

    def _with_loops(self, strategy: Strategy, *, most: float = math.inf) -> list[Strategy]:
        """`strategy` with each segmentation of its loops. Several loops change together."""
        nodes = self.graph.nodes
        loops = [n for n in self.block.forward if nodes[n].op == LOOP_FORWARD]
        if not loops:
            return [strategy]
        for n in loops:
            if n not in self._known_segmentations:
                self._known_segmentations[n] = self._segmentations(n)
        lists = [self._known_segmentations[n] for n in loops]
        count = int(min(most, max(map(len, lists))))
        strategies = []
        for i in range(count):
            chosen = {
                nodes[n].outs[-1]: each[i * (len(each) - 1) // max(1, count - 1)]
                for n, each in zip(loops, lists, strict=True)
            }

            def swept(step: Step, chosen: dict[int, tuple[Segment, ...]] = chosen) -> Step:
                loop = nodes[step].loop if isinstance(step, int) else None
                return (
                    ScanPass(step, chosen[loop.residuals])
                    if loop and isinstance(step, int)
                    else step
                )

            strategies.append(Strategy(*(tuple(map(swept, steps)) for steps in strategy)))
        return strategies

    def _segmentations(self, node: int) -> list[tuple[Segment, ...]]:
        """The useful segmentations of a loop, from the most memory to the least."""
        graph, loop, solver = self.graph, self.graph.nodes[node].loop, self._body(node)
        assert loop is not None
        size = sum(1 for _ in graph.descend((*loop.body.forward, *loop.body.backward)))
        plain, found = None, []
        if self.settings.thorough and not graph.nodes[node].effectful:
            plain = solver.run(), solver.run(solver.leaving)
        for level in solver.levels():
            strategies = [
                variant for strategy in level for variant in solver._with_loops(strategy, most=6)
            ]
            found += segmentations(loop.length, list(dict.fromkeys(strategies)), plain, size)
        options = []
        for segments in found:
            there, back = (pass_work(graph, node, segments, ahead) for ahead in (True, False))
            residuals = residual_size(graph, node, segments)
            cost = there.cost + back.cost
            options.append(
                Option(residuals, residuals + there.scratch, residuals + back.scratch, cost, cost)
            )
        best = sorted(undominated(options, slack=0.02), key=lambda i: -options[i].backward)
        return [found[i] for i in best]

    def _price(self, strategy: Strategy) -> Option:
        graph, block = self.graph, self.block
        made, wanted = writes(graph, strategy.forward), reads(graph, strategy.backward, block.after)
        forward = usage(graph, strategy.forward, keep=[*wanted, *self._outputs])
        residuals = [b for b in forward.buffers if b.dies == len(strategy.forward)]
        held = [*(v for v in wanted if v in made), *block.before]
        backward = usage(graph, strategy.backward, held=held, keep=[*block.after, *block.results])
        stacks = sum(b.size for b in residuals if not graph.sizes[b.value])
        last = usage(graph, strategy.last, keep=wanted)
        return Option(
            forward.timeline[-1],
            forward.peak,
            backward.peak + stacks,
            forward.cost + backward.cost,
            last.cost + backward.cost,
        )
