"""The shardings that a user names: in `jit`'s options, and in the step itself."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt._base.jaxprs import inner_consts
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._planner.devices.placement import devices_of, sharding_of


class Asked(NamedTuple):
    """What `in_shardings` or `out_shardings` asks of one array. None leaves it open."""

    sharding: Any = None
    layout: Any = None

    @classmethod
    def of(cls, given: Any, mesh: Any) -> "Asked":
        if isinstance(given, Format):
            return cls(cls.of(given.sharding, mesh).sharding, given.layout)
        if not isinstance(given, PartitionSpec):
            return cls(given)
        if mesh.empty:
            raise ValueError(f"{given} needs a mesh. Give a NamedSharding, or use jax.set_mesh.")
        return cls(NamedSharding(mesh, given))


def ambient_mesh() -> Any:
    """The mesh of `jax.set_mesh`. Inside a jit, JAX tells only its shape."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        mesh = None
    return jax.sharding.get_abstract_mesh() if mesh is None or mesh.empty else mesh


def asked_of(options: Mapping[str, Any], option: str, tree: Any, mesh: Any) -> list[Asked]:
    """What an option asks of each leaf of the positional arguments, or of the result."""
    given = options.get(option)
    if isinstance(given, list) and option == "in_shardings":
        given = tuple(given)
    prefixes, structure = jax.tree.flatten(given, is_leaf=lambda x: x is None)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        what = "arguments that are not static" if option == "in_shardings" else "result"
        raise ValueError(f"{option} must be a tree prefix of the {what}: {error}") from None
    pairs = zip((Asked.of(prefix, mesh) for prefix in prefixes), parts, strict=True)
    return [asked for asked, part in pairs for _ in jax.tree.leaves(part)]


def on_devices(closed: Any) -> Iterator[Sharding]:
    """The shardings in a step that name devices. JAX runs it there, if no argument objects."""
    consts = list(closed.consts)
    found: list[Any] = []
    jaxprs, seen = [closed.jaxpr], set()
    while jaxprs:
        if id(jaxpr := jaxprs.pop()) in seen:
            continue
        seen.add(id(jaxpr))
        for eqn in jaxpr.eqns:
            found += _named_by(eqn)
            consts += inner_consts(eqn.params.values())
            jaxprs += inner_jaxprs(eqn)
    # Otherwise JAX copies closed-over arrays into the program, wherever they were.
    if jax.config.jax_use_simplified_jaxpr_constants:
        found += map(sharding_of, consts)
    return (s for s in found if isinstance(s, Sharding) and devices_of(s))


def _named_by(eqn: JaxprEqn) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "sharding_constraint":
        return [params["sharding"]]
    if name == "jit":
        return [*params["in_shardings"], *params["out_shardings"]]
    if name == "device_put":
        return list(params["devices"])
    if name == "shard_map" and isinstance(params["mesh"], Mesh):
        return [NamedSharding(params["mesh"], jax.P())]
    if name == "reshard" and params.get("concrete_mesh") is not None:
        return [NamedSharding(params["concrete_mesh"], jax.P())]
    return []


# A value that is computed from one with a named sharding. XLA decides how far that carries.
INFLUENCED = "influenced"


def of_results(jaxpr: Jaxpr) -> dict[int, Any]:
    """For the results whose sharding the step has a say in: that sharding, or `INFLUENCED`.

    In `constrain(w - g, s)` the result has `s`. In `w - constrain(g, s)` it is influenced. Only
    arrays of the result's own shape count, so a constraint on activations bears on no weight.
    """
    return {o: found for o, found in enumerate(_follow(jaxpr, [])) if found is not None}


def _follow(jaxpr: Jaxpr, inputs: list[Any]) -> list[Any]:
    known = dict(zip(jaxpr.invars, inputs, strict=False))

    def read(atom: Any) -> Any:
        return None if isinstance(atom, Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        ins = list(map(read, eqn.invars))
        shapes = {_shape(atom) for atom, found in zip(eqn.invars, ins, strict=True) if found}
        if eqn.primitive.name == "jit":
            inside = _follow(inner_jaxprs(eqn)[0], ins)
        else:
            # A loop or a branch may name a sharding for what it gives out.
            for inner in inner_jaxprs(eqn):
                outs = zip(inner.outvars, _follow(inner, []), strict=True)
                shapes |= {_shape(atom) for atom, found in outs if found}
            inside = [INFLUENCED if _shape(var) in shapes else None for var in eqn.outvars]
        for var, own, other in zip(eqn.outvars, _given_by(eqn), inside, strict=True):
            known[var] = own or other
    return list(map(read, jaxpr.outvars))


def _given_by(eqn: JaxprEqn) -> list[Any]:
    """The sharding that an equation itself gives to each of its results, or None."""
    name, params = eqn.primitive.name, eqn.params
    if name == "shard_map":
        named = [NamedSharding(params["mesh"], spec) for spec in params["out_specs"]]
        # With only some axes manual, the specs say nothing about the others.
        is_whole = set(params["newly_manual_axes"]) == set(params["mesh"].axis_names)
        return named if is_whole else [INFLUENCED] * len(named)
    if name not in ("jit", "sharding_constraint"):
        return [None] * len(eqn.outvars)
    given = params["out_shardings"] if name == "jit" else [params["sharding"]]
    return [_exact(s) if isinstance(s, Sharding) else None for s in given]


def _exact(sharding: Any) -> Any:
    is_exact = (
        isinstance(sharding, NamedSharding) and jax.P.UNCONSTRAINED not in sharding.spec.partitions
    )
    return sharding if is_exact else INFLUENCED


def _shape(atom: Any) -> Any:
    return getattr(atom.aval, "shape", None)
