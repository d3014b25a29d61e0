"""The cheapest way through a chain of stages at each amount of memory.

The recurrence is Rotor's (Beaumont et al., 2019) with Rockmate's options per stage (Zhao et al.,
2023). To get through stages s..t, either save s with one of its options and go on, or run s..k
keeping only what later stages read, finish k..t, and then solve s..k afresh. A value belongs to
the stage that makes it, which accounts for skip connections of any length.

    save all four:   F0 F1 F2 F3 B3 B2 B1 B0                holds the residuals of four stages
    run 0..2 again:  f0 f1 F2 F3 B3 B2 F0 F1 B1 B0          holds two, for two more forward runs

Each subproblem keeps its whole front of (memory, cost), so memory is never rounded and one solve
answers every budget. Up to `exact` stages, the result is optimal to within `tolerance` of memory
per stage. On a longer chain, a span that is run again ends on a coarse grid, or lies within one
cell of it; that keeps the work near the square of the length, in small array operations. Layers
repeat, so most subproblems are copies of others and are solved once. That, and fewer ends on a very
long chain, leave work in proportion to the length.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._planner import tuning


class StageOption(NamedTuple):
    """One way to run a stage forward, saving residuals, and later backward.

    Attributes:
        held: The bytes that stay in between, with the stage's outputs.
        forward: The peak of the forward pass, above what earlier stages hold.
        backward: The same for the backward pass, with the cotangents.
        cost: The cost of both.
        last_cost: The cost when nothing reads the stage's outputs, as it ends a span.
    """

    held: int
    forward: int
    backward: int
    cost: float
    last_cost: float


class Stage(NamedTuple):
    """A link of the chain.

    Attributes:
        run_peak: The peak of a forward pass with no residuals.
        run_cost: Its cost; infinite if the stage may run only once.
        outputs: For each output, its bytes and the last stage that reads it.
        cotangents: The bytes that wait for this stage's backward pass.
    """

    options: Sequence[StageOption]
    run_peak: int
    run_cost: float
    outputs: Sequence[tuple[int, int]]
    cotangents: int


class Save(NamedTuple):
    stage: int
    option: int


class Recompute(NamedTuple):
    """Runs stages `start` to `stop` saving nothing, and follows `moves` when their turn comes."""

    start: int
    stop: int
    moves: list["Save | Recompute"]


class _Front(NamedTuple):
    """Points by rising memory and falling cost.

    A move is an option, or minus the length of a span. `reruns` counts the stages run again.
    """

    memory: np.ndarray
    cost: np.ndarray
    move: np.ndarray
    rest: np.ndarray
    again: np.ndarray
    reruns: np.ndarray


class Solution:
    """Solves a chain. `memory`, `cost` and `reruns` are its front, and `moves` a point's plan."""

    def __init__(
        self,
        stages: Sequence[Stage],
        *,
        exact: int = tuning.EXACT_STAGES,
        tolerance: float = tuning.CHAIN_TOLERANCE,
    ) -> None:
        self._stages, self._tolerance = stages, tolerance
        count = len(stages)
        self._is_long = count > tuning.LONG_CHAIN
        self._cell = cell = 1 if count <= exact else math.isqrt(count - 1) + 1
        if self._is_long:
            # Cells are copies of each other if they hold whole layers.
            self._cell = cell = tuning.CELL_UNIT * max(round(cell / tuning.CELL_UNIT), 1)
            self._tolerance *= tuning.LONG_CHAIN_TOLERANCE
        self._fronts: dict[tuple[int, int], _Front] = {}
        self._runs = functools.cache(self._run_from)
        kinds, known = _kinds(stages), dict[Hashable, _Front]()
        empty = _Front(*np.zeros((6, 1), np.int64))
        for stop in range(1, count + 1):
            self._fronts[stop, stop] = empty
            first = 0 if stop == count or stop % cell == 0 else stop - stop % cell
            for start in reversed(range(first, stop)):
                key = start % cell, stop == count, kinds[start:stop]
                if key not in known:
                    known[key] = self._solve(start, stop, self._ends(start, stop))
                self._fronts[start, stop] = known[key]
        whole = self._fronts[0, count]
        self.memory, self.cost, self.reruns = whole.memory, whole.cost, whole.reruns

    def _ends(self, start: int, stop: int) -> list[int]:
        """Where a span from `start` may end, in a subproblem that goes on to `stop`."""
        cell = self._cell
        near = range(start + 1, min(stop, start - start % cell + cell))
        far = range(near.stop, stop, cell)
        if not self._is_long or not far:
            return [*near, *far]
        # A span that crosses cells starts on the grid, and a shorter one is a power of two long.
        short = [end for end in near if (end - start).bit_count() == 1]
        return [*short, *(far[:1] if start % cell else far)]

    def _run_from(self, start: int) -> list[tuple[int, float, int]]:
        """For each end of a run that saves nothing: its peak, its cost and the bytes it leaves."""
        stop = start + self._cell if self._is_long and start % self._cell else len(self._stages)
        found, peak, cost, live = [], 0, 0.0, 0
        expiring = [0] * (len(self._stages) + 1)
        for i, stage in enumerate(self._stages[start:stop], start):
            peak, cost = max(peak, live + stage.run_peak), cost + stage.run_cost
            for size, until in stage.outputs:
                live += size
                expiring[until] += size
            live -= expiring[i]
            found.append((peak, cost, live))
        return found

    def _solve(self, start: int, stop: int, ends: list[int]) -> _Front:
        waiting = self._stages[stop - 1].cotangents
        ends_span = start + 1 == stop < len(self._stages)
        rest = self._fronts[start + 1, stop]
        points = np.arange(len(rest.memory))
        found = []
        for i, option in enumerate(self._stages[start].options):
            peak = max(waiting + option.forward, option.backward)
            cost = option.last_cost if ends_span else option.cost
            memory = np.maximum(rest.memory + option.held, peak)
            found.append((i, memory, rest.cost + cost, points, points, rest.reruns))
        for end in ends:
            peak, cost, left = self._runs(start)[end - start - 1]
            if cost == math.inf:
                break
            rest, again = self._fronts[end, stop], self._fronts[start, end]
            above = rest.memory + left
            floor = max(waiting + peak, above[0], again.memory[0])
            memory = np.maximum(np.concatenate([above, again.memory]), floor)
            a = above.searchsorted(memory, "right") - 1
            b = again.memory.searchsorted(memory, "right") - 1
            reruns = rest.reruns[a] + again.reruns[b] + (end - start)
            found.append((start - end, memory, rest.cost[a] + again.cost[b] + cost, a, b, reruns))
        moves, *columns = zip(*found, strict=True)
        memory, cost, a, b, reruns = map(np.concatenate, columns)
        move = np.repeat(moves, [len(column) for column in columns[0]])
        best = pareto(memory, cost, self._tolerance)
        return _Front(memory[best], cost[best], move[best], a[best], b[best], reruns[best])

    def moves(self, point: int) -> list[Save | Recompute]:
        """The plan behind one point of the front, in the order of the first forward pass."""
        return self._moves(0, len(self._stages), point)

    def _moves(self, start: int, stop: int, point: int) -> list[Save | Recompute]:
        moves: list[Save | Recompute] = []
        while start < stop:
            front = self._fronts[start, stop]
            move, again = int(front.move[point]), int(front.again[point])
            end = start + 1 if move >= 0 else start - move
            if move >= 0:
                moves.append(Save(start, move))
            else:
                moves.append(Recompute(start, end, self._moves(start, end, again)))
            start, point = end, int(front.rest[point])
        return moves


