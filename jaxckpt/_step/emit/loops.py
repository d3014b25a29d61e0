"""Units as JAX operations. A loop fetches and stores its slices of what is on the host."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend import source_info_util

from jaxckpt._planner.emit.buffers import Env, take, update
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Call, Flow, Loop, Pass, Read, Rows, Unit, Write, is_barrier
from jaxckpt._step.flow.slicing import filled, typed


def fetch(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device)


def park(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Host)


def run_unit(
    flow: Flow, unit: Unit, env: Env, hosted: Collection[int] = (), *, ahead: bool = False
) -> None:
    """Adds a unit's results to `env`.

    Args:
        flow: The flow.
        unit: The unit.
        env: Its operands, at least.
        hosted: Those of its operands and results that are on the host, and are used in slices.
        ahead: Whether a loop moves the slices of other iterations while it computes one.
    """
    if is_barrier(unit):
        tied = [v for v in unit.ins if v in env]
        env.update(zip(tied, lax.optimization_barrier([env[v] for v in tied]), strict=True))
    elif isinstance(unit, Call):
        env[unit.outs[0]] = unit.function(*(env[v] for v in unit.ins))
    elif isinstance(unit, Pass):
        local = {v: env[v] for v in unit.ins}
        for node, _ in unit.steps:
            _bind(node, local)
        env.update((v, local[v]) for v in unit.outs)
    elif isinstance(unit, Node):
        _bind(unit, env)
        if unit.ins and unit.ins[0] in hosted:
            env[unit.outs[0]] = fetch(env[unit.outs[0]])
    elif unit.source and not any(v in hosted for v in (*unit.ins, *unit.outs)):
        _bind(unit.source, env)
    else:
        _Scan(flow, unit, env, hosted, ahead).run()


def _bind(node: Node, env: Env) -> None:
    """Applies a node's primitive, under the source line and name scopes that it had."""
    eqn, (info, outer) = node.eqn, node.origin
    scope = info.name_stack
    while outer:
        scope, outer = outer[0].name_stack + scope, outer[1]
    scope = source_info_util.current_name_stack() + scope
    params = eqn.primitive.get_bind_params(node.params)
    with source_info_util.user_context(info.traceback, name_stack=scope), eqn.ctx.manager:
        outs = eqn.primitive.bind(*(env[v] for v in node.ins), **params)
    env.update(zip(node.outs, outs if eqn.primitive.multiple_results else [outs], strict=True))


class _Scan:
    """One loop.

    Working ahead, iteration `t` stores the rows of `t - 1` and fetches those of `t + 1`, so neither
    transfer depends on its arithmetic. A stack that is updated in place is always read one
    iteration ahead, from the updated buffer: were a read and a write unordered, XLA would copy it.
    """

    def __init__(
        self, flow: Flow, loop: Loop, env: Env, hosted: Collection[int], ahead: bool
    ) -> None:
        self._flow, self._loop, self._env, self._hosted = flow, loop, env, hosted
        self._ahead, ahead = ahead, ahead and loop.length > 2
        written = {(w.base, w.rows): w.out for w in loop.writes}
        # The stack that each read is taken from, if the loop carries it.
        self._carried = {
            r: written[r.stack, r.rows] for r in loop.reads if (r.stack, r.rows) in written
        }
        self._early = [r for r in loop.reads if r in self._carried or (ahead and r.stack in hosted)]
        self._late = [w for w in loop.writes if ahead and w.out in hosted]

    def run(self) -> None:
        flow, loop, env = self._flow, self._loop, self._env
        stacks = {write.out: self._buffer(write) for write in loop.writes}
        fetched = {read.row: self._row(read, stacks, 0) for read in self._early}
        # The first iteration stores these in its own rows, which are read by then and written anew.
        late = {w.out: filled(flow.avals[w.out], flow.values[w.row].shape) for w in self._late}
        if tied := [read for read in self._early if read in self._carried]:
            ends = {read.row: fetched[read.row] for read in tied}, stacks
            rows, stacks = lax.optimization_barrier(ends)
            fetched |= rows
        start = (
            jnp.int32(0),
            self._typed(env[c.initial] for c in loop.carries),
            stacks,
            fetched,
            late,
        )
        (_, carry, stacks, _, late), _ = lax.scan(
            self._iteration, start, length=loop.length, unroll=loop.unroll
        )
        env.update(self._stored(self._late, stacks, late, loop.length - 1))
        env.update(zip((c.final for c in loop.carries), carry, strict=True))

    def _iteration(self, state: Any, _: None) -> tuple[Any, None]:
        loop, (t, carry, stacks, fetched, late) = self._loop, state
        stacks = self._stored(self._late, stacks, late, jnp.maximum(t - 1, 0))
        local = self._env | fetched | {loop.counter: t}
        local.update(zip((c.enter for c in loop.carries), carry, strict=True))
        local.update((r.row, self._row(r, stacks, t)) for r in loop.reads if r.row not in fetched)
        for unit in loop.body:
            run_unit(self._flow, unit, local, self._hosted, ahead=self._ahead)
        rows = {w.out: typed(local[w.row], self._flow.avals[w.out].dtype) for w in loop.writes}
        stacks = self._stored([w for w in loop.writes if w.out not in late], stacks, rows, t)
        following = jnp.minimum(t + 1, loop.length - 1)
        fetched = {read.row: self._row(read, stacks, following) for read in self._early}
        carry = self._typed(local[c.leave] for c in loop.carries)
        return (t + 1, carry, stacks, fetched, {out: rows[out] for out in late}), None

    def _typed(self, carry: Iterable[Any]) -> list[Any]:
        avals = (self._flow.avals[c.enter] for c in self._loop.carries)
        return [
            x if aval.weak_type else typed(x, aval.dtype)
            for x, aval in zip(carry, avals, strict=True)
        ]

    def _buffer(self, write: Write) -> Any:
        hosted = write.out in self._hosted
        if write.base is not None and not (hosted and write.fresh):
            return self._env[write.base]
        aval = self._flow.avals[write.out]
        if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return filled(aval, aval.shape)
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        empty = lax.empty(aval.shape, aval.dtype, out_sharding=sharding)
        return park(empty) if hosted else empty

    def _row(self, read: Read, stacks: Env, t: Any) -> Any:
        stack = stacks[self._carried[read]] if read in self._carried else self._env[read.stack]
        row = take(stack, _offset(read.rows, t), read.rows.size, read.rows.axis)
        return fetch(row) if read.stack in self._hosted else row

    def _stored(self, writes: Sequence[Write], stacks: Env, rows: Env, t: Any) -> Env:
        stacks = dict(stacks)
        for write in writes:
            row = park(rows[write.out]) if write.out in self._hosted else rows[write.out]
            at = _offset(write.rows, t)
            stacks[write.out] = update(stacks[write.out], row, at, write.rows.axis)
        return stacks


def _offset(rows: Rows, t: Any) -> Any:
    return rows.start + t * rows.step
