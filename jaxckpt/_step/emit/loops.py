"""Units as JAX operations. A loop fetches and stores its slices of what is on the host."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util

from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.emit.buffers import Env, take, update
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Call, Flow, Loop, Pass, Read, Unit, Write, is_barrier
from jaxckpt._step.flow.pipeline import pipeline
from jaxckpt._step.flow.slicing import filled, typed

# In nanoseconds: longer than any iteration seems to the scheduler.
_LONG = "1000000000"


class Streaming(NamedTuple):
    """How a unit is run.

    Attributes:
        hosted: Those of its operands and results that are on the host, and are used in slices.
        speeds: The device's, if transfers are to run beside arithmetic, in more memory.
        hinted: Whether the compiler is told to start them early.
    """

    hosted: Collection[int]
    speeds: Speeds | None
    hinted: bool


def fetch(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device)


def park(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Host)


def run_unit(flow: Flow, unit: Unit, env: Env, how: Streaming) -> None:
    """Adds a unit's results to `env`, which has its operands."""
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
        if unit.ins and unit.ins[0] in how.hosted:
            env[unit.outs[0]] = fetch(env[unit.outs[0]])
    elif unit.source and not any(v in how.hosted for v in (*unit.ins, *unit.outs)):
        _bind(unit.source, env)
    else:
        _Scan(flow, unit, env, how).run()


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
    """One loop, with its transfers as its `Pipeline` says.

    A stack that is updated in place has its read and its write in order, or XLA would copy it.
    """

    def __init__(self, flow: Flow, loop: Loop, env: Env, how: Streaming) -> None:
        self._flow, self._loop, self._env, self._how = flow, loop, env, how
        self._moves = pipeline(flow, loop, how.hosted, how.speeds)
        moves = self._moves
        self._shifts = dict.fromkeys(moves.early, 1) | dict.fromkeys(moves.late, -1)
        places = (self._place(each) for each in (*loop.reads, *loop.writes))
        self._places = list(dict.fromkeys(places))

    def _place(self, each: Read | Write) -> tuple[int, int, int]:
        return each.rows.start, each.rows.step, self._shifts.get(each, 0)

    def run(self) -> None:
        flow, loop, env, moves = self._flow, self._loop, self._env, self._moves
        stacks = {write.out: self._buffer(write) for write in loop.writes}
        fetched = self._read(moves.early, stacks, self._offsets(jnp.int32(-1)))
        # The first iteration stores these in its own rows, which the second writes anew.
        late = {w.out: filled(flow.avals[w.out], flow.values[w.row].shape) for w in moves.late}
        carry = self._typed(env[c.initial] for c in loop.carries)
        (_, at, carry, stacks, _, late), _ = lax.scan(
            self._iteration,
            (jnp.int32(0), self._offsets(jnp.int32(0)), carry, stacks, fetched, late),
            length=loop.length,
            unroll=loop.unroll,
        )
        self._write(moves.late, stacks, late, at)
        env.update(stacks)
        env.update(zip((c.final for c in loop.carries), carry, strict=True))

    def _iteration(self, state: Any, _: None) -> tuple[Any, None]:
        loop, moves, (t, at, carry, stacks, fetched, late) = self._loop, self._moves, state
        stacks = dict(stacks)
        self._write(moves.late, stacks, late, at)
        local = self._env | fetched | {loop.counter: t}
        local.update(zip((c.enter for c in loop.carries), carry, strict=True))
        local |= self._read([read for read in loop.reads if read.row not in fetched], stacks, at)
        coming = self._read([r for r in moves.early if r not in moves.last], stacks, at)
        for unit in loop.body:
            run_unit(self._flow, unit, local, self._how)
        rows = {w.out: typed(local[w.row], self._flow.avals[w.out].dtype) for w in loop.writes}
        self._write([write for write in loop.writes if write.out not in late], stacks, rows, at)
        coming |= self._read(moves.last, stacks, at)
        for each in moves.doubled:
            side, v = (coming, each.row) if isinstance(each, Read) else (rows, each.out)
            # A copy that XLA can't remove, so that the transfer has a buffer of its own.
            row, count = (lax.optimization_barrier(x) for x in (side[v], t))
            side[v] = lax.select(count >= 0, row, jnp.zeros_like(row))
        carry = self._typed(local[c.leave] for c in loop.carries)
        late = {out: rows[out] for out in late}
        return (t + 1, self._offsets(t + 1), carry, stacks, coming, late), None

    def _typed(self, carry: Iterable[Any]) -> list[Any]:
        avals = (self._flow.avals[c.enter] for c in self._loop.carries)
        return [x if a.weak_type else typed(x, a.dtype) for x, a in zip(carry, avals, strict=True)]

    def _buffer(self, write: Write) -> Any:
        hosted = write.out in self._how.hosted
        if write.base is not None and not (hosted and write.fresh):
            return self._env[write.base]
        aval = self._flow.avals[write.out]
        # XLA can't partition an empty buffer. It does partition zeros, and never fills a host's.
        zeros = self._flow.devices > 1 or jnp.issubdtype(aval.dtype, jax.dtypes.extended)
        zeros |= bool(aval.sharding.mesh.explicit_axes)
        empty = filled(aval, aval.shape) if zeros else lax.empty(aval.shape, aval.dtype)
        return park(empty) if hosted else empty

    def _slow(self, stack: int) -> contextlib.AbstractContextManager[Any]:
        """Has XLA's scheduler put all the work that it can between a transfer's start and end."""
        hinted = self._how.hinted and stack in self._how.hosted
        return set_xla_metadata(latency_metadata=_LONG) if hinted else contextlib.nullcontext()

    def _offsets(self, t: Any) -> list[Any]:
        """Where the rows of an iteration are, and those of its neighbours.

        They are carried. Computed from the counter, they would be fused with its increment, which
        comes last, and so would the transfers.
        """
        last = self._loop.length - 1
        return [start + step * jnp.clip(t + shift, 0, last) for start, step, shift in self._places]

    def _read(self, reads: Sequence[Read], stacks: Env, offsets: Sequence[Any]) -> Env:
        """Some rows. Later writes to their stacks wait for them."""
        rows, carried = {}, self._moves.carried
        for read in reads:
            stack = stacks[carried[read]] if read in carried else self._env[read.stack]
            at = offsets[self._places.index(self._place(read))]
            with self._slow(read.stack):
                row = take(stack, at, read.rows.size, read.rows.axis)
            row = fetch(row) if read.stack in self._how.hosted else row
            if read in carried:
                row, stacks[carried[read]] = lax.optimization_barrier((row, stack))
            rows[read.row] = row
        return rows

    def _write(
        self, writes: Sequence[Write], stacks: Env, rows: Env, offsets: Sequence[Any]
    ) -> None:
        for write in writes:
            at = offsets[self._places.index(self._place(write))]
            row = park(rows[write.out]) if write.out in self._how.hosted else rows[write.out]
            with self._slow(write.out):
                stacks[write.out] = update(stacks[write.out], row, at, write.rows.axis)