def _kinds(stages: Sequence[Stage]) -> str:
    """A character for each stage, the same for equal ones. A string's parts are quick to hash."""
    numbers: dict[Hashable, int] = {}

    def number(i: int, stage: Stage) -> int:
        outputs = tuple((size, until - i) for size, until in stage.outputs)
        key = stage._replace(options=tuple(stage.options), outputs=outputs)
        return numbers.setdefault(key, len(numbers))

    return "".join(chr(number(i, stage)) for i, stage in enumerate(stages))


def pareto(memory: np.ndarray, cost: np.ndarray, tolerance: float) -> np.ndarray:
    """The indices of the points that nothing beats, by rising memory.

    Of points whose memory is within `tolerance`, only the cheapest stays, and the smallest of all.
    """
    order = np.lexsort((cost, memory))
    lowest = np.minimum.accumulate(cost[order])
    # Sums of the same costs in another order differ in their last bits.
    best = order[np.concatenate([[True], lowest[1:] < lowest[:-1] * (1 - 1e-15)])]
    if tolerance and len(best) > 2:
        bucket = np.floor(np.log1p(memory[best]) / math.log1p(tolerance))
        keep = np.append(bucket[:-1] != bucket[1:], True)
        keep[0] = True
        best = best[keep]
    return best


def undominated(options: Sequence[StageOption], *, slack: float = 0.0) -> list[int]:
    """The indices of the options that no other matches in cost and, within `slack`, in memory."""
    table = np.array(options, float)
    kept: list[int] = []
    for i in np.lexsort((table[:, :3].sum(1), table[:, 3])):
        if not (table[kept] <= table[i] * [1 + slack, 1 + slack, 1 + slack, 1, 1]).all(1).any():
            kept.append(int(i))
    return kept


def worth_their_memory(options: Sequence[StageOption], noise: float) -> list[int]:
    """As `undominated`, less those that save only a share `noise` of a smaller one's cost.

    A chain fills each stage up to the peak. Doing so for nothing would let an error in any stage's
    estimate break the budget.
    """
    table = np.array(options, float)
    kept: list[int] = []
    for i in reversed(undominated(options)):
        if not (table[kept] <= table[i] * [1, 1, 1, 1 + noise, 1 + noise]).all(1).any():
            kept.append(i)
    return kept[::-1]
