"""A flow as a JAX function, with whole values moved to the host and back.

XLA starts a transfer as soon as its operand exists, and finishes it as late as it likes. So each
fetch is tied by a barrier to work shortly before its use, and each store to work shortly after.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._step.emit.iterations import Streaming, fetch, offload, tie
from jaxckpt._step.emit.loops import run_loops, run_unit
from jaxckpt._step.flow.ir import RowScan, Unit, UpdatePass, is_barrier, operands
from jaxckpt._step.flow.pipeline import is_light
from jaxckpt._step.flow.transfers import Transfers

# A transfer waits for what is still live of this many of the latest results.
_RECENT = 8


def run_flow(transfers: Transfers, hinted: bool, *inputs: Any) -> list[Any]:
    """A flow's outputs. Those that wait on the host are left there, as such inputs arrive."""
    flow, last = transfers.flow, transfers.uses.last
    speeds = transfers.uses.speeds if transfers.ahead else None
    card: Env = dict(flow.graph.literals)
    host: Env = {}
    for v, x in zip(flow.inputs, inputs, strict=True):
        (host if v in transfers.hosted else card)[v] = x
    # The flow may be lowered for any platform.
    veiled = transfers.hosted and quirks_of("gpu").miscompiles_host_slices
    veil = lax.optimization_barrier(np.int32(0)) if veiled else None
    recent: list[int] = []
    for positions in _runs(transfers, hinted):
        i, units = positions[-1], [flow.units[i] for i in positions]
        if is_barrier(units[0]):
            live = [v for v in units[0].ins if last.get(v, -1) > i and (v in card or v in host)]
            tie([(card if v in card else host, v) for v in live])
            card.update((v, fetch(host[v])) for v in transfers.fetches[i])
            continue
        for position, unit in zip(positions, units, strict=True):
            _start_transfers(transfers, position, unit, (card, host), recent)
        streams = {v for position in positions for v in transfers.streams[position]}
        sides = ((v, host if v in streams else card) for unit in units for v in unit.ins)
        env = {v: side[v] for v, side in sides if v in side}
        how = Streaming(streams, speeds, hinted, veil)
        if len(units) > 1:
            run_loops(flow, [unit for unit in units if isinstance(unit, RowScan)], env, how)
        else:
            run_unit(flow, units[0], env, how)
        outs = [v for unit in units for v in unit.outs]
        for v in outs:
            (host if v in streams else card)[v] = env[v]
        host.update((v, offload(card[v])) for v in transfers.stores[i])
        for v in transfers.drops[i]:
            del card[v]
        if transfers.anchors[i]:
            recent = [v for v in (*recent[-_RECENT:], *outs) if last.get(v, -1) > i]
    return [host[v] if v in host else card[v] for v in flow.outputs]


def _runs(transfers: Transfers, hinted: bool) -> list[list[int]]:
    """The positions of the units. Light loops that can be one pipeline are together."""
    flow, runs = transfers.flow, list[list[int]]()

    def is_link_bound(i: int) -> bool:
        loop, streams = flow.units[i], transfers.streams[i]
        return isinstance(loop, RowScan) and is_light(flow, loop, streams, transfers.uses.speeds)

    def follows(i: int) -> bool:
        """Whether nothing travels whole before a loop, and it needs nothing of those before it."""
        between = (*transfers.stores[i - 1], *transfers.drops[i - 1], *transfers.fetches[i])
        made = {v for j in runs[-1] for v in flow.units[j].outs}
        shared = {v for j in runs[-1] for v in flow.units[j].ins if flow.is_large(v)}
        needs = {*flow.units[i].ins, *transfers.deadlines[i]}
        return not between and needs.isdisjoint(made | shared)

    for i in range(len(flow.units)):
        if hinted and i and is_link_bound(i) and is_link_bound(i - 1) and follows(i):
            runs[-1].append(i)
        else:
            runs.append([i])
    return runs


def _start_transfers(
    transfers: Transfers, i: int, unit: Unit, sides: tuple[Env, Env], recent: Sequence[int]
) -> None:
    """Fetches what is due, once the work so far and the stores that are due have finished."""
    flow, uses, (card, host) = transfers.flow, transfers.uses, sides
    needed = (*transfers.fetches[i], *sorted(transfers.streams[i]))
    starting = [(host, v) for v in needed if v in host]
    # XLA overwrites an argument in place only if all that read it come first.
    overwritten = list(unit.reuses.values()) if isinstance(unit, UpdatePass) else []
    overwritten += unit.bases if isinstance(unit, RowScan) else ()
    starting += [
        (card, v) for v in overwritten if v in card and v not in uses.born and flow.is_large(v)
    ]
    due = [(host if v in transfers.hosted else card, v) for v in transfers.deadlines[i]]
    due = [(side, v) for side, v in due if uses.last.get(v, -1) >= i]
    if starting or due:
        computed = [v for v in operands(unit) if v in card and v in uses.born]
        computed = [v for v in computed if v not in uses.spread]
        anchors = [max(computed, key=flow.size)] if computed and transfers.anchors[i] else []
        waited = (v for v in (*anchors, *recent) if uses.last[v] >= i and flow.values[v].itemsize)
        tie([*starting, *due, *((card if v in card else host, v) for v in waited)])
    card.update((v, fetch(host[v])) for v in transfers.fetches[i])
