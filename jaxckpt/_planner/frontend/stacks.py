"""Computing a scan's stacked results again in the scans that read them.

Where a loss takes a derivative through a scan, as for forces, one scan stacks residuals for a
second, and the second's transpose stacks as many cotangents for the first's. Joining a scan with
its own transpose avoids neither. Here a scan stacks its carries, and its readers run its step:

    _, ys = scan(f, x, ws)              _, carries = scan(f, x, ws)
    scan(g, z, ys)               ->     scan(lambda z, (c, w): g(z, f(c, w)[1]), z, (carries, ws))

This comes after all differentiation, and only repeats nodes on the same operands. So a custom rule
still sees the whole cotangent, whatever it does with it.
"""

from collections.abc import Iterator, Mapping, Sequence

import jax
from jax import lax

from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.control import ReaderTable
from jaxckpt._planner.frontend.transposes import readers_of
from jaxckpt._planner.frontend.unopened import BodyCall, Port, Role, control_of, with_control
from jaxckpt._planner.ir.graph import SCAN


def avoidable(
    builder: Builder, forward: Sequence[int], readers: ReaderTable, pairs: Mapping[int, int]
) -> int:
    """The most bytes to be gained on what one of the `forward` nodes stacks for an opposed one.

    Scans that run the same way do better in time blocks, which repeat no work.
    """
    nodes, ahead, most = builder.graph.nodes, set(forward), 0
    for n in _scans(builder, forward):
        gain, users = _gain(builder, n, readers, pairs)
        if any(nodes[m].params["reverse"] != nodes[n].params["reverse"] for m in users & ahead):
            most = max(most, gain)
    return most


def recompute(
    builder: Builder, live: Sequence[int], results: Sequence[int], pairs: Mapping[int, int]
) -> None:
    """Changes the scans among `live`, wherever their carries are smaller than what they stack."""
    nodes = builder.graph.nodes
    # A reader takes on what the step that it runs reads, so the last scan comes first.
    for n in reversed(list(_scans(builder, live))):
        gain, users = _gain(builder, n, readers_of(nodes, live, results), pairs)
        if gain <= 0:
            continue
        again = _stack_carries(builder, n)
        for m in users:
            control = control_of(nodes[m])
            builder.put(
                m, with_control(nodes[m], control._replace(parts=(again + control.parts[0],)))
            )


def _scans(builder: Builder, among: Sequence[int]) -> Iterator[int]:
    nodes = builder.graph.nodes
    scans = (n for n in among if nodes[n].op == SCAN and nodes[n].params["length"] > 1)
    return (n for n in scans if not nodes[n].effectful and builder.can_open(nodes[n]))


def _gain(
    builder: Builder, n: int, readers: ReaderTable, pairs: Mapping[int, int]
) -> tuple[int, set[int]]:
    """The bytes that a scan need not stack, less its carries; and who would run its step."""
    nodes, values = builder.graph.nodes, builder.graph.values
    control, gain, users = control_of(nodes[n]), 0, set[int]()

    def reads_only_rows(m: int, port: Port) -> bool:
        if m < 0 or nodes[m].op != SCAN or not builder.can_open(nodes[m]):
            return False
        return all(p == port for p in control_of(nodes[m]).reads if p.value == port.value)

    for port in control.results:
        # Its own transpose is joined with it, and reads its values where they are made.
        others = readers.get(port.value, set()) - {pairs.get(n)}
        if others and all(reads_only_rows(m, port) for m in others):
            gain += values[port.value].size
            users |= others
    return gain - nodes[n].params["length"] * sum(values[v].size for v in control.carries), users


def _stack_carries(builder: Builder, n: int) -> tuple[BodyCall, ...]:
    """Has a scan stack its carries, and returns the calls that run one of its steps from those."""
    node = builder.graph.nodes[n]
    control, stacks = control_of(node), dict[Port, Port]()
    for v in control.carries:
        with node.eqn.ctx.manager:
            stack = jax.make_jaxpr(lambda x: lax.broadcast(x, [node.params["length"]]))
            aval = stack(builder.avals[v]).out_avals[0]
        stacks[Port(Role.ENTER, v)] = Port(Role.PART, builder.value(aval))
    (calls,) = control.parts
    saving = BodyCall(None, tuple(stacks), tuple(stacks.values()), node.origin)
    changed = control._replace(
        parts=((*calls, saving),), results=(*control.results, *stacks.values())
    )
    builder.put(n, with_control(node, changed))
    steps = (call.through(lambda port: stacks.get(port, port)) for call in calls)
    return tuple(call.without(lambda port: port.role is Role.LEAVE) for call in steps)
