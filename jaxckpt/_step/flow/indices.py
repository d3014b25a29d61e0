"""Proving which slices a loop takes and fills, by computing its indices for every iteration.

    i = 15                                      i is 15, 14, ..., 0, so each iteration
    for _ in range(16):                         reads one row of `w` and writes one of `g`:
        g = g.at[i].set(f(w[i]));  i = i - 1    RowRange(axis=0, start=15, step=-1, size=1)

Indices are computed with NumPy in their own dtypes, so they wrap round and convert as XLA's do. One
that comes from any other operation is unknown, and its slice stays an ordinary node.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt._planner.ir.graph import Carry, Node, by_value
from jaxckpt._step.flow.ir import Flow, Read, RowRange, RowScan, Unit, Write, operands

# For some values, their contents: one number, or one for each iteration.
Indices = dict[int, np.ndarray]


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    """`select_n`, which is undefined for a case that it doesn't have."""
    which = which.astype(np.int64)
    return np.choose(which, cases) if which.min() >= 0 and which.max() < len(cases) else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "convert_element_type": lambda x: x,
    "lt": np.less,
    "mul": np.multiply,
    "select_n": _select,
    "sub": np.subtract,
}
_INDEX_DTYPES = ("int32", "int64", "bool")


def find_rows(flow: Flow, loop: RowScan, known: Indices) -> None:
    """Turns a loop's dynamic slices into its reads and writes.

    Args:
        flow: The flow.
        loop: The loop, which is changed.
        known: The integers that loops before it end with. Its own are added.
    """
    indices = _indices(flow, loop, known)
    readers = by_value((unit, unit.ins) for unit in loop.body)
    inner = loop.own_values
    results, found = collections.Counter(loop.results), set[int]()

    def rows(unit: Unit, op: str) -> RowRange | None:
        if not isinstance(unit, Node) or unit.op != op:
            return None
        part, starts = (unit.outs[0], 1) if op == "dynamic_slice" else (unit.ins[1], 2)
        whole, shape = (flow.values[v].shape for v in (unit.ins[0], part))
        return _rows(whole, shape, [indices.get(v) for v in unit.ins[starts:]], loop.length)

    def is_private(carry: Carry) -> bool:
        """Whether nothing sees the updated stack, or the old one, but the next iteration."""
        return not readers[carry.leave] and results[carry.leave] == 1 and not results[carry.enter]

    for unit in loop.body:
        if (taken := rows(unit, "dynamic_slice")) and unit.ins[0] not in inner:
            loop.reads.append(Read(unit.ins[0], unit.outs[0], taken))
            found.add(id(unit))
    for carry in [carry for carry in loop.carries if readers[carry.enter]]:
        *slices, last = readers[carry.enter]
        filled = rows(last, "dynamic_update_slice")
        if not filled or last.outs != (carry.leave,) or last.ins[0] != carry.enter:
            continue
        if is_private(carry) and all(rows(unit, "dynamic_slice") == filled for unit in slices):
            loop.carries.remove(carry)
            loop.reads += [Read(carry.initial, unit.outs[0], filled) for unit in slices]
            loop.writes.append(Write(carry.initial, carry.final, last.ins[1], filled))
            found.update(map(id, (*slices, last)))
    loop.body = [unit for unit in loop.body if id(unit) not in found]


def _is_index(flow: Flow, v: int) -> bool:
    value = flow.values[v]
    # A ref has a dtype too, but no bytes.
    return not value.shape and value.itemsize > 0 and value.dtype in _INDEX_DTYPES


def _contents(flow: Flow, v: int, known: Mapping[int, np.ndarray]) -> np.ndarray | None:
    if v in flow.graph.literals and _is_index(flow, v):
        return np.asarray(flow.graph.literals[v], flow.values[v].dtype)
    return known.get(v)


