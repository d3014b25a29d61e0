"""Running a schedule on JAX values, which under a trace writes the planned program."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Cutter, Env
from jaxckpt._planner.emit.control import as_written, is_as_written, run_control
from jaxckpt._planner.emit.masks import Masks
from jaxckpt._planner.emit.nodes import bind
from jaxckpt._planner.emit.replicas import run_replicated
from jaxckpt._planner.emit.rows import run_rows
from jaxckpt._planner.emit.scans import run_scan_pass
from jaxckpt._planner.ir.graph import SCAN, SHARD_MAP, Graph, Node
from jaxckpt._planner.ir.schedule import Barrier, Chunk, ScanPass, Step, ends, opened
from jaxckpt._planner.ir.slicing import fitted
from jaxckpt._planner.masks.rows import RowLoop


@dataclasses.dataclass(frozen=True)
class Machine:
    """Runs steps for a target with these `quirks`.

    Attributes:
        looped: Whether it is inside the body of a loop.
        masks: Those of the batch, if dead rows are skipped.
        share: The largest share of its rows that a trip may take.
    """

    quirks: Quirks
    looped: bool = False
    masks: Masks | None = None
    share: float = 1.0

    def inside(self, cutter: Cutter) -> "Machine":
        """The machine for one slice."""
        return dataclasses.replace(self, masks=self.masks and self.masks.inside(cutter))

    def on_one_device(self, masks: Mapping[Any, Any]) -> "Machine":
        """The machine inside a `shard_map`, given that device's part of `Masks.read_by`."""
        return dataclasses.replace(self, masks=self.masks and Masks(self.masks.skipping, masks))

    def for_chunk(self, graph: Graph, chunk: Chunk) -> tuple[Chunk, "Machine"]:
        """A chunk and its machine. Trips take the place of slices that they save as much as."""
        if self.masks and self.masks.skipping.replaces(graph, chunk, apart=_is_on_one_device()):
            share = self.share * chunk.size / chunk.units
            whole = dataclasses.replace(chunk, size=chunk.units)
            return whole, dataclasses.replace(self, share=share)
        return chunk, self

    def run(
        self,
        graph: Graph,
        steps: Sequence[Step],
        env: Env,
        keep: Iterable[int],
        *,
        partial_sums: Sequence[tuple[int, int]] = (),
        done: Iterable[int] = (),
    ) -> None:
        """Runs `steps`, adding their values to `env`.

        Args:
            graph: What the steps refer to.
            steps: The steps.
            env: The values so far. The running total of a sum `v` is under the key `~v`.
            keep: The values that are read afterwards.
            partial_sums: Values, each with the sum that it is added to as soon as it exists.
            done: Values that the first barrier waits for.
        """
        keep = list(keep)
        if self.masks:
            kept = (*keep, *(part for part, _ in partial_sums))
            steps = self.masks.skipping.steps(graph, steps, kept, apart=_is_on_one_device())
        unadded: dict[int, list[int]] = {}
        for part, total in partial_sums:
            unadded.setdefault(part, []).append(~total)
        made, live = list(done), _live_at_barriers(graph, steps, keep)
        inside = dataclasses.replace(self, looped=True)
        for i, step in enumerate(steps):
            outs = ends(graph, step)[1]
            made += (total for v in outs for total in unadded.get(v, ()))
            # A loop can add to a running total in place, and so never holds the part.
            start = {
                v: env[unadded[v][0]] for v in outs if v in unadded and v in graph.partial_sums
            }
            added: Env = {}
            if isinstance(step, int) and (
                self.masks or not is_as_written(graph, graph.nodes[step])
            ):
                step = opened(graph, step)
            match step:
                case int() if loop := graph.nodes[step].loop:
                    self._bind(graph, step, as_written(graph.nodes[step]), env)
                    env[loop.residuals] = None
                case int():
                    self._bind(graph, step, graph.nodes[step], env)
                    if _is_spread(graph, graph.nodes[step]):
                        outs = [v for v in outs if v in unadded]  # Waiting would store it.
                case Chunk():
                    chunk = fitted(graph, step)
                    added = run_replicated(graph, chunk, env, _one_each(start, unadded), inside)
                case RowLoop() if self.masks:
                    first = _one_each(start, unadded)
                    added = run_rows(graph, step, env, first, self.masks, self.quirks, self.share)
                case ScanPass() if (loop := graph.nodes[step.node].loop) and loop.kind != SCAN:
                    run_control(graph, step, env, self if loop.kind == SHARD_MAP else inside)
                case ScanPass():
                    added = run_scan_pass(graph, step, env, _one_each(start, unadded), inside)
                case Barrier():
                    arrays = (v for v in made if v < 0 or (v in live[i] and graph.sizes[v]))
                    # What only a loop over rows makes and reads never exists out here.
                    self._hide([v for v in step.values if v in env], arrays, env)
                    made = []
            made += outs
            env.update((unadded.pop(v)[0], total) for v, total in added.items())
            for v in outs:
                for total in unadded.pop(v, ()):
                    env[total] += env[v].astype(env[total].dtype)

    def _bind(self, graph: Graph, n: int, node: Node, env: Env) -> None:
        operands = [env[v] for v in node.ins]
        if self.masks:
            operands = self.masks.guarded(n, node.ins, operands, 0)
        # A part of a half-precision sum is converted by the operands' places.
        if self.masks and graph.wide.isdisjoint(node.ends):
            node, operands = self.masks.with_live_queries(n, node, operands)
        outs = bind(graph, node, operands, self.quirks, looped=self.looped)
        if self.masks:
            outs = self.masks.guarded(n, node.outs, outs, len(node.ins))
        env.update(zip(node.outs, outs, strict=True))

    def _hide(self, values: Sequence[int], made: Iterable[int], env: Env) -> None:
        waiting = [v for v in dict.fromkeys(made) if v not in values]
        sides = buffers.hide([env[v] for v in values], [env[v] for v in waiting], self.quirks)
        env.update(zip((*values, *waiting), (*sides[0], *sides[1]), strict=True))


def _is_on_one_device() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _is_spread(graph: Graph, node: Node) -> bool:
    """Whether a node only makes a value larger, which XLA does on the fly for each reader."""
    if node.op == "convert_element_type":
        return graph.sizes[node.outs[0]] > graph.sizes[node.ins[0]]
    return node.op in ("broadcast_in_dim", "iota")


def _one_each(start: Env, totals: dict[int, list[int]]) -> Env:
    """`start`, with one part for each total: two that began from it would count it twice."""
    return {v: start[v] for v in {totals[v][0]: v for v in start}.values()}


def _live_at_barriers(
    graph: Graph, steps: Sequence[Step], keep: Iterable[int]
) -> dict[int, set[int]]:
    barriers = {i for i, step in enumerate(steps) if isinstance(step, Barrier)}
    found, live = {}, set(keep)
    for i in reversed(range(min(barriers, default=len(steps)), len(steps))):
        ins, outs = ends(graph, steps[i])
        if i in barriers:
            found[i] = set(live)
        live.difference_update(outs)
        live.update(ins)
    return found
