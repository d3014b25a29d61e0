"""A chunk on each device's share of the batch, with one reduction over the devices at its end."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxckpt._planner.emit.buffers import Env, MachineLike
from jaxckpt._planner.emit.slices import run_chunk
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.replicas import Replicas, deferred, on_one_device, unreduced
from jaxckpt._planner.ir.schedule import Chunk


def run_replicated(graph: Graph, chunk: Chunk, env: Env, start: Env, machine: MachineLike) -> Env:
    """As `run_chunk`, under a `shard_map`: the plan's own if it has one, or else the user's."""
    if not chunk.replicas:
        return _run_deferring(graph, chunk, env, start, machine)
    replicas, reads = Replicas(*chunk.replicas), chunk.reads(graph)
    axes = dict(replicas.axes)
    # A loop over rows may make a constant anew, from a literal that the slice around it never read.
    env.update((v, graph.literals[v]) for v in reads if v not in env)
    operands = {v: env[v] for v in reads if v in axes or v not in graph.literals}
    mesh, names = _mesh_of(replicas, operands.values())
    manual = {*names, *(name for name, size in mesh.shape.items() if size == 1)}
    others = (_without(jax.typeof(x).sharding.spec, manual) for x in operands.values())
    # That would give each device whole weights, which is worse than reducing for each slice.
    gathers = (machine.quirks.shard_map_gathers or mesh.auto_axes) and any(map(any, others))
    if not names or gathers:
        return run_chunk(graph, chunk, env, start, machine)
    parts, (local, inner) = unreduced(graph, chunk), on_one_device(graph, chunk)

    # Where rows are skipped, each device gets the masks of its own examples.
    masks = machine.masks.read_by(graph.descend(chunk.nodes())) if machine.masks else {}
    along = {(f, v): axes[v] if axes.get(v) in f.axes else None for f, v in masks}

    def on_each(shards: Env, masks: Any) -> Env:
        own = {v: env[v] for v in reads} | shards
        run_chunk(_retyped(local, inner, manual), inner, own, {}, machine.on_one_device(masks))
        return {v: lax.psum(own[v], names) if v in parts else own[v] for v in chunk.outputs}

    def spec(axis: int | None) -> jax.P:
        return jax.P() if axis is None else jax.P(*[None] * axis, names)

    # The graph's own types say nothing of what differs between devices.
    options = {"mesh": mesh, "axis_names": manual, "check_vma": False}
    given = {v: spec(axes.get(v)) for v in operands}, {k: spec(d) for k, d in along.items()}
    results = {v: spec(axes.get(v)) for v in chunk.outputs}
    mapped = jax.shard_map(on_each, in_specs=given, out_specs=results, **options)
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            operands = {v: _split(x, axes.get(v), names, mesh) for v, x in operands.items()}
            masks = {key: _split(x, along[key], names, mesh) for key, x in masks.items()}
        env.update(mapped(operands, masks))
        if mesh.explicit_axes:
            for v in chunk.outputs:
                env[v] = jax.sharding.reshard(env[v], graph.avals[v].sharding.spec)
    return {}


def _run_deferring(graph: Graph, chunk: Chunk, env: Env, start: Env, machine: MachineLike) -> Env:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    names, parts = deferred(graph, chunk) if manual else ((), frozenset[int]())
    if not parts:
        return run_chunk(graph, chunk, env, start, machine)
    avals = list(graph.avals)
    for v in parts:
        kind = avals[v].manual_axis_type
        avals[v] = avals[v].update(manual_axis_type=kind.update(varying=kind.varying.union(names)))
    local = dataclasses.replace(graph, avals=avals, unreduced=graph.unreduced | parts)
    start = {v: x for v, x in start.items() if v not in parts}
    added = run_chunk(local, chunk, env, start, machine)
    env.update((v, lax.psum(env[v], names)) for v in chunk.outputs if v in parts)
    return added


def _mesh_of(replicas: Replicas, arrays: Collection[Any]) -> tuple[AbstractMesh, tuple[str, ...]]:
    """The mesh of this call, and its axes for the batch: none, if it is another than planned."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays))
    names, sizes = zip(*replicas.mesh, strict=True)
    planned = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))
    mesh = next((mesh for mesh in meshes if not mesh.empty), planned)
    if mesh.manual_axes:
        return mesh, ()
    if mesh.shape_tuple == planned.shape_tuple:
        return mesh, replicas.names
    return mesh, mesh.axis_names if mesh.size == planned.size == replicas.count else ()


def _split(x: Any, axis: int | None, names: tuple[str, ...], mesh: AbstractMesh) -> Any:
    """On explicit axes, an operand must already have the type that `shard_map` is told."""
    spec = list(_without(jax.typeof(x).sharding.spec, names))
    spec += [None] * (jax.typeof(x).ndim - len(spec))
    if axis is not None:
        spec[axis] = (*(name for name in names if name in mesh.explicit_axes), *_names(spec[axis]))
    return jax.sharding.reshard(x, jax.P(*(entry or None for entry in spec)))


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _without(spec: jax.P, names: Collection[str]) -> jax.P:
    kept = (tuple(name for name in _names(entry) if name not in names) for entry in spec)
    return jax.P(*(entry[0] if len(entry) == 1 else entry or None for entry in kept))


def _retyped(graph: Graph, chunk: Chunk, manual: Collection[str]) -> Graph:
    """The graph with no sharding that names the axes which have become manual."""

    def local(value: Any) -> Any:
        if isinstance(value, AbstractMesh) and not value.empty:
            return value.update_axis_types(dict.fromkeys(manual, AxisType.Manual))
        if isinstance(value, NamedSharding) and not value.mesh.empty:
            return NamedSharding(local(value.mesh.abstract_mesh), _without(value.spec, manual))
        return value

    nodes, avals = list(graph.nodes), list(graph.avals)
    # A loop over rows may make a constant anew, with a node from outside the chunk.
    makers = (graph.producers[v] for v in chunk.reads(graph) if v in graph.producers)
    for n in {*graph.descend(chunk.nodes()), *makers}:
        params = {key: local(value) for key, value in nodes[n].params.items()}
        nodes[n] = dataclasses.replace(nodes[n], params=params)
    for v, aval in enumerate(avals):
        if graph.values[v].itemsize and aval.sharding.mesh.explicit_axes:
            avals[v] = aval.update(sharding=local(aval.sharding))
    return dataclasses.replace(graph, nodes=nodes, avals=avals)
