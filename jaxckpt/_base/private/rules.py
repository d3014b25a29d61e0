"""The custom derivative rules that equations hold, as functions that JAX has wrapped."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun, wrap_init

# The derivative rules in these folders, such as logaddexp's, depend on nothing but their inputs.
_FIXED_RULES = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", folder)
    for folder in ("nn", "numpy", os.path.join("scipy", "special"), os.path.join("lax", "other"))
)
_RULES = ("custom_jvp_call", "custom_vjp_call", "remat_opt")
_REMAT3_RULES = ("CustomJVPTraced", "CustomVJPTraced")


def has_own_rule(eqn: JaxprEqn) -> bool:
    """Whether an equation has a derivative rule that is not JAX's own, and may do anything."""
    if type(eqn.params.get("_prim")).__name__ in _REMAT3_RULES:
        return True
    if eqn.primitive.name not in _RULES:
        return False
    if eqn.primitive.name == "custom_jvp_call" and _is_relu(eqn.params["call_jaxpr"].jaxpr):
        return False
    sources = (_source(x) for x in eqn.params.values() if isinstance(x, WrappedFun))
    return not all(source.partition(" at ")[2].startswith(_FIXED_RULES) for source in sources)


def _source(function: WrappedFun) -> str:
    return function.debug_info.func_src_info or ""


def _is_relu(body: Jaxpr) -> bool:
    """JAX's relu is too common to go uncached, and its rule's source does not tell whose it is."""
    name, _, source = body.debug_info.func_src_info.partition(" at ")
    wraps_relu = any(eqn.primitive.name == "custom_jvp_call" for eqn in body.eqns)
    return name in ("relu", "relu6") and source.startswith(_FIXED_RULES) and not wraps_relu


def with_rules_as_sources(eqn: JaxprEqn, params: dict[str, Any]) -> dict[str, Any]:
    """An equation's `params`, with only the place where each derivative rule is written.

    Any other function stays, as that of a `custom_vmap` may still run.
    """
    if eqn.primitive.name not in _RULES:
        return params
    return {
        key: _source(x) if isinstance(x, WrappedFun) else x
        for key, x in params.items()
        if key != "out_trees"
    }


def sees_perturbations(eqn: JaxprEqn) -> bool:
    """Whether a forward rule is told which arguments are differentiated.

    JAX keeps the structure of its residuals from its latest trace, so a trial could spoil that.
    """
    return "fwd_jaxpr_thunk" in eqn.params and eqn.params["symbolic_zeros"]


def with_checked_forward_rule(eqn: JaxprEqn, check: Callable[[Jaxpr, str], None]) -> JaxprEqn:
    """A `custom_vjp` that hands each trace of its forward rule, and its source, to `check`."""
    rule = eqn.params["fwd_jaxpr_thunk"]

    def checked(*perturbed: bool) -> Any:
        traced, consts = rule.call_wrapped(*perturbed)
        check(traced, _source(rule))
        return traced, consts

    wrapped = wrap_init(checked, debug_info=rule.debug_info)
    return eqn.replace(params={**eqn.params, "fwd_jaxpr_thunk": wrapped})
