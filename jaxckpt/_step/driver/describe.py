"""A choice in the user's terms: what it does, what lives where, and what fills the card."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxckpt._base.sources import source_line
from jaxckpt._planner import tuning
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice
from jaxckpt._step.driver.record import TableRows
from jaxckpt._step.driver.variants import ArrangedFlow, Variants
from jaxckpt._step.flow.ir import Flow, RowScan, Unit, UpdatePass, nodes_in
from jaxckpt._step.flow.placement import Group, Placer
from jaxckpt._step.regions import is_transposed


class HeldArray(NamedTuple):
    """An array on the card: what the user knows it as, its whole shape, and its bytes there."""

    label: str
    shape: tuple[int, ...]
    size: int


class Description:
    """One choice for a step. Its flow is laid out only if something is asked that needs it."""

    def __init__(self, variants: Variants, choice: Choice) -> None:
        self._variants, self._choice = variants, choice

    @functools.cached_property
    def _layout(self) -> ArrangedFlow:
        return self._variants.layout(self._choice.schedules, self._choice.mode)

    @property
    def _flow(self) -> Flow:
        return self._layout.flow

    @property
    def _placer(self) -> Placer:
        return self._layout.placer(self._choice.ahead)

    @functools.cached_property
    def _offloaded(self) -> set[Group]:
        return (
            set()
            if self._choice.mode == AS_WRITTEN
            else self._placer.offloaded(self._choice.hosted)
        )

    @functools.cached_property
    def _timeline(self) -> np.ndarray:
        return self._placer.timeline(self._offloaded)

    def actions(self) -> Iterator[str]:
        variants, choice = self._variants, self._variants.padded(self._choice)
        if self._choice == PLAIN:
            yield explain.PLAIN_STEP
            gradients = variants.gradients if variants.options.skip_masked else ()
            yield from _once_each(gradient.skipped(None) for gradient in gradients)
            return
        pairs = enumerate(zip(variants.gradients, choice.schedules, strict=False))
        yield from _once_each(each.actions(own, choice.padded_of(i)) for i, (each, own) in pairs)
        if self._choice.mode == AS_WRITTEN:
            return
        yield from self._layout.savings
        flow, early = self._flow, self._layout.early
        if any(v in flow.outputs and flow.is_large(v) for work in early for v in work.outs):
            yield "updates each layer's state inside the backward pass"
        sums = [work for work in early if not any(map(flow.is_large, work.outs))]
        if sums and not any(work.reuses for work in early):
            why = _line(sums[0].origin)
            yield f"updates the state after the backward pass, as it needs all of a sum from {why}"
        if self._offloaded:
            when = "ahead of its use" if self._choice.ahead else "as it is needed"
            yield f"fetches what is on the host {when}"

    def places(self) -> TableRows:
        """Each argument, and what is offloaded during the step, with its bytes on card and host."""
        found = argument_places(self._variants, self._variants.program(self._choice).hosted)
        phases = dict(self._phases())
        offloaded: collections.Counter[str] = collections.Counter()
        for group in (g for g in self._placer.groups if g in self._offloaded and not g.state):
            phase = phases[min(self._layout.profile.uses.born[v] for v in group.values)]
            offloaded["residuals" if phase == "forward" else "gradients"] += group.size
        return (*found, *((f"{name}, in the step", 0, size) for name, size in offloaded.items()))

    def _phases(self) -> Iterator[tuple[int, str]]:
        """Each unit's position, with the phase of the step that it is in."""
        flow, phase = self._flow, "forward"
        planned = [
            i
            for i, unit in enumerate(flow.units)
            if any(n.flops and not flow.planned.isdisjoint(n.outs) for n in nodes_in(unit))
        ]
        for i, unit in enumerate(flow.units):
            if any(node.eqn and is_transposed(node.eqn) for node in nodes_in(unit)):
                both = phase == "forward" and isinstance(unit, RowScan) and i == [*planned, -1][0]
                phase = "forward and backward" if both else "backward"
            yield i, phase if planned and i <= planned[-1] else "update"

    def timeline(self) -> TableRows:
        """Each phase's name, share of the time, estimated bytes on the card, and traffic."""
        units, seconds = self._flow.units, self._layout.profile.seconds
        fetched, stored = collections.Counter[int](), collections.Counter[int]()
        for move in (move for group in self._offloaded for move in group.moves):
            fetched[move.position] += move.fetched
            stored[move.position] += move.stored

        def name(pair: tuple[int, str]) -> str:
            i, phase = pair
            own = phase != "update" and seconds[i] >= tuning.OWN_LINE * total
            if isinstance(unit := units[i], RowScan) and own:
                return f"{phase}: loop of {unit.length} at {_heaviest_line(unit)}"
            return phase

        rows, total, link = [], sum(seconds), self._variants.costs.speeds.host_link
        for label, pairs in itertools.groupby(self._phases(), name):
            positions = [i for i, _ in pairs]
            there, back = (sum(side[i] for i in positions) for side in (fetched, stored))
            time = max(sum(seconds[i] for i in positions), there / link, back / link)
            rows.append((label, time, int(self._timeline[positions].max()), there, back))
        total = sum(row[1] for row in rows) or 1.0
        shown = (row for row in rows if row[1] >= total / 200 or row[2] == self._timeline.max())
        return tuple((label, round(time / total, 3), *rest) for label, time, *rest in shown)

    def obstacles(self) -> list[str]:
        """What keeps the step's regions from being sliced any further, one to a line."""
        pairs = itertools.zip_longest(self._variants.gradients, self._choice.schedules)
        return _once_each(obstacles(each.graph, schedule, least=True) for each, schedule in pairs)

    def temporaries(self) -> Iterator[HeldArray]:
        """What the card holds at the estimated peak, besides the step's arguments and results."""
        flow, peak = self._flow, int(self._timeline.argmax())
        makers = {v: node for unit in flow.units for node in nodes_in(unit) for v in node.outs}
        makers |= {v: unit for unit in flow.units if isinstance(unit, RowScan) for v in unit.outs}
        present = [(v, flow.local(v)) for v in self._layout.profile.inside.get(peak, ())]
        for group in self._placer.groups:
            is_offloaded = group in self._offloaded
            if group.state and not is_offloaded:
                continue  # It is among the arguments and results.
            stays = group.offloaded if is_offloaded else group.resident
            present += [(group.values[0], s.size) for s in stays if s.first <= peak <= s.last]
        for v, size in present:
            label, value = "slices in use", flow.values[v]
            if maker := makers.get(v):
                what = "a loop" if isinstance(maker, RowScan) else maker.op
                label = f"{value} from {what} at {_heaviest_line(maker)}"
            yield HeldArray(label, value.shape, size)


def argument_places(variants: Variants, hosted: frozenset[int]) -> TableRows:
    """Each argument's name, and its bytes on one device's card and on its host."""
    boundary = variants.boundary
    card, host = collections.Counter[str](), collections.Counter[str]()
    for i in boundary.arrays:
        (host if i in hosted else card)[boundary.names[i]] += boundary.size(i)
    names = dict.fromkeys(boundary.names[i] for i in boundary.arrays)
    return tuple((name, card[name], host[name]) for name in names)


def _once_each(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _line(origin: object) -> str:
    return str(source_line(origin) or "an unknown line")


def _heaviest_line(unit: Unit) -> str:
    if isinstance(unit, UpdatePass):
        return _line(unit.origin)
    nodes = [node for node in nodes_in(unit) if node.origin]
    return _line(max(nodes, key=lambda node: node.flops).origin if nodes else None)
