"""A `RowLoop` as a while loop, whose number of trips is data. See `masks/rows.py`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax import numpy as jnp
from jax.custom_batching import custom_vmap

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.devices.pricing import FULL_OR_PADDED, LIVE_ROWS
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env
from jaxckpt._planner.emit.masks import Masks
from jaxckpt._planner.emit.nodes import bind
from jaxckpt._planner.emit.trips import AllRows, Blocks, Gathers, Trip
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import MOST_LIVE
from jaxckpt._planner.masks.algebra import Factor
from jaxckpt._planner.masks.rows import Cut, Member, RowLoop, Rows, Wanted
from jaxckpt._planner.masks.trips import trip_size

T = TypeVar("T")


def run_rows(
    graph: Graph, loop: RowLoop, env: Env, start: Env, masks: Masks, quirks: Quirks, share: float
) -> Env:
    """Adds a loop's results to `env`, but returns the sums for which `start` has a first term.

    A trip takes at most a `share` of the rows.
    """
    rows, sums = loop.rows, dict(loop.sums)
    live, size = live_rows(rows, loop.wanted, masks), trip_size(rows, masks.skipping.cost, share)
    parts = (v for m in loop.members if m.sums for v in graph.nodes[m.node].outs)
    halves = frozenset(v for v in parts if graph.values[v].is_half)
    inner = dataclasses.replace(graph, wide=graph.wide | halves)
    start = {v: x for v, x in start.items() if v in sums and x.dtype == buffers.dtype_of(inner, v)}
    outer = {v: graph.literals[v] if v in graph.literals else env[v] for v in loop.reads(graph)}
    axes = buffers.varying(live)

    def run(trip: Trip) -> dict[tuple[int, Cut], Any]:
        local: dict[tuple[int, Cut], Any] = {}
        for member in loop.members:
            node = graph.nodes[member.node]
            for v, cut in zip(node.ins, member.ins, strict=True):
                if (v, cut) not in local:
                    local[v, cut] = trip.read(outer[v], cut) if cut else outer[v]
            operands = [local[key] for key in zip(node.ins, member.ins, strict=True)]
            outs = _run_member(inner, member, operands, trip, masks, quirks)
            local.update(zip(zip(node.outs, member.outs, strict=True), outs, strict=True))
        return local

    def finished(outputs: Env) -> Env:
        """With the dtypes of the values, or of the totals that they were added to."""
        dtypes = {v: buffers.dtype_of(inner if v in start else graph, v) for v in outputs}
        return {v: buffers.varied(jnp.asarray(x, dtypes[v]), axes) for v, x in outputs.items()}

    def in_trips() -> Env:
        trips = Blocks(live, size, rows.extents[-1]) if rows.in_blocks else Gathers(live, size)

        def body(state: tuple[Any, Env]) -> tuple[Any, Env]:
            trip, outputs = trips.trip(state[0]), dict(state[1])
            local = run(trip)
            for v, cut in loop.results:
                outputs[v] = trip.write(outputs[v], local[v, cut], cut)
            for v, cut in loop.sums:
                total = (trip.read(outputs[v], cut) if cut else outputs[v]) + local[v, cut]
                outputs[v] = trip.write(outputs[v], total, cut) if cut else total
            return state[0] + 1, outputs

        shapes = {v: trips.stored(graph.values[v].shape, cut) for v, cut in loop.results}
        fresh = [v for v in loop.writes(graph) if v not in start]
        empty = buffers.blanks(inner, fresh, outer, outer, quirks, shapes=shapes)
        first = {v: buffers.varied(x, axes) for v, x in (empty | start).items()}
        # The time model reads the most trips from the name, as XLA has no way to know them.
        name = f"nodes_{loop.members[0].node}_to_{loop.members[-1].node}"
        with jax.named_scope(name), jax.named_scope(f"{LIVE_ROWS}{trips.most}"):
            _, outputs = lax.while_loop(lambda state: state[0] < trips.count, body, (0, first))
        for v, cut in loop.results:
            outputs[v] = trips.restored(outputs[v], graph.values[v].shape, cut)
        return finished(outputs)

    def at_once() -> Env:
        local = run(AllRows())
        outputs = {v: local[v, cut] for v, cut in (*loop.results, *loop.sums)}
        return finished(outputs | {v: total + outputs[v] for v, total in start.items()})

    # Trips that stand for a chunk's slices are needed for the memory that they save.
    if masks.skipping.branches and share == 1:
        found = full_or_padded(live.mean(dtype=jnp.float32) <= MOST_LIVE, at_once, in_trips)
    else:
        found = in_trips()
    env.update((v, x) for v, x in found.items() if v not in start)
    return {v: found[v] for v in start}


def full_or_padded(skips: Any, full: Callable[[], T], padded: Callable[[], T]) -> T:
    """The result of `padded` if the batch `skips` its dead rows, and otherwise that of `full`."""
    with jax.named_scope(FULL_OR_PADDED):
        return lax.cond(_unless_mapped(skips), padded, full)


@custom_vmap
def _unless_mapped(skips: Any) -> Any:
    return skips


@_unless_mapped.def_vmap
def _never(size: int, mapped: Sequence[bool], skips: Any) -> tuple[Any, bool]:
    """Under `vmap` each example would choose for itself, and so both branches would run."""
    return jnp.zeros((), bool), False


def live_rows(rows: Rows, wanted: Sequence[Wanted], masks: Masks) -> Any:
    """For each row, whether any of `wanted` marks it."""

    def flat(v: int, cut: Cut, factor: Factor) -> Any:
        x = masks.array(factor, v)
        # Along what the cut leaves out, and the factor is constant on, each element is repeated.
        sizes, outer = [], rows.count
        for d, stride in (pair for pair in cut if x.shape[pair[0]] > 1):
            sizes += [(1, outer // stride // x.shape[d]), (x.shape[d], x.shape[d])]
            outer = stride
        own, every = zip(*sizes, (1, outer), strict=True)
        x = jnp.moveaxis(x, [d for d, _ in cut], range(len(cut)))
        return jnp.broadcast_to(x.reshape(own), every).reshape(-1)

    marks = ([flat(*each) for each in own.values()] for own in wanted)
    return functools.reduce(operator.or_, (functools.reduce(operator.and_, m) for m in marks))


def _run_member(
    graph: Graph, member: Member, operands: list[Any], trip: Trip, masks: Masks, quirks: Quirks
) -> Sequence[Any]:
    node = graph.nodes[member.node]
    cuts = dict(zip((*node.ins, *node.outs), (*member.ins, *member.outs), strict=True))
    old = {v: graph.values[v] for v in cuts}
    new: Any = {v: value.resized(trip.shape(value.shape, cuts[v])) for v, value in old.items()}
    node = dataclasses.replace(node, params=ops.resized_params(node, graph.values, new))

    def cutter(x: Any, v: int, axes: Sequence[int]) -> Any:
        return x if dict(cuts[v]).keys().isdisjoint(axes) else trip.read(x, cuts[v])

    masks = masks.inside(cutter)
    operands = masks.guarded(member.node, node.ins, operands, 0)
    if member.sums and trip.fresh is not None:
        # The last trip repeats some rows, which must not be added twice.
        rule = ops.rule(node.op)
        for i in range(2) if rule.multiplicative else range(len(node.ins))[rule.additive]:
            if member.ins[i] and member.ins[i][-1][1] == 1:
                x, axis = operands[i], member.ins[i][-1][0]
                fresh = lax.broadcast_in_dim(trip.fresh, x.shape, (axis,))
                operands[i] = lax.select(fresh, x, jnp.zeros_like(x))
    outs = bind(graph, node, operands, quirks, looped=True)
    return masks.guarded(member.node, node.outs, outs, len(node.ins))
