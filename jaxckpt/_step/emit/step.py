"""A flow as a JAX function, with whole values moved to the host and back.

XLA starts a transfer as soon as its operand exists, and finishes it as late as it likes. So each
fetch is tied by a barrier to work shortly before its use, and each store to work shortly after.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxckpt._planner.emit.buffers import Env
from jaxckpt._step.emit.loops import Streaming, fetch, park, run_unit
from jaxckpt._step.flow.ir import Loop, Pass, Unit, is_barrier, operands
from jaxckpt._step.flow.transfers import Transfers

# A transfer waits for what is still live of this many of the latest results.
_RECENT = 8


def run_flow(transfers: Transfers, hinted: bool, *inputs: Any) -> list[Any]:
    """A flow's outputs. Those that wait on the host are left there, as such inputs arrive."""
    flow, last = transfers.flow, transfers.uses.last
    speeds = transfers.uses.speeds if transfers.ahead else None
    card: Env = dict(flow.constants)
    host: Env = {}
    for v, x in zip(flow.inputs, inputs, strict=True):
        (host if v in transfers.hosted else card)[v] = x
    recent: list[int] = []
    for i, unit in enumerate(flow.units):
        if is_barrier(unit):
            live = [v for v in unit.ins if last.get(v, -1) > i and (v in card or v in host)]
            _tie([(card if v in card else host, v) for v in live])
            card.update((v, fetch(host[v])) for v in transfers.fetches[i])
            continue
        _start_transfers(transfers, i, unit, (card, host), recent)
        streams = transfers.streams[i]
        sides = ((v, host if v in streams else card) for v in unit.ins)
        env = {v: side[v] for v, side in sides if v in side}
        run_unit(flow, unit, env, Streaming(streams, speeds, hinted))
        for v in unit.outs:
            (host if v in streams else card)[v] = env[v]
        host.update((v, park(card[v])) for v in transfers.stores[i])
        for v in transfers.drops[i]:
            del card[v]
        if transfers.anchors[i]:
            recent = [v for v in (*recent[-_RECENT:], *unit.outs) if last.get(v, -1) > i]
    return [host[v] if v in host else card[v] for v in flow.outputs]


def _start_transfers(
    transfers: Transfers, i: int, unit: Unit, sides: tuple[Env, Env], recent: Sequence[int]
) -> None:
    """Fetches what is due, once the work so far and the stores that are due have finished."""
    flow, uses, (card, host) = transfers.flow, transfers.uses, sides
    needed = (*transfers.fetches[i], *sorted(transfers.streams[i]))
    starting = [(host, v) for v in needed if v in host]
    # XLA overwrites an argument in place only if all that read it come first.
    overwritten = list(unit.reuses.values()) if isinstance(unit, Pass) else []
    overwritten += unit.bases if isinstance(unit, Loop) else ()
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
        _tie([*starting, *due, *((card if v in card else host, v) for v in waited)])
    card.update((v, fetch(host[v])) for v in transfers.fetches[i])


def _tie(places: Sequence[tuple[Env, int]]) -> None:
    """Passes some values through one barrier."""
    places = list({(id(side), v): (side, v) for side, v in places}.values())
    tied = lax.optimization_barrier([side[v] for side, v in places])
    for (side, v), x in zip(places, tied, strict=True):
        side[v] = x
