"""Half precision and fp8."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import rounds_to


def _mlp(x, w, dtype):
    up = w["up"].astype(dtype)
    return x + (jnp.tanh(x.astype(dtype) @ up) @ up.T).astype(x.dtype)


@rounds_to(jnp.bfloat16)
def bfloat16_mlp(x, other, w, key):
    return _mlp(x, w, jnp.bfloat16)


@rounds_to(jnp.float16)
def float16_mlp(x, other, w, key):
    return _mlp(x, w, jnp.float16)


@rounds_to(jnp.bfloat16)
def bfloat16_scan(x, other, w, key):
    stack, half = w["stack"].astype(jnp.bfloat16), x.astype(jnp.bfloat16)
    return lax.scan(lambda h, a: (jax.nn.gelu(h @ a) + half, None), half, stack)[0].astype(x.dtype)


# A step of fp8 is large, but few values are near one, so they count as float16 does on average.
@rounds_to(jnp.float16)
def fp8_weights(x, other, w, key):
    return jnp.tanh(x @ w["a"].astype(jnp.float8_e5m2).astype(x.dtype)) + other


@rounds_to(jnp.float16)
def fp8_activations(x, other, w, key):
    return other + jnp.tanh(x @ w["up"]).astype(jnp.float8_e5m2).astype(x.dtype) @ w["up"].T


@rounds_to(jnp.float16)
def reduced_precision(x, other, w, key):
    return lax.reduce_precision(jnp.tanh(x @ w["a"]), exponent_bits=5, mantissa_bits=10)


@rounds_to(jnp.bfloat16)
def bfloat16_sum(x, w, tokens):
    h = x.astype(jnp.bfloat16) @ w["up"].astype(jnp.bfloat16)
    return jnp.square(h).mean().astype(x.dtype)


LAYERS = [
    bfloat16_mlp,
    float16_mlp,
    bfloat16_scan,
    fp8_weights,
    fp8_activations,
    reduced_precision,
]
HEADS = [bfloat16_sum]
