"""Equivalent forms of a few primitives, in terms of ones that can be sliced."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl

from jaxckpt._base.private.equations import definition
from jaxckpt._planner.frontend.equation import Equation

Expansion = Callable[..., Sequence[Any]]


def expanded(at: Equation) -> list[int] | None:
    """The nodes of a function that gives exactly the equation's results, if there is one."""
    function = EXPANSIONS[at.op](at.eqn)
    return at.apply(function, at.ins) if function else None


def _is_sharded(eqn: JaxprEqn) -> bool:
    """Whether the type of its result names devices, which these forms would not."""
    result: Any = eqn.outvars[0].aval
    return any(result.sharding.spec)


def _thin_iota(eqn: JaxprEqn) -> Expansion | None:
    dtype, shape, axis = (eqn.params[key] for key in ("dtype", "shape", "dimension"))
    if _is_sharded(eqn) or math.prod(shape) <= shape[axis]:
        return None
    return lambda: [_iota(dtype, shape, axis)]


def _flat_indices(eqn: JaxprEqn) -> Expansion | None:
    shape = eqn.params["shape"]
    if _is_sharded(eqn) or not 0 < math.prod(shape) < 2**32:
        return None
    return lambda: _counters(shape)


def _hashed_indices(eqn: JaxprEqn) -> Expansion | None:
    """Each draw is a hash of its own index, so a slice of the draws needs only its indices."""
    key: Any = eqn.invars[0].aval
    if _is_sharded(eqn) or len(eqn.outvars) != 1 or key.shape or str(key.dtype) != "key<fry>":
        return None
    draw, params = threefry_prng_impl.random_bits, eqn.params
    return lambda key: [draw(jax.random.key_data(key), params["bit_width"], params["shape"])]


def _transposed_first(eqn: JaxprEqn) -> Expansion:
    order, shape, sharding = (eqn.params[key] for key in ("dimensions", "new_sizes", "sharding"))
    return lambda x: [lax.reshape(lax.transpose(x, order), shape, out_sharding=sharding)]


EXPANSIONS: dict[str, Callable[[JaxprEqn], Expansion | None]] = {
    "call_hi_primitive": definition,
    "iota": _thin_iota,
    "iota_2x32_shape": _flat_indices,
    "random_bits": _hashed_indices,
    "transposed_reshape": _transposed_first,
}


def _iota(dtype: Any, shape: Sequence[int], axis: int) -> jax.Array:
    thin = [extent if d == axis else 1 for d, extent in enumerate(shape)]
    return jnp.broadcast_to(lax.broadcasted_iota(dtype, thin, axis), shape)


def _counters(shape: Sequence[int]) -> list[jax.Array]:
    """The high and low words of each element's flat index."""
    zeros = jnp.zeros(shape, jnp.uint32)
    terms = (
        _iota(jnp.uint32, shape, d) * jnp.uint32(math.prod(shape[d + 1 :]))
        for d in range(len(shape))
    )
    return [zeros, functools.reduce(lax.add, terms, zeros)]
