"""What jaxprs and their equations keep in private, or keep differently in each version of JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives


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


def is_checkpoint(eqn: JaxprEqn) -> bool:
    """Whether an equation is a `jax.checkpoint`, in either of its implementations."""
    remat3 = type(eqn.params.get("_prim")).__name__ == "RematTraced"
    return remat3 or eqn.primitive is primitives.remat_p


def name_given_by(eqn: JaxprEqn) -> str | None:
    """The tag, if this equation tags its operand."""
    if eqn.primitive.name == "name":
        return eqn.params["name"]
    operation: Any = eqn.params.get("_prim")  # With JAX_REMAT3=1.
    return operation.name if type(operation).__name__.startswith("CheckpointName") else None


def equinox_raiser(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """If an equation is the callback with which `equinox.error_if` raises, its function."""
    function: Any = getattr(eqn.params.get("callback"), "callback_func", None)
    name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return function if name == ("equinox._errors", "raises") else None


def without_consts(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, which still takes its consts but does not hold their values.

    On newer JAX a jaxpr holds them itself, and a variable is a const only while it has one.
    """
    if not getattr(jaxpr, "consts", ()):
        return jaxpr
    return jaxpr.replace(consts=[var.aval for var in jaxpr.constvars])


def with_outputs(jaxpr: Jaxpr, outputs: list[Any]) -> Jaxpr:
    """The same equations with other outputs, of which its debugging names must have as many."""
    info = jaxpr.debug_info._replace(result_paths=("",) * len(outputs))
    return jaxpr.replace(outvars=outputs, debug_info=info)
