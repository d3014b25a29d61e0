"""Questions about an equation and all the programs that it calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.private.classes import only_names_axis
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.sources import written_at


def with_inner(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation, and those at any depth inside it."""
    yield eqn
    for jaxpr in inner_jaxprs(eqn):
        for inner in jaxpr.eqns:
            yield from with_inner(inner)


def all_equations(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    return (inner for eqn in eqns for inner in with_inner(eqn))


def contains(eqn: JaxprEqn, predicate: Callable[[JaxprEqn], bool]) -> bool:
    """Whether `predicate` holds for an equation, or for one at any depth inside it."""
    return any(map(predicate, with_inner(eqn)))


def applied(
    eqn: JaxprEqn, operands: Iterable[Any], params: Mapping[str, Any], origin: Any
) -> Sequence[Any]:
    """The results of an equation's primitive with some `params`, as if written at an origin."""
    primitive = eqn.primitive
    with written_at(origin), eqn.ctx.manager:
        outs = primitive.bind(*operands, **primitive.get_bind_params(dict(params)))
    return outs if primitive.multiple_results else [outs]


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
    return is_unrepeatable(eqn.primitive.name) or not all(map(only_names_axis, eqn.effects))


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
    return {id(x) for eqn in all_equations(eqns) for x in inner_consts(eqn.params.values())}


def held(const: Any) -> Any:
    """An array as the result of a call that holds it, so that it is part of the traced program.

    In the gradient of `jit(checkpoint(f))`, the forward call holds what `f` closes over, while the
    repeat gets it as an operand. Only if both hold it can they be seen to compute the same.
    """
    return jax.jit(lambda: const)()
