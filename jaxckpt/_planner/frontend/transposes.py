"""Pairing control flow with its transpose, by what one hands to the other.

    y, saved = scan(f, x, ws)                          a pair: the second reads the rows of `saved`,
    dx, dws  = scan(f', dy, saved, reverse=True)       from the last to the first

A scan's transpose runs the other way over what the scan has stacked. That of a `cond` or a
`shard_map` reads results that nothing else does. Any two such nodes can be joined, so a wrong guess
costs only a worse plan.
"""

from collections.abc import Iterable, Sequence

from jax.ref import AbstractRef

from jaxckpt._base.jaxprs import contains
from jaxckpt._base.sources import is_recomputed
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.control import ReaderTable
from jaxckpt._planner.frontend.repeats import stays
from jaxckpt._planner.frontend.scopes import BodyScope
from jaxckpt._planner.frontend.unopened import (
    KINDS,
    Port,
    Role,
    control_of,
    runs_alike,
)
from jaxckpt._planner.ir.graph import SCAN, WHILE, Node


def readers_of(nodes: Sequence[Node], live: Iterable[int], results: Iterable[int]) -> ReaderTable:
    found: ReaderTable = {v: {-1} for v in results}
    for n in live:
        for v in nodes[n].ins:
            found.setdefault(v, set()).add(n)
    return found


def pair(
    builder: Builder, scope: BodyScope, live: Sequence[int], readers: ReaderTable
) -> dict[int, int]:
    """For nodes of the forward half, their transposes in the backward half.

    A checkpoint's repeat may have no first run to be merged into, as when nothing reads the loss.
    It is moved to the forward half, if it needs nothing of the backward one.
    """
    nodes, forward = builder.graph.nodes, set(scope.nodes[: scope.boundary])
    control, boundary = [n for n in live if nodes[n].op in KINDS], scope.boundary
    free, pairs = {n for n in control if n not in forward}, dict[int, int]()
    for n in control:
        later = sorted({m for v in nodes[n].outs for m in readers.get(v, ())} & free)
        partner = next((m for m in later if _is_transpose(builder, n, m, readers)), None)
        if partner is None or n in pairs.values() or not (n in forward or builder.opens):
            continue
        if n not in forward:
            taken = {partner, *pairs.values()}
            moved = scope.ancestors(
                nodes, boundary, nodes[n].outs, lambda m, taken=taken: m in taken or stays(nodes[m])
            )
            if moved is None:
                continue
            # Each goes before those found earlier, as the backward pass begins with the last layer.
            scope.move(moved, boundary)
            forward.update(moved)
            free.difference_update(moved)
        pairs[n] = partner
        free.remove(partner)
    if builder.opens:
        alone = [n for n in control if n in forward and n not in pairs]
        pairs |= _with_no_residuals(builder, alone, sorted(free))
    return pairs


def _is_transpose(builder: Builder, forward: int, backward: int, readers: ReaderTable) -> bool:
    f, b = builder.graph.nodes[forward], builder.graph.nodes[backward]
    if f.op == SCAN:
        return _runs_back(builder, f, b) and not _rows(b).isdisjoint(control_of(f).results)
    return (
        f.op != WHILE
        and runs_alike(f, b)
        and f.params.get("branches_platforms") is None
        and builder.can_open(f)
        and builder.can_open(b)
        and any(readers.get(v) == {backward} for v in f.outs)
        # A repeat that could not be merged may read what its first run saved for it.
        and (is_recomputed(f.origin) or not is_recomputed(b.origin))
    )


def _runs_back(builder: Builder, f: Node, b: Node) -> bool:
    return (
        f.op == b.op == SCAN
        and b.params["length"] == f.params["length"] > 1
        and b.params["reverse"] != f.params["reverse"]
        and not any(isinstance(builder.avals[v], AbstractRef) for v in (*f.ins, *b.ins))
    )


def _rows(scan: Node) -> set[Port]:
    return {port for port in control_of(scan).reads if port.role is Role.PART}


def _with_no_residuals(
    builder: Builder, forward: Sequence[int], backward: Sequence[int]
) -> dict[int, int]:
    """Pairs of scans that stack nothing for each other, as in `lax.map(checkpoint(f), xs)`.

    The second runs `f` again on the same rows. Joined, a plan may save what that computes, and the
    loops inside `f` meet their own transposes.
    """
    nodes, pairs = builder.graph.nodes, dict[int, int]()
    for m in (m for m in backward if nodes[m].op == SCAN and _recomputes(nodes[m])):
        opposed = (n for n in forward if n not in pairs and _runs_back(builder, nodes[n], nodes[m]))
        if found := [n for n in opposed if _rows(nodes[n]) & _rows(nodes[m])]:
            operands = set(nodes[m].ins)
            pairs[max(found, key=lambda n, ins=operands: (len(ins & {*nodes[n].ins}), n))] = m
    return pairs


def _recomputes(scan: Node) -> bool:
    return contains(scan.eqn, lambda eqn: is_recomputed((eqn.source_info, None)))
