"""A form of the step in which scans run in time blocks, with what makes and uses their values.

    a = f(x)                            for block in range(steps // size):
    carry, h = scan(g, carry, a)   ->       carry, h = scan(g, carry, f(x[block]))
    y = k(h)                                y[block] = k(h)

Each such scan becomes the inner of two loops. The outer one runs over the time blocks, hands on the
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
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.control import install, merged, under_axes_of
from jaxckpt._planner.frontend.inline import Scope, settings_of
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, Body, Carry, Form, Loop, Node, Ports
from jaxckpt._planner.ir.time_blocks import TimeAxes, TimeBlock, TimeBlocks


@dataclasses.dataclass
class _Outer:
    """An outer loop, while it is built.

    Attributes:
        scan: The forward node of the scan that it is around.
        count: Its steps.
        index: The number of the time block.
        inner: For each value and axis that is made in time blocks, one time block's.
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


def in_time_blocks(builder: Builder, form: Form) -> Iterator[Form]:
    """One form with long time blocks for each scan, and one for the least memory."""
    seen: list[list[Any]] = [[]]
    for name, least in ("time blocks", False), ("short time blocks", True):
        made: list[Any] = []
        body = _Nester(builder).blocked(form.step, least, made)
        if made not in seen:
            seen.append(made)
            name = f"{form.name} and {name}" if form.name else name
            yield Form(name, body, max(stacked for stacked, *_ in made))


