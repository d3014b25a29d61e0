"""What differs between the supported versions of JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def uses_remat3() -> bool:
    """Whether JAX_REMAT3=1 has replaced the implementation of `jax.checkpoint`."""
    return bool(getattr(jax.config, "jax_remat3", False))


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """The programs that an equation calls."""
    # With JAX_REMAT3=1, a checkpoint keeps its parameters on an object.
    params: Any = getattr(eqn.params.get("_prim"), "params", eqn.params)
    return list(jaxprs_in_params(params))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many consts, and how many carries, a scan takes."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def shard_map_like(
    params: Any, function: Callable[..., Any], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """`function` under a `shard_map` with the mesh and settings of an equation's `params`."""
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def definition(eqn: JaxprEqn) -> Callable[..., list[Any]] | None:
    """For a primitive that JAX defines in terms of others, that definition on flat operands."""
    primitive = eqn.params.get("_prim")
    if primitive is None:
        return None
    return lambda *args: jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(args)))
