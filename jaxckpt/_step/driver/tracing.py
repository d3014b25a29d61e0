"""From a call with `jax.jit`'s options to a traced step."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.api_util import shaped_abstractify
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding

from jaxckpt._base.modules import naming_modules
from jaxckpt._planner.devices.placement import devices_of, sharding_of
from jaxckpt._planner.devices.target import Target, target_of
from jaxckpt._planner.driver.deferring import deferral
from jaxckpt._step.driver import lost_updates
from jaxckpt._step.driver.boundary import Boundary, ResultTree, is_on_host, settled, spelled_once
from jaxckpt._step.driver.shardings import Asked, ambient_mesh, asked_of, on_devices
from jaxckpt._step.driver.trees import WithPaths, flatten_with_paths

# These say how a call's arguments divide. Tracing takes them, and a plan remembers them.
SIGNATURE = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_PASSED_ON = ("keep_unused", "inline", "compiler_options")


class StepCall(NamedTuple):
    """A call's arguments.

    Attributes:
        static: The static ones, by position or name.
        dynamic: The others, as (args, kwargs).
        tree: Their structure.
        leaves: Their leaves.
    """

    static: tuple[tuple[int | str, type, Hashable], ...]
    dynamic: tuple[tuple[Any, ...], Mapping[str, Any]]
    tree: Any
    leaves: list[Any]

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's (args, kwargs), with other leaves."""
        args, kwargs = self.tree.unflatten(leaves)
        args = list(args)
        for key, _, x in self.static:
            if isinstance(key, int):
                args.insert(key, x)
            else:
                kwargs[key] = x
        return tuple(args), kwargs

    def keys(self) -> list[int | str]:
        """The position or the name of the argument that each leaf is in."""
        (args, kwargs), static = self.dynamic, {key for key, _, _ in self.static}
        positions = itertools.islice((i for i in itertools.count() if i not in static), len(args))
        parts = (part for side in self.tree.children() for part in side.children())
        pairs = zip((*positions, *sorted(kwargs)), parts, strict=True)
        return [key for key, part in pairs for _ in range(part.num_leaves)]


class Setting(NamedTuple):
    """Where a call runs, and its inputs' types there. Calls with the same `key` share a trace.

    Attributes:
        committed: Whether anything ties the call to those devices. If not, its results are free to
            move too, as those of `jax.jit` are.
    """

    target: Target
    types: tuple[Any, ...]
    asked: tuple[Asked, ...]
    committed: bool

    @property
    def key(self) -> Hashable:
        spelled = functools.cache(spelled_once)
        types = (
            (t.shape, t.dtype, t.weak_type, spelled(t.sharding))
            if isinstance(t, jax.ShapeDtypeStruct)
            else jax.typeof(t)
            for t in self.types
        )
        return self.target.hardware, tuple(types)


