"""Where a step meets its caller: the types and places of its arguments and results."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.devices.placement import bytes_per_device
from jaxckpt._planner.devices.target import Target
from jaxckpt._step.parts import Marks

HOST, CARD = "pinned_host", "device"


def is_on_host(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == HOST


def settled(shardings: Sequence[Any], target: Target) -> list[Any]:
    """A sharding on the target's cards for each one given, or for None, in one spelling."""
    meshes = [s.mesh for s in shardings if isinstance(s, NamedSharding)]
    meshes.append(jax.sharding.get_abstract_mesh())
    count = len(target.hardware)
    meshes = [mesh for mesh in meshes if not mesh.empty and mesh.size == count]
    if not meshes and count == 1 and not target.chip:
        return [jax.sharding.make_single_device_sharding(target.hardware[0])] * len(shardings)
    meshes.append(AbstractMesh((count,), ("devices",), (AxisType.Auto,)))

    @functools.cache
    def ours(mesh: Any) -> Any:
        # On devices that are not attached, only an abstract mesh keeps a memory kind in its type.
        if target.chip:
            return mesh.abstract_mesh
        if isinstance(mesh, Mesh) and set(mesh.devices.flat) == set(target.hardware):
            return mesh
        devices = np.reshape(target.hardware, mesh.axis_sizes)
        return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)

    def one(sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size != count:
            return NamedSharding(ours(meshes[0]), jax.P())
        spec = list(sharding.spec)
        while spec and spec[-1] is None:
            spec.pop()
        return NamedSharding(ours(sharding.mesh), sharding.spec.update(partitions=spec))

    return list(map(one, shardings))


@dataclasses.dataclass(frozen=True, eq=False)
class Boundary:
    """A traced step. Its inputs and outputs are the leaves of its arguments and of its result.

    Attributes:
        closed: Its jaxpr, traced with every input on the card.
        marks: The gradients in it.
        in_tree: The structure of (args, kwargs), without the static ones.
        types: Each input's type, with its sharding on the card; or the input itself, for a ref.
        names: Each input's argument, as the user knows it.
        out_shardings: For each output, the sharding that the user asked for, or None.
        host_inputs: The inputs that the user put on the host.
        options: The options that go to `jax.jit` as they are.
    """

    name: str
    closed: Any
    marks: Marks
    target: Target
    in_tree: Any
    out_tree: Any
    types: Sequence[Any]
    names: Sequence[str]
    donated: Sequence[bool]
    out_shardings: Sequence[Any]
    host_inputs: frozenset[int]
    options: Mapping[str, Any]

    @functools.cached_property
    def pinned(self) -> tuple[frozenset[int], frozenset[int]]:
        """The inputs and the outputs that are on the host in every plan."""
        spaces = (getattr(aval, "memory_space", None) for aval in self.closed.out_avals)
        outputs = frozenset(
            o
            for o, (space, asked) in enumerate(zip(spaces, self.out_shardings, strict=True))
            if space == jax.memory.Space.Host or is_on_host(asked)
        )
        return self.host_inputs.union(i for o, i in self.feeds.items() if o in outputs), outputs

    @functools.cached_property
    def anchor(self) -> int | None:
        """For devices that are not attached, the input that names them. It stays on the card."""
        jaxpr = self.closed.jaxpr
        read = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars}
        arrays = [i for i in self.arrays if id(jaxpr.invars[i]) in read and i not in self.pinned[0]]
        if not self.target.chip or not arrays:
            return None
        return min(arrays, key=lambda i: (any(self.types[i].sharding.spec), nbytes(self.types[i])))

    @functools.cached_property
    def arrays(self) -> list[int]:
        return [i for i, like in enumerate(self.types) if isinstance(like, jax.ShapeDtypeStruct)]

    @functools.cached_property
    def reuses(self) -> dict[int, int]:
        """For some outputs, the donated input whose buffer JAX gives it: the first one alike."""
        free = collections.defaultdict(collections.deque)
        for i in (i for i in self.arrays if self.donated[i]):
            free[_kind(self.closed.in_avals[i])].append(i)
        kinds = enumerate(map(_kind, self.closed.out_avals))
        return {o: free[kind].popleft() for o, kind in kinds if free[kind]}

    @functools.cached_property
    def feeds(self) -> dict[int, int]:
        """For some outputs, the input that it will be in the next step.

        An argument is paired with the part of the result that has most of its paths and types.
        """
        endings = collections.defaultdict(list)
        for o, path in enumerate(paths_of(self.out_tree)):
            for cut in range(len(path) + 1):
                endings[path[cut:], _kind(self.closed.out_avals[o])].append((path[:cut], o))
        matches: dict[Any, dict[int, int]] = collections.defaultdict(dict)
        paths = paths_of(self.in_tree)
        for i in self.arrays:
            for start, o in endings[paths[i][2:], _kind(self.closed.in_avals[i])]:
                # A bare array is like too many others, unless its buffer is given up.
                if paths[i][2:] or self.donated[i] or len(start) < 2:
                    matches[paths[i][:2], start][o] = i

        def rank(key: Any) -> tuple[Any, ...]:
            inputs = list(matches[key].values())
            return not self.donated[inputs[0]], -len(inputs), len(key[1]), inputs[0]

        found, taken = {}, set()
        for key in sorted(matches, key=rank):
            if key[0] not in taken and found.keys().isdisjoint(matches[key]):
                found |= matches[key]
                taken.add(key[0])
        fed = set(found.values())
        return {o: i for o, i in self.reuses.items() if i not in fed} | found

    def size(self, i: int) -> int:
        """An input's bytes on one device."""
        return bytes_per_device(self.types[i])

    def out_size(self, o: int) -> int:
        """An output's bytes on one device, or a guess that it is spread evenly."""
        if o in self.feeds:
            return self.size(self.feeds[o])
        return nbytes(self.closed.out_avals[o]) // len(self.target.hardware)

    def ends(self, inputs: Collection[int], outputs: Collection[int]) -> int:
        """The bytes on one device of some inputs and outputs, less what is donated."""
        new = (o for o in outputs if self.reuses.get(o) not in inputs)
        return sum(map(self.size, inputs)) + sum(map(self.out_size, new))

    def hosted_outputs(self, hosted: Collection[int]) -> set[int]:
        """The outputs that are on the host, if those inputs are."""
        return {o for o, i in self.feeds.items() if i in hosted} | self.pinned[1]

    def in_shardings(self, hosted: Collection[int]) -> list[Any]:
        shardings: list[Any] = [getattr(like, "sharding", None) for like in self.types]
        return [s.with_memory_kind(HOST) if i in hosted else s for i, s in enumerate(shardings)]

    def jitted(
        self,
        function: Callable[..., Any],
        hosted: Collection[int],
        compiler: Mapping[str, Any],
        *,
        plain: bool,
    ) -> Any:
        """A function of flat inputs, as a jitted function of the step's own arguments.

        Args:
            function: The function.
            hosted: The inputs that are on the host.
            compiler: Options for the compiler, unless the user has others.
            plain: Whether it is the step as written, whose results XLA may shard as it likes.
        """
        parked, places = self.hosted_outputs(hosted), self.in_shardings(())

        def step(*args: Any, **kwargs: Any) -> Any:
            outs = function(*jax.tree.leaves((args, kwargs)))
            return self.out_tree.unflatten(moved(x, o in parked) for o, x in enumerate(outs))

        shardings = list(self.out_shardings)
        for o, asked in enumerate(shardings):
            several = len(self.target.hardware) > 1 and not plain
            if asked is None and o in self.feeds and (several or o in parked):
                asked = places[self.feeds[o]]
            shardings[o] = asked and asked.with_memory_kind(HOST if o in parked else CARD)
        if self.target.chip and self.anchor is None and not self.arrays:
            first = next(o for o in range(len(shardings)) if o not in parked)
            shardings[first] = self._concrete(shardings[first])
        args, kwargs = self.in_tree.unflatten(self.donated)
        options = dict(self.options)
        theirs = options.pop("compiler_options", None) or {}
        compiler = {**self.target.required_options, **compiler, **theirs}
        if any(shardings):
            options["out_shardings"] = self.out_tree.unflatten(shardings)
        step.__name__ = step.__qualname__ = self.name
        return jax.jit(
            step,
            donate_argnums=[i for i, arg in enumerate(args) if any(jax.tree.leaves(arg))],
            donate_argnames=[name for name, arg in kwargs.items() if any(jax.tree.leaves(arg))],
            compiler_options=compiler or None,
            **options,
        )

    def placed_types(self, hosted: Collection[int]) -> list[Any]:
        """The types that a plan is lowered for."""
        types, shardings = list(self.types), self.in_shardings(hosted)
        if self.anchor is not None:
            shardings[self.anchor] = self._concrete(shardings[self.anchor])
        for i in self.arrays:
            types[i] = types[i].update(sharding=shardings[i])
        return types

    def trace(self, jitted: Any, hosted: Collection[int]) -> Any:
        args, kwargs = self.in_tree.unflatten(self.placed_types(hosted))
        return jitted.trace(*args, **kwargs)

    def run(self, jitted: Any, leaves: Sequence[Any]) -> Any:
        """The step's result, from what `jitted` made and from inputs that are in place."""
        args, kwargs = self.in_tree.unflatten(leaves)
        return jitted(*args, **kwargs)

    def _concrete(self, sharding: Any) -> Any:
        """A sharding on the devices themselves: with no mesh, which could clash, if it can."""
        if sharding is None or not any(sharding.spec):
            return GSPMDSharding.get_replicated(self.target.hardware)
        mesh = sharding.mesh
        devices = np.reshape(self.target.hardware, mesh.axis_sizes)
        return NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), sharding.spec)


def moved(x: Any, to_host: bool) -> Any:
    """A traced value in the host's memory or in the card's, where it may be already."""
    space = jax.memory.Space.Host if to_host else jax.memory.Space.Device
    there = not isinstance(aval := jax.typeof(x), ShapedArray) or aval.memory_space == space
    return x if there else jax.device_put(x, space)


def paths_of(tree: Any) -> list[tuple[Any, ...]]:
    """The key path of each leaf of a structure."""
    return [
        path for path, _ in jax.tree.flatten_with_path(tree.unflatten([0] * tree.num_leaves))[0]
    ]


def _kind(aval: Any) -> Any:
    spec = getattr(getattr(aval, "sharding", None), "spec", ())
    named = tuple((d, names) for d, names in enumerate(spec) if names)
    return getattr(aval, "shape", None), getattr(aval, "dtype", None), named
