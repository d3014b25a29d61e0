"""The iterations of a loop as JAX operations, with transfers where its `Pipeline` has them.

An offset that was clipped would not be affine in the counter, so none is. At the ends of a stack
XLA clamps it: the last iteration fetches a row that nothing uses, and the first stores what its
place holds already.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.emit.buffers import Env, filled, take, update
from jaxckpt._step.flow.cuts import typed
from jaxckpt._step.flow.ir import Flow, Read, RowScan, Unit, Write, is_heavy
from jaxckpt._step.flow.pipeline import DOUBLED, OWN, RowAccess, Start, is_view, pipeline

# XLA's scheduler works backwards, and places a start once its latency has passed. In nanoseconds,
# the least here is longer than any iteration seems to it, and the most fits in 63 bits.
_LEAST_LATENCY, _MOST_DOUBLINGS = 10**10, 28


class Streaming(NamedTuple):
    """How a unit is run.

    Attributes:
        hosted: Those of its operands and results that are on the host, and are used in slices.
        speeds: The device's, if transfers are to run beside arithmetic, in more memory.
        hinted: Whether the compiler is told in which order to start them.
        veil: A zero that XLA can't see through, to add to their offsets if it would miscompile a
            true copy.
    """

    hosted: Collection[int]
    speeds: Speeds | None
    hinted: bool
    veil: Any = None

    def veiled(self, offset: Any) -> Any:
        """An offset into an array on the host."""
        return offset if self.veil is None else offset + self.veil.astype(jnp.result_type(offset))


def fetch(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Device)


def offload(x: Any) -> Any:
    return jax.device_put(x, jax.memory.Space.Host)


class State(NamedTuple):
    """What one iteration hands to the next.

    Attributes:
        stacks: What the loop writes, by the value that each will be.
        early: The rows that were fetched for it, by value.
        late: The rows that it is to store, by their stack.
    """

    carry: list[Any]
    stacks: Env
    early: Env
    late: Env


class Iterations:
    """The parts of one loop. Each takes the number of the iteration, or a zero, and a `State`.

    A stack that is updated in place has its read and its write in order, or XLA would copy it.

    Args:
        flow: The flow.
        loop: The loop.
        env: Its operands. `finish` adds its results.
        how: How it is run.
        run: Runs a unit of its body.

    Attributes:
        fetched: The bytes that each iteration fetches for the next.
        light: Whether it is bound by the link.
        travels: Whether any of its rows do.
    """

    def __init__(
        self,
        flow: Flow,
        loop: RowScan,
        env: Env,
        how: Streaming,
        run: Callable[[Flow, Unit, Env, Streaming], None],
    ) -> None:
        self._flow, self._loop, self._env, self._how, self._run = flow, loop, env, how, run
        self._moves = moves = pipeline(flow, loop, how.hosted, how.speeds)
        self._ranks = {start.row: rank for rank, start in enumerate(moves.starts)}
        shifted = [start.row for start in moves.starts if start.way != OWN]
        self._early = [row for row in shifted if isinstance(row, Read)]
        self._late = [row for row in shifted if isinstance(row, Write)]
        self._views = {unit.outs[0]: unit for unit in loop.body if is_view(unit)}
        self.fetched = sum(flow.local(read.row) for read in self._early)
        self._arriving = {row.row for row in self._ranks if isinstance(row, Read)}
        self.length, self.unroll, self.light = loop.length, loop.unroll, moves.light
        self.travels, self.has_closing = bool(moves.starts), bool(self._late)
        self.has_opening = bool(self._early) or not all(map(self._is_overwritten, self._late))

    def blank(self) -> State:
        """The state before the opening, with zeros for the rows."""
        loop = self._loop
        return State(
            self._typed(self._env[c.initial] for c in loop.carries),
            {write.out: self._buffer(write) for write in loop.writes},
            {read.row: self._zeros(read.stack, read.row) for read in self._early},
            {write.out: self._zeros(write.out, write.row) for write in self._late},
        )

    def opening(self, zero: Any, state: State, *, stores: bool = True) -> State:
        """Fetches the rows that the first iteration uses at once, and those that it `stores`."""
        stacks, late = dict(state.stacks), dict(state.late)
        early = {read.row: self._read(read, stacks, self._env, zero) for read in self._early}
        if stores:
            for write in self._late:
                if not self._is_overwritten(write):
                    at = self._how.veiled(zero + self._before(write))
                    row = fetch(take(stacks[write.out], at, write.rows.size, write.rows.axis))
                    late[write.out], stacks[write.out] = lax.optimization_barrier(
                        (row, stacks[write.out])
                    )
        return State(state.carry, stacks, early, late)

    def closing(self, zero: Any, state: State) -> State:
        """Stores the rows that the last iteration has left."""
        stacks = dict(state.stacks)
        for write in self._late:
            self._write(write, stacks, state.late[write.out], zero + self.length - 1)
        return state._replace(stacks=stacks)

    def finish(self, state: State) -> None:
        self._env.update(state.stacks)
        self._env.update(zip((c.final for c in self._loop.carries), state.carry, strict=True))

    def iteration(
        self, t: Any, state: State, *, fetches: bool = True, stores: bool = True
    ) -> State:
        """Iteration `t`, with the `fetches` for the next one and the `stores` for the last."""
        loop = self._loop
        starts = [
            start
            for start in self._moves.starts
            if start.way == OWN or (fetches if isinstance(start.row, Read) else stores)
        ]
        now = State(state.carry, dict(state.stacks), {}, state.late)
        local = self._env | state.early | {loop.counter: t}
        local.update(zip((c.enter for c in loop.carries), state.carry, strict=True))
        for read in (read for read in loop.reads if read not in self._ranks):
            local[read.row] = self._read(read, now.stacks, local, t)
        for position in range(len(loop.body) + 1):
            self._start([start for start in starts if start.position == position], t, now, local)
            for unit in loop.body[position : position + 1]:
                # A view of a row that travels waits for its first use, and for the row.
                if not is_view(unit) or self._source(unit.outs[0]) not in self._arriving:
                    self._compute(unit, local)
        for write in (write for write in loop.writes if write not in self._ranks):
            self._write(write, now.stacks, self._row(write, local), t)
        late = {write.out: self._row(write, local) for write in self._late}
        for row in (start.row for start in starts if start.way == DOUBLED):
            side, v = (now.early, row.row) if isinstance(row, Read) else (late, row.out)
            side[v] = _copied(side[v], t)
        carry = self._typed(self._value(c.leave, local) for c in loop.carries)
        return State(carry, now.stacks, state.early | now.early, late)

    def _start(self, starts: Sequence[Start], t: Any, now: State, local: Env) -> None:
        """Starts the transfers of one position."""
        if held := [start for start in starts if start.held]:
            self._hold(held, now, local)
        for row, _, way, _ in starts:
            if isinstance(row, Write) and way == OWN:
                self._write(row, now.stacks, self._row(row, local), t)
            elif isinstance(row, Write):
                self._write(row, now.stacks, now.late[row.out], t - 1)
            elif way == OWN:
                local[row.row] = self._read(row, now.stacks, local, t)
            else:
                now.early[row.row] = self._read(row, now.stacks, local, t + 1)

    def _hold(self, starts: Sequence[Start], now: State, local: Env) -> None:
        """Ties some transfers to the products so far. Stores are tied to the fetches so far too."""
        loop, position = self._loop, starts[0].position
        products = {v for unit in loop.body[:position] if is_heavy(unit) for v in unit.outs}
        needed = {*(v for unit in loop.body[position:] for v in unit.ins), *loop.results}
        places = [(local, v) for v in local if v in needed and self._source(v) in products]
        if any(isinstance(start.row, Write) for start in starts):
            used = {self._source(v) for v in local if v in self._views}
            used.update(v for unit in loop.body[:position] if not is_view(unit) for v in unit.ins)
            places += [(local, v) for v in sorted(self._arriving - used) if v in local]
            places += [(now.early, v) for v in now.early]
        for row in (start.row for start in starts):
            if isinstance(row, Write):
                places.append((now.stacks, row.out))
            elif row in self._moves.carried:
                places.append((now.stacks, self._moves.carried[row]))
            else:
                places.append((local, row.stack))
        tie(places)

    def _source(self, v: int) -> int:
        return self._source(self._views[v].ins[0]) if v in self._views else v

    def _compute(self, unit: Unit, local: Env) -> None:
        for v in (v for v in unit.ins if v in self._views):
            self._value(v, local)
        self._run(self._flow, unit, local, self._how)

    def _value(self, v: int, local: Env) -> Any:
        """A value of the body. A view is made when it is needed, whatever its place."""
        if v not in local:
            self._compute(self._views[v], local)
        return local[v]

    def _row(self, write: Write, local: Env) -> Any:
        return typed(self._value(write.row, local), self._flow.avals[write.out].dtype)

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
        return offload(empty) if hosted else empty

    def _zeros(self, stack: int, row: int) -> Any:
        return filled(self._flow.avals[stack], self._flow.values[row].shape)

    def _before(self, write: Write) -> int:
        """Where the first iteration stores a late row: the place before its own, clamped."""
        axis, start, step, size = write.rows
        return min(max(start - step, 0), self._flow.values[write.out].shape[axis] - size)

    def _is_overwritten(self, write: Write) -> bool:
        """Whether that place is its own, which the second iteration writes before any read."""
        is_read = write.out in self._moves.carried.values()
        return self._before(write) == write.rows.start and not is_read

    def _ranked(self, row: RowAccess) -> contextlib.AbstractContextManager[Any]:
        """Has XLA start a transfer as soon as it can, but after those that come before it.

        Each has a longer latency than all later ones together.
        """
        if not self._how.hinted or row not in self._ranks:
            return contextlib.nullcontext()
        doublings = len(self._ranks) - 1 - self._ranks[row]
        growth = 2 ** min(1, _MOST_DOUBLINGS / len(self._ranks))
        return set_xla_metadata(latency_metadata=str(int(_LEAST_LATENCY * growth**doublings)))

    def _read(self, read: Read, stacks: Env, env: Env, t: Any) -> Any:
        """The row of iteration `t`. Later writes to its stack wait for it."""
        out, (axis, start, step, size) = self._moves.carried.get(read), read.rows
        stack = env[read.stack] if out is None else stacks[out]
        if read in self._ranks:
            with self._ranked(read):
                row = take(stack, self._how.veiled(start + step * t), size, axis)
            row = fetch(row)
        else:
            row = take(stack, start + step * t, size, axis)
        if out is not None:
            row, stacks[out] = lax.optimization_barrier((row, stack))
        return row

    def _write(self, write: Write, stacks: Env, row: Any, t: Any) -> None:
        at = write.rows.start + write.rows.step * t
        if write in self._ranks:
            row, at = offload(row), self._how.veiled(at)
        with self._ranked(write):
            stacks[write.out] = update(stacks[write.out], row, at, write.rows.axis)


def _copied(row: Any, t: Any) -> Any:
    """A copy that XLA can't remove, so that a transfer has a buffer of its own."""
    row, t = lax.optimization_barrier(row), lax.optimization_barrier(t)
    return lax.select(t >= 0, row, jnp.zeros_like(row))


def tie(places: Sequence[tuple[Env, int]]) -> None:
    """Passes some values through one barrier."""
    places = list({(id(side), v): (side, v) for side, v in places}.values())
    tied = lax.optimization_barrier([side[v] for side, v in places])
    for (side, v), x in zip(places, tied, strict=True):
        side[v] = x
