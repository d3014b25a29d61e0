"""Layers that take a derivative themselves."""

import jax
from jax import lax
from jax import numpy as jnp


def forces_through_a_scan(x, other, w, key):
    def energy(x):
        def layer(x, a):
            return x + jnp.tanh(x @ a @ w["up"]) @ w["up"].T / 4, None

        return jnp.sum(jnp.sin(lax.scan(layer, x, w["stack"])[0]) * other)

    return x - jax.grad(energy)(x) / 4


def inner_steps(x, other, w, key):
    def adapt(a, _):
        return a - jax.grad(lambda a: jnp.mean((jnp.tanh(x @ a) - other) ** 2))(a), None

    return x @ lax.scan(adapt, w["a"], length=3)[0]


LAYERS = [forces_through_a_scan, inner_steps]
