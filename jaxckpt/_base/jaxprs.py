"""Questions about an equation and all the programs that it calls."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.compat import inner_jaxprs


def contains(eqn: JaxprEqn, predicate: Callable[[JaxprEqn], bool]) -> bool:
    """Whether `predicate` holds for an equation, or for one at any depth inside it."""
    return predicate(eqn) or any(
        contains(inner, predicate) for jaxpr in inner_jaxprs(eqn) for inner in jaxpr.eqns
    )


def has_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation must run exactly once: it has an effect, or may answer differently."""
    if eqn.primitive.name == "pallas_call":
        # A kernel's reads and writes of its own blocks are no effects of the call.
        return _is_effect(eqn) or contains(eqn, lambda inner: "debug" in inner.primitive.name)
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in jaxpr.eqns)
    return _is_effect(eqn) or any(map(has_effects, inner))


def is_unrepeatable(primitive: str) -> bool:
    """Whether a primitive may answer differently each time, though JAX declares no effect."""
    return "callback" in primitive or primitive == "rng_uniform"


def _is_effect(eqn: JaxprEqn) -> bool:
    # Collectives carry an effect that only records their axis name.
    return is_unrepeatable(eqn.primitive.name) or any(
        type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects
    )


def with_consts_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose consts are its first inputs."""
    count = len(jaxpr.constvars)
    opened = jax.make_jaxpr(lambda *xs: eval_jaxpr(jaxpr, xs[:count], *xs[count:]))
    return (
        opened(*(var.aval for var in (*jaxpr.constvars, *jaxpr.invars))).jaxpr if count else jaxpr
    )


def inner_consts(params: Iterable[Any]) -> Iterator[Any]:
    """The consts of the programs among an equation's parameters."""
    for value in params:
        yield from inner_consts(value) if isinstance(value, tuple) else getattr(value, "consts", ())


def held_consts(eqns: Iterable[JaxprEqn]) -> set[int]:
    """The `id` of each const of a program that some equations call, at any depth."""
    found = set[int]()
    for eqn in eqns:
        found.update(map(id, inner_consts(eqn.params.values())))
        for jaxpr in inner_jaxprs(eqn):
            found |= held_consts(jaxpr.eqns)
    return found


def held(const: Any) -> Any:
    """An array as the result of a call that holds it, so that it is part of the traced program.

    In the gradient of `jit(checkpoint(f))`, the forward call holds what `f` closes over, while the
    repeat gets it as an operand. Only if both hold it can they be seen to compute the same.
    """
    return jax.jit(lambda: const)()
