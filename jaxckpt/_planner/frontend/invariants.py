"""Moving large values that every step of a scan shares into the scan, where they can be sliced.

    for step in range(n):                   JAX computes `table[ends]` once, before the loop, and
        x = f(x, table[ends])               so stores a row for each edge. Inside, those rows are
                                            made and used a slice at a time.

If the user has computed such a value before the loop, its cotangent is added up over the steps, and
only then carried back to the table. That last part is linear, so each step can do it for itself:

    total = sum(parts);  g = back(total)        becomes        g = sum(back(part) for part in parts)

Both repeat work in every step. So they make another form of the step, and the solver chooses.
"""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.ad import add_jaxvals, zeros_like_aval

from jaxckpt._base.jaxprs import applied
from jaxckpt._base.private.equations import scan_arity
from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.inline import Scope, callee
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.frontend.rewriting import traced
from jaxckpt._planner.frontend.scopes import BodyScope
from jaxckpt._planner.frontend.unopened import (
    BodyCall,
    Control,
    Port,
    Role,
    control_of,
    with_control,
)
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, Graph, Node
from jaxckpt._planner.ir.linearity import is_linear
from jaxckpt._planner.ir.schedule import reads

# A value is worth moving if it is this many times what the scan carries, and what it is made from.
_GAIN = 2
# What it is made from moves with it, down to this share of its bytes.
_MOVES_ALONG = 1 / 8
# Nodes that move for one value. An edge's network with its derivative has about fifty.
_MOST_NODES = 200


class _Total(NamedTuple):
    """A carry that only adds up, with the linear nodes that then make small `results` of it."""

    final: int
    nodes: list[int]
    results: list[int]


class _Sinking(NamedTuple):
    """What moves into one scan.

    Attributes:
        nodes: The nodes that each step repeats before its own, in order.
        size: The bytes of the largest value that is then no longer whole.
    """

    nodes: list[int]
    totals: list[_Total]
    size: int


def largest(builder: Builder, scope: BodyScope, results: Sequence[int]) -> int:
    """The bytes of the largest value that is worth moving into one of a body's scans."""
    return max((move.size for _, move in _moves(builder, scope, results)), default=0)


def move_inside(builder: Builder, scope: BodyScope, results: Sequence[int]) -> None:
    """Changes a body's scans, before they are opened. All values keep their numbers."""
    for n, move in _moves(builder, scope, results):
        if move.nodes or move.totals:
            _apply(builder, scope, n, move)


def _moves(
    builder: Builder, scope: BodyScope, results: Sequence[int]
) -> Iterator[tuple[int, _Sinking]]:
    graph = builder.graph
    for n in [n for n in scope.nodes if graph.nodes[n].op == SCAN]:
        scan = graph.nodes[n]
        large = any(graph.values[v].size >= tuning.SMALLEST_SLICED for v in scan.ins)
        if large and scan.params["length"] > 1 and builder.can_open(scan):
            live = graph.needed(scope.nodes, results)
            if n in live:
                yield n, _Finder(graph, live, results, n).move()


