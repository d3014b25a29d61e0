"""Merging control flow that a checkpoint runs again into its first run.

The gradient of `checkpoint(lambda x: scan(f, x, ws))` has three scans:

    y        = scan(f, x, ws)                      the first run
    _, saved = scan(f and its residuals, x, ws)    the repeat, in the backward pass
    dx, dws  = scan(f transposed, dy, saved)

The repeat's body is added to the first's, which then gives `y` and `saved`, and can be joined with
the transpose. Running two bodies in one loop is right whatever they compute. The gain is that their
nodes merge, for which the two must share their carries. That is proved by induction: carries that
start equal are taken to be equal, and told apart until each step keeps the rest equal.

The same goes for a while loop, a `cond` and a `shard_map`. Those inside a body merge as that body's
nodes are added, and so at any depth.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt._base.sources import is_recomputed
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.control import under_axes_of
from jaxckpt._planner.frontend.hoisted import with_hoisted
from jaxckpt._planner.frontend.inside import Inside
from jaxckpt._planner.frontend.scopes import BodyScope, Place
from jaxckpt._planner.frontend.unopened import (
    KINDS,
    TEST,
    Control,
    Port,
    Role,
    is_changed,
    runs_alike,
    with_control,
)
from jaxckpt._planner.ir.graph import SCAN, Node

# Each candidate costs a flattening of both bodies. The one with most operands in common is nearly
# always right, but maps over the same rows, as for queries, keys and values, look alike.
_MOST_CANDIDATES = 3


class _JointRun(NamedTuple):
    """Two bodies, run as one.

    Attributes:
        values: For each part, the value at each port.
        same_test: Whether two while loops stop at the same step.
        repeats: Whether the second does much of the first's work again.
    """

    values: list[dict[Port, int]]
    same_test: bool
    repeats: bool

    def at(self, port: Port) -> tuple[int | None, ...]:
        return tuple(values.get(port) for values in self.values)


def merge_repeat(
    builder: Builder, scope: BodyScope, node: Node, avals: Sequence[Any]
) -> tuple[int, ...] | None:
    """The results of a node of control flow, if an earlier node has been made to give them."""
    if not scope.settled or not is_recomputed(node.origin):
        return None
    node = dataclasses.replace(node, outs=tuple(map(builder.value, avals)))
    if not _can_merge(builder, node):
        return None
    nodes = builder.graph.nodes
    place = Place(scope, scope.positions(nodes), len(scope.nodes))
    second = with_hoisted(builder, node, place.made).control
    for n in _candidates(builder, scope, node):
        (first, finals), index = with_hoisted(builder, nodes[n], place.made), scope.nodes.index(n)
        # What a policy has saved comes from the first run, and is read in the step that makes it.
        wanted = [port.value for port in second.reads if port not in first.results]
        moved = scope.ancestors(nodes, index, wanted, lambda m, n=n: m == n or stays(nodes[m]))
        if moved is None:
            continue
        same = _equal_results(builder, place, node, first, second)
        if same is not None:
            scope.move(moved, index)
            builder.put(n, with_control(nodes[n], _joined(first, second, same)))
            outs = (same.get(v, v) for v in node.outs)
            return tuple(finals.get(v, v) for v in outs)
    return None


def stays(node: Node) -> bool:
    """Whether a node is control flow that may be a transpose, and so must keep its half."""
    return node.op in KINDS and not is_recomputed(node.origin)


def _can_merge(builder: Builder, node: Node) -> bool:
    return (
        not node.effectful
        and builder.can_open(node)
        and node.params.get("length") != 0
        and node.params.get("branches_platforms") is None
    )


def _candidates(builder: Builder, scope: BodyScope, repeat: Node) -> list[int]:
    """The nodes that `repeat` may be a second run of, the likeliest first."""
    nodes, operands = builder.graph.nodes, set(repeat.ins)

    def likeness(n: int) -> tuple[int, bool, int]:
        # The backward pass meets the last of several equal calls first.
        return len(operands & {*nodes[n].ins, *nodes[n].outs}), not is_changed(nodes[n]), n

    alike = (n for n in scope.nodes[: scope.settled] if nodes[n].op == repeat.op)
    found = [n for n in alike if runs_alike(nodes[n], repeat) and _can_merge(builder, nodes[n])]
    return sorted(found, key=likeness, reverse=True)[:_MOST_CANDIDATES]


def _equal_results(
    builder: Builder, place: Place, node: Node, first: Control, second: Control
) -> dict[int, int] | None:
    """For results of `second`, the equal one of `first`. None if the two are not to be merged."""
    avals, carries = builder.avals, {**first.carries, **second.carries}
    # Carries are taken to be equal as long as they have the same mark.
    marks: dict[int, Hashable] = {v: (initial, avals[v]) for v, initial in carries.items()}
    while True:
        with builder.trial():
            trial = under_axes_of(
                node, lambda m=marks: _run(builder, place, node, first, second, m)
            )
        finer = {v: (mark, trial.at(Port(Role.LEAVE, v))) for v, mark in marks.items()}
        if len(set(finer.values())) == len(set(marks.values())):
            break
        marks = dict(finer)
    if not (trial.same_test and trial.repeats):
        return None
    for port in (*first.results, *second.results):
        marks[port.value] = port.spec, avals[port.value], trial.at(port)
    ours, theirs = ([*c.carries, *(port.value for port in c.results)] for c in (first, second))
    marked = {marks[v]: v for v in reversed(ours)}
    return {v: marked[marks[v]] for v in theirs if marks[v] in marked}


def _run(
    builder: Builder,
    place: Place,
    node: Node,
    first: Control,
    second: Control,
    marks: Mapping[int, Hashable],
) -> _JointRun:
    """Adds the nodes of both bodies, with one value for all the carries that have one mark."""
    graph, is_scan = builder.graph, node.op == SCAN
    entering = {mark: builder.value(builder.avals[v]) for v, mark in marks.items()}
    values, same_test, work, shared, own = [], True, 0, 0, 0

    def weight(nodes: Sequence[int]) -> int:
        return sum(1 + graph.nodes[n].flops for n in nodes)

    for before, after in zip(first.parts, second.parts, strict=True):
        scope = BodyScope(outer=place, borrows=is_scan)
        state = {Port(Role.ENTER, v): entering[mark] for v, mark in marks.items()}
        inside = Inside(builder, scope, moves=is_scan, values=state)
        inside.run(before)
        test, early = inside.values.get(TEST), set(scope.nodes)
        inside.run(after)
        same_test &= inside.values.get(TEST) == test
        values.append(inside.values)
        results = (inside.values[port] for call in after for port in call.outs if port)
        needed = graph.needed(scope.nodes, results)
        work += weight(list(early))
        shared += weight([n for n in needed if n in early])
        own += weight([n for n in needed if n not in early])
    return _JointRun(values, same_test, 2 * shared >= min(work, shared + own))


def _joined(first: Control, second: Control, same: Mapping[int, int]) -> Control:
    """One body that does the work of both. `same` has the results that `first` gives already."""

    def is_repeated(port: Port) -> bool:
        return port == TEST or port.value in same

    parts = tuple(tuple(call.without(is_repeated) for call in calls) for calls in second.parts)
    carries = {v: initial for v, initial in second.carries.items() if v not in same}
    results = tuple(port for port in second.results if not is_repeated(port))
    rest = Control(parts, carries, results).renamed(same)
    return Control(
        tuple(a + b for a, b in zip(first.parts, rest.parts, strict=True)),
        {**first.carries, **rest.carries},
        first.results + rest.results,
        first.choice,
    )
