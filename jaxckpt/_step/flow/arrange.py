"""Putting the work around a step's gradients in the order that needs least memory.

    for batch in batches:                   The body of this loop is arranged as a step of its own,
        total += grad(w, batch)             whose carry `total` is donated. So each layer's gradient
    w -= orthogonalized(total)              is added to it as soon as it exists.

The last line can't move into any loop. But whole, it would store matrices for every layer at once,
so it gets a loop of its own.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops import SUM
from jaxckpt._step.flow.control import CONTROL
from jaxckpt._step.flow.grafts import own_loops
from jaxckpt._step.flow.indices import mark_fresh
from jaxckpt._step.flow.ir import Flow, RowScan, Unit, UpdatePass, is_heavy
from jaxckpt._step.flow.order import drop_unread, order
from jaxckpt._step.flow.updates import find_passes, holds_gradient

# A table's gradient is made in slices if the rows that were used are under this share of it. Each
# slice looks through all those rows, so with more of them there would be too few slices to gain.
_FEW_ROWS = 1 / 8


class Arrangement(NamedTuple):
    """What arranging a flow has done.

    Attributes:
        early: The passes that run before the last gradient is known.
        savings: What else saves memory with nothing on the host, as phrases for the user.
    """

    early: list[UpdatePass]
    savings: list[str]


def arrange(
    flow: Flow, reuses: Mapping[int, int], *, streamed: bool = False, tables: bool = False
) -> Arrangement:
    """Changes a flow so that each piece of its update runs as soon as it can.

    Args:
        flow: The flow.
        reuses: For some results, the donated argument whose buffer it takes.
        streamed: Whether all large passes run in slices, so that their state can be on the host.
        tables: Whether the gradient's own uses of the largest tables do too.
    """
    drop_unread(flow)
    savings = [phrase for unit in flow.units for phrase in _arrange_body(flow, unit)]
    seeds = [v for v in (*flow.inputs, *flow.outputs) if flow.is_large(v)]
    sunk = order(flow, *find_passes(flow, seeds, reuses, _tables(flow) if tables else ()))
    last = max((i for i, unit in enumerate(flow.units) if is_heavy(unit)), default=0)
    results = flow.planned.union(flow.outputs)
    ahead = (unit for unit in flow.units[:last] if isinstance(unit, UpdatePass))
    early = [*sunk, *(work for work in ahead if not results.isdisjoint((*work.ins, *work.made)))]

    units: list[Unit] = []
    for unit in flow.units:
        saving = _saving(flow, unit) if isinstance(unit, UpdatePass) else None
        if not isinstance(unit, UpdatePass) or not (saving or streamed):
            units.append(unit)
            continue
        piece = saving.piece if saving and not streamed else flow.piece
        loops = own_loops(flow, unit, piece, fused=saving is None)
        if saving and loops != [unit]:
            savings.append(saving.phrase)
        units += loops
    flow.units = units
    return Arrangement(early, list(dict.fromkeys(savings)))


def _tables(flow: Flow) -> Collection[int]:
    """The largest matrices among the inputs, if they are several slices long."""
    matrices = [v for v in flow.inputs if flow.is_large(v) and len(flow.values[v].shape) == 2]
    largest = max([2 * flow.piece + 1, *map(flow.size, matrices)])
    return [v for v in matrices if flow.size(v) >= largest]


def _arrange_body(flow: Flow, loop: Unit) -> list[str]:
    """Arranges the body of a loop around whole gradients, if that saves anything."""
    is_around = flow.planned.isdisjoint(loop.outs) and holds_gradient(flow, loop)
    if not isinstance(loop, RowScan) or not is_around:
        return []
    made = {v for unit in loop.body for v in unit.outs}
    carries = [c for c in loop.carries if c.leave in made and flow.is_large(c.enter)]
    if not carries:
        return []
    given = (*(c.enter for c in loop.carries), *(read.row for read in loop.reads), loop.counter)
    body = dataclasses.replace(
        flow, units=list(loop.body), inputs=(*given, *loop.ins), outputs=tuple(loop.results)
    )
    mark_fresh(body)
    found = arrange(body, {c.leave: c.enter for c in carries})
    # Only what has moved into a loop counts: XLA orders the rest of a body by itself.
    passes = [unit for unit in body.units if isinstance(unit, UpdatePass)]
    sunk = [work for work in found.early if work not in passes]
    savings = list(found.savings)
    if any(work.reuses for work in sunk):
        savings.append("updates a loop's totals a layer at a time, inside the backward pass")
    if sunk or savings:
        loop.body, loop.source = body.units, None
    return savings


class _Saving(NamedTuple):
    """Why a pass needs less memory in slices, and the bytes of each."""

    phrase: str
    piece: int


def _saving(flow: Flow, work: UpdatePass) -> _Saving | None:
    """What slicing gains if a pass stores large values on its way. XLA fuses most passes whole."""
    found = None
    for node, cut in work.steps:
        large = [v for v, d in zip(node.outs, cut.outs, strict=True) if d != SUM]
        large = [v for v in large if flow.is_large(v) and flow.values[v].is_float]
        passing = any(v not in work.outs for v in large)
        if node.op == "scatter-add":
            rows = flow.size(node.ins[2])
            few = rows <= _FEW_ROWS * flow.size(node.outs[0])
            if passing and few and not _is_only_added(work, node):
                phrase = "makes a table's gradient a slice at a time, from the rows that were used"
                found = _Saving(phrase, max(flow.piece, rows))
        elif (node.op in CONTROL and large) or (passing and _is_kernel(node)):
            return _Saving("runs the optimizer's matrix work a few layers at a time", flow.piece)
    return found


def _is_kernel(node: Node) -> bool:
    return ops.rule(node.op).fusion is ops.Fusion.KERNEL


def _is_only_added(work: UpdatePass, scatter: Node) -> bool:
    """Whether a scatter is only added to an array that exists anyway. XLA scatters into that."""
    (result,), given = scatter.outs, set(work.ins)
    readers = (node for node, _ in work.steps if result in node.ins)
    return all(node.op in ("add", "add_any") and not given.isdisjoint(node.ins) for node in readers)
