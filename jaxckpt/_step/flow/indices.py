"""Proving which slices a loop takes and fills, by computing its indices for every iteration."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Flow, Loop, Read, Rows, Write, operands

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "convert_element_type": lambda x: x,
    "lt": np.less,
    "mul": np.multiply,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sub": np.subtract,
}
_EXACT = ("int32", "int64", "bool")


def find_rows(flow: Flow, loop: Loop, known: dict[int, Any]) -> None:
    """Turns a loop's dynamic slices into its reads and writes.

    Args:
        flow: The flow.
        loop: The loop, which is changed.
        known: The integers that loops before it end with. Its own are added.
    """
    indices = _indices(flow, loop, known)
    readers = collections.defaultdict(list)
    for unit in loop.body:
        for v in unit.ins:
            readers[v].append(unit)
    inner = {loop.counter, *(c.enter for c in loop.carries), *(r.row for r in loop.reads)}
    inner.update(v for unit in loop.body for v in unit.outs)
    results, found = collections.Counter(loop.results), set()

    def rows(unit: Any, op: str) -> Rows | None:
        if not isinstance(unit, Node) or unit.op != op:
            return None
        part, starts = (unit.outs[0], 1) if op == "dynamic_slice" else (unit.ins[1], 2)
        whole, shape = (flow.values[v].shape for v in (unit.ins[0], part))
        return _rows(whole, shape, [indices.get(v) for v in unit.ins[starts:]], loop.length)

    for unit in loop.body:
        if (taken := rows(unit, "dynamic_slice")) and unit.ins[0] not in inner:
            loop.reads.append(Read(unit.ins[0], unit.outs[0], taken))
            found.add(id(unit))
    for carry in list(loop.carries):
        *slices, last = readers[carry.enter] or [None]
        filled = rows(last, "dynamic_update_slice")
        if last is None or not filled or last.outs != (carry.leave,) or last.ins[0] != carry.enter:
            continue
        private = not readers[carry.leave] and (results[carry.leave], results[carry.enter]) == (
            1,
            0,
        )
        if private and all(rows(unit, "dynamic_slice") == filled for unit in slices):
            loop.carries.remove(carry)
            loop.reads += [Read(carry.initial, unit.outs[0], filled) for unit in slices]
            loop.writes.append(Write(carry.initial, carry.final, last.ins[1], filled))
            found.update(map(id, (*slices, last)))
    loop.body = [unit for unit in loop.body if id(unit) not in found]


def _indices(flow: Flow, loop: Loop, known: dict[int, Any]) -> Mapping[int, Any]:
    """The integers that follow from the iteration alone, each as a number or one per iteration."""
    nodes = {unit.outs[0]: unit for unit in loop.body if isinstance(unit, Node) and unit.outs}
    found: dict[int, Any] = {}

    def is_index(v: int) -> bool:
        return not flow.values[v].shape and flow.values[v].dtype in _EXACT

    used = (*(v for node in nodes.values() for v in node.ins), *(c.initial for c in loop.carries))
    for v in filter(is_index, used):
        if v in known:
            found[v] = known[v]
        elif v in flow.constants:
            found[v] = int(flow.constants[v])

    def evaluate() -> None:
        for v, node in nodes.items():
            if node.op in _ARITHMETIC and is_index(v) and all(u in found for u in node.ins):
                result = _ARITHMETIC[node.op](*(found[u] for u in node.ins))
                if np.abs(result).max() < (2 if flow.values[v].dtype == "bool" else 2**31):
                    found[v] = result

    evaluate()
    fixed = dict(found)
    for carry in loop.carries:
        node = nodes.get(carry.leave)
        counts = node and node.op in ("add", "sub") and node.ins[0] == carry.enter
        if node and counts and carry.initial in fixed and node.ins[1] in fixed:
            step = int(fixed[node.ins[1]]) * (1 if node.op == "add" else -1)
            found[carry.enter] = fixed[carry.initial] + step * np.arange(loop.length)
            known[carry.final] = fixed[carry.initial] + step * loop.length
    evaluate()
    return found


def note_index(flow: Flow, node: Node, known: dict[int, Any]) -> None:
    """Adds to `known` a counter that is only converted between two loops."""
    if node.op == "convert_element_type" and flow.values[node.outs[0]].dtype in _EXACT[:2]:
        v = node.ins[0]
        if v in known:
            known[node.outs[0]] = known[v]
        elif v in flow.constants and flow.values[v].dtype == "int32" and not flow.values[v].shape:
            known[node.outs[0]] = int(flow.constants[v])


def _rows(
    whole: Sequence[int], part: Sequence[int], starts: Sequence[Any], length: int
) -> Rows | None:
    """The slices, if they lie along one axis, evenly spaced, apart and within bounds."""
    cut = [d for d, (a, b) in enumerate(zip(whole, part, strict=True)) if a != b]
    if len(cut) != 1 or starts[axis := cut[0]] is None:
        return None
    at, size = np.broadcast_to(starts[axis], length), part[axis]
    step = int(at[1] - at[0]) if length > 1 else size
    inside = at.min() >= 0 and at.max() + size <= whole[axis]
    even = (np.diff(at) == step).all() and abs(step) >= size
    return Rows(axis, int(at[0]), step, size) if inside and even else None


def chains(flow: Flow) -> dict[int, list[tuple[Loop, Write]]]:
    """For each stack, the loops that have filled it, one after another."""
    readers = collections.Counter(v for unit in flow.units for v in operands(unit))
    readers.update(flow.outputs)
    found: dict[int, list[tuple[Loop, Write]]] = {}
    for loop in (unit for unit in flow.units if isinstance(unit, Loop)):
        for write in loop.writes:
            continues = write.base is not None and readers[write.base] == 1
            before = found.pop(write.base, []) if write.base is not None and continues else []
            found[write.out] = [*before, (loop, write)]
    return found


def mark_fresh(flow: Flow) -> None:
    """Finds the stacks of which every row is written once, and none is read before the last."""
    for stack, links in chains(flow).items():
        axis = links[0][1].rows.axis
        written = np.zeros(flow.values[stack].shape[axis], int)
        for loop, write in links:
            _, start, step, size = write.rows
            if write.rows.axis != axis or _reads(loop, write.base):
                break
            written[(start + step * np.arange(loop.length))[:, None] + np.arange(size)] += 1
        else:
            loop, write = links[0]
            loop.writes[loop.writes.index(write)] = write._replace(fresh=bool((written == 1).all()))


def _reads(loop: Loop, v: int | None) -> bool:
    inside = {u for unit in loop.body for u in operands(unit)}
    ends = (*loop.results, *(c.initial for c in loop.carries), *(r.stack for r in loop.reads))
    return v in ends or v in inside
