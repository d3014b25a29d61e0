"""Branches, while loops and `shard_map`, and the loops inside derivative rules."""

import jax
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def _mlp(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["up"].T / 2


def switch_among_depths(x, other, w, key):
    def deep(x):
        for a in (*w["stack"], w["a"]):
            x = _mlp(jnp.tanh(x @ a), w)
        return x

    branches = [deep, lambda x: _mlp(x, w) * other, lambda x: x]
    return lax.switch(jax.random.randint(key, (), 0, 2), branches, x)


def cheap_branches(x, other, w, key):
    # The branch that is not taken is not a number, and neither is its derivative.
    taken = jax.random.uniform(key) < 2
    return lax.cond(taken, lambda: jnp.sin(x) * other, lambda: jnp.sqrt(-1 - x * x))


def maximum_in_a_branch_in_a_scan(x, other, w, key):
    def layer(x, a):
        h = x @ a
        return lax.cond(a[0, 0] < 9, lambda: h - h.max(-1, keepdims=True) + h @ a, lambda: h), None

    return lax.scan(layer, x, w["stack"])[0]


def dropout_in_a_branch(x, other, w, key):
    def dropped(x):
        return (
            _mlp(x * jax.random.bernoulli(key, 0.8, x.shape), w) + jnp.arange(len(x))[:, None, None]
        )

    return lax.cond(w["a"][0, 0] < 9, dropped, jnp.negative, x)


def checkpointed_branch(x, other, w, key):
    return jax.checkpoint(lambda x: lax.cond(w["a"][0, 0] < 9, _mlp, lambda x, w: -x, x, w))(x)


def steps_of_each_example(x, other, w, key):
    def example(x, steps):
        def step(state):
            return state[0] + 1, _mlp(state[1], lax.stop_gradient(w)) / 2

        return x + lax.while_loop(lambda s: s[0] < steps, step, (0, lax.stop_gradient(x)))[1]

    return jax.vmap(example)(x, jax.random.randint(key, x.shape[:1], 0, 4)) @ w["a"]


def steps_of_the_whole_batch(x, other, w, key):
    fixed = lax.stop_gradient((x @ w["a"], w["a"]))
    z = lax.while_loop(lambda z: (z * z).sum() > 1, lambda z: jnp.tanh(z @ fixed[1]) / 8, fixed[0])
    return x * (1 + z)


def implicit_fixed_point(x, other, w, key):
    def repeat(update, z):
        return lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, update(s[1])), (0, z))[1]

    def layer(a, x, z):
        return x + jnp.tanh(z @ a) / 4

    @jax.custom_vjp
    def solve(a, x):
        return repeat(lambda z: layer(a, x, z), x)

    def backward(saved, cotangent):
        pull_back = jax.vjp(layer, *saved)[1]
        return pull_back(repeat(lambda u: cotangent + pull_back(u)[2], cotangent))[:2]

    solve.defvjp(lambda a, x: (z := solve(a, x), (a, x, z)), backward)
    return solve(w["a"], x)


def conjugate_gradients(x, other, w, key):
    def example(x):
        return jax.scipy.sparse.linalg.cg(lambda z: 4 * z + z @ w["a"] @ w["a"].T, x, maxiter=3)[0]

    return 4 * jax.vmap(example)(x)


def on_each_device(x, other, w, key):
    def local(x, w):
        return _mlp(x, w) * (1 + lax.axis_index("rows"))

    devices = jax.devices()[: 2 - len(x) % 2]
    specs = {"in_specs": (P("rows"), P()), "out_specs": P("rows")}
    return jax.shard_map(local, mesh=Mesh(devices, ("rows",)), **specs)(x, w)


LAYERS = [
    switch_among_depths,
    cheap_branches,
    maximum_in_a_branch_in_a_scan,
    dropout_in_a_branch,
    checkpointed_branch,
    steps_of_each_example,
    steps_of_the_whole_batch,
    implicit_fixed_point,
    conjugate_gradients,
    on_each_device,
]
