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

from jaxckpt._base.compat import definition


def expansion(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """A function of the equation's operands that gives exactly its results, or None."""
    name, params = eqn.primitive.name, eqn.params
    result: Any = eqn.outvars[0].aval if eqn.outvars else None
    if any(getattr(getattr(result, "sharding", None), "spec", ())):
        return definition(eqn)
    if name == "iota" and math.prod(params["shape"]) > params["shape"][params["dimension"]]:
        return lambda: [_iota(params["dtype"], params["shape"], params["dimension"])]
    if name == "iota_2x32_shape" and 0 < result.size < 2**32:
        return lambda: _counters(result.shape)
    if name == "random_bits" and len(eqn.outvars) == 1 and _is_one_threefry_key(eqn.invars[0].aval):
        # Each draw is a hash of its own index, so a slice of the draws needs only its indices.
        draw = threefry_prng_impl.random_bits
        return lambda key: [draw(jax.random.key_data(key), params["bit_width"], params["shape"])]
    return definition(eqn)


def _is_one_threefry_key(aval: Any) -> bool:
    return not aval.shape and str(aval.dtype) == "key<fry>"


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