class _Finder:
    """Finds what is worth moving into the scan `n`."""

    def __init__(
        self, graph: Graph, nodes: Sequence[int], results: Collection[int], n: int
    ) -> None:
        self._graph, self._nodes, self._results = graph, nodes, results
        self._scan, self._after = graph.nodes[n], nodes[nodes.index(n) + 1 :]
        self._makers = {v: m for m in nodes for v in graph.nodes[m].outs}
        self._late = {n, *self._after}

    def _size(self, v: int) -> int:
        return self._graph.values[v].size

    def move(self) -> _Sinking:
        graph, control = self._graph, control_of(self._scan)
        from_zero = (v for v, initial in control.carries.items() if graph.values[initial].zero)
        sums = [v for v in from_zero if _is_total(control, v)]
        state = [self._size(v) for v in control.carries if v not in sums]
        least = max(_GAIN * max(state, default=0), tuning.SMALLEST_SLICED)
        ports = (port for call in control.parts[0] for port in call.ins)
        shared = dict.fromkeys(port.value for port in ports if port.role is Role.WHOLE)

        nodes, totals, size = set[int](), list[_Total](), 0
        for v in (v for v in shared if self._size(v) >= least):
            recipe = self._recipe([v], self._size(v)) or set()
            # Casts and transposes of weights are not made from less, and indices are small beside
            # the rows that they pick.
            grows = any(graph.nodes[m].flops or graph.nodes[m].op == "gather" for m in recipe)
            if grows or not graph.values[v].is_float:
                nodes |= recipe
            if grows:
                size = max(size, self._size(v))
        for v in (v for v in sums if self._size(v) >= least):
            if found := self._total(v):
                totals.append(found[0])
                nodes |= found[1]
                size = max(size, self._size(v))
        return _Sinking([m for m in self._nodes if m in nodes], totals, size)

    def _recipe(self, values: Iterable[int], size: int) -> set[int] | None:
        """The nodes that make `values` again, from much less than `size` bytes of others."""
        recipe, sources, queue = set[int](), set[int](), list(values)
        for v in queue:
            m = self._makers.get(v)
            if m is None or m in recipe:
                continue  # An input of the body exists anyway.
            large = self._size(v) > _MOVES_ALONG * size
            if _is_repeatable(self._graph.nodes[m]) and (large or m in self._late):
                recipe.add(m)
                queue += self._graph.nodes[m].ins
            elif m in self._late:
                return None
            else:
                sources.add(v)
        gains = _GAIN * sum(map(self._size, sources)) <= size
        return recipe if gains and len(recipe) <= _MOST_NODES else None

    def _total(self, total: int) -> tuple[_Total, set[int]] | None:
        """What makes a total small, if that is linear, and the recipe of its other operands."""
        graph, size, chain = self._graph, self._size(total), self._linear_chain(total)
        if not chain or len(chain) > _MOST_NODES or total in self._results:
            return None
        made = [v for m in chain for v in graph.nodes[m].outs]
        read = {v for m in self._after if m not in chain for v in graph.nodes[m].ins}
        results = [v for v in made if v in read or v in self._results]
        if _GAIN * sum(map(self._size, results)) > size:
            return None
        others = {v for m in chain for v in graph.nodes[m].ins}.difference(made, [total])
        recipe = self._recipe(sorted(others), size)
        return None if recipe is None else (_Total(total, chain, results), recipe)

    def _linear_chain(self, total: int) -> list[int] | None:
        """The nodes that read a total or the large values after it, if all are linear in it."""
        graph, least = self._graph, self._size(total) / _GAIN
        varying, large, linear, readers = {total}, {total}, list[int](), set[int]()
        for m in self._after:
            node = graph.nodes[m]
            if varying.isdisjoint(node.ins):
                continue
            if _is_repeatable(node) and is_linear(graph, node, varying):
                varying.update(node.outs)
                linear.append(m)
            elif not large.isdisjoint(node.ins):
                return None
            if not large.isdisjoint(node.ins):
                large.update(v for v in node.outs if self._size(v) > least)
                readers.update(node.outs)
        # A small value may lead back to a large one, as the mean in a layer norm does.
        return graph.needed(linear, readers)


def _is_repeatable(node: Node) -> bool:
    plain = ops.rule(node.op).mergeable or node.op == "scatter-add"
    return plain and not node.effectful and node.op != "optimization_barrier"


def _is_total(control: Control, final: int) -> bool:
    """Whether each step of a scan only adds to a carry, and nothing else in it reads that."""
    enter, leave = Port(Role.ENTER, final), Port(Role.LEAVE, final)
    calls = control.parts[0]
    uses = [
        (call, i) for call in calls for i, port in enumerate(call.ins) if port in (enter, leave)
    ]
    if len(uses) != 1 or uses[0][0].program is None:
        return False
    call, position = uses[0]
    result = _only_adds(call.program, position)
    return call.ins[position] == enter and result is not None and call.outs[result] == leave


def _only_adds(called: Any, position: int) -> int | None:
    """The result of a jaxpr that is an input plus other terms, if nothing else reads that."""
    jaxpr = getattr(called, "jaxpr", called)
    uses = collections.defaultdict[Any, list[tuple[JaxprEqn | None, int]]](list)
    for eqn in (*jaxpr.eqns, None):
        for i, atom in enumerate(eqn.invars if eqn else jaxpr.outvars):
            if not isinstance(atom, Literal):
                uses[atom].append((eqn, i))
    var = jaxpr.invars[position]
    while len(uses[var]) == 1:
        ((eqn, i),) = uses[var]
        if eqn is None:
            return i
        if (result := _added_to(eqn, i)) is None:
            break
        var = eqn.outvars[result]
    return None


