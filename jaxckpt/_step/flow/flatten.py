"""From the jaxpr of a step to a flow: the planner's front end, with a table of rewrites of its own.

Its schedules are written by now, so nothing is merged, and every barrier and checkpoint stays.
Calls are inlined, and each scan becomes a `RowScan` that says which rows it reads and writes:

    ys = scan(f, xs, reverse=True)      for t in range(n):  ys[n - 1 - t] = f(xs[n - 1 - t])
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._base.private.equations import scan_arity
from jaxckpt._base.sources import is_users_barrier
from jaxckpt._planner import tuning
from jaxckpt._planner.frontend import branches, expansions
from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.frontend.inline import Inliner, Scope
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.frontend.rewrites import IDENTITIES, inlined, operands
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Carry, Node
from jaxckpt._step.flow.cuts import typed
from jaxckpt._step.flow.indices import Indices, find_rows, mark_fresh, note_index
from jaxckpt._step.flow.ir import Applied, Flow, Read, RowRange, RowScan, Unit, Write
from jaxckpt._step.flow.whiles import can_stream, opened_while
from jaxckpt._step.outline import PLANNED

_HARMLESS = frozenset({
    *ops.FUSIBLE, *ops.REDUCTIONS, *ops.CALLS, *IDENTITIES,
    "cumsum", "dynamic_update_slice", "threefry2x32",
})  # fmt: skip


def flatten(closed: Any, shards: Sequence[tuple[int, ...]], devices: int) -> Flow:
    """The flow of a closed jaxpr, given the shape of each input on one of the `devices`."""
    builder = _FlowBuilder(devices)
    flow = builder.flow
    flow.inputs = tuple(map(flow.add, closed.in_avals))
    for v, shard in zip(flow.inputs, shards, strict=True):
        shape = flow.values[v].shape
        spread = tuple(d for d, extent in enumerate(shape) if extent != shard[d])
        flow.values[v] = dataclasses.replace(flow.values[v], sharded=spread)
        share = math.prod(shard) / max(math.prod(shape), 1)
        flow.shares |= dict.fromkeys((shape, shape[1:], (1, *shape[1:])), share)
    ends = [_bytes(aval) for aval in (*closed.in_avals, *closed.out_avals)]
    flow.large = min(tuning.LARGE, int(tuning.LARGE_SHARE * max(ends, default=0)))
    flow.piece = min(tuning.PIECE * devices, max(int(tuning.PIECE_SHARE * sum(ends)), 1))
    flow.outputs = tuple(builder.into(flow.units, closed, flow.inputs, None))
    mark_fresh(flow)
    return flow


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if isinstance(aval, ShapedArray) else 0


@dataclasses.dataclass
class _Units(Scope):
    """The units of the step, or of one loop's body, so far."""

    units: list[Unit] = dataclasses.field(default_factory=list)


