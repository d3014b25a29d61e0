"""What each unit of a flow costs with everything on the card, by the planner's own estimates."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._planner.costs.estimate import scratch_of, usage
from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._step.flow.ir import Applied, Flow, RowScan, Unit, UpdatePass
from jaxckpt._step.flow.uses import Uses


class Life(NamedTuple):
    """A value that is stored from one position through another."""

    value: int
    born: int
    dies: int


class Profile:
    """A flow's estimates, for one device.

    Attributes:
        seconds: The time of each unit.
        scratch: The bytes that each needs inside.
        inside: For each loop's position, the values that are stored at its own peak.
        waiting: The computed values that could spend a while on the host.
        lives: Those of the values that are stored.
    """

    def __init__(self, flow: Flow, costs: Roofline) -> None:
        self._flow, self._costs = flow, costs
        self._graph = dataclasses.replace(flow.graph, nodes=[], _shared={})
        self.seconds = [0.0] * len(flow.units)
        self.scratch = np.zeros(len(flow.units) + 1, np.int64)
        self.inside: dict[int, list[int]] = {}
        for i, unit in enumerate(flow.units):
            self.seconds[i], self.scratch[i], self.inside[i] = self._work(unit)
        self.uses = Uses(flow, self.seconds, costs.speeds)
        self.waiting = self._waiting()
        lives, _ = self._follow(flow.units, (), flow.outputs, self.waiting)
        # Zeros that a loop fills become its stack, wherever that is.
        loops = (unit for unit in flow.units if isinstance(unit, RowScan))
        blanks = self.uses.spread.intersection(w.base for loop in loops for w in loop.writes)
        self.lives = [life for life in lives if life.value not in blanks]

    def _waiting(self) -> set[int]:
        flow, uses, found = self._flow, self.uses, set()
        for unit in flow.units:
            stacks = {write.out for write in unit.writes} if isinstance(unit, RowScan) else ()
            for v in (v for v in unit.outs if flow.is_large(v) and v not in uses.spread):
                whole = [use._replace(row=None) for use in uses.of[v]]
                streams = v in stacks and whole != uses.of[v]
                if streams or len(uses.stays(v, whole, born_whole=True)) > 1:
                    found.add(v)
        return found

    def _work(self, unit: Unit) -> tuple[float, int, list[int]]:
        """A unit's time and scratch memory, and the values in that."""
        flow, costs = self._flow, self._costs
        if isinstance(unit, UpdatePass):
            traffic = sum(map(flow.local, (*unit.ins, *unit.outs)))
            return costs.speeds.fusion(traffic), 0, []
        if isinstance(unit, Applied) or not unit.outs:
            return 0.0, 0, []
        if isinstance(unit, Node):
            # A product's own rule counts copies that only a CPU makes.
            is_product = ops.rule(unit.op).unit in ("matmul", "convolution")
            scratch = 0 if is_product else scratch_of(self._graph, unit, costs)
            seconds = 0.0 if unit.op in ops.VIEWS else costs.repeat(self._graph, unit)
            return seconds, scratch // flow.devices, []
        held = [*(c.enter for c in unit.carries), *(read.row for read in unit.reads)]
        lives, seconds = self._follow(unit.body, held, unit.results, ())
        # A carry has a buffer outside the loop, which each iteration writes anew.
        carried = {v for c in unit.carries for v in (c.enter, c.leave)}
        lives = [life for life in lives if life.value not in carried]
        timeline, inner = np.zeros(len(unit.body) + 1, np.int64), {}
        for v, born, dies in lives:
            timeline[born : dies + 1] += flow.local(v)
        for i, each in enumerate(unit.body):
            time, scratch, inner[i] = self._work(each)
            timeline[i] += scratch
            seconds += time if isinstance(each, RowScan) else 0.0
        peak = int(timeline.argmax())
        stored = [v for v, born, dies in lives if born <= peak <= dies]
        return unit.length * seconds, int(timeline[peak]), stored + inner.get(peak, [])

    def _follow(
        self,
        units: Sequence[Unit],
        held: Iterable[int],
        keep: Iterable[int],
        stored: Collection[int],
    ) -> tuple[list[Life], float]:
        """The stored values of some units, and the time of all but their loops."""
        nodes, positions, taken = self._graph.nodes, [], set()
        first = len(nodes)
        for i, unit in enumerate(units):
            if isinstance(unit, RowScan):
                found = [Node("loop", unit.ins, ())]
                taken.update(
                    (v, i)
                    for v in (*(c.initial for c in unit.carries), *(w.base for w in unit.writes))
                )
                found.append(Node("loop", (), unit.outs))
            elif isinstance(unit, UpdatePass):
                found = [node for node, _ in unit.steps]
            else:
                found = [unit if isinstance(unit, Node) else Node(unit.op, unit.ins, unit.outs)]
            for node in found:
                forced = not node.flops and any(v in stored for v in node.outs)
                nodes.append(dataclasses.replace(node, op="copy") if forced else node)
                positions.append(i)
        used = usage(self._graph, range(first, len(nodes)), self._costs, held=held, keep=keep)
        positions.append(len(units))
        lives = []
        for buffer in used.buffers:
            born, dies = positions[buffer.born], positions[max(buffer.dies, buffer.born)]
            if (buffer.value, dies) in taken:
                dies -= 1  # A loop takes its buffer over, as a carry or a stack.
            lives.append(Life(buffer.value, born, dies))
        loops = sum(
            self._costs.speeds.fusion(sum(map(self._flow.local, (*unit.ins, *unit.outs))))
            for unit in units
            if isinstance(unit, RowScan)
        )
        return lives, max(used.cost - loops, 0.0)