def _added_to(eqn: JaxprEqn, position: int) -> int | None:
    """The same for an equation and one of its operands."""
    if op_of(eqn) in ("add", "add_any"):
        operand: Any = eqn.invars[position].aval
        return 0 if operand.shape == getattr(eqn.outvars[0].aval, "shape", None) else None
    if op_of(eqn) == SCAN:
        consts, carried = scan_arity(eqn)
        carry = position - consts
        adds = 0 <= carry < carried and _only_adds(eqn.params["jaxpr"], position) == carry
        return carry if adds else None
    inner = callee(eqn)
    return None if inner is None else _only_adds(inner, position)


def _ports(role: Role, values: Iterable[int]) -> tuple[Port, ...]:
    return tuple(Port(role, v) for v in values)


def _program(builder: Builder, nodes: Sequence[int], outs: Sequence[int]) -> tuple[Any, list[int]]:
    """The jaxpr of some nodes, and the values that are its inputs."""
    graph = builder.graph
    ins = reads(graph, nodes)

    def run(*inputs: Any) -> list[Any]:
        env = dict(zip(ins, inputs, strict=True))
        for node in (graph.nodes[n] for n in nodes):
            # The calls around it are in the origin of the call that runs this program.
            own = node.origin[0], None
            results = applied(node.eqn, [env[v] for v in node.ins], node.params, own)
            env.update(zip(node.outs, results, strict=True))
        return [env[v] for v in outs]

    return traced(builder, run, ins, graph.nodes[nodes[0]]), ins


def _zeros(avals: Sequence[Any]) -> list[Any]:
    return [zeros_like_aval(aval) for aval in avals]


def _with_small_totals(builder: Builder, scan: Node, total: _Total, before: Scope) -> Node:
    """A scan that adds up the `results` of each step's part of a total. `before` gets its zeros."""
    control, origin, results = control_of(scan), scan.origin, total.results

    def zeros(values: Sequence[int]) -> Any:
        return traced(
            builder, functools.partial(_zeros, [builder.avals[v] for v in values]), (), scan
        )

    # Starting from zeros, a step leaves just its own part.
    start = BodyCall(zeros([total.final]), (), _ports(Role.ENTER, [total.final]), origin)
    program, ins = _program(builder, total.nodes, results)
    operands = tuple(Port(Role.LEAVE if v == total.final else Role.WHOLE, v) for v in ins)
    terms = _ports(Role.WHOLE, results)
    shrink = BodyCall(program, operands, terms, builder.graph.nodes[total.nodes[0]].origin)
    sums = []
    for v, term in zip(results, terms, strict=True):
        add = traced(builder, lambda a, b: [add_jaxvals(a, b)], (v, v), scan)
        sums.append(BodyCall(add, (Port(Role.ENTER, v), term), _ports(Role.LEAVE, [v]), origin))
    carries = {v: initial for v, initial in control.carries.items() if v != total.final}
    carries.update(zip(results, builder.call(before, zeros(results), (), origin), strict=True))
    calls = (start, *control.parts[0], shrink, *sums)
    return with_control(scan, control._replace(parts=(calls,), carries=carries))


def _apply(builder: Builder, scope: BodyScope, n: int, move: _Sinking) -> None:
    nodes, scan, before = builder.graph.nodes, builder.graph.nodes[n], Scope()
    for total in move.totals:
        scan = _with_small_totals(builder, scan, total, before)
    made = [v for m in move.nodes for v in nodes[m].outs]
    if made:
        program, ins = _program(builder, move.nodes, made)
        ends = _ports(Role.WHOLE, ins), _ports(Role.WHOLE, made)
        again, control = BodyCall(program, *ends, nodes[move.nodes[0]].origin), control_of(scan)
        scan = with_control(scan, control._replace(parts=((again, *control.parts[0]),)))
    builder.put(n, scan)

    gone = {m for total in move.totals for m in total.nodes}
    forward, backward = (
        [new for m in half if m not in gone for new in ([*before.nodes, n] if m == n else [m])]
        for half in (scope.nodes[: scope.boundary], scope.nodes[scope.boundary :])
    )
    scope.nodes, scope.settled = [*forward, *backward], len(forward)
    # A loop's body would take these values from outside again, if it found them there.
    moved = {*made, *(v for m in gone for v in nodes[m].outs)}
    scope.known = {key: outs for key, outs in scope.known.items() if moved.isdisjoint(outs)}