class _FlowBuilder(Inliner):
    def __init__(self, devices: int) -> None:
        calls = (op for op in ops.CALLS if op != "remat2")
        rewrites = {
            **dict.fromkeys(IDENTITIES, (operands,)),
            **dict.fromkeys(calls, (self._gradient, inlined)),
            **dict.fromkeys(expansions.EXPANSIONS, (self._expanded,)),
            "cond": (self._selected,),
            "optimization_barrier": (_tied,),
        }
        super().__init__(rewrites=rewrites)
        self.flow = Flow(self.graph, devices=devices)
        self._known: Indices = {}
        self._in_gradient = False

    def into(self, units: list[Unit], called: Any, ins: Sequence[int], origin: Any) -> list[int]:
        """Adds the units of a jaxpr to a list, and returns its results."""
        return self.call(_Units(units=units), called, ins, origin)

    def _constant(self, contents: Any, aval: Any) -> int:
        """Each use has its own, or a barrier on one would hold all the others back."""
        self._literals[v := self.value(aval)] = contents
        return v

    def add(self, scope: Scope, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        assert isinstance(scope, _Units)
        node = dataclasses.replace(node, outs=tuple(map(self.value, avals)))
        note_index(self.flow, node, self._known)
        scope.units.append(self._opened(node))
        return node.outs

    def _gradient(self, at: Equation) -> list[int] | None:
        """Inlines a call that has its own schedule, and notes its values."""
        if not _is_planned(at.eqn):
            return None
        first, outer = len(self.avals), self._in_gradient
        self._in_gradient = True
        outs = inlined(at)
        self._in_gradient = outer
        self.flow.planned.update(range(first, len(self.avals)))
        return outs

    def _may_be_sliced(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is large, and has no schedule yet. Only then is it rewritten."""
        large = (_bytes(v.aval) >= max(self.flow.large, 1) for v in eqn.outvars)
        return not self._in_gradient and any(large)

    def _selected(self, at: Equation) -> list[int] | None:
        is_worth_it = self._may_be_sliced(at.eqn) and _is_selection(at.eqn)
        return branches.all_branches(at) if is_worth_it else None

    def _expanded(self, at: Equation) -> list[int] | None:
        # A primitive that holds products, such as a checkpoint, keeps its own order.
        is_light = at.op != "call_hi_primitive" or not equation_flops(at.eqn)
        return expansions.expanded(at) if is_light and self._may_be_sliced(at.eqn) else None

    def _opened(self, node: Node) -> Unit:
        """A node, or the loop that it is if the rest of the step may reach inside."""
        if node.op not in ("scan", "while") or not _is_plain(node.eqn):
            return node
        if node.op == "scan":
            return self._loop(node) if node.params["length"] > 0 else node
        # An optimizer's own while loop stays whole, to be sliced with the rest of its update.
        planned = self._in_gradient or contains(node.eqn, _is_planned)
        if planned and can_stream(self.flow, node):
            return opened_while(self.flow, node, self.into)
        return node

    def _loop(self, scan: Node) -> RowScan:
        flow, body, length = self.flow, scan.params["jaxpr"], scan.params["length"]
        consts, carried = scan_arity(scan.eqn)
        counter = flow.add(ShapedArray((), jnp.int32))
        loop = RowScan(
            length, counter, unroll=scan.params["unroll"], source=scan, origin=scan.origin
        )
        rows = RowRange(0, length - 1, -1, 1) if scan.params["reverse"] else RowRange(0, 0, 1, 1)

        def row_of(stack: int) -> int:
            return flow.add(flow.avals[stack], (1, *flow.values[stack].shape[1:]))

        inner = [flow.add(aval) for aval in body.in_avals[consts:]]
        for stack, one in zip(scan.ins[consts + carried :], inner[carried:], strict=True):
            loop.reads.append(Read(stack, row_of(stack), rows))
            loop.body.append(
                Applied(lambda x: x.squeeze(0), (loop.reads[-1].row,), (one,), "squeeze")
            )
        outs = self.into(loop.body, body, (*scan.ins[:consts], *inner), scan.origin)
        ends = (side[:carried] for side in (scan.ins[consts:], inner, outs, scan.outs))
        loop.carries = [Carry(*each) for each in zip(*ends, strict=True)]
        for stack, one in zip(scan.outs[carried:], outs[carried:], strict=True):
            loop.writes.append(Write(None, stack, row_of(stack), rows))
            expand = functools.partial(_as_row, dtype=flow.avals[stack].dtype)
            loop.body.append(Applied(expand, (one,), (loop.writes[-1].row,), "reshape"))
        find_rows(flow, loop, self._known)
        return loop


def _tied(at: Equation) -> Sequence[int] | None:
    """A barrier of ours, as a node with no results. The user's own stays as it is."""
    if is_users_barrier(at.eqn.source_info):
        return None
    at.add(Node(at.op, tuple(dict.fromkeys(at.ins)), ()), [])
    return at.ins


def _as_row(x: Any, dtype: Any) -> Any:
    return typed(x, dtype)[None]


def _is_planned(eqn: JaxprEqn) -> bool:
    """Whether an equation calls a gradient that has its own schedule."""
    return op_of(eqn) == "jit" and eqn.params["name"] == PLANNED


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether all that an equation takes and gives is arrays in the device's memory."""
    return all(
        isinstance(var.aval, ShapedArray)
        and var.aval.memory_space == jax.memory.Space.Device
        and var.aval.dtype != jax.dtypes.float0
        for var in (*eqn.invars, *eqn.outvars)
    )


def _is_selection(cond: JaxprEqn) -> bool:
    """Whether running every branch of a cond is harmless, and about as cheap as its operands."""
    return _is_plain(cond) and not has_effects(cond) and not contains(cond, _needs_guard)


def _needs_guard(eqn: JaxprEqn) -> bool:
    """Whether an equation is dear, or is not known to come to no harm on any operands."""
    op = op_of(eqn)
    if op == "dot_general":
        # A dot of two vectors is only a sum.
        return equation_flops(eqn) > 2 * max(_bytes(v.aval) for v in eqn.invars)
    if op == "cond":
        return eqn.params.get("branches_platforms") is not None
    return op not in _HARMLESS and not op.startswith(("random_", "scatter"))