def note_index(flow: Flow, node: Node, known: Indices) -> None:
    """Adds a node's result to `known`, if it is an index that follows from known ones."""
    if node.op not in _ARITHMETIC or not _is_index(flow, node.outs[0]):
        return
    given = [_contents(flow, v, known) for v in node.ins]
    # A product may be wider than its operands, and then doesn't wrap round as they would.
    widens = node.op == "mul" and flow.values[node.ins[0]].dtype != flow.values[node.outs[0]].dtype
    if widens or any(x is None for x in given):
        return
    with np.errstate(over="ignore"):
        result = _ARITHMETIC[node.op](*given)
    if result is not None:
        known[node.outs[0]] = np.asarray(result).astype(flow.values[node.outs[0]].dtype)


def _indices(flow: Flow, loop: RowScan, known: Indices) -> Indices:
    """The integers that follow from the iteration alone."""
    nodes = {unit.outs[0]: unit for unit in loop.body if isinstance(unit, Node) and unit.outs}
    used = {v for node in nodes.values() for v in node.ins}
    found = {v: x for v in used if (x := _contents(flow, v, known)) is not None}
    for carry in loop.carries:
        node, start = nodes.get(carry.leave), _contents(flow, carry.initial, known)
        if node is None or node.op not in ("add", "sub") or node.ins[0] != carry.enter:
            continue
        step = _contents(flow, node.ins[1], known)
        if start is None or step is None:
            continue
        counts = _ARITHMETIC[node.op](start, step * np.arange(loop.length + 1)).astype(start.dtype)
        found[carry.enter], known[carry.final] = counts[:-1], np.asarray(counts[-1])
    for node in nodes.values():
        note_index(flow, node, found)
    return found


def _rows(
    whole: Sequence[int], part: Sequence[int], starts: Sequence[Any], length: int
) -> RowRange | None:
    """The slices, if they lie along one axis, evenly spaced, apart and within bounds."""
    # Along any other axis the slice is whole, and XLA clamps its start to 0.
    cut = [d for d, (a, b) in enumerate(zip(whole, part, strict=True)) if a != b]
    if len(cut) != 1 or starts[axis := cut[0]] is None or not part[axis]:
        return None
    at, size = np.broadcast_to(starts[axis], length), part[axis]
    if at.min() < 0 or at.max() > whole[axis] - size:
        return None
    step = int(at[1] - at[0]) if length > 1 else size
    even = (np.diff(at) == step).all() and abs(step) >= size
    return RowRange(axis, int(at[0]), step, size) if even else None


def chains(flow: Flow) -> dict[int, list[tuple[RowScan, Write]]]:
    """For each stack, the loops that have filled it, one after another."""
    readers = collections.Counter(v for unit in flow.units for v in operands(unit))
    readers.update(flow.outputs)
    found: dict[int, list[tuple[RowScan, Write]]] = {}
    for loop in (unit for unit in flow.units if isinstance(unit, RowScan)):
        for write in loop.writes:
            before = []
            if write.base is not None and readers[write.base] == loop.bases.count(write.base) == 1:
                before = found.pop(write.base, [])
            found[write.out] = [*before, (loop, write)]
    return found


def mark_fresh(flow: Flow) -> None:
    """Finds the stacks of which every row is written once, and none is read before the last."""
    for stack, links in chains(flow).items():
        axis = links[0][1].rows.axis
        written = np.zeros(flow.values[stack].shape[axis], int)
        for loop, write in links:
            if write.rows.axis != axis or _reads(loop, write.base):
                break
            written[write.rows.positions(loop.length)] += 1
        else:
            loop, write = links[0]
            loop.writes[loop.writes.index(write)] = write._replace(fresh=bool((written == 1).all()))


def _reads(loop: RowScan, v: int | None) -> bool:
    inside = {u for unit in loop.body for u in operands(unit)}
    ends = (*loop.results, *(c.initial for c in loop.carries), *(r.stack for r in loop.reads))
    return v in ends or v in inside