class Tracing:
    """A function with `jax.jit`'s options.

    Args:
        function: The function.
        options: The options.
        forwards: If its result is a tuple, the parts of it in which an input that is unchanged and
            not donated is handed back as it is. Anywhere else it is copied, as by `jax.jit`.

    Attributes:
        stock: `jax.jit` of the function, with the same options.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        forwards: Collection[int] = (),
    ) -> None:
        if not callable(function):
            raise TypeError(f"The step must be a function, not a {type(function).__name__}.")
        known = (*SIGNATURE, *_PASSED_ON, "in_shardings", "out_shardings")
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(
                f"jaxckpt.jit has no option {unknown[0]!r}. Besides its own, it takes these of "
                f"jax.jit: {', '.join(known)}."
            )
        # An iterator of names can be read only once.
        options = {
            key: listed(value) if key in SIGNATURE else value
            for key, value in options.items()
            if value is not None
        }
        self.function, self.options, self.forwards = function, options, forwards
        self.stock: Any = jax.jit(function, **options)
        named = function.func if isinstance(function, functools.partial) else function
        self.name = getattr(function, "__name__", None) or getattr(named, "__name__", "step")
        try:
            self._parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            self._parameters = []
        self._static, self._donated = self._chosen("static"), self._chosen("donate")

    def _chosen(self, option: str) -> set[int | str]:
        """The positions and names of the static or donated arguments. Each implies the other."""
        numbers, names = (self.options.get(f"{option}_{key}") for key in ("argnums", "argnames"))
        chosen = {*listed(numbers), *listed(names)}
        if numbers is None or names is None:
            for i, parameter in enumerate(self._parameters):
                is_either = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
                if is_either and not chosen.isdisjoint((i, parameter.name)):
                    chosen |= {i, parameter.name}
        return chosen

    def divide(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """A call's `static` and `dynamic` arguments. Every call needs them, so this is quick."""
        if not (chosen := self._static):
            return (), (args, kwargs)
        static, others, count = [], [], len(args)
        for i, x in enumerate(args):
            if i in chosen or i - count in chosen:
                static.append((i, type(x), x))
            else:
                others.append(x)
        if kwargs and (names := sorted(name for name in kwargs if name in chosen)):
            static += [(name, type(kwargs[name]), kwargs[name]) for name in names]
            kwargs = {name: x for name, x in kwargs.items() if name not in chosen}
        return tuple(static), (tuple(others), kwargs)

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> StepCall:
        static, dynamic = self.divide(args, kwargs)
        for key, _, x in static:
            self._check_hashable(key, x)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        return StepCall(static, dynamic, tree, leaves)

    def _check_hashable(self, key: int | str, x: Any) -> None:
        try:
            hash(x)
        except TypeError:
            raise ValueError(
                f"The static argument {self._label(key)} is a {type(x).__name__}, which can't "
                "be hashed. Pass a hashable value, such as a tuple, or don't make it static."
            ) from None

    def _label(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        names = [p.name for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return names[key] if key < len(names) else f"args[{key}]"

    def describe(self, call: StepCall, i: int) -> str:
        """A leaf as the user knows it, such as `params['w']`."""
        path = flatten_with_paths(call.dynamic)[0][i]
        return self._label(call.keys()[i]) + jax.tree_util.keystr(path[2:])

    def _avals(self, call: StepCall) -> list[Any]:
        avals = []
        for i, x in enumerate(call.leaves):
            try:
                avals.append(shaped_abstractify(x))
            except TypeError:
                raise TypeError(
                    f"{self.describe(call, i)} is a {type(x).__name__}, not an array. "
                    "Name its argument in static_argnums or static_argnames."
                ) from None
            except OverflowError as error:
                raise OverflowError(f"{self.describe(call, i)} is too large: {error}") from None
        return avals

    def setting(self, call: StepCall, device: Any, inside: Iterable[Any] = ()) -> Setting:
        """Finds where a call runs. `inside` has any shardings that the step itself names."""
        avals, mesh = self._avals(call), ambient_mesh()
        asked = asked_of(self.options, "in_shardings", call.dynamic[0], mesh)
        asked += [Asked()] * (len(avals) - len(asked))
        shardings = [a.sharding or sharding_of(x) for a, x in zip(asked, call.leaves, strict=True)]
        platforms = {s: {d.platform for d in devices_of(s)[:1]} for s in set(shardings)}
        if set().union(*platforms.values()) - {"cpu"}:
            # What waits in the CPU backend goes where the rest is.
            shardings = [None if "cpu" in platforms[s] else s for s in shardings]
        wanted = jax.tree.leaves(self.options.get("out_shardings"))
        places = [*shardings, *(Asked.of(given, mesh).sharding for given in wanted)]
        if isinstance(mesh, Mesh) and not mesh.empty:
            places.append(NamedSharding(mesh, jax.P()))
        committed = device is not None or not mesh.empty or any(s is not None for s in places)
        places += inside
        spread = {s.num_devices: s for s in places if s is not None}.values()
        probes = [jax.ShapeDtypeStruct((), "int32", sharding=_whole(s)) for s in spread]
        target = target_of(probes, device, arguments=len(probes))
        types = tuple(
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=s, weak_type=aval.weak_type)
            if isinstance(aval, ShapedArray)
            else x
            for x, aval, s in zip(call.leaves, avals, settled(places, target), strict=False)
        )
        target = dataclasses.replace(target, types=(), absent=0)
        return Setting(target, types, tuple(asked), committed)

    def trace(self, call: StepCall, setting: Setting) -> Boundary:
        """Runs the function once, abstractly."""
        keys, in_paths = call.keys(), flatten_with_paths(call.dynamic)[0]
        donated = [key in self._donated for key in keys]
        labels = {key: self._label(key) for key in set(keys)}
        mesh = ambient_mesh()
        seen: dict[str, Any] = {}

        run = functools.partial(self._watched, call, labels)

        def flat(inputs: Sequence[Any]) -> WithPaths:
            result, suspects = run(inputs)
            paths, leaves, tree = flatten_with_paths(result)
            asked = asked_of(self.options, "out_shardings", result, mesh)
            kept = {id(x): i for i, x in enumerate(inputs) if not donated[i]}
            forwarded = {
                o: kept[id(x)]
                for o, (path, x) in enumerate(zip(paths, leaves, strict=True))
                if id(x) in kept and self._may_forward(path, asked[o], setting.asked[kept[id(x)]])
            }
            outputs = [o for o in range(len(leaves)) if o not in forwarded]
            seen.update(
                result=ResultTree(tree, forwarded),
                paths=[paths[o] for o in outputs],
                asked=[asked[o] for o in outputs],
                suspects=list(suspects),
            )
            return WithPaths(seen["paths"], (leaves[o] for o in outputs))

        with deferral(True), naming_modules():
            closed = self._jaxpr(flat, call, in_paths, setting.types)
        if seen["suspects"]:
            updates = self._jaxpr(lambda xs: [*run(xs)[1].values()], call, in_paths, setting.types)
            lost_updates.check(self.name, seen["suspects"], updates.jaxpr)
        if not setting.committed and (inside := list(on_devices(closed))):
            setting = self.setting(call, None, inside)
        boundary = Boundary(
            name=self.name,
            closed=closed,
            target=setting.target,
            types=setting.types,
            committed=setting.committed,
            in_tree=call.tree,
            in_paths=in_paths,
            names=[labels[key] for key in keys],
            donated=donated,
            host_inputs=frozenset(i for i, a in enumerate(setting.asked) if is_on_host(a.sharding)),
            in_layouts=[a.layout for a in setting.asked],
            result=seen["result"],
            out_paths=seen["paths"],
            out_shardings=[a.sharding for a in seen["asked"]],
            out_layouts=[a.layout for a in seen["asked"]],
            options={key: self.options[key] for key in _PASSED_ON if key in self.options},
        )
        return placed(boundary, setting)

    def _watched(
        self, call: StepCall, labels: Mapping[int | str, str], inputs: Sequence[Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The function's result on other leaves, and the parameters that it may have lost."""
        args, kwargs = call.arguments(inputs)
        given = {labels[key]: args[key] if isinstance(key, int) else kwargs[key] for key in labels}
        before = lost_updates.parameters(given)
        result = self.function(*args, **kwargs)
        return result, lost_updates.unreturned(before, given, result)

    def _may_forward(self, path: Sequence[Any], out: Asked, given: Asked) -> bool:
        return bool(self.forwards) and path[0].idx in self.forwards and out in (Asked(), given)

    def _jaxpr(
        self, flat: Callable[..., Any], call: StepCall, paths: Sequence[Any], types: Sequence[Any]
    ) -> Any:
        """Traces a function of the leaves, under the name and the arguments' names of the step."""
        members: dict[int | str, list[int]] = {}
        for i, key in enumerate(call.keys()):
            members.setdefault(key, []).append(i)

        def named(key: int | str) -> WithPaths:
            own = members.get(key, ())
            return WithPaths((paths[i][2:] for i in own), (types[i] for i in own))

        def step(*args: Any, **kwargs: Any) -> Any:
            return flat(jax.tree.leaves((args, kwargs)))

        static = [key for key, _, _ in call.static]
        count = len(call.dynamic[0]) + sum(isinstance(key, int) for key in static)
        names = (*call.dynamic[1], *(key for key in static if isinstance(key, str)))
        functools.update_wrapper(step, self.function, updated=())
        step.__name__ = self.name
        return jax.jit(step).trace(*map(named, range(count)), **{k: named(k) for k in names}).jaxpr


def placed(boundary: Boundary, setting: Setting) -> Boundary:
    """The same step in a setting, with the shardings that were asked of its results spelled so."""
    asked = boundary.out_shardings
    given = [getattr(like, "sharding", None) for like in setting.types]
    shardings = [
        s and (ours.with_memory_kind(s.memory_kind) if is_on_host(s) else ours)
        for s, ours in zip(asked, settled([*asked, *given], setting.target), strict=False)
    ]
    return dataclasses.replace(
        boundary,
        target=setting.target,
        types=setting.types,
        committed=setting.committed,
        out_shardings=shardings,
    )


def listed(given: Any) -> tuple[Any, ...]:
    """An option that is one position or name, several, or None."""
    if given is None:
        return ()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    return tuple(x if isinstance(x, str) else operator.index(x) for x in given)


def _whole(sharding: Any) -> Any:
    """A sharding of a scalar on the same devices."""
    return (
        NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, NamedSharding) else sharding
    )
