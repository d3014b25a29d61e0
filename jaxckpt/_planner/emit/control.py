"""A `cond`, `while_loop` or `shard_map` around the steps that a schedule gives its bodies."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.interpreters.ad import zeros_like_aval
from jax.sharding import PartitionSpec

from jaxckpt._base.private.equations import shard_map_like
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.emit.buffers import Env, MachineLike
from jaxckpt._planner.ir.graph import COND, LOOP_FORWARD, WHILE, Graph, Loop, Node
from jaxckpt._planner.ir.schedule import ScanPass, stacked


def run_control(graph: Graph, scan_pass: ScanPass, env: Env, machine: MachineLike) -> None:
    """Adds the results of one direction to `env`."""
    node = graph.nodes[scan_pass.node]
    assert node.loop is not None
    control = _ControlPass(
        graph, scan_pass, node, node.loop, {v: env[v] for v in node.ins}, machine
    )
    forward = node.op == LOOP_FORWARD
    if node.loop.kind == WHILE:
        results = [*control.repeat(), None]
    elif node.loop.kind == COND:
        results = control.branch() if forward else control.branch_back()
    else:
        results = control.on_each_device()
    env.update(zip(node.outs, results, strict=True))


def is_as_written(graph: Graph, node: Node) -> bool:
    """Whether a node is no control flow, or has the body and the types that it was traced with."""
    if node.loop is None:
        return True
    if not node.loop.operands:
        return False
    outer = [v for v in node.ends if graph.avals[v] is not None]
    inner = (v for n in graph.descend(node.half()[1]) for v in graph.nodes[n].outs)
    return graph.wide.isdisjoint(outer) and all(
        graph.values[v].shape == getattr(graph.avals[v], "shape", ()) for v in (*outer, *inner)
    )


def as_written(node: Node) -> Node:
    """The primitive that a loop with no transpose was opened from."""
    assert node.loop is not None and node.loop.operands is not None
    op, params = node.eqn.primitive.name, node.eqn.params
    ins, outs = node.loop.operands, node.outs[:-1]
    return dataclasses.replace(node, op=op, ins=ins, outs=outs, params=params, loop=None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _ResidualSlots:
    """For each branch, the structure of its residuals, and the slot that holds each of them."""

    trees: tuple[Any, ...]
    places: tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class _ControlPass:
    graph: Graph
    scan_pass: ScanPass
    node: Node
    loop: Loop
    outer: Env
    machine: MachineLike

    def _forward(self, part: int, given: Env) -> tuple[list[Any], Env]:
        """The outputs of one body, and its residuals."""
        segment, env = self.scan_pass.segments[part], self.outer | given
        outputs = self.loop.bodies[part].outputs
        kept = stacked(self.graph, self.scan_pass.node, segment)
        self.machine.run(self.graph, segment.forward, env, (*outputs, *kept))
        return [env[v] for v in outputs], {v: env[v] for v in kept}

    def _backward(self, part: int, given: Env) -> list[Any]:
        env, gradients = self.outer | given, self.loop.bodies[part].gradients
        self.machine.run(self.graph, self.scan_pass.segments[part].backward or (), env, gradients)
        return [env[v] for v in gradients]

    def _typed(self, values: Iterable[int], arrays: Sequence[Any]) -> list[Any]:
        return [buffers.typed(self.graph, v, x) for v, x in zip(values, arrays, strict=True)]

    def repeat(self) -> list[Any]:
        """The carries after a while loop."""
        carries = self.loop.forward.carries
        entering = [carry.enter for carry in carries]

        def run(part: int, state: list[Any]) -> list[Any]:
            return self._forward(part, dict(zip(entering, state, strict=True)))[0]

        def step(state: list[Any]) -> list[Any]:
            new = self._typed(entering, run(1, state))
            if not self.graph.values[self.loop.bodies[0].outputs[0]].shape:
                return new
            # Under `vmap` each example has a test of its own, and stays as it is once it is done.
            (going,) = run(0, state)
            return [
                lax.select(lax.broadcast_in_dim(going, x.shape, range(going.ndim)), x, old)
                for x, old in zip(new, state, strict=True)
            ]

        initial = self._typed(entering, [self.outer[carry.initial] for carry in carries])
        return lax.while_loop(lambda state: jnp.any(run(0, state)[0]), step, initial)

    def branch(self) -> list[Any]:
        """The outputs of a `cond`, then its residuals, for which its branches share slots."""
        outs, index = self.node.outs[:-1], self.outer[self.loop.forward.control[0]]

        def run(part: int) -> tuple[list[Any], Env]:
            outputs, residuals = self._forward(part, {})
            return self._typed(outs, outputs), residuals

        parts = range(len(self.loop.bodies))
        traced = [jax.make_jaxpr(functools.partial(run, i), return_shape=True)() for i in parts]
        slots: list[Any] = []
        places = [_placed(closed.out_avals[len(outs) :], slots) for closed, _ in traced]

        def padded(part: int) -> tuple[list[Any], list[Any]]:
            closed = traced[part][0]
            flat = eval_jaxpr(closed.jaxpr, closed.consts)
            own = dict(zip(places[part], flat[len(outs) :], strict=True))
            filled = [own[i] if i in own else _unused(a) for i, a in enumerate(slots)]
            return flat[: len(outs)], filled

        outputs, filled = self._switch(index, padded)
        trees = tuple(jax.tree.structure(shapes[1]) for _, shapes in traced)
        # An index that is computed again might differ, and choose a branch that saved nothing.
        return [*outputs, (index, filled, _ResidualSlots(trees, tuple(places)))]

    def branch_back(self) -> list[Any]:
        """The gradients of a `cond`."""
        index, filled, layout = self.outer[self.loop.residuals]

        def run(part: int) -> list[Any]:
            residuals = layout.trees[part].unflatten([filled[i] for i in layout.places[part]])
            return self._typed(self.node.outs, self._backward(part, residuals))

        return self._switch(index, run)

    def _switch(self, index: Any, function: Callable[[int], Any]) -> Any:
        branches = [functools.partial(function, i) for i in range(len(self.loop.bodies))]
        platforms = self.node.eqn.params.get("branches_platforms")
        if platforms is None:
            return lax.switch(index, branches)
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(**named)

    def on_each_device(self) -> list[Any]:
        """The results of a `shard_map`.

        A residual leaves it with a leading axis for the devices that it differs between. As that is
        known only once it is traced, there is a tree of residuals for each such set of axes.
        """
        params, ports, kinds = self.node.eqn.params, self.node.half()[0], self._kinds()
        operands = {one: self.outer[whole] for whole, one in ports.xs}
        given = dict(zip(operands, ports.specs, strict=False))
        results = list(ports.specs[len(ports.xs) :])
        spread = [PartitionSpec(axes or None) for axes in kinds]
        outs = [whole for whole, _ in ports.ys]

        def finished(arrays: Sequence[Any]) -> list[Any]:
            pairs = zip(outs, arrays, strict=True)
            return [jnp.asarray(x, buffers.dtype_of(self.graph, v)) for v, x in pairs]

        def only(axes: tuple[Any, ...], x: Any) -> Any:
            own = buffers.varying(x) & params["newly_manual_axes"]
            return lax.expand_dims(x, [0]) if own == set(axes) or not params["check_vma"] else None

        def forward(shards: Env) -> tuple[list[Any], list[Any]]:
            outputs, residuals = self._forward(0, shards)
            trees = [jax.tree.map(functools.partial(only, axes), residuals) for axes in kinds]
            return finished(outputs), trees

        def backward(shards: Env, trees: list[Any]) -> list[Any]:
            def present(*copies: Any) -> Any:
                return next((lax.squeeze(x, [0]) for x in copies if x is not None), None)

            residuals = jax.tree.map(present, *trees, is_leaf=lambda x: x is None)
            return finished(self._backward(0, shards | residuals))

        if self.node.op == LOOP_FORWARD:
            outputs, trees = shard_map_like(params, forward, (given,), (results, spread))(operands)
            return [*outputs, trees]
        trees = self.outer[self.loop.residuals]
        return shard_map_like(params, backward, (given, spread), results)(operands, trees)

    def _kinds(self) -> list[tuple[Any, ...]]:
        """The sets of mesh axes that a residual may differ along, in the mesh's order."""
        graph, params = self.graph, self.node.eqn.params
        manual = [name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]]
        if not params["check_vma"]:
            return [tuple(manual)]
        nodes = (graph.nodes[n] for n in graph.descend(self.loop.body.forward))
        avals = (graph.avals[v] for node in nodes for v in node.ends)
        found = {buffers.varying(aval) for aval in avals if aval is not None}
        sets = {(), *(tuple(name for name in manual if name in axes) for axes in found)}
        return sorted(sets, key=str)


def _unused(aval: Any) -> Any:
    """What a branch puts in another's slot."""
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return buffers.filled(aval, aval.shape) if is_key else zeros_like_aval(aval)


def _placed(avals: Sequence[Any], slots: list[Any]) -> tuple[int, ...]:
    """A slot of its type for each of `avals`. Those that are lacking are added to `slots`."""
    places: list[int] = []
    for aval in avals:
        free = (i for i, slot in enumerate(slots) if slot == aval and i not in places)
        places.append(next(free, len(slots)))
        if places[-1] == len(slots):
            slots.append(aval)
    return tuple(places)
