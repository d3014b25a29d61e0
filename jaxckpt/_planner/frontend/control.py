"""Opening a scan, while loop, `cond` or `shard_map`, so that plans reach inside and through it.

Each becomes a `Loop`, whose bodies are nodes of the same graph. One that has a transpose is joined
with it: the two share a body, and what one passes to the other is the schedule's to choose.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax

from jaxckpt._base.private.equations import shard_map_like
from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.inside import Inside
from jaxckpt._planner.frontend.scopes import BodyScope, Place
from jaxckpt._planner.frontend.unopened import TEST, Control, Port, Role, control_of, is_changed
from jaxckpt._planner.ir.graph import (
    COND,
    LOOP_BACKWARD,
    LOOP_FORWARD,
    NO_PORTS,
    SCAN,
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
ReaderTable = dict[int, set[int]]
# Makes the body of a scope, given its outputs and its gradients, and opens the loops in it.
Finish = Callable[[BodyScope, Sequence[int], Sequence[int]], Body]


class _PortedBody(NamedTuple):
    """One body, with the ports of each direction."""

    body: Body
    forward: Ports
    backward: Ports


@dataclasses.dataclass(frozen=True)
class Opening:
    """The node at `forward`, and its transpose at `backward` if it has one, to be made a loop."""

    builder: Builder
    finish: Finish
    place: Place
    readers: ReaderTable
    forward: int
    backward: int | None

    def open(self) -> None:
        builder, node = self.builder, self._node
        changes = builder.changes
        if any(is_changed(builder.graph.nodes[n]) for n in self._directions):
            builder.changes += 1
        if node.op == SHARD_MAP:
            with builder.hoisting(None):  # Nothing may leave it but through a port.
                loop = under_axes_of(node, self._mapped)
        else:
            loop = {SCAN: self._scan, WHILE: self._while, COND: self._cond}[node.op]()
        changed = builder.changes > changes
        if self.backward is None:
            loop = loop._replace(operands=() if changed else node.ins)
        install(builder, self.forward, self.backward, loop)
        if changed or node.op == WHILE:
            self._count_flops(loop)

    @property
    def _node(self) -> Node:
        return self.builder.graph.nodes[self.forward]

    @property
    def _directions(self) -> list[int]:
        return [n for n in (self.forward, self.backward) if n is not None]

    def _count_flops(self, loop: Loop) -> None:
        nodes = self.builder.graph.nodes
        for n, half in zip(self._directions, loop.body.halves, strict=False):
            flops = loop.length * sum(nodes[m].flops for m in half)
            nodes[n] = dataclasses.replace(nodes[n], flops=flops)

    def _scan(self) -> Loop:
        params = self._node.params
        return Loop(params["length"], params["reverse"], *self._part(0), self.builder.value(None))

    def _mapped(self) -> Loop:
        return Loop(1, False, *self._part(0), self.builder.value(None), SHARD_MAP)

    def _cond(self) -> Loop:
        control = control_of(self._node)
        bodies, forward, backward = zip(*map(self._part, range(len(control.parts))), strict=True)
        there, back = (
            Ports((), (), tuple(y for ports in side for y in ports.ys), control.choice)
            for side in (forward, backward)
        )
        back = NO_PORTS if self.backward is None else back
        return Loop(1, False, merged(bodies), there, back, self.builder.value(None), COND, bodies)

    def _while(self) -> Loop:
        control, test = control_of(self._node), self._inside()
        test.run(control.parts[0])
        tested = self.finish(test.scope, [test.values.pop(TEST)], [])
        step = self._inside()
        step.values.update(test.values)
        step.run(control.parts[1])
        ports = self._ports(step, self.forward, control, ())._replace(control=tested.outputs)
        bodies = tested, self.finish(step.scope, _results(ports), [])
        trips, residuals = tuning.ASSUMED_TRIPS, self.builder.value(None)
        return Loop(trips, False, merged(bodies), ports, NO_PORTS, residuals, WHILE, bodies)

    def _inside(self) -> Inside:
        # JAX hoists values out of scans alone. A loop that may run as written keeps its operands.
        is_scan = self._node.op == SCAN
        scope = BodyScope(outer=self.place, borrows=is_scan)
        return Inside(self.builder, scope, moves=is_scan and self.backward is not None)

    def _part(self, i: int) -> _PortedBody:
        """A scan's or a `shard_map`'s body, or one branch."""
        builder, first, inside = self.builder, control_of(self._node), self._inside()
        private = self._private(first)
        builder.private.update(port.value for port in private)
        builder.begin_direction(inside.scope)
        inside.run(first.parts[i])
        there = self._ports(inside, self.forward, first, private)
        back = NO_PORTS
        if self.backward is not None:
            second = control_of(builder.graph.nodes[self.backward])
            inside.turn(private)
            builder.begin_direction(inside.scope)
            inside.run(second.parts[i])
            # Its `xs` have those of the forward direction too, whose steps it may run again.
            back = self._ports(inside, self.backward, second, self._unread(self.backward))
            if self._node.op == SCAN:
                back = back._replace(ys=tuple(self._cast_early(inside, *y) for y in back.ys))
        return _PortedBody(self.finish(inside.scope, _results(there), _results(back)), there, back)

    def _unread(self, n: int) -> list[Port]:
        """The results that a node can do without. A primitive that may run as written has none."""
        node = self.builder.graph.nodes[n]
        results = control_of(node).results if is_changed(node) else ()
        return [port for port in results if port.value not in self.readers]

    def _private(self, first: Control) -> list[Port]:
        """The results that need not leave the loop: at most its transpose reads them."""
        if self.backward is None:
            return self._unread(self.forward)
        reads = control_of(self.builder.graph.nodes[self.backward]).reads
        # One that is read whole though it is stacked, or under another spec, has to pass outside.
        outside = {port.value for port in set(reads).difference(first.results)}
        return [
            port
            for port in first.results
            if self.readers.get(port.value, set()) <= {self.backward} and port.value not in outside
        ]

    def _ports(self, inside: Inside, n: int, control: Control, private: Sequence[Port]) -> Ports:
        """The ports of the direction whose calls have just been added."""
        node, values = self.builder.graph.nodes[n], inside.values
        if node.op == SCAN:
            rows = self.builder.rows(inside.scope, node, [values[p] for p in control.results])
            values.update(zip(control.results, rows, strict=True))
        carries = (
            Carry(initial, values[Port(Role.ENTER, v)], values[Port(Role.LEAVE, v)], v)
            for v, initial in control.carries.items()
        )
        hidden = set(private)
        public = [port for port in control.results if port not in hidden]
        return Ports(
            tuple(carries),
            tuple((port.value, one) for port, one in inside.xs.items()),
            tuple((port.value, values[port]) for port in public),
            specs=tuple(port.spec for port in (*inside.xs, *public) if node.op == SHARD_MAP),
        )

    def _cast_early(self, inside: Inside, whole: int, one: int) -> tuple[int, int]:
        """A stacked gradient and one step's. If all that reads it is a cast, the loop does that."""
        builder, (n, *others) = self.builder, self.readers.get(whole, [-1])
        if others or n < 0 or not builder.is_movable_cast(cast := builder.graph.nodes[n]):
            return whole, one
        builder.graph.nodes[n] = dataclasses.replace(cast, ins=(), outs=())
        builder.producers[cast.outs[0]] = builder.producers[whole]
        return cast.outs[0], inside.cast(cast, one)


