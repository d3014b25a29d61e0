"""Checking that an arranged flow computes what it did before, as `ir/check.py` does for a schedule.

Arranging moves units, and has loops compute a value a slice at a time. If `new = w - g` has joined
two loops, they fill one buffer between them:

    first loop      rows 7 to 4 of `w` are replaced, which gives `half`
    second loop     rows 3 to 0 of `half` are read, as those are still `w`'s, and give `new`

It would be wrong for the second to read row 5, for neither to write row 3, or for anything else to
read `half`. None of those would raise an error by itself.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Flow, RowRange, RowScan, Unit, nodes_in, operands


class Check:
    """Is made before a flow is arranged, and called afterwards.

    Raises:
        ScheduleError: When it is called, unless all of these hold.

            - Each value exists before it is read, and the outputs exist at the end.
            - Each effect runs once, in its order.
            - The slices of a value are each written once, before anything reads that value.
            - No slice is read from a buffer once it has been replaced there.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow, self._first_new = flow, len(flow.values)
        self._effects = _effects(flow.units)
        # For each buffer that arranging has had a loop write to: its axis, and the rows so far.
        self._written: dict[int, tuple[int, np.ndarray]] = {}

    def __call__(self) -> None:
        flow = self._flow
        if list(map(id, _effects(flow.units))) != list(map(id, self._effects)):
            raise ScheduleError("its effects don't run once each, in their order")
        self._run(flow.units, {*flow.inputs, *flow.graph.literals}, flow.outputs)

    def _run(self, units: Sequence[Unit], known: set[int], results: Iterable[int]) -> None:
        for unit in units:
            if isinstance(unit, RowScan):
                self._loop(unit, known)
            else:
                self._require(operands(unit), known)
            known.update(unit.outs)
        self._require(results, known)

    def _require(self, values: Iterable[int], known: set[int], *, whole: bool = True) -> None:
        for v in values:
            if v not in known:
                raise ScheduleError(f"it reads v{v}, which doesn't exist yet")
            if whole and self._is_unfinished(v):
                raise ScheduleError(f"it reads v{v} before all of its slices are written")

    def _is_unfinished(self, v: int) -> bool:
        return v in self._written and not self._written[v][1].all()

    def _loop(self, loop: RowScan, known: set[int]) -> None:
        self._require((carry.initial for carry in loop.carries), known)
        self._require((*(read.stack for read in loop.reads), *loop.bases), known, whole=False)
        for read in (read for read in loop.reads if self._is_unfinished(read.stack)):
            axis, written = self._written[read.stack]
            if read.rows.axis != axis or written[read.rows.positions(loop.length)].any():
                raise ScheduleError(f"it reads a slice of v{read.stack} that has been replaced")
        given = (loop.counter, *(c.enter for c in loop.carries), *(r.row for r in loop.reads))
        self._run(loop.body, known.union(given), loop.results)
        for write in loop.writes:
            if write.row >= self._first_new:
                self._write(write.base, write.out, write.rows, loop.length)
            elif write.base is not None:
                self._require([write.base], known)

    def _write(self, base: int | None, out: int, rows: RowRange, length: int) -> None:
        counts = np.zeros(self._flow.values[out].shape[rows.axis], int)
        axis = rows.axis
        if base is not None and self._is_unfinished(base):
            axis, before = self._written[base]
            counts = before.copy()
        if axis == rows.axis:
            np.add.at(counts, rows.positions(length), 1)
        if axis != rows.axis or counts.max(initial=0) > 1:
            raise ScheduleError(f"it writes a slice of v{out} twice")
        self._written[out] = axis, counts


def _effects(units: Iterable[Unit]) -> list[Node]:
    return [node for unit in units for node in nodes_in(unit) if node.effectful]
