"""The one builder of a graph, which the passes of the front end are given.

It merges repeated work across the edge of a loop too. JAX hoists what does not change, such as a
mask, out of a forward scan, while the checkpoint in the backward scan computes it in each step. The
second is taken to be the first, and so all that follows from the two is merged as well.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._planner.frontend.inline import Inliner, Scope
from jaxckpt._planner.frontend.scopes import BodyScope
from jaxckpt._planner.frontend.unopened import KINDS
from jaxckpt._planner.ir.graph import Node

# Given control flow that is about to be added and its results' types: those results, if it has
# been merged into an earlier node.
Merge = Callable[["Builder", BodyScope, Node, Sequence[Any]], tuple[int, ...] | None]


class Builder(Inliner):
    """Adds values and nodes to a `graph`, and knows their types and who makes them.

    Attributes:
        positions: For each input of the step that is read, its place among the jaxpr's.
        merge: What is asked of each node of control flow before it is added.
        changes: How many bodies so far are no longer what their primitives would run.
        private: The values that no longer exist, as they passed between two joined directions.
    """

    def __init__(self, *, opens: bool = True) -> None:
        super().__init__(opens=opens)
        self.positions: dict[int, int] = {}
        self.merge: Merge | None = None
        self.changes = 0
        self.private: set[int] = set()
        self._originals: dict[int, int] = {}

    def finish(self, **fields: Any) -> None:
        """Sets fields of the graph that are known only once its nodes are."""
        self.graph = dataclasses.replace(self.graph, **fields)

    def append(self, node: Node) -> int:
        """Numbers a node as it is, in no scope."""
        self.graph.nodes.append(node)
        return len(self.graph.nodes) - 1

    def copy(self, node: Node) -> int:
        """Numbers a node with new results, which is merged with no other."""
        self.add(scope := Scope(), node, [self.avals[v] for v in node.outs])
        return scope.nodes[0]

    def put(self, n: int, node: Node) -> None:
        """Replaces a node."""
        self.graph.nodes[n] = node
        self.producers.update(dict.fromkeys(node.outs, node))

    def sunk(self, scope: Scope, v: int) -> int:
        """A copy inside a loop of a broadcast that JAX has hoisted, and so would store."""
        producer = self.producers.get(v)
        if producer is None or producer.op != "broadcast_in_dim":
            return v
        copy = dataclasses.replace(producer, ins=tuple(self.sunk(scope, u) for u in producer.ins))
        return self.add(scope, copy, [self.avals[v]])[0]

    def is_plain(self, aval: Any) -> bool:
        """Refs, tokens and sums that are pending over devices can't be carried or sliced."""
        if not isinstance(aval, ShapedArray) or aval.dtype == jax.dtypes.float0:
            return False
        kinds = aval.manual_axis_type, aval.sharding.spec
        return not any(kind.unreduced or kind.reduced for kind in kinds)

    def can_open(self, node: Node) -> bool:
        return self.opens and all(self.is_plain(self.avals[v]) for v in node.ends)

    def is_movable_cast(self, node: Node) -> bool:
        """Whether a node is a cast that a loop may do a row at a time."""
        if node.op != "convert_element_type" or not node.outs:
            return False
        before, after = (self.avals[v].sharding for v in node.ends)
        return before == after

    def begin_direction(self, scope: Scope) -> None:
        """Called before the nodes of each direction of a loop are added. For subclasses."""

    def rows(self, scope: Scope, scan: Node, rows: list[int]) -> list[int]:
        """What a scan stacks, given the `rows` that its body returns. For subclasses."""
        return rows

    @property
    def hoists(self) -> bool:
        return self._invariants is not None

    @contextlib.contextmanager
    def hoisting(self, scope: Scope | None) -> Iterator[None]:
        """Puts the positions that loops make in `scope`, or with None leaves them in place."""
        before, self._invariants = self._invariants, scope
        try:
            yield
        finally:
            self._invariants = before

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Forgets the nodes that are added inside, which must go to new scopes."""
        count = len(self.graph.nodes)
        with self.hoisting(None):
            yield
        del self.graph.nodes[count:]

    def add(self, scope: Scope, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        if not self.opens or not isinstance(scope, BodyScope):
            return super().add(scope, node, avals)
        if node.op in KINDS:
            merged = self.merge(self, scope, node, avals) if self.merge else None
            return super().add(scope, node, avals) if merged is None else merged
        if (returned := self._round_trip(node, avals)) is not None:
            return returned
        found = self._outside(scope, node, avals)
        if found and node.op != "broadcast_in_dim":
            return found
        # A broadcast stays inside, where it takes no memory. Its readers may still be outside.
        outs = super().add(scope, node, avals)
        self._originals.update(zip(outs, found, strict=False))
        return outs

    def _outside(self, scope: BodyScope, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        """A node's results, if a scope around this one has made them before the loop starts."""
        while scope.borrows and scope.outer:
            node = dataclasses.replace(node, ins=tuple(self._originals.get(v, v) for v in node.ins))
            found = scope.outer.scope.known.get(self._key(node, avals), ())
            if found and scope.outer.comes_after(found[0]):
                return found
            scope = scope.outer.scope
        return ()

    def _round_trip(self, node: Node, avals: Sequence[Any]) -> tuple[int, ...] | None:
        """The values that a node fetches from the host, if the step has just put them there.

        A checkpoint that offloads does so. Like its other choices, that is left to the plan.
        """
        if not _only_changes_memory(node):
            return None
        sources = []
        for v, aval in zip(node.ins, avals, strict=True):
            sent = self.producers.get(v)
            if sent is None or not _only_changes_memory(sent):
                return None
            sources.append(sent.ins[sent.outs.index(v)])
            if self.avals[sources[-1]] != aval or aval.memory_space != jax.memory.Space.Device:
                return None
        return tuple(sources)

    def _key(self, node: Node, avals: Sequence[Any]) -> Hashable | None:
        key = super()._key(node, avals)
        if key is not None or not self.opens or node.effectful or node.op in KINDS:
            return key
        # Any other primitive with no effect is a function too. If a checkpoint's copy of it stayed
        # apart from the first, so would all that follows from it.
        if not all(map(self.is_plain, (*avals, *(self.avals[v] for v in node.ins)))):
            return None
        params = tuple((name, _comparable(value)) for name, value in sorted(node.params.items()))
        key = node.eqn.primitive, node.op, node.ins, node.settings, (*avals,), node.eqn.ctx, params
        try:
            hash(key)
        except TypeError:
            return None
        return key


def _only_changes_memory(node: Node) -> bool:
    return node.op == "device_put" and all(
        isinstance(place, jax.memory.Space) for place in node.params["devices"]
    )


def _comparable(parameter: Any) -> Any:
    """A program by its contents, as each differentiation makes a new object of it."""
    if isinstance(parameter, Jaxpr) and not parameter.constvars:
        return jaxpr_key(parameter) or parameter
    return parameter
