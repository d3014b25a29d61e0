"""From the jaxpr of a step to a flow. Unlike the planner's graph, it keeps every checkpoint.

Calls are inlined, and each scan becomes a `RowScan` that says which rows it reads and writes:

    ys = scan(f, xs, reverse=True)      for t in range(n):  ys[n - 1 - t] = f(xs[n - 1 - t])

An equation is known by `op_of`, so one with a parameter that nothing here is proved for stays a
node that runs as it is written.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._base.private.equations import scan_arity
from jaxckpt._base.sources import is_users_barrier
from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.expansions import expansion
from jaxckpt._planner.frontend.inline import callee
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Carry, Node
from jaxckpt._step.flow.cuts import typed
from jaxckpt._step.flow.indices import Indices, find_rows, mark_fresh, note_index
from jaxckpt._step.flow.ir import Applied, Flow, Read, RowRange, RowScan, Unit, Write
from jaxckpt._step.flow.whiles import can_stream, opened_while
from jaxckpt._step.outline import PLANNED

_IDENTITIES = ("copy", "name", "stop_gradient")
_HARMLESS = frozenset({
    *ops.FUSIBLE, *ops.REDUCTIONS, *ops.CALLS, *_IDENTITIES,
    "cumsum", "dynamic_update_slice", "threefry2x32",
})  # fmt: skip


def flatten(closed: Any, shards: Sequence[tuple[int, ...]], devices: int) -> Flow:
    """The flow of a closed jaxpr, given the shape of each input on one of the `devices`."""
    flow = Flow(devices=devices)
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
    flow.outputs = tuple(_Flattener(flow).call(flow.units, closed, flow.inputs, None))
    mark_fresh(flow)
    return flow


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if isinstance(aval, ShapedArray) else 0


class _Flattener:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._known: Indices = {}
        self._in_gradient = False

    def _constant(self, contents: Any, aval: Any) -> int:
        v = self._flow.add(aval)
        self._flow.constants[v] = contents
        return v

    def call(self, units: list[Unit], called: Any, ins: Sequence[int], origin: Any) -> list[int]:
        jaxpr = getattr(called, "jaxpr", called)
        env = dict(zip(jaxpr.invars, ins, strict=True))
        for var, const in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
            env[var] = self._constant(const, var.aval)

        def read(atom: Any) -> int:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            outs = self._equation(units, eqn, list(map(read, eqn.invars)), origin)
            env.update(zip(eqn.outvars, outs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(
        self, units: list[Unit], eqn: JaxprEqn, ins: list[int], origin: Any
    ) -> Sequence[int]:
        flow, name, where = self._flow, op_of(eqn), (eqn.source_info, origin)
        if name in _IDENTITIES:
            return ins
        if name == "optimization_barrier" and not is_users_barrier(eqn.source_info):
            units.append(Node(name, tuple(dict.fromkeys(ins)), ()))
            return ins
        if name != "remat2" and (inner := callee(eqn)) is not None:
            return (self._gradient if _is_planned(eqn) else self.call)(units, inner, ins, where)
        if not self._in_gradient and any(_bytes(v.aval) >= max(flow.large, 1) for v in eqn.outvars):
            if name == "cond" and _is_selection(eqn):
                return self._selection(units, eqn, ins, where)
            # A primitive that holds products, such as a checkpoint, keeps its own order.
            light = name != "call_hi_primitive" or not equation_flops(eqn)
            if light and (function := expansion(eqn)):
                with eqn.ctx.manager:
                    expanded = jax.make_jaxpr(function)(*(v.aval for v in eqn.invars))
                return self.call(units, expanded, ins, where)
        outs = tuple(flow.add(var.aval) for var in eqn.outvars)
        node = Node(
            name,
            tuple(ins),
            outs,
            eqn.params,
            flops=equation_flops(eqn),
            effectful=has_effects(eqn),
            eqn=eqn,
            origin=where,
        )
        note_index(flow, node, self._known)
        units.append(self._opened(node))
        return outs

    def _opened(self, node: Node) -> Unit:
        """A node, or the loop that it is if the rest of the step may reach inside."""
        if node.op not in ("scan", "while") or not _is_plain(node.eqn):
            return node
        if node.op == "scan":
            return self._loop(node) if node.params["length"] > 0 else node
        # An optimizer's own while loop stays whole, to be sliced with the rest of its update.
        planned = self._in_gradient or contains(node.eqn, _is_planned)
        if planned and can_stream(self._flow, node):
            return opened_while(self._flow, node, self.call)
        return node

    def _gradient(
        self, units: list[Unit], called: Any, ins: Sequence[int], origin: Any
    ) -> list[int]:
        """Inlines a call that has its own schedule, and notes its values."""
        first, outer = len(self._flow.values), self._in_gradient
        self._in_gradient = True
        outs = self.call(units, called, ins, origin)
        self._in_gradient = outer
        self._flow.planned.update(range(first, len(self._flow.values)))
        return outs

    def _selection(
        self, units: list[Unit], eqn: JaxprEqn, ins: list[int], origin: Any
    ) -> list[int]:
        """A cond as all its branches and a select, which can then be sliced with the rest."""
        branches = [self.call(units, branch, ins[1:], origin) for branch in eqn.params["branches"]]
        outs = []
        for var, cases in zip(eqn.outvars, zip(*branches, strict=True), strict=True):
            types = (eqn.invars[0].aval, *[var.aval] * len(cases))
            with eqn.ctx.manager:
                select = jax.make_jaxpr(lax.select_n)(*types)
            outs += self.call(units, select, (ins[0], *cases), origin)
        return outs

    def _loop(self, scan: Node) -> RowScan:
        flow, body, length = self._flow, scan.params["jaxpr"], scan.params["length"]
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
        outs = self.call(loop.body, body, (*scan.ins[:consts], *inner), scan.origin)
        ends = (side[:carried] for side in (scan.ins[consts:], inner, outs, scan.outs))
        loop.carries = [Carry(*each) for each in zip(*ends, strict=True)]
        for stack, one in zip(scan.outs[carried:], outs[carried:], strict=True):
            loop.writes.append(Write(None, stack, row_of(stack), rows))
            expand = functools.partial(_as_row, dtype=flow.avals[stack].dtype)
            loop.body.append(Applied(expand, (one,), (loop.writes[-1].row,), "reshape"))
        find_rows(flow, loop, self._known)
        return loop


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
