"""Where a step's inputs are, in a form that can be compiled for and saved."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxckpt._base.private.traces import compile_only as compile_only

T = TypeVar("T")

# For each input that is on several devices: its shape, its mesh's axes and its spec.
InputShardings = tuple[Any, ...]


def sharding_of(x: Any) -> Any:
    """Where an input has been put, or None if JAX is free to move it."""
    if isinstance(x, Tracer):
        sharding = getattr(jax.typeof(x), "sharding", None)
        return sharding if sharding is not None and not sharding.mesh.empty else None
    if isinstance(x, jax.Array) and not getattr(x, "committed", True):
        return None
    return getattr(x, "sharding", None) if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else None


def devices_of(sharding: Any) -> list[Any]:
    """A sharding's devices in its own order, or none if its mesh is abstract."""
    if not isinstance(sharding, NamedSharding):
        return [] if sharding is None else sorted(sharding.device_set, key=lambda d: d.id)
    return list(sharding.mesh.devices.flat) if isinstance(sharding.mesh, Mesh) else []


def attached(count: int, like: Any) -> list[Any]:
    """`count` devices of the same platform as `like`, to stand for those of an abstract mesh."""
    local, everywhere = jax.local_devices(backend=like.platform), jax.devices(like.platform)
    if count > len(everywhere):
        raise ValueError(
            f"This step is sharded over {count} devices, and only {len(everywhere)} are attached. "
            'Make a plan for these with jaxckpt.plan, or name a kind there, such as device="h100".'
        )
    return (local if count <= len(local) else everywhere)[:count]


def anchor(devices: Sequence[Any]) -> jax.ShapeDtypeStruct:
    """The type of a scalar on each of `devices`. It has no mesh, which could clash with another."""
    everywhere = GSPMDSharding.get_replicated(tuple(devices))
    return jax.ShapeDtypeStruct((), np.int32, sharding=everywhere)


def at_top_level(function: Callable[[], T]) -> T:
    """Calls a function outside the caller's trace, mesh and `shard_map`, which are per thread."""
    x64 = jax.config.read("jax_enable_x64")

    def call() -> T:
        with jax.enable_x64(x64):
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def bytes_per_device(like: Any) -> int:
    """The bytes of an array's type that one device holds."""
    if not isinstance(like, jax.ShapeDtypeStruct):
        return 0
    shape = like.shape if like.sharding is None else like.sharding.shard_shape(like.shape)
    return math.prod(shape) * like.dtype.itemsize


def placement_of(types: Sequence[Any]) -> InputShardings:
    return tuple(
        (t.shape, tuple(t.sharding.mesh.shape.items()), tuple(t.sharding.spec))
        for t in types
        if isinstance(getattr(t, "sharding", None), NamedSharding) and t.sharding.num_devices > 1
    )


def placed(
    types: Sequence[Any], placement: InputShardings, devices: Sequence[Any]
) -> tuple[Any, ...]:
    """`types` with a saved placement on `devices`. Inputs are matched by shape, in order."""
    specs: dict[Any, list[Any]] = {}
    for shape, axes, spec in placement:
        names, sizes = zip(*axes, strict=True)
        mesh = Mesh(np.reshape(devices, sizes), names, axis_types=(AxisType.Auto,) * len(names))
        specs.setdefault(shape, []).append(NamedSharding(mesh, jax.P(*spec)))
    return tuple(
        t.update(sharding=specs[t.shape].pop(0) if specs.get(t.shape) else None)
        if isinstance(t, jax.ShapeDtypeStruct)
        else t
        for t in types
    )


def across(
    step: Callable[..., Any], avals: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any], AbstractMesh]:
    """The program, argument types and mesh for a step in the current `shard_map`'s body."""
    inside = jax.sharding.get_abstract_mesh()
    axes = inside.manual_axes
    mesh = inside.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    checked = bool(jax.typeof(jax.lax.axis_index(axes)).manual_axis_type.varying)
    varying = [tuple(a for a in axes if a in aval.manual_axis_type.varying) for aval in avals]

    def body(*stacks: Any) -> Any:
        return jax.tree.map(lambda x: x[None], step(*(stack[0] for stack in stacks)))

    whole = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=tuple(jax.P(names or None) for names in varying),
        out_specs=jax.P(axes),
        axis_names=set(axes),
        check_vma=checked,
    )
    types = [
        jax.ShapeDtypeStruct(
            (math.prod(mesh.shape[name] for name in names), *aval.shape),
            aval.dtype,
            sharding=NamedSharding(mesh, jax.P(names or None, *aval.sharding.spec)),
            weak_type=aval.weak_type,
        )
        for aval, names in zip(avals, varying, strict=True)
    ]
    return whole, types, mesh
