"""Another form of the step, in which scans run in stretches with what makes and uses their values.

Each such scan becomes the inner of two loops. The outer one runs over the stretches, hands on the
carries, and adds up the sums. The solver then plans it as it does any loop. The new nodes are added
to the graph, and give the step's own values, so a schedule may use either form.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.core import ShapedArray
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.control import ControlFlow, merged, on_each_device
from jaxckpt._planner.frontend.inline import Scope, settings_of
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, SHARD_MAP, Body, Carry, Form, Loop, Node, Ports
from jaxckpt._planner.ir.stretches import Cut, Stretch, Stretches


@dataclasses.dataclass
class _Outer:
    """An outer loop, while it is built.

    Attributes:
        scan: The forward node of the scan that it is around.
        count: Its steps.
        index: The number of the stretch.
        inner: For each value and axis that is made in stretches, one stretch's.
        before: The nodes that run before the direction that is being built. `after` follow it.
    """

    scan: Node
    count: int
    index: int
    scope: Scope = dataclasses.field(default_factory=Scope)
    inner: dict[tuple[int, int | None], int] = dataclasses.field(default_factory=dict)
    before: Scope = dataclasses.field(default_factory=Scope)
    after: Scope = dataclasses.field(default_factory=Scope)
    carries: list[Carry] = dataclasses.field(default_factory=list)
    ys: list[tuple[int, int]] = dataclasses.field(default_factory=list)


class Stretching(ControlFlow):
    """Adds the forms of a step in which scans run in stretches."""

    def _in_stretches(self, form: Form) -> Iterator[Form]:
        """One form with long stretches for each scan, and one for the least memory."""
        seen: list[list[Any]] = [[]]
        for name, least in ("stretches", False), ("short stretches", True):
            made: list[Any] = []
            body = self._stretch_body(form.step, least, made)
            if made not in seen:
                seen.append(made)
                name = f"{form.name} and {name}" if form.name else name
                yield Form(name, body, max(stacked for stacked, *_ in made))

    def _stretch_body(self, body: Body, least: bool, made: list[Any]) -> Body:
        """A body with its scans in stretches, at any depth. `made` gets a line for each."""
        nodes = self._graph.nodes
        for n in [n for n in body.forward if nodes[n].paired]:
            body = self._stretch_inside(body, n, least, made)
        scans = [n for n in body.forward if nodes[n].paired and self._loop(n).kind == SCAN]
        finder = None
        for n in scans:
            if n not in body.forward:
                continue  # It has joined another's stretch.
            # A copy, as a graph remembers the sizes of the values that it had.
            finder = finder or Stretches(dataclasses.replace(self._graph), body)
            if stretch := finder.around(n, set(scans).intersection(body.forward) if least else ()):
                size = self._steps_in(stretch, self._loop(n), least)
                made.append((stretch.stacked, stretch.whole, size))
                body, finder = self._nested(body, n, stretch, size), None
        return body

    def _stretch_inside(self, body: Body, n: int, least: bool, made: list[Any]) -> Body:
        """A body in which the loop at `n` has stretches inside."""
        nodes, loop = self._graph.nodes, self._loop(n)

        def rewrite() -> list[Body]:
            return [self._stretch_body(each, least, made) for each in loop.bodies]

        mapped = loop.kind == SHARD_MAP
        parts = on_each_device(nodes[n].eqn.params, rewrite) if mapped else rewrite()
        if tuple(parts) == loop.bodies:
            return body
        (back,) = (m for m in body.backward if loop.residuals in nodes[m].ins)
        copies = {n: self._copied(nodes[n]), back: self._copied(nodes[back])}
        loop = loop._replace(body=merged(parts), parts=tuple(parts) if loop.parts else ())
        self._install(copies[n], copies[back], loop)
        forward, backward = (tuple(copies.get(m, m) for m in half) for half in body[:2])
        return body._replace(forward=forward, backward=backward)

    def _loop(self, n: int) -> Loop:
        loop = self._graph.nodes[n].loop
        assert loop is not None
        return loop

    def _copied(self, node: Node) -> int:
        self._graph.nodes.append(node)
        return len(self._graph.nodes) - 1

    def _steps_in(self, stretch: Stretch, loop: Loop, least: bool) -> int:
        """The steps in a stretch: about the square root of all, or as many as take little room."""
        nodes, values, most = self._graph.nodes, self._graph.values, math.sqrt(loop.length)
        if least:
            made = [
                (values[v].size, axis)
                for n, cut in stretch.cuts.items()
                if nodes[n].op not in ops.FUSIBLE
                for v, axis in cut.outs.items()
            ]
            carried = sum(values[carry.enter].size for carry in loop.forward.carries)
            fixed = stretch.whole + most * carried + sum(n for n, a in made if a in (None, ops.SUM))
            sliced = stretch.stacked + sum(n for n, a in made if a not in (None, ops.SUM))
            most = min(most, tuning.SHORT_STRETCH * loop.length * fixed / sliced)
        return max(size for size in range(1, int(max(most, 1)) + 1) if loop.length % size == 0)

    def _nested(self, body: Body, n: int, stretch: Stretch, size: int) -> Body:
        """A body in which an outer loop, with `size` steps in each of its own, runs a stretch."""
        scan, loop = self._graph.nodes[n], self._loop(n)
        with scan.eqn.ctx.manager:
            outer = _Outer(scan, loop.length // size, self._value(ShapedArray((), np.int32)))
        numbers = self._traced(outer, outer.before, lambda: lax.iota(np.int32, outer.count))
        pairs: dict[int, list[tuple[int, Ports]]] = {}
        halves, ports, directions, boundary = [], [], [], 0
        for half in body[:2]:
            boundary = len(outer.scope.nodes)
            for m in (m for m in half if m in stretch.cuts):
                if own := self._graph.nodes[m].loop:
                    copy = self._copy_scan(outer, self._graph.nodes[m], stretch)
                    pairs.setdefault(own.residuals, []).append(copy)
                else:
                    self._copy_node(outer, self._graph.nodes[m], stretch.cuts[m], stretch)
            directions.append(self._copied(scan))
            steps = (*outer.before.nodes, directions[-1], *outer.after.nodes)
            halves.append(self._replaced(half, stretch, steps))
            ports.append(Ports(tuple(outer.carries), ((numbers, outer.index),), tuple(outer.ys)))
            outer = dataclasses.replace(outer, before=Scope(), after=Scope(), carries=[], ys=[])
        for (forward, there), (backward, back) in pairs.values():
            inner = self._loop(forward)._replace(length=size, forward=there, backward=back)
            self._install(forward, backward, inner)
        nodes = outer.scope.nodes
        results = ((*(c.leave for c in p.carries), *(y for _, y in p.ys)) for p in ports)
        inside = Body(tuple(nodes[:boundary]), tuple(nodes[boundary:]), *results)
        new = Loop(outer.count, loop.reverse, inside, ports[0], ports[1], self._value(None))
        self._install(directions[0], directions[1], new)
        return Body(halves[0], halves[1], *body[2:])

    def _replaced(
        self, half: Sequence[int], stretch: Stretch, steps: Sequence[int]
    ) -> tuple[int, ...]:
        """A half with `steps` in place of a stretch's nodes, and what reads those after them."""
        nodes = self._graph.nodes
        end = 1 + max(i for i, n in enumerate(half) if n in stretch.cuts)
        before, after, made = [], [], set[int]()
        for n in half[:end]:
            late = n in stretch.cuts or not made.isdisjoint(nodes[n].ins)
            made.update(nodes[n].outs if late else ())
            if n not in stretch.cuts:
                (after if late else before).append(n)
        return (*before, *steps, *after, *half[end:])

    def _copy_node(self, outer: _Outer, node: Node, cut: Cut, stretch: Stretch) -> None:
        ins = tuple(self._part(outer, v, axis) for v, axis in cut.ins)
        outs = tuple(self._result(outer, v, axis) for v, axis in cut.outs.items())
        copy = dataclasses.replace(node, ins=ins, outs=outs, flops=node.flops // outer.count)
        if resize := ops.rule(node.op).resize:
            sites = (ops.Site.of(each, self._graph.values) for each in (node, copy))
            params = {**node.params, **resize(*sites)}
            copy = dataclasses.replace(copy, params=params, settings=settings_of(params))
        outer.scope.nodes.append(self._copied(copy))
        for (v, axis), one in zip(cut.outs.items(), outs, strict=True):
            if axis == ops.SUM:
                self._add_up(outer, v, one)
            elif v in stretch.public:
                self._put_together(outer, v, axis or 0, one)

    def _copy_scan(self, outer: _Outer, node: Node, stretch: Stretch) -> tuple[int, Ports]:
        """Adds one direction of an inner scan, which has yet to be given its new ports."""
        ports, carries = node.half()[0], []
        xs = tuple((self._part(outer, v, 0), one) for v, one in ports.xs)
        for carry in ports.carries:
            enter, leave = (self._value(self.avals[carry.enter]) for _ in range(2))
            outer.carries.append(Carry(carry.initial, enter, leave, carry.final))
            carries.append(carry._replace(initial=enter, final=leave))
        ys = tuple((self._result(outer, v, 0), one) for v, one in ports.ys)
        for v in (v for v, _ in ports.ys if v in stretch.public):
            self._put_together(outer, v, 0, outer.inner[v, 0])
        copy = self._copied(dataclasses.replace(node, flops=node.flops // outer.count))
        outer.scope.nodes.append(copy)
        return copy, Ports(tuple(carries), xs, ys)

    def _part(self, outer: _Outer, v: int, axis: int | None) -> int:
        """What a stretch reads of a value."""
        if axis is None:
            return self._sunk(outer.scope, v) if self._graph.values[v].zero else v
        if (v, axis) not in outer.inner:
            size = self.avals[v].shape[axis] // outer.count

            def take(x: Any, i: Any) -> Any:
                return lax.dynamic_slice_in_dim(
                    x, i * size, size, axis, allow_negative_indices=False
                )

            outer.inner[v, axis] = self._traced(outer, outer.scope, take, v, outer.index)
        return outer.inner[v, axis]

    def _result(self, outer: _Outer, v: int, axis: int | None) -> int:
        """A new value for what a stretch makes of `v`."""
        shape = [n // outer.count if d == axis else n for d, n in enumerate(self.avals[v].shape)]
        aval = self.avals[v].update(shape=tuple(shape))
        outer.inner[v, axis] = self._value(aval, zero=self._graph.values[v].zero)
        return outer.inner[v, axis]

    def _add_up(self, outer: _Outer, v: int, part: int) -> None:
        """Carries the total of a sum's parts, in at least single precision."""
        aval, is_half = self.avals[v], self._graph.values[v].is_half
        with outer.scan.eqn.ctx.manager:
            wide = aval.update(
                dtype=np.dtype(np.float32) if is_half else aval.dtype, weak_type=False
            )
        zeros = self._traced(outer, outer.before, lambda: zeros_like_aval(wide))
        enter, final = self._value(wide), self._value(wide) if is_half else v
        leave = self._traced(outer, outer.scope, lambda a, b: a + b.astype(a.dtype), enter, part)
        outer.carries.append(Carry(zeros, enter, leave, final))
        if is_half:
            self._giving(outer, v, lambda x: x.astype(aval.dtype), final)

    def _put_together(self, outer: _Outer, v: int, axis: int, one: int) -> None:
        with outer.scan.eqn.ctx.manager:
            stack = jax.make_jaxpr(lambda x: lax.broadcast(x, [outer.count]))(self.avals[one])
        outer.ys.append((self._value(stack.out_avals[0]), one))
        shape = self.avals[v].shape
        self._giving(outer, v, lambda x: jnp.moveaxis(x, 0, axis).reshape(shape), outer.ys[-1][0])

    def _giving(self, outer: _Outer, v: int, function: Callable[[Any], Any], operand: int) -> None:
        """Computes one of the step's own values, after the loop."""
        self._traced(outer, outer.after, function, operand)
        nodes, last = self._graph.nodes, outer.after.nodes[-1]
        nodes[last] = dataclasses.replace(nodes[last], outs=(v,))

    def _traced(self, outer: _Outer, scope: Scope, function: Callable[..., Any], *ins: int) -> int:
        with outer.scan.eqn.ctx.manager:
            closed = jax.make_jaxpr(function)(*(self.avals[v] for v in ins))
        return self._call(scope, closed, ins, outer.scan.origin)[0]
