"""Where a step meets its caller: the types and places of its arguments and results."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Format
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.devices.placement import bytes_per_device
from jaxckpt._planner.devices.runtime import CARD, HOST
from jaxckpt._planner.devices.target import Target
from jaxckpt._step.driver.shardings import INFLUENCED, of_results
from jaxckpt._step.driver.trees import Path


def is_on_host(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == HOST


def settled(shardings: Sequence[Any], target: Target) -> list[Any]:
    """A sharding on the target's cards for each one given, or for None."""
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
        return NamedSharding(ours(sharding.mesh), sharding.spec)

    return list(map(functools.cache(one), shardings))


class ResultTree(NamedTuple):
    """How a step's result is put together.

    Attributes:
        tree: Its structure.
        forwarded: For each leaf that is no output, in order, the input that it is.
    """

    tree: Any
    forwarded: Mapping[int, int]

    def leaves(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        if not self.forwarded:
            return outputs
        supply, forwarded = iter(outputs), self.forwarded
        count = self.tree.num_leaves
        return [inputs[forwarded[o]] if o in forwarded else next(supply) for o in range(count)]

    def of(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return self.tree.unflatten(self.leaves(outputs, inputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Boundary:
    """A traced step. Its inputs and outputs are the leaves of its arguments and of its result.

    Attributes:
        closed: Its jaxpr, traced with every input on the card.
        types: Each input's type, with its sharding on the card; or the input itself, for a ref.
        committed: Whether the caller has tied it to its devices. If not, JAX places the inputs.
        in_tree: The structure of (args, kwargs), without the static ones.
        names: Each input's argument, as the user knows it.
        host_inputs: The inputs that the user put on the host.
        in_layouts: For each input, the layout that the user asked for, or None.
        out_shardings: For each output, the sharding that the user asked for, or None.
        options: The options that go to `jax.jit` as they are.
    """

    name: str
    closed: Any
    target: Target
    types: Sequence[Any]
    committed: bool
    in_tree: Any
    in_paths: Sequence[Path]
    names: Sequence[str]
    donated: Sequence[bool]
    host_inputs: frozenset[int]
    in_layouts: Sequence[Any]
    result: ResultTree
    out_paths: Sequence[Path]
    out_shardings: Sequence[Any]
    out_layouts: Sequence[Any]
    options: Mapping[str, Any]

    @property
    def result_avals(self) -> Sequence[Any]:
        """The types of the result's leaves, with those that are forwarded."""
        return self.result.leaves(self.closed.out_avals, self.closed.in_avals)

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
        return min(
            arrays,
            key=lambda i: (any(self.types[i].sharding.spec.partitions), nbytes(self.types[i])),
        )

    @functools.cached_property
    def arrays(self) -> list[int]:
        return [i for i, like in enumerate(self.types) if isinstance(like, jax.ShapeDtypeStruct)]

    @functools.cached_property
    def _avals(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """The inputs' types and the outputs'. A jaxpr builds each list anew when asked."""
        return self.closed.in_avals, self.closed.out_avals

    @functools.cached_property
    def _kinds(self) -> tuple[list[Any], list[Any]]:
        ins, outs = self._avals
        return list(map(_kind, ins)), list(map(_kind, outs))

    @functools.cached_property
    def reuses(self) -> dict[int, int]:
        """For some outputs, the donated input whose buffer JAX gives it: the first one alike."""
        free, (ins, outs) = collections.defaultdict(collections.deque), self._kinds
        for i in (i for i in self.arrays if self.donated[i]):
            free[ins[i]].append(i)
        return {o: free[kind].popleft() for o, kind in enumerate(outs) if free[kind]}

    @functools.cached_property
    def feeds(self) -> dict[int, int]:
        """For some outputs, the input that it will be in the next step.

        An argument is paired with the part of the result that has most of its paths and types.
        """
        endings, (ins, outs) = collections.defaultdict(list), self._kinds
        for o, path in enumerate(self.out_paths):
            for cut in range(len(path) + 1):
                endings[path[cut:], outs[o]].append((path[:cut], o))
        matches: dict[Any, dict[int, int]] = collections.defaultdict(dict)
        paths = self.in_paths
        for i in self.arrays:
            for start, o in endings[paths[i][2:], ins[i]]:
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
        return nbytes(self._avals[1][o]) // len(self.target.hardware)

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

    def is_placed(self, hosted: Collection[int]) -> bool:
        """Whether a program says where its inputs are. If not, JAX places them as it likes."""
        return self.committed or bool(hosted)

    def jitted(
        self,
        function: Callable[..., Any],
        hosted: Collection[int],
        compiler: Mapping[str, Any],
        *,
        plain: bool,
    ) -> Any:
        """A function from the inputs to a list of the outputs, jitted as the step is to run.

        Args:
            function: The function.
            hosted: The inputs that are on the host.
            compiler: Options for the compiler, unless the user has others.
            plain: Whether it is the step as written, whose results XLA may shard as it likes.
        """
        offloaded = self.hosted_outputs(hosted)

        def step(*inputs: Any) -> list[Any]:
            return [moved(x, o in offloaded) for o, x in enumerate(function(*inputs))]

        options = dict(self.options)
        theirs = options.pop("compiler_options", None) or {}
        if self.is_placed(hosted) and not self.target.chip:
            # So the executable that is checked serves committed and uncommitted arrays alike.
            shardings = self.in_shardings(hosted)
            options["in_shardings"] = tuple(map(_laid_out, shardings, self.in_layouts))
        if any(shardings := self._out_shardings(hosted, plain=plain)):
            options["out_shardings"] = list(map(_laid_out, shardings, self.out_layouts))
        step.__name__ = step.__qualname__ = self.name
        return jax.jit(
            step,
            donate_argnums=[i for i, donated in enumerate(self.donated) if donated],
            compiler_options=self.target.run_options({**compiler, **theirs}) or None,
            **options,
        )

    def _out_shardings(self, hosted: Collection[int], *, plain: bool) -> list[Any]:
        """Each output's sharding, or None where XLA chooses.

        A rewritten step may lead XLA to other choices than the plain one. So an output keeps the
        sharding that the step gives it, and state that it gives none comes back as it went in.
        """
        offloaded, places = self.hosted_outputs(hosted), self.in_shardings(())
        several = len(self.target.hardware) > 1
        pins, named = several and not plain, self._named_results if several else {}
        shardings = []
        for o, sharding in enumerate(self.out_shardings):
            own = named.get(o)
            if sharding is None and own not in (None, INFLUENCED) and (pins or o in offloaded):
                sharding = own
            stays = o in offloaded or (pins and own is None and self.is_placed(hosted))
            if sharding is None and o in self.feeds and stays:
                sharding = places[self.feeds[o]]
            shardings.append(
                sharding and sharding.with_memory_kind(HOST if o in offloaded else CARD)
            )
        if self.target.chip and self.anchor is None and not self.arrays:
            first = next(o for o in range(len(shardings)) if o not in offloaded)
            shardings[first] = self._concrete(shardings[first])
        return shardings

    @functools.cached_property
    def _named_results(self) -> dict[int, Any]:
        found = of_results(self.closed.jaxpr)
        exact = {o: s for o, s in found.items() if s is not INFLUENCED}
        spelled = settled([*exact.values(), *self.in_shardings(())], self.target)
        return found | dict(zip(exact, spelled, strict=False))

    def placed_types(self, hosted: Collection[int]) -> list[Any]:
        """The types that a plan is lowered for."""
        types, shardings = list(self.types), self.in_shardings(hosted)
        if self.anchor is not None:
            shardings[self.anchor] = self._concrete(shardings[self.anchor])
        is_placed = self.is_placed(hosted)
        for i in self.arrays:
            like = types[i]
            types[i] = jax.ShapeDtypeStruct(
                like.shape,
                like.dtype,
                sharding=shardings[i] if is_placed else None,
                weak_type=like.weak_type,
            )
        return types

    def trace(self, jitted: Any, hosted: Collection[int]) -> Any:
        return jitted.trace(*map(as_argument, self.placed_types(hosted)))

    def run(self, jitted: Any, leaves: Sequence[Any]) -> Any:
        """The step's result, from what `jitted` made and from inputs that are in place."""
        return self.result.of(jitted(*leaves), leaves)

    def _concrete(self, sharding: Any) -> Any:
        """A sharding on the devices themselves: with no mesh, which could clash, if it can."""
        if sharding is None or not any(sharding.spec.partitions):
            return GSPMDSharding.get_replicated(self.target.hardware)
        mesh = sharding.mesh
        devices = np.reshape(self.target.hardware, mesh.axis_sizes)
        return NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), sharding.spec)


def moved(x: Any, to_host: bool) -> Any:
    """A traced value in the host's memory or in the card's, where it may be already."""
    space = jax.memory.Space.Host if to_host else jax.memory.Space.Device
    there = not isinstance(aval := jax.typeof(x), ShapedArray) or aval.memory_space == space
    return x if there else jax.device_put(x, space)


def as_argument(like: Any) -> Any:
    """A type that traces as the array would. With no mesh, a struct drops its memory space."""
    sharding = getattr(like, "sharding", None)
    is_struct = isinstance(like, jax.ShapeDtypeStruct)
    if is_struct and is_on_host(sharding) and not isinstance(sharding, NamedSharding):
        return jax.typeof(like).update(memory_space=jax.memory.Space.Host)
    return like


def _laid_out(sharding: Any, layout: Any) -> Any:
    return sharding if layout is None else Format(layout, sharding)


def spelled_once(sharding: Any) -> Any:
    """The same for shardings that differ only as `P("x")` and `P("x", None)` do."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    partitions = list(sharding.spec.partitions)
    while partitions and partitions[-1] is None:
        partitions.pop()
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def _kind(aval: Any) -> Any:
    spec = getattr(getattr(aval, "sharding", None), "spec", jax.P())
    named = tuple((d, names) for d, names in enumerate(spec.partitions) if names)
    return getattr(aval, "shape", None), getattr(aval, "dtype", None), named
