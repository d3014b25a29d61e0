"""Running a schedule on JAX values, which under a trace writes the planned program."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import source_info_util

from jaxckpt._base.convolutions import convolve
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.scans import run_scan_pass
from jaxckpt._planner.emit.slices import run_chunk
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Barrier, Chunk, ScanPass, Step, ends


def run(
    graph: Graph,
    steps: Sequence[Step],
    env: Env,
    keep: Iterable[int],
    *,
    partial_sums: Sequence[tuple[int, int]] = (),
    done: Iterable[int] = (),
    looped: bool = False,
) -> None:
    """Runs `steps`, adding their values to `env`.

    Args:
        graph: What the steps refer to.
        steps: The steps.
        env: The values so far. The running total of a sum `v` is under the key `~v`.
        keep: The values that are read afterwards.
        partial_sums: Values, each with the sum that it is added to as soon as it exists.
        done: Values that the first barrier waits for.
        looped: Whether the steps are the body of a loop.
    """
    unadded: dict[int, list[int]] = {}
    for term, total in partial_sums:
        unadded.setdefault(term, []).append(~total)
    made, live = list(done), _live_at_barriers(graph, steps, keep)
    for i, step in enumerate(steps):
        if isinstance(step, Barrier):
            arrays = (v for v in made if v < 0 or (v in live[i] and graph.values[v].itemsize))
            waiting = [v for v in dict.fromkeys(arrays) if v not in step.values]
            hidden, after = buffers.hide([env[v] for v in step.values], [env[v] for v in waiting])
            env.update(zip((*step.values, *waiting), (*hidden, *after), strict=True))
            made = []
            continue
        outs = ends(graph, step)[1]
        # Waiting for a broadcast would store it.
        spread = isinstance(step, int) and graph.nodes[step].op in ("broadcast_in_dim", "iota")
        made += [*(() if spread else outs), *(total for v in outs for total in unadded.get(v, ()))]
        if isinstance(step, Chunk | ScanPass):
            # A loop can add to a running total in place, and so never holds the term.
            term_of = {unadded[v][0]: v for v in outs if v in unadded and v in graph.partial_sums}
            start = {v: env[total] for total, v in term_of.items()}
            loop = run_chunk if isinstance(step, Chunk) else run_scan_pass
            body = functools.partial(run, looped=True)
            for v, x in loop(graph, step, env, start, body).items():  # type: ignore[arg-type]
                env[unadded.pop(v)[0]] = x
        else:
            _bind(graph.nodes[step], env, looped)
        for v in outs:
            for total in unadded.pop(v, ()):
                env[total] += env[v].astype(env[total].dtype)


def _live_at_barriers(
    graph: Graph, steps: Sequence[Step], keep: Iterable[int]
) -> dict[int, set[int]]:
    found, live = {}, set(keep)
    if any(isinstance(step, Barrier) for step in steps):
        for i in reversed(range(len(steps))):
            ins, outs = ends(graph, steps[i])
            if isinstance(steps[i], Barrier):
                found[i] = set(live)
            live.difference_update(outs)
            live.update(ins)
    return found


def _bind(node: Node, env: Env, looped: bool) -> None:
    """Applies a node's primitive, under the source line and name scopes that it had."""
    eqn, (info, outer) = node.eqn, node.origin
    scope = info.name_stack
    while outer:
        scope, outer = outer[0].name_stack + scope, outer[1]
    scope = source_info_util.current_name_stack() + scope
    bind: Any = functools.partial(eqn.primitive.bind, **eqn.primitive.get_bind_params(node.params))
    if node.op == "select_and_scatter_add":
        # XLA expands a max-pool's gradient with index arrays, which it would hold all step long.
        bind = functools.partial(buffers.isolated, bind)
    if node.op == "conv_general_dilated" and looped:
        bind = functools.partial(convolve, params=node.params)
    with source_info_util.user_context(info.traceback, name_stack=scope), eqn.ctx.manager:
        outs = bind(*(env[v] for v in node.ins))
    env.update(zip(node.outs, outs if eqn.primitive.multiple_results else [outs], strict=True))
