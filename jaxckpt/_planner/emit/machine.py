"""Running a schedule on JAX values, which under a trace writes the planned program."""

import dataclasses
from collections.abc import Iterable, Sequence

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.control import as_written, is_as_written, run_control
from jaxckpt._planner.emit.nodes import bind
from jaxckpt._planner.emit.replicas import run_replicated
from jaxckpt._planner.emit.scans import run_scan_pass
from jaxckpt._planner.ir.graph import SCAN, SHARD_MAP, Graph, Node
from jaxckpt._planner.ir.schedule import Barrier, Chunk, ScanPass, Step, ends, opened
from jaxckpt._planner.ir.slicing import fitted


@dataclasses.dataclass(frozen=True)
class Machine:
    """Runs steps for a target with these `quirks`. It is `looped` inside the body of a loop."""

    quirks: Quirks
    looped: bool = False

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
            if isinstance(step, int) and not is_as_written(graph, graph.nodes[step]):
                step = opened(graph, step)
            match step:
                case int() if loop := graph.nodes[step].loop:
                    bind(graph, as_written(graph.nodes[step]), env, self.quirks, looped=self.looped)
                    env[loop.residuals] = None
                case int():
                    bind(graph, graph.nodes[step], env, self.quirks, looped=self.looped)
                    if _is_spread(graph, graph.nodes[step]):
                        outs = [v for v in outs if v in unadded]  # Waiting would store it.
                case Chunk():
                    chunk = fitted(graph, step)
                    added = run_replicated(graph, chunk, env, _one_each(start, unadded), inside)
                case ScanPass() if (loop := graph.nodes[step.node].loop) and loop.kind != SCAN:
                    run_control(graph, step, env, self if loop.kind == SHARD_MAP else inside)
                case ScanPass():
                    added = run_scan_pass(graph, step, env, _one_each(start, unadded), inside)
                case Barrier():
                    arrays = (v for v in made if v < 0 or (v in live[i] and graph.sizes[v]))
                    self._hide(step.values, arrays, env)
                    made = []
            made += outs
            env.update((unadded.pop(v)[0], total) for v, total in added.items())
            for v in outs:
                for total in unadded.pop(v, ()):
                    env[total] += env[v].astype(env[total].dtype)

    def _hide(self, values: Sequence[int], made: Iterable[int], env: Env) -> None:
        waiting = [v for v in dict.fromkeys(made) if v not in values]
        sides = buffers.hide([env[v] for v in values], [env[v] for v in waiting], self.quirks)
        env.update(zip((*values, *waiting), (*sides[0], *sides[1]), strict=True))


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
