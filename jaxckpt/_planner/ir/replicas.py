"""A chunk that each device runs on its own share of the batch, adding up its own sums.

    for rows in slices:                         for rows in this device's slices:
        total += psum(part(rows))       ->          total += part(rows)
                                                total = psum(total)

Left to itself, XLA reduces every slice's part of a gradient over the devices. To the rules, the
devices' shares are just slices of another chunk around this one, so the same proof serves.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxckpt._planner.ir import ops, slicing
from jaxckpt._planner.ir.graph import SHARD_MAP, Graph, Node
from jaxckpt._planner.ir.linearity import dependents, is_linear
from jaxckpt._planner.ir.schedule import Chunk, ScanPass, Schedule, Segment, Steps, directives

# The transpose of using a weight on each device of a `shard_map`.
DEVICE_SUM = "psum_invariant"
_COLLECTIVES = (DEVICE_SUM, "all_gather", "psum", "pvary", "reduce_scatter")


class Replicas(NamedTuple):
    """What `Chunk.replicas` holds.

    Attributes:
        mesh: The name and size of each of the mesh's axes.
        names: Those that the batch is spread over.
        axes: The batch's axis in each value that has it.
    """

    mesh: tuple[tuple[str, int], ...]
    names: tuple[str, ...]
    axes: tuple[tuple[int, int], ...]

    @property
    def count(self) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        return math.prod(size for name, size in self.mesh if name in self.names)


def with_chunks(steps: Steps, change: Callable[[Chunk], Chunk], graph: Graph) -> Steps:
    """`steps`, with each outermost chunk changed, in loops too but not in a `shard_map`."""

    def segment(old: Segment) -> Segment:
        return dataclasses.replace(
            old,
            forward=with_chunks(old.forward, change, graph),
            backward=old.backward and with_chunks(old.backward, change, graph),
            inner=tuple(map(segment, old.inner)),
        )

    def changed(step: Any) -> Any:
        if isinstance(step, ScanPass) and not _is_mapped(graph.nodes[step.node]):
            return dataclasses.replace(step, segments=tuple(map(segment, step.segments)))
        return change(step) if isinstance(step, Chunk) else step

    return tuple(map(changed, steps))


def stripped(graph: Graph, schedule: Schedule) -> Schedule:
    """The same schedule, with the devices left to the compiler."""

    def strip(chunk: Chunk) -> Chunk:
        return dataclasses.replace(chunk, steps=with_chunks(chunk.steps, strip, graph), replicas=())

    if not any(getattr(step, "replicas", ()) for step in directives(schedule.steps)):
        return schedule
    return Schedule(*(with_chunks(half, strip, graph) for half in schedule))


def _is_mapped(node: Node) -> bool:
    return node.loop is not None and node.loop.kind == SHARD_MAP


def cuts_batch(chunk: Chunk, axes: Mapping[int, int]) -> bool:
    """Whether a chunk's own axis is the batch's."""
    return any(axes.get(v) == axis for v, axis in chunk.axes)


def _around(chunk: Chunk) -> Chunk:
    replicas = Replicas(*chunk.replicas)
    bare = dataclasses.replace(chunk, replicas=())
    return Chunk((bare,), replicas.axes, 1, replicas.count, 1, (), ())


def unreduced(graph: Graph, chunk: Chunk) -> set[int]:
    """The values of which each device has only its own part of a sum."""
    return slicing.parts(graph, _around(chunk))


def on_one_device(graph: Graph, chunk: Chunk) -> tuple[Graph, Chunk]:
    """The graph and the chunk as each device sees them."""
    replicas = Replicas(*chunk.replicas)
    axes, alone = dict(replicas.axes), replicas.count == math.prod(dict(replicas.mesh).values())

    def local(old: Chunk) -> Chunk:
        new = dataclasses.replace(old, steps=with_chunks(old.steps, local, graph), replicas=())
        if cuts_batch(old, axes):
            return dataclasses.replace(new, shards=old.shards // replicas.count)
        # No other axis is spread over devices, so its slices may be contiguous.
        times = old.shards if alone else 1
        sizes = {
            "shards": old.shards // times,
            "units": old.units * times,
            "size": old.size * times,
        }
        return dataclasses.replace(new, **sizes)

    return slicing.sliced(graph, _around(chunk), 1), local(chunk)


def is_sound(graph: Graph, chunk: Chunk) -> bool:
    """Whether the devices need nothing of each other until the chunk ends."""
    outer, values = _around(chunk), graph.values
    axes, count, parts = dict(outer.axes), outer.units, unreduced(graph, chunk)
    links = slicing.links_of(graph, outer)
    chunks = [step for step in directives(outer.steps) if isinstance(step, Chunk)]

    def is_local(node: Node) -> bool:
        split = tuple(map(axes.get, node.ins)), tuple(axes.get(v, ops.SUM) for v in node.outs)
        # The plain step, too, rounds each device's part before it adds them up.
        if not is_linear(graph, node, parts, rounding=slicing.DEFERRED_ROUNDING):
            return False
        untouched = axes.keys().isdisjoint(node.ends)
        return untouched or (parts.isdisjoint(node.ins) and split in ops.splits(node, values))

    return (
        all(map(is_local, links))
        and all(values[v].shape[axis] % count == 0 for v, axis in outer.axes)
        and all(blocks % count == 0 for blocks in ops.pieces(links, values, axes))
        and all(each.shards % count == 0 for each in chunks if cuts_batch(each, axes))
        # A term that every device has whole would be counted once for each.
        and all((p in parts) == (t in parts) for each in chunks for p, t in each.partial_sums)
        and not any(_is_mapped(graph.nodes[n]) for n in graph.descend(chunk.nodes()))
        and all(values[v].itemsize for v in (*chunk.reads(graph), *chunk.outputs))
    )


def deferred(graph: Graph, chunk: Chunk) -> tuple[tuple[Any, ...], frozenset[int]]:
    """Inside a `shard_map`: the axes of the sums over devices that can wait for a chunk's end.

    Returns:
        Those mesh axes, and the values that then hold only one device's part.
    """
    outer = Chunk((chunk,), (), 1, 1, 1, (), ())
    links, parts = slicing.links_of(graph, outer), slicing.parts(graph, chunk)
    sums = [n for n in links if n.op == DEVICE_SUM and parts.issuperset(n.ins)]
    sums = [n for n in sums if graph.unreduced.isdisjoint(n.outs)]
    if not sums or any(_is_mapped(graph.nodes[n]) for n in graph.descend(chunk.nodes())):
        return (), frozenset()
    names = max(sums, key=lambda node: graph.sizes[node.outs[0]]).params["axes"]
    chunks = [step for step in directives(outer.steps) if isinstance(step, Chunk)]

    def following(nodes: list[Node]) -> frozenset[int]:
        """What follows from some of the sums, if it all is linear in them; else nothing."""
        found = dependents(links, (v for node in nodes for v in node.outs))
        later = (node for node in links if not found.isdisjoint(node.ins))
        linear = all(
            node.op not in _COLLECTIVES
            and is_linear(graph, node, found, rounding=slicing.DEFERRED_ROUNDING)
            for node in later
        )
        alike = all((p in found) == (t in found) for each in chunks for p, t in each.partial_sums)
        return frozenset(found if linear and alike else ())

    # A loss's own sum may be used further, and costs next to nothing where it is.
    sums = [node for node in sums if node.params["axes"] == names]
    arrays = [node for node in sums if graph.values[node.outs[0]].shape]
    return names, following(sums) or following(arrays)
