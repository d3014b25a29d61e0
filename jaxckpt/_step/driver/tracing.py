"""From a call with `jax.jit`'s options to a traced step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxckpt._base.modules import naming_modules
from jaxckpt._planner.api.gradients import deferral
from jaxckpt._planner.devices.placement import devices_of, sharding_of
from jaxckpt._planner.devices.target import Target, target_of
from jaxckpt._step.driver.boundary import Boundary, is_on_host, paths_of, settled
from jaxckpt._step.parts import Marks

# These say how a call's arguments divide. Tracing takes them, and a plan remembers them.
SIGNATURE = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_PASSED_ON = ("keep_unused", "inline", "compiler_options")


class Call(NamedTuple):
    """A call's arguments.

    Attributes:
        static: The static ones, by position or name.
        tree: The structure of the others, as (args, kwargs).
        leaves: Their leaves.
    """

    static: tuple[tuple[int | str, type, Hashable], ...]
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


class Setting(NamedTuple):
    """Where a call runs, and its inputs' types there. Calls with the same `key` share a plan."""

    target: Target
    types: tuple[Any, ...]
    host_inputs: frozenset[int]

    @property
    def key(self) -> Hashable:
        types = (t if isinstance(t, jax.ShapeDtypeStruct) else jax.typeof(t) for t in self.types)
        return self.target.hardware, tuple(types)


