"""From the jaxpr of a gradient step to a graph, with control flow and its transpose as one loop."""

import collections
import dataclasses
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef

from jaxckpt._base.compat import scan_arity
from jaxckpt._planner.frontend import pairs
from jaxckpt._planner.frontend.control import Readers
from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.frontend.stretches import Stretching
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import (
    COND,
    NO_PORTS,
    SCAN,
    SHARD_MAP,
    WHILE,
    Body,
    Carry,
    Form,
    Loop,
    Node,
    Ports,
)


class Flattener(Stretching):
    """Builds the `graph` of a jaxpr from (*inputs, cotangent) to (*outputs, *gradients).

    Args:
        step: The jaxpr.
        outputs: How many of its results are not gradients.
        opens: Whether to look inside all control flow, and add the step's other forms.
        replay: The same step with its loops laid open, and the bytes that this bears on.
    """

    def __init__(
        self,
        step: Jaxpr,
        outputs: int,
        *,
        opens: bool = True,
        replay: tuple[Jaxpr, int] | None = None,
    ) -> None:
        super().__init__(opens=opens)
        env: dict[Any, int] = {}
        body = self._step(step, outputs, env)
        *inputs, cotangent = given = [self._read(env, var) for var in step.invars]
        external, forms = self._external(body), []
        if replay and self._opens_control_flow:
            other = self._step(replay[0], outputs, dict(zip(replay[0].invars, given, strict=True)))
            external |= self._external(other)
            forms.append(Form("opened loops", self._as_results(other, body), replay[1]))
        self._graph = dataclasses.replace(
            self._graph, step=body, inputs=tuple(inputs), cotangent=cotangent, external=external
        )
        for form in [Form("", body, 0), *forms] if self._opens_control_flow else ():
            forms += self._in_stretches(form)
        self.graph = dataclasses.replace(self._graph, forms=tuple(forms))

    def _step(self, step: Jaxpr, outputs: int, env: dict[Any, int]) -> Body:
        cotangent_known = (
            i for i, eqn in enumerate(step.eqns) if any(v is step.invars[-1] for v in eqn.invars)
        )
        boundary, scope = next(cotangent_known, len(step.eqns)), Scope()
        self._run(scope, step.eqns[:boundary], env)
        forward = len(scope.nodes)
        self._run(scope, step.eqns[boundary:], env)
        results = [self._read(env, var) for var in step.outvars]
        halves = pairs.Halves(scope.nodes, forward, results)
        for rewrite in (pairs.distributed, pairs.oriented):
            halves = rewrite(self._graph, halves, self._copy)
        scope.nodes, forward, results = halves
        return self._body(scope, forward, results[:outputs], results[outputs:])

    def _as_results(self, other: Body, step: Body) -> Body:
        """Another form of the step, which gives its results under the step's own numbers."""
        halves, done = [list(other.forward), list(other.backward)], set[int]()
        for half, ours, theirs in zip(halves, step[2:], other[2:], strict=True):
            for v, u in zip(ours, theirs, strict=True):
                if v in self._producers and v not in done:
                    done.add(v)
                    eqn = jax.make_jaxpr(lambda x: x.copy())(self.avals[v]).eqns[0]
                    origin = self._producers[v].origin
                    half.append(self._copied(Node("same", (u,), (v,), eqn=eqn, origin=origin)))
        return Body(tuple(halves[0]), tuple(halves[1]), step.outputs, step.gradients)

    def _copy(self, node: Node) -> int:
        """Adds a node that is merged with no other, and returns its number."""
        self._add(scope := Scope(), node, [self.avals[v] for v in node.outs])
        return scope.nodes[0]

    def _external(self, step: Body) -> frozenset[int]:
        """The results, and the values that turn into them in place."""
        nodes, values = self._graph.nodes, self._graph.values
        readers = collections.Counter(v for n in step.backward for v in set(nodes[n].ins))
        made = {v for n in step.backward for v in nodes[n].outs}
        found = list(step.gradients)
        for v in found:
            producer = self._producers.get(v)
            if producer and (
                producer.op in ops.ELEMENTWISE | ops.VIEWS or producer.op == "scatter-add"
            ):
                size = values[v].elements * values[v].itemsize
                alike = [u for u in producer.ins if values[u].elements * values[u].itemsize == size]
                alike = [u for u in alike if u in made and readers[u] == 1]
                # XLA scatters straight into the other operand of a sum.
                scattered = [u for u in alike if self._producers[u].op == "scatter-add"]
                found += scattered + [u for u in alike if u not in scattered][:1]
        return frozenset((*step.outputs, *found))

    def _body(self, scope: Scope, boundary: int, outputs: list[int], gradients: list[int]) -> Body:
        """Drops dead nodes and opens loops, in a scope that is forward up to `boundary`."""
        graph, first = self._graph, set(scope.nodes[:boundary])
        live = graph.needed(scope.nodes, (*outputs, *gradients))
        readers: dict[int, set[int]] = {v: {-1} for v in (*outputs, *gradients)}
        for n in live:
            for v in graph.nodes[n].ins:
                readers.setdefault(v, set()).add(n)
        outermost = self._invariants is None and self._opens_control_flow
        self._invariants = hoisted = Scope() if outermost else self._invariants
        for n in live:
            node = graph.nodes[n]
            if node.op in (SCAN, WHILE, COND, SHARD_MAP):
                later = {m for v in node.outs for m in readers.get(v, ())} - first - {-1}
                self._open_any(n, sorted(later) if n in first else [], readers)
        if outermost and hoisted:
            self._invariants, live = None, [*hoisted.nodes, *live]
            first.update(hoisted.nodes)
        live = graph.needed(live, (*outputs, *gradients))
        halves = ([n for n in live if (n in first) == half] for half in (True, False))
        return Body(*map(tuple, (*halves, outputs, gradients)))

    def _open_any(self, n: int, later: list[int], readers: Readers) -> None:
        """Opens control flow, together with its transpose if that is among `later`."""
        node = self._graph.nodes[n]
        if node.op == SCAN and (pair := [m for m in later if self._transposes(m, n)]):
            self._join(n, pair[0], readers)
        elif not self._opens_control_flow or not self._can_open(node):
            return
        elif node.op == COND:
            self._open_cond(n, self._partner(n, later, readers), readers)
        elif node.op == SHARD_MAP:
            self._open_shard_map(n, self._partner(n, later, readers), readers)
        elif node.op == WHILE:
            self._open_while(n)
        elif node.params["length"]:
            self._open_scan(n)

    def _open_scan(self, n: int) -> None:
        """Opens a scan that has no transpose."""
        node, scope = self._graph.nodes[n], Scope()
        ports = self._open(scope, node, {}, moves=False)
        outputs = [*(c.leave for c in ports.carries), *(y for _, y in ports.ys)]
        body, params = self._body(scope, len(scope.nodes), outputs, []), node.params
        loop = Loop(params["length"], params["reverse"], body, ports, NO_PORTS, self._value(None))
        self._install(n, None, loop)

    def _transposes(self, backward: int, forward: int) -> bool:
        """Whether one scan runs back over what another has stacked."""
        b, f = self._graph.nodes[backward], self._graph.nodes[forward]
        return (
            b.op == "scan"
            and b.params["length"] == f.params["length"] > 1
            and b.params["reverse"] != f.params["reverse"]
            and not set(b.ins[sum(scan_arity(b.eqn)) :]).isdisjoint(f.outs[scan_arity(f.eqn)[1] :])
            and not any(isinstance(self.avals[v], AbstractRef) for v in (*f.ins, *b.ins))
        )

    def _join(self, forward: int, backward: int, readers: dict[int, set[int]]) -> None:
        """Replaces a scan and its transpose with the two directions of a loop."""
        nodes, scope = self._graph.nodes, Scope()
        f, b = nodes[forward], nodes[backward]
        there = self._open(scope, f, {})
        boundary, fixed = len(scope.nodes), set(b.ins[: sum(scan_arity(b.eqn))])
        private = {
            whole: one
            for whole, one in there.ys
            if readers.get(whole, set()) <= {backward} and whole not in fixed
        }
        back = self._open(scope, b, {**dict(there.xs), **private})
        there = there._replace(ys=tuple(y for y in there.ys if y[0] not in private))
        # The backward direction may run forward steps again, and so needs their inputs too.
        own = (x for x in back.xs if x[0] not in private)
        back = back._replace(
            xs=tuple(dict.fromkeys((*there.xs, *own))),
            ys=tuple(self._cast_early(scope, b, *y, readers) for y in back.ys),
        )
        outputs, gradients = (
            [*(c.leave for c in p.carries), *(y for _, y in p.ys)] for p in (there, back)
        )
        body = self._body(scope, boundary, outputs, gradients)
        residuals = self._value(None)
        loop = Loop(f.params["length"], f.params["reverse"], body, there, back, residuals)
        self._install(forward, backward, loop)

    def _open(
        self, scope: Scope, scan: Node, slices: dict[int, int], *, moves: bool = True
    ) -> Ports:
        """Flattens a scan's body into `scope`. `slices` has the stacked values already opened.

        If it `moves` them, broadcasts and casts of its operands are made inside.
        """
        body, (consts, carries) = scan.params["jaxpr"], scan_arity(scan.eqn)
        avals = body.in_avals
        ins = [self._sunk(scope, v) if moves else v for v in scan.ins[:consts]]
        ins += [self._value(aval) for aval in avals[consts : consts + carries]]
        xs: dict[int, int] = {}
        for whole, aval in zip(
            scan.ins[consts + carries :], avals[consts + carries :], strict=True
        ):
            # Stacked weights are cast a layer at a time, so that no whole copy of them exists.
            cast = self._producers.get(whole)
            sinks = moves and cast and self._is_movable_cast(cast)
            sinks = sinks and cast and cast.ins[0] not in self._producers
            source = cast.ins[0] if cast and sinks else whole
            if source not in slices:
                slices[source] = self._value(self._retyped(aval, source) if sinks else aval)
            xs[source] = slices[source]
            ins.append(self._cast(scope, cast, xs[source]) if cast and sinks else xs[source])
        outs = self._call(scope, body, ins, scan.origin)
        ends = (side[:carries] for side in (scan.ins[consts:], ins[consts:], outs, scan.outs))
        return Ports(
            tuple(Carry(*each) for each in zip(*ends, strict=True)),
            tuple(xs.items()),
            tuple(zip(scan.outs[carries:], outs[carries:], strict=True)),
        )

    def _is_movable_cast(self, node: Node) -> bool:
        if node.op != "convert_element_type" or not node.outs:
            return False
        before, after = (self.avals[v].sharding for v in (*node.ins, *node.outs))
        return before == after

    def _retyped(self, aval: Any, like: int) -> Any:
        return aval.update(dtype=self.avals[like].dtype, weak_type=self.avals[like].weak_type)

    def _cast(self, scope: Scope, cast: Node, one: int) -> int:
        """Applies the cast of a stacked value to one step's."""
        aval = self._retyped(self.avals[one], cast.outs[0])
        node = dataclasses.replace(cast, ins=(one,), params={**cast.params, "sharding": None})
        return self._add(scope, node, [aval])[0]

    def _cast_early(
        self, scope: Scope, scan: Node, whole: int, one: int, readers: dict[int, set[int]]
    ) -> tuple[int, int]:
        """A stacked gradient and one step's. If all that reads it is a cast, the loop does that."""
        nodes, (n, *others) = self._graph.nodes, readers.get(whole, [-1])
        if others or n < 0 or not self._is_movable_cast(cast := nodes[n]):
            return whole, one
        nodes[n] = dataclasses.replace(cast, ins=(), outs=())
        self._producers[cast.outs[0]] = scan
        return cast.outs[0], self._cast(scope, cast, one)