class _Nester:
    """Puts an outer loop around scans."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._graph, self._avals = builder, builder.graph, builder.avals

    def blocked(self, body: Body, least: bool, made: list[Any]) -> Body:
        """A body with its scans in time blocks, at any depth. `made` gets a line for each."""
        nodes = self._graph.nodes
        for n in [n for n in body.forward if nodes[n].paired]:
            body = self._blocked_inside(body, n, least, made)
        scans = [n for n in body.forward if nodes[n].paired and self._graph.loop(n).kind == SCAN]
        finder = None
        for n in scans:
            if n not in body.forward:
                continue  # It has joined another's time block.
            # A copy, as a graph remembers the sizes of the values that it had.
            finder = finder or TimeBlocks(dataclasses.replace(self._graph), body)
            if block := finder.around(n, set(scans).intersection(body.forward) if least else ()):
                size = self._steps_in(block, self._graph.loop(n), least)
                made.append((block.stacked, block.whole, size))
                body, finder = self._nested(body, n, block, size), None
        return body

    def _blocked_inside(self, body: Body, n: int, least: bool, made: list[Any]) -> Body:
        """A body in which the loop at `n` has time blocks inside."""
        nodes, loop = self._graph.nodes, self._graph.loop(n)

        def rewrite() -> list[Body]:
            return [self.blocked(each, least, made) for each in loop.bodies]

        parts = under_axes_of(nodes[n], rewrite)
        if tuple(parts) == loop.bodies:
            return body
        (back,) = (m for m in body.backward if loop.residuals in nodes[m].ins)
        copies = {n: self._builder.append(nodes[n]), back: self._builder.append(nodes[back])}
        loop = loop._replace(body=merged(parts), parts=tuple(parts) if loop.parts else ())
        install(self._builder, copies[n], copies[back], loop)
        forward, backward = (tuple(copies.get(m, m) for m in half) for half in body.halves)
        return body._replace(forward=forward, backward=backward)

    def _steps_in(self, block: TimeBlock, loop: Loop, least: bool) -> int:
        """The steps in a block: about the square root of all, or as many as take little room."""
        nodes, values, most = self._graph.nodes, self._graph.values, math.sqrt(loop.length)
        if least:
            made = [
                (values[v].size, axis)
                for n, cut in block.cuts.items()
                if nodes[n].op not in ops.FUSIBLE
                for v, axis in cut.outs.items()
            ]
            carried = sum(values[carry.enter].size for carry in loop.forward.carries)
            fixed = block.whole + most * carried + sum(n for n, a in made if a in (None, ops.SUM))
            sliced = block.stacked + sum(n for n, a in made if a not in (None, ops.SUM))
            most = min(most, tuning.SHORT_TIME_BLOCK * loop.length * fixed / sliced)
        return max(size for size in range(1, int(max(most, 1)) + 1) if loop.length % size == 0)

    def _nested(self, body: Body, n: int, block: TimeBlock, size: int) -> Body:
        """A body in which an outer loop, with `size` steps in each of its own, runs a block."""
        scan, loop = self._graph.nodes[n], self._graph.loop(n)
        with scan.eqn.ctx.manager:
            outer = _Outer(
                scan, loop.length // size, self._builder.value(ShapedArray((), np.int32))
            )
        numbers = self._traced(outer, outer.before, lambda: lax.iota(np.int32, outer.count))
        pairs: dict[int, list[tuple[int, Ports]]] = {}
        halves, ports, directions, boundary = [], [], [], 0
        for half in body.halves:
            boundary = len(outer.scope.nodes)
            for m in (m for m in half if m in block.cuts):
                if own := self._graph.nodes[m].loop:
                    copy = self._copy_scan(outer, self._graph.nodes[m], block)
                    pairs.setdefault(own.residuals, []).append(copy)
                else:
                    self._copy_node(outer, self._graph.nodes[m], block.cuts[m], block)
            directions.append(self._builder.append(scan))
            steps = (*outer.before.nodes, directions[-1], *outer.after.nodes)
            halves.append(self._replaced(half, block, steps))
            ports.append(Ports(tuple(outer.carries), ((numbers, outer.index),), tuple(outer.ys)))
            outer = dataclasses.replace(outer, before=Scope(), after=Scope(), carries=[], ys=[])
        for (forward, there), (backward, back) in pairs.values():
            inner = self._graph.loop(forward)._replace(length=size, forward=there, backward=back)
            install(self._builder, forward, backward, inner)
        nodes = outer.scope.nodes
        results = ((*(c.leave for c in p.carries), *(y for _, y in p.ys)) for p in ports)
        inside = Body(tuple(nodes[:boundary]), tuple(nodes[boundary:]), *results)
        new = Loop(outer.count, loop.reverse, inside, ports[0], ports[1], self._builder.value(None))
        install(self._builder, directions[0], directions[1], new)
        return body._replace(forward=halves[0], backward=halves[1])

    def _replaced(
        self, half: Sequence[int], block: TimeBlock, steps: Sequence[int]
    ) -> tuple[int, ...]:
        """A half with `steps` in place of a time block's nodes, and what reads those after them."""
        nodes = self._graph.nodes
        end = 1 + max(i for i, n in enumerate(half) if n in block.cuts)
        before, after, made = [], [], set[int]()
        for n in half[:end]:
            late = n in block.cuts or not made.isdisjoint(nodes[n].ins)
            made.update(nodes[n].outs if late else ())
            if n not in block.cuts:
                (after if late else before).append(n)
        return (*before, *steps, *after, *half[end:])

    def _copy_node(self, outer: _Outer, node: Node, cut: TimeAxes, block: TimeBlock) -> None:
        ins = tuple(self._part(outer, v, axis) for v, axis in cut.ins)
        outs = tuple(self._result(outer, v, axis) for v, axis in cut.outs.items())
        copy = dataclasses.replace(node, ins=ins, outs=outs, flops=node.flops // outer.count)
        if resize := ops.rule(node.op).resize:
            sites = (ops.Site.of(each, self._graph.values) for each in (node, copy))
            params = {**node.params, **resize(*sites)}
            copy = dataclasses.replace(copy, params=params, settings=settings_of(params))
        outer.scope.nodes.append(self._builder.append(copy))
        for (v, axis), one in zip(cut.outs.items(), outs, strict=True):
            if axis == ops.SUM:
                self._add_up(outer, v, one)
            elif v in block.public:
                self._put_together(outer, v, axis or 0, one)

    def _copy_scan(self, outer: _Outer, node: Node, block: TimeBlock) -> tuple[int, Ports]:
        """Adds one direction of an inner scan, which has yet to be given its new ports."""
        ports, carries = node.half()[0], []
        xs = tuple((self._part(outer, v, 0), one) for v, one in ports.xs)
        for carry in ports.carries:
            enter, leave = (self._builder.value(self._avals[carry.enter]) for _ in range(2))
            outer.carries.append(Carry(carry.initial, enter, leave, carry.final))
            carries.append(carry._replace(initial=enter, final=leave))
        ys = tuple((self._result(outer, v, 0), one) for v, one in ports.ys)
        for v in (v for v, _ in ports.ys if v in block.public):
            self._put_together(outer, v, 0, outer.inner[v, 0])
        copy = self._builder.append(dataclasses.replace(node, flops=node.flops // outer.count))
        outer.scope.nodes.append(copy)
        return copy, Ports(tuple(carries), xs, ys)

    def _part(self, outer: _Outer, v: int, axis: int | None) -> int:
        """What a time block reads of a value."""
        if axis is None:
            return self._builder.sunk(outer.scope, v) if self._graph.values[v].zero else v
        if (v, axis) not in outer.inner:
            size = self._avals[v].shape[axis] // outer.count

            def take(x: Any, i: Any) -> Any:
                return lax.dynamic_slice_in_dim(
                    x, i * size, size, axis, allow_negative_indices=False
                )

            outer.inner[v, axis] = self._traced(outer, outer.scope, take, v, outer.index)
        return outer.inner[v, axis]

    def _result(self, outer: _Outer, v: int, axis: int | None) -> int:
        """A new value for what a time block makes of `v`."""
        shape = [n // outer.count if d == axis else n for d, n in enumerate(self._avals[v].shape)]
        aval = self._avals[v].update(shape=tuple(shape))
        outer.inner[v, axis] = self._builder.value(aval, zero=self._graph.values[v].zero)
        return outer.inner[v, axis]

    def _add_up(self, outer: _Outer, v: int, part: int) -> None:
        """Carries the total of a sum's parts, in at least single precision."""
        aval, is_half = self._avals[v], self._graph.values[v].is_half
        with outer.scan.eqn.ctx.manager:
            wide = aval.update(
                dtype=np.dtype(np.float32) if is_half else aval.dtype, weak_type=False
            )
        zeros = self._traced(outer, outer.before, lambda: zeros_like_aval(wide))
        enter, final = self._builder.value(wide), self._builder.value(wide) if is_half else v
        leave = self._traced(outer, outer.scope, lambda a, b: a + b.astype(a.dtype), enter, part)
        outer.carries.append(Carry(zeros, enter, leave, final))
        if is_half:
            self._giving(outer, v, lambda x: x.astype(aval.dtype), final)

    def _put_together(self, outer: _Outer, v: int, axis: int, one: int) -> None:
        with outer.scan.eqn.ctx.manager:
            stack = jax.make_jaxpr(lambda x: lax.broadcast(x, [outer.count]))(self._avals[one])
        outer.ys.append((self._builder.value(stack.out_avals[0]), one))
        shape = self._avals[v].shape
        self._giving(outer, v, lambda x: jnp.moveaxis(x, 0, axis).reshape(shape), outer.ys[-1][0])

    def _giving(self, outer: _Outer, v: int, function: Callable[[Any], Any], operand: int) -> None:
        """Computes one of the step's own values, after the loop."""
        self._traced(outer, outer.after, function, operand)
        nodes, last = self._graph.nodes, outer.after.nodes[-1]
        nodes[last] = dataclasses.replace(nodes[last], outs=(v,))

    def _traced(self, outer: _Outer, scope: Scope, function: Callable[..., Any], *ins: int) -> int:
        with outer.scan.eqn.ctx.manager:
            closed = jax.make_jaxpr(function)(*(self._avals[v] for v in ins))
        return self._builder.call(scope, closed, ins, outer.scan.origin)[0]