def _results(ports: Ports) -> list[int]:
    return [*(carry.leave for carry in ports.carries), *(one for _, one in ports.ys)]


def install(builder: Builder, forward: int, backward: int | None, loop: Loop) -> None:
    """Replaces a node, and its transpose if it has one, with the directions of a loop."""
    nodes, body = builder.graph.nodes, loop.body
    inner = {v for n in body.nodes for v in nodes[n].outs}
    for ports in loop.forward, loop.backward:
        inner.update((*(c.enter for c in ports.carries), *(x for _, x in ports.xs)))

    def from_outside(ports: Ports, body_nodes: Sequence[int], more: Sequence[int]) -> list[int]:
        read = (*(v for n in body_nodes for v in nodes[n].ins), *more)
        given = (*(c.initial for c in ports.carries), *(v for v, _ in ports.xs))
        return [*(v for v in read if v not in inner), *given]

    def given_out(ports: Ports) -> list[int]:
        return [*(c.final for c in ports.carries), *(v for v, _ in ports.ys)]

    def replace(n: int, op: str, ins: list[int], outs: list[int], own: Sequence[int]) -> None:
        nodes[n] = dataclasses.replace(
            nodes[n],
            op=op,
            ins=tuple(dict.fromkeys(ins)),
            outs=tuple(dict.fromkeys(outs)),
            params={},
            settings="",
            effectful=any(nodes[m].effectful for m in own),
            loop=loop,
        )

    ports = loop.forward
    ins = from_outside(ports, body.forward, body.outputs + ports.control + (loop.operands or ()))
    replace(forward, LOOP_FORWARD, ins, [*given_out(ports), loop.residuals], body.forward)
    if backward is not None:
        # The backward direction may run forward nodes again, and so needs what they read too.
        ports = loop.backward
        ins = from_outside(ports, body.forward + body.backward, body.outputs + body.gradients)
        replace(backward, LOOP_BACKWARD, [*ins, loop.residuals], given_out(ports), body.backward)


def merged(parts: Sequence[Body]) -> Body:
    """The body that has all the nodes and results of a loop's parts."""
    return Body(*(sum(field, ()) for field in zip(*parts, strict=True)))


def under_axes_of(node: Node, function: Callable[[], T]) -> T:
    """Calls a function where a node's body runs. Rewriting it may need a `shard_map`'s axes."""
    if (node.loop.kind if node.loop else node.op) != SHARD_MAP:
        return function()
    found = []
    jax.eval_shape(shard_map_like(node.eqn.params, lambda: found.append(function()), (), None))
    return found[0]
