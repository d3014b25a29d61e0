"""Opening `cond`, `while_loop` and `shard_map`, so that plans reach inside and through them.

Each becomes a `Loop`, whose bodies are nodes of the same graph. A `cond` or a `shard_map` is joined
with its transpose, as a scan is: what one passes to the other is then the schedule's to choose.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.core import ShapedArray

from jaxckpt._base.compat import shard_map_like
from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.inline import Inliner, Scope
from jaxckpt._planner.ir.graph import (
    COND,
    LOOP_BACKWARD,
    LOOP_FORWARD,
    NO_PORTS,
    SHARD_MAP,
    WHILE,
    Body,
    Carry,
    Loop,
    Node,
    Ports,
)

T = TypeVar("T")
# For each value, the nodes that read it. -1 stands for whoever reads the body's results.
Readers = dict[int, set[int]]
_MESH_SETTINGS = ("mesh", "newly_manual_axes", "check_vma")


class ControlFlow(Inliner, abc.ABC):
    """Turns nodes that call other programs into loops."""

    @abc.abstractmethod
    def _body(self, scope: Scope, boundary: int, outputs: list[int], gradients: list[int]) -> Body:
        """The body of a scope that is forward up to `boundary`, with its control flow opened."""

    def _can_open(self, node: Node) -> bool:
        """Refs, tokens and sums that are pending over devices can't be carried or sliced."""

        def is_plain(aval: Any) -> bool:
            if not isinstance(aval, ShapedArray) or aval.dtype == jax.dtypes.float0:
                return False
            kinds = aval.manual_axis_type, aval.sharding.spec
            return not any(kind.unreduced or kind.reduced for kind in kinds)

        return all(is_plain(self.avals[v]) for v in (*node.ins, *node.outs))

    def _partner(self, forward: int, later: Iterable[int], readers: Readers) -> int | None:
        """The `cond` or `shard_map` among `later` that reads the residuals of one."""
        nodes, f = self._graph.nodes, self._graph.nodes[forward]
        if f.params.get("branches_platforms") is not None:
            return None
        for n in later:
            b = nodes[n]
            if b.op != f.op or not self._can_open(b) or not self._private(forward, n, readers):
                continue
            if f.op == COND and f.ins[0] == b.ins[0]:
                return n
            if f.op == SHARD_MAP and all(f.params[k] == b.params[k] for k in _MESH_SETTINGS):
                return n
        return None

    def _private(self, forward: int, backward: int | None, readers: Readers) -> set[int]:
        """The results of one node that only another reads."""
        return {v for v in self._graph.nodes[forward].outs if readers.get(v) == {backward}}

    def _open_cond(self, forward: int, backward: int | None, readers: Readers) -> None:
        f = self._graph.nodes[forward]
        b = None if backward is None else self._graph.nodes[backward]
        private = self._private(forward, backward, readers)
        public = [v for v in f.outs if b is None or (v in readers and v not in private)]
        parts = []
        for i, branch in enumerate(f.params["branches"]):
            scope, gradients = Scope(), []
            own = dict(zip(f.outs, self._call(scope, branch, f.ins[1:], f.origin), strict=True))
            boundary = len(scope.nodes)
            if b:
                operands = [own[v] if v in private else v for v in b.ins[1:]]
                gradients = self._call(scope, b.params["branches"][i], operands, b.origin)
            parts.append(self._body(scope, boundary, [own[v] for v in public], gradients))

        def ports(outer: Sequence[int], inner: Iterable[Sequence[int]]) -> Ports:
            pairs = (pair for results in inner for pair in zip(outer, results, strict=True))
            return Ports((), (), tuple(pairs), f.ins[:1])

        there = ports(public, (part.outputs for part in parts))
        back = ports(b.outs, (part.gradients for part in parts)) if b else NO_PORTS
        loop = Loop(1, False, merged(parts), there, back, self._value(None), COND, tuple(parts))
        self._install(forward, backward, loop)

    def _open_while(self, n: int) -> None:
        node = self._graph.nodes[n]
        tested = node.params["cond_nconsts"]
        fixed = tested + node.params["body_nconsts"]
        entering = [
            self._value(aval) for aval in node.params["body_jaxpr"].in_avals[fixed - tested :]
        ]
        parts = []
        for key, consts in (
            ("cond_jaxpr", node.ins[:tested]),
            ("body_jaxpr", node.ins[tested:fixed]),
        ):
            scope = Scope()
            results = self._call(scope, node.params[key], [*consts, *entering], node.origin)
            parts.append(self._body(scope, len(scope.nodes), results, []))
        ends = zip(node.ins[fixed:], entering, parts[1].outputs, node.outs, strict=True)
        ports = Ports(tuple(Carry(*each) for each in ends), (), (), parts[0].outputs)
        trips, residuals = tuning.ASSUMED_TRIPS, self._value(None)
        self._graph.nodes[n] = dataclasses.replace(node, flops=node.flops * trips)
        loop = Loop(trips, False, merged(parts), ports, NO_PORTS, residuals, WHILE, tuple(parts))
        self._install(n, None, loop)

    def _open_shard_map(self, forward: int, backward: int | None, readers: Readers) -> None:
        f, scope = self._graph.nodes[forward], Scope()

        def flatten() -> Loop:
            there, back = self._shards(scope, f, {}), NO_PORTS
            boundary = len(scope.nodes)
            if backward is not None:
                b = self._graph.nodes[backward]
                read = self._private(forward, backward, readers)
                given = {y: one for y, one in there.ys.items() if y[0] in read}
                wanted = set(zip(b.ins, b.params["in_specs"], strict=True))
                # A value that is read under another spec has to pass through the outside.
                outside = {v for v, _ in wanted - given.keys()}
                given = {y: one for y, one in given.items() if y[0] not in outside}
                shards = self._shards(scope, b, there.xs | given)
                own = {x: one for x, one in shards.xs.items() if x not in given}
                back = _Shards(there.xs | own, shards.ys).ports()
                there = there._replace(ys={y: v for y, v in there.ys.items() if y not in given})
            body = self._body(scope, boundary, [*there.ys.values()], [y for _, y in back.ys])
            return Loop(1, False, body, there.ports(), back, self._value(None), SHARD_MAP)

        # Nothing may leave it but through a port.
        invariants, self._invariants = self._invariants, None
        self._install(forward, backward, on_each_device(f.params, flatten))
        self._invariants = invariants

    def _shards(self, scope: Scope, node: Node, known: dict[Any, int]) -> "_Shards":
        """Flattens the body of a `shard_map`. `known` has the shards of values, by their specs."""
        body = node.params["jaxpr"]
        operands = list(zip(node.ins, node.params["in_specs"], strict=True))
        xs: dict[Any, int] = {}
        for x, var in zip(operands, getattr(body, "jaxpr", body).invars, strict=True):
            if x not in xs:
                xs[x] = known[x] if x in known else self._value(var.aval)
        results = self._call(scope, body, [xs[x] for x in operands], node.origin)
        ys = zip(zip(node.outs, node.params["out_specs"], strict=True), results, strict=True)
        return _Shards(xs, dict(ys))

    def _sunk(self, scope: Scope, v: int) -> int:
        """A copy inside a loop of a broadcast that JAX has hoisted, and so would store."""
        producer = self._producers.get(v)
        if producer is None or producer.op != "broadcast_in_dim":
            return v
        copy = dataclasses.replace(producer, ins=tuple(self._sunk(scope, u) for u in producer.ins))
        return self._add(scope, copy, [self.avals[v]])[0]

    def _install(self, forward: int, backward: int | None, loop: Loop) -> None:
        """Replaces a node, and its transpose if it has one, with the directions of a loop."""
        nodes, body = self._graph.nodes, loop.body
        if backward is None:
            loop = loop._replace(operands=nodes[forward].ins)
        inner = {v for n in (*body.forward, *body.backward) for v in nodes[n].outs}
        for ports in loop.forward, loop.backward:
            inner.update((*(c.enter for c in ports.carries), *(x for _, x in ports.xs)))

        # The backward direction may run forward nodes again, and so needs what they read too.
        whole = Body(body.forward + body.backward, (), body.outputs + body.gradients, ())
        for n, op, ports, reach in (
            (forward, LOOP_FORWARD, loop.forward, body),
            (backward, LOOP_BACKWARD, loop.backward, whole),
        ):
            if n is None:
                continue
            read = (*(v for m in reach.forward for v in nodes[m].ins), *reach.outputs)
            if op == LOOP_FORWARD:
                read += ports.control + (loop.operands or ())
            ins = [v for v in read if v not in inner]
            ins += [*(c.initial for c in ports.carries), *(v for v, _ in ports.xs)]
            outs = [*(c.final for c in ports.carries), *(v for v, _ in ports.ys)]
            (outs if op == LOOP_FORWARD else ins).append(loop.residuals)
            own = body.forward if op == LOOP_FORWARD else body.backward
            effectful = any(nodes[m].effectful for m in own)
            nodes[n] = dataclasses.replace(
                nodes[n],
                op=op,
                ins=tuple(dict.fromkeys(ins)),
                outs=tuple(dict.fromkeys(outs)),
                params={},
                settings="",
                effectful=effectful,
                loop=loop,
            )


class _Shards(NamedTuple):
    """One device's part of each (value, spec) that a `shard_map` reads, and that it writes."""

    xs: dict[Any, int]
    ys: dict[Any, int]

    def ports(self) -> Ports:
        xs, ys = (tuple((v, one) for (v, _), one in side.items()) for side in self)
        return Ports((), xs, ys, specs=tuple(spec for side in self for _, spec in side))


def merged(parts: Sequence[Body]) -> Body:
    """The body that has all the nodes and results of a loop's parts."""
    return Body(*(sum(field, ()) for field in zip(*parts, strict=True)))


def on_each_device(params: Any, function: Callable[[], T]) -> T:
    """Calls a function under a `shard_map`'s axes, which rewriting its equations may need."""
    found = []
    jax.eval_shape(shard_map_like(params, lambda: found.append(function()), (), None))
    return found[0]
