"""Which operations must not be run a second time."""

from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params

from jaxckpt._base.compat import inner_jaxprs


def has_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation has an effect, or calls the host, which may answer differently."""
    return (
        eqn.primitive.name.endswith("callback")
        or any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
        or any(has_effects(e) for inner in inner_jaxprs(eqn) for e in inner.eqns)
    )


def is_effect(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """The same for an operation about to run eagerly. Reading a ref counts, as it may change."""
    return (
        primitive.name.endswith("callback")
        or primitive.name in ("debug_print", "get", "swap", "addupdate")
        or any(has_effects(e) for inner in jaxprs_in_params(dict(params)) for e in inner.eqns)
    )
