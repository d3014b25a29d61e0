"""Following the batch over a mesh, so that a sliced step reduces each gradient once.

With `tokens` sharded as P("data"), axis 0 is followed from them to every activation. A chunk along
that axis can then run on each device alone. If some weight is sharded over "data" too, as in FSDP,
the axis is at odds with it, and the devices are left to the compiler.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt._planner.ir import ops, replicas
from jaxckpt._planner.ir.graph import Graph, Spread
from jaxckpt._planner.ir.linearity import relations
from jaxckpt._planner.ir.replicas import Replicas
from jaxckpt._planner.ir.schedule import Chunk, Schedule, directives
from jaxckpt._planner.ir.slicing import links_of, sliced
from jaxckpt._planner.solve.axes import Axes

MeshAxes = tuple[str, ...]


class BatchSharding:
    """How a step's examples are spread over devices.

    Args:
        graph: The step.
        shardings: For each input, None or an object with a `mesh` and a `spec`.
        parameters: This many of the first inputs are known to be no examples.
    """

    def __init__(self, graph: Graph, shardings: Sequence[Any], parameters: int) -> None:
        self._graph, self._parameters = graph, graph.inputs[:parameters]
        self._mesh: tuple[tuple[str, int], ...] = ()
        self._specs: dict[int, list[MeshAxes]] = {}
        for v, sharding in zip(graph.inputs, shardings, strict=True):
            if any(getattr(sharding, "spec", ())):
                self._mesh, sizes = tuple(sharding.mesh.shape.items()), sharding.mesh.shape
                dims = ((x,) if isinstance(x, str) else x or () for x in sharding.spec)
                self._specs[v] = [tuple(n for n in names if sizes[n] > 1) for names in dims]
        # Integers, such as tokens, are surely examples. Otherwise those usually come last.
        tokens = {v for v in self._specs if graph.values[v].dtype.endswith(("int32", "int64"))}
        self._order = sorted(self._specs, key=tokens.__contains__)[::-1]

    @functools.cached_property
    def _links(self) -> list[Any]:
        return list(relations(self._graph, self._graph.nodes_of_all_forms))

    def _followed(self, names: MeshAxes) -> tuple[dict[int, int], set[int]]:
        """The axis that is spread over `names`, in each value; and the inputs that it is not in."""
        # An axis whose type shards it can't be sliced, but this is the very axis of the shards.
        values = [dataclasses.replace(value, sharded=()) for value in self._graph.values]
        axes, others = Axes(dataclasses.replace(self._graph, values=values)), set[int]()
        for v in self._order:
            for d, own in enumerate(self._specs[v]):
                if set(own).isdisjoint(names) or axes.of.get(v) == d:
                    continue
                example = v not in self._parameters and own[: len(names)] == names
                # The first may meet any primitive. A later one that does is at odds with the first.
                later = bool(axes.of)
                if not example or (list(axes.refusals(self._links, v, d)) and later):
                    others.add(v)
        return axes.of, others

    def _choices(self) -> Iterator[MeshAxes]:
        """The mesh axes that may hold the batch, and then fewer of them."""
        for v in (v for v in self._order if v not in self._parameters):
            if names := next(filter(None, self._specs[v]), ()):
                return (names[:count] for count in range(len(names), 0, -1))
        return iter(())

    @functools.cached_property
    def _tried(self) -> list[tuple[MeshAxes, dict[int, int], set[int]]]:
        return [(names, *self._followed(names)) for names in self._choices()]

    @functools.cached_property
    def graph(self) -> Graph:
        """The step, with what a solver should know of all this."""
        graph, mesh = self._graph, dict(self._mesh)
        if not self._tried:
            return graph
        names, axes, others = self._tried[0]
        ways = math.prod(mesh[name] for name in names)
        alone = not others and ways == math.prod(mesh.values())
        # The axis is lost behind some primitives, so a copied value must also look like a weight.
        weights = [graph.values[v] for v in graph.inputs if v not in axes]
        sizes = {n for w in weights if w.shape for n in (w.elements, math.prod(w.shape[1:]))}
        alike = (v for v, value in enumerate(graph.values) if value.elements in sizes)
        copied = frozenset(v for v in alike if alone and v not in axes)
        return dataclasses.replace(graph, spread=Spread(axes, ways, alone, copied))

    @property
    def step(self) -> Graph:
        """The step as it was given."""
        return self._graph

    @functools.cached_property
    def replicas(self) -> Replicas | None:
        """The mesh axes that the batch is spread over, and its own axis in each value."""
        if not self._tried:
            return None
        names, axes, _ = self._tried[0]
        return Replicas(self._mesh, names, (*axes.items(),))

    @functools.cached_property
    def gathered(self) -> frozenset[int]:
        """The weights that are spread over the batch's devices, as in FSDP, in all their forms."""
        graph, found = self._graph, set(self._tried[0][2] if self._tried else ())
        if found:
            for node in self._links:
                arrays = [v for v in node.ins if graph.values[v].shape]
                copies = node.op in ops.FUSIBLE or node.op == "stacked"
                if copies and arrays and found.issuperset(arrays):
                    most = max(graph.values[v].elements for v in arrays)
                    found.update(v for v in node.outs if graph.values[v].elements <= most)
        return frozenset(found)

    def reduced_once(self, schedule: Schedule) -> Schedule:
        """The schedule, with each device adding up its own slices wherever that is sound.

        Mesh axes that hold weights too are left to the compiler, as each device would otherwise
        need all of every weight and gradient.
        """
        names, axes = next(((n, a) for n, a, others in self._tried if not others), ((), {}))
        if not names:
            return schedule

        def placed(graph: Graph, chunk: Chunk) -> Chunk:
            own = dict(chunk.axes) if replicas.cuts_batch(chunk, axes) else None
            touched = (v for node in links_of(graph, chunk) for v in node.ends)
            labels = own or {v: axes[v] for v in (*touched, *chunk.sums) if v in axes}
            local = dataclasses.replace(
                chunk, replicas=Replicas(self._mesh, names, (*labels.items(),))
            )
            gains = labels and not replicas.unreduced(graph, local).isdisjoint(chunk.sums)
            typed = any(axis in graph.values[v].sharded for v, axis in chunk.axes)
            if (gains or typed) and replicas.is_sound(graph, local):
                return local
            if not any(isinstance(step, Chunk) for step in directives(chunk.steps)):
                return chunk
            inner = functools.partial(placed, sliced(graph, chunk, chunk.rest or chunk.size))
            return dataclasses.replace(chunk, steps=replicas.with_chunks(chunk.steps, inner, graph))

        place = functools.partial(placed, self._graph)
        return Schedule(*(replicas.with_chunks(half, place, self._graph) for half in schedule))
