"""Units as JAX operations, and loops as the trips that XLA makes true copies in.

XLA's GPU compiler copies a slice of a host array only inside a loop, and only if its offset is an
affine function of that loop's counter. Any other is a kernel, which holds the cores while it waits
for the link. So what travels before a loop or after it has a loop of one trip around it.

Light loops that follow one another, as those of an update do, form one pipeline. Each step of it
fetches a slice, computes the one before, and stores the one before that:

    fetches      a0 a1 | a2 a3 | b0 b1 | b2 b3 |
    arithmetic      a0 | a1 a2 | a3 b0 | b1 b2 | b3
    stores             | a0 a1 | a2 a3 | b0 b1 | b2 b3
                  seam   loop a   seam   loop b   seam
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax import lax
from jax import numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jaxckpt._base.jaxprs import applied
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.emit.iterations import Iterations, State, Streaming, fetch
from jaxckpt._step.flow.ir import Applied, Flow, RowScan, Unit, UpdatePass, is_barrier
from jaxckpt._step.flow.whiles import While

T = TypeVar("T")

# The counter starts here, so that no offset is the counter or its increment. That comes last in an
# iteration, and so would a transfer that shared it.
_FIRST_COUNT = 1 << 30
# Without this attribute, XLA replaces a loop of one trip with its body.
_KEPT = {"skip-simplify-while-loops_trip-count-one": "true"}


def run_unit(flow: Flow, unit: Unit, env: Env, how: Streaming) -> None:
    """Adds a unit's results to `env`, which has its operands."""
    if is_barrier(unit):
        tied = [v for v in unit.ins if v in env]
        env.update(zip(tied, lax.optimization_barrier([env[v] for v in tied]), strict=True))
    elif isinstance(unit, Applied):
        env[unit.outs[0]] = unit.function(*(env[v] for v in unit.ins))
    elif isinstance(unit, UpdatePass):
        local = {v: env[v] for v in unit.ins}
        for node, _ in unit.steps:
            _bind(node, local)
        env.update((v, local[v]) for v in unit.outs)
    elif isinstance(unit, Node):
        if unit.ins and unit.ins[0] in how.hosted:
            local = {v: how.veiled(env[v]) for v in unit.ins[1:]} | {unit.ins[0]: env[unit.ins[0]]}
            _bind(unit, local)
            env[unit.outs[0]] = fetch(local[unit.outs[0]])
        else:
            _bind(unit, env)
    elif unit.source and not any(v in how.hosted for v in (*unit.ins, *unit.outs)):
        _bind(unit.source, env)
    else:
        run_loops(flow, [unit], env, how)


def _bind(node: Node, env: Env) -> None:
    outs = applied(node.eqn, [env[v] for v in node.ins], node.params, node.origin)
    env.update(zip(node.outs, outs, strict=True))


def run_loops(flow: Flow, loops: Sequence[RowScan], env: Env, how: Streaming) -> None:
    """As `run_unit`, for some loops of which none reads a result of another."""
    chain: list[Iterations] = []
    for loop in loops:
        each = Iterations(flow, loop, env, how, run_unit)
        if isinstance(loop, While):
            _run_while(each, functools.partial(loop.goes_on, env))
        elif how.hinted and each.light:
            chain.append(each)
        else:
            _run_alone(each, copies=how.hinted and each.travels)
    if chain:
        # From large rows to small, so that few stores outlast the fetches beside them.
        _run_chain(sorted(chain, key=lambda each: -each.fetched))


def _repeat(trip: Callable[[Any, T], T], state: T, trips: int) -> T:
    """A loop whose counter XLA can follow. A scan would be ended by a counter of its own."""

    def body(now: tuple[Any, T]) -> tuple[Any, T]:
        return now[0] + 1, trip(now[0] - _FIRST_COUNT, now[1])

    start = jnp.int32(_FIRST_COUNT), state
    with set_xla_metadata(**(_KEPT if trips == 1 else {})):
        return lax.while_loop(lambda now: now[0] < _FIRST_COUNT + trips, body, start)[1]


def _run_while(loop: Iterations, goes_on: Callable[[Sequence[Any]], Any]) -> None:
    """A loop of unknown length. It has no rows, and so no use for a counter."""
    trip = functools.partial(loop.iteration, jnp.int32(0))
    loop.finish(lax.while_loop(lambda state: goes_on(state.carry), trip, loop.blank()))


def _run_alone(loop: Iterations, *, copies: bool) -> None:
    """A loop, with true `copies` or as a plain scan."""

    def once(part: Callable[[Any, State], State], state: State, needed: bool) -> State:
        return _repeat(part, state, 1) if copies and needed else part(0, state)

    state = once(loop.opening, loop.blank(), loop.has_opening)
    if copies:
        state = _repeat(loop.iteration, state, loop.length)
    else:
        (_, state), _ = lax.scan(
            lambda now, _: ((now[0] + 1, loop.iteration(*now)), None),
            (jnp.int32(0), state),
            length=loop.length,
            unroll=loop.unroll,
        )
    loop.finish(once(loop.closing, state, loop.has_closing))


def _run_chain(chain: Sequence[Iterations]) -> None:
    """Light loops as one pipeline, of which the first and last iterations of each are seams."""
    state = None
    for ending, beginning in zip([None, *chain], [*chain, None], strict=True):
        ended, state = _seam(ending, state, beginning)
        if ending and ended:
            ending.finish(ended)
        if beginning and state:
            state = _middle(beginning, state)


def _middle(loop: Iterations, state: State) -> State:
    """Two iterations in each trip, so that rows arrive in one buffer while the other is in use."""

    def trip(count: Any, state: State) -> State:
        state = lax.optimization_barrier(loop.iteration(2 * count + 1, state))
        return loop.iteration(2 * count + 2, state)

    trips = (loop.length - 2) // 2
    return _repeat(trip, state, trips) if trips else state


def _seam(
    ending: Iterations | None, state: State | None, beginning: Iterations | None
) -> tuple[State | None, State | None]:
    """The last stores of one loop, beside the first fetches of the next."""

    def trip(zero: Any, states: tuple[Any, Any]) -> tuple[Any, Any]:
        old, new = states
        if ending and ending.length % 2:
            old = lax.optimization_barrier(ending.iteration(zero + ending.length - 2, old))
        if ending:
            old = ending.iteration(zero + ending.length - 1, old, fetches=False)
        if beginning:
            new = beginning.opening(zero, new, stores=False)
        old, new = lax.optimization_barrier((old, new))
        if ending:
            old = ending.closing(zero, old)
        if beginning:
            new = beginning.iteration(zero, new, stores=False)
        return old, new

    return _repeat(trip, (state, beginning and beginning.blank()), 1)