class Tracing:
    """A function with `jax.jit`'s options, and perhaps a static keyword that is `hidden` in it."""

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], hidden: str
    ) -> None:
        if not callable(function):
            raise TypeError(f"The step must be a function, not a {type(function).__name__}.")
        known = (*SIGNATURE, *_PASSED_ON, "in_shardings", "out_shardings")
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(
                f"jaxckpt.jit has no option {unknown[0]!r}. Besides its own, it takes these of "
                f"jax.jit: {', '.join(known)}."
            )
        self.function, self.options = function, options
        self.name = getattr(function, "__name__", "step")
        self._jit = functools.partial(jax.jit, **{k: options[k] for k in SIGNATURE if k in options})
        self._jit(function)  # Bad options are reported now.
        self._hidden = hidden
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            parameters = ()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        numbers, names = (options.get(key) for key in SIGNATURE[:2])
        self._static: set[int | str] = {*listed(numbers), *listed(names), hidden}
        if numbers is None or names is None:
            either = (p for p in enumerate(parameters) if p[1].kind == p[1].POSITIONAL_OR_KEYWORD)
            for i, parameter in either:
                if not self._static.isdisjoint((i, parameter.name)):
                    self._static |= {i, parameter.name}

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        chosen = self._static
        static: dict[int | str, Any] = {
            i: x for i, x in enumerate(args) if i in chosen or i - len(args) in chosen
        }
        static |= {name: kwargs[name] for name in sorted(kwargs) if name in chosen}
        for key, x in static.items():
            try:
                hash(x)
            except TypeError:
                raise ValueError(
                    f"The static argument {self._label(key)} is a {type(x).__name__}, which can't "
                    "be hashed. Pass a hashable value, such as a tuple, or don't make it static."
                ) from None
        leaves, tree = jax.tree.flatten((
            tuple(x for i, x in enumerate(args) if i not in static),
            {name: x for name, x in kwargs.items() if name not in static},
        ))  # fmt: skip
        return Call(tuple((key, type(x), x) for key, x in static.items()), tree, leaves)

    def _label(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self._names[key] if key < len(self._names) else f"args[{key}]"

    def _arguments(self, call: Call) -> list[str]:
        """The argument that each leaf is in."""
        static = {key for key, _, _ in call.static}
        count = len(call.tree.children()[0].children()) + len(static)
        positions = [i for i in range(count) if i not in static]
        return [
            self._label(place.key if side.idx else positions[place.idx])
            for side, place, *_ in paths_of(call.tree)
        ]

    def setting(self, call: Call, device: Any) -> Setting:
        """Finds where a call runs."""
        avals = []
        for i, x in enumerate(call.leaves):
            try:
                avals.append(jax.typeof(x))
            except TypeError:
                path = jax.tree_util.keystr(paths_of(call.tree)[i][2:])
                raise TypeError(
                    f"{self._arguments(call)[i]}{path} is a {type(x).__name__}, not an array. "
                    "Name its argument in static_argnums or static_argnames."
                ) from None
        positional, _ = call.tree.children()
        asked = self._shardings("in_shardings", positional)
        asked += [None] * (len(avals) - len(asked))
        shardings = [s or sharding_of(x) for s, x in zip(asked, call.leaves, strict=True)]
        platforms = [{d.platform for d in devices_of(s)[:1]} for s in shardings]
        if set().union(*platforms) - {"cpu"}:
            # What waits in the CPU backend goes where the rest is.
            shardings = [
                None if "cpu" in p else s for s, p in zip(shardings, platforms, strict=True)
            ]
        wanted = jax.tree.leaves(self.options.get("out_shardings"))
        places = [*shardings, *(s for s in map(_resolved, wanted) if s is not None)]
        spread = {s.num_devices: s for s in places if s is not None}.values()
        probes = [jax.ShapeDtypeStruct((), "int32", sharding=_whole(s)) for s in spread]
        target = target_of(probes, device, arguments=len(probes))
        types = tuple(
            x
            if isinstance(x, jax.Ref)
            else jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=s, weak_type=aval.weak_type)
            for x, aval, s in zip(call.leaves, avals, settled(places, target), strict=False)
        )
        hosted = frozenset(i for i, s in enumerate(asked) if is_on_host(s))
        return Setting(dataclasses.replace(target, types=(), absent=0), types, hosted)

    def _shardings(self, option: str, tree: Any) -> list[Any]:
        """An option's sharding, or None, for each leaf of a structure."""
        given = self.options.get(option)
        given = tuple(given) if isinstance(given, list) and option == "in_shardings" else given
        prefixes, structure = jax.tree.flatten(given, is_leaf=lambda x: x is None)
        try:
            parts = structure.flatten_up_to(tree.unflatten([0] * tree.num_leaves))
        except ValueError as error:
            what = "arguments that are not static" if option == "in_shardings" else "result"
            raise ValueError(f"{option} must be a tree prefix of the {what}: {error}") from None
        pairs = zip(map(_resolved, prefixes), parts, strict=True)
        return [sharding for sharding, part in pairs for _ in jax.tree.leaves(part)]

    def trace(self, call: Call, setting: Setting) -> Boundary:
        """Runs the function once, abstractly."""
        (args, kwargs), marks = call.arguments(setting.types), Marks()
        hidden = {self._hidden: kwargs.pop(self._hidden)} if self._hidden else {}
        function = functools.partial(self.function, **hidden)
        with deferral(marks), naming_modules():
            traced = self._jit(functools.update_wrapper(function, self.function)).trace(
                *args, **kwargs
            )
        asked = self._shardings("out_shardings", traced.out_tree)
        given = [getattr(like, "sharding", None) for like in setting.types]
        out_shardings = [
            s and (ours.with_memory_kind(s.memory_kind) if is_on_host(s) else ours)
            for s, ours in zip(asked, settled([*asked, *given], setting.target), strict=False)
        ]
        return Boundary(
            self.name,
            traced.jaxpr,
            marks,
            setting.target,
            call.tree,
            traced.out_tree,
            setting.types,
            self._arguments(call),
            [info.donated for info in jax.tree.leaves(traced.args_info)],
            out_shardings,
            setting.host_inputs,
            {key: self.options[key] for key in _PASSED_ON if key in self.options},
        )


def listed(given: Any) -> tuple[Any, ...]:
    """An option that is one position or name, several, or None."""
    return () if given is None else (given,) if isinstance(given, int | str) else tuple(given)


def _resolved(given: Any) -> Any:
    if given is None or isinstance(given, Sharding):
        return given
    if not isinstance(given, PartitionSpec):
        raise TypeError(
            f"in_shardings and out_shardings hold {given!r}. Give shardings, PartitionSpecs or "
            "None. Layouts are not supported."
        )
    if (mesh := jax.sharding.get_mesh()).empty:
        raise ValueError(f"{given} needs a mesh. Give a NamedSharding, or use jax.set_mesh.")
    return NamedSharding(mesh, given)


def _whole(sharding: Any) -> Any:
    """A sharding of a scalar on the same devices."""
    return (
        NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, NamedSharding) else sharding
    )
