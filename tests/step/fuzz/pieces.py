"""What random steps do with their gradients."""

import jax
import optax
from jax import lax
from jax import numpy as jnp


def leafwise(function):
    return optax.stateless(lambda updates, params: jax.tree.map(function, updates, params))


def on_matrices(function):
    return leafwise(lambda g, p: function(g, p) if g.ndim > 1 else g)


def first_leaf_steers(updates, _):
    return jax.tree.map(lambda g: g * (1 + jax.tree.leaves(updates)[-1].ravel()[-1]), updates)


def polished(x):
    """A step of Newton and Schulz's iteration, on each matrix of a stack."""
    return 1.2 * x - 0.3 * jnp.tanh(x @ (x.mT @ x))


def orthogonalized(g, _):
    return lax.fori_loop(0, 3, lambda i, x: polished(x) + 0.01 * i, g)


def with_history(g, p):
    """Its loop also gives a count, and stacks values."""
    advance = lambda carry, _: ((polished(carry[0]), carry[1] + 1), carry[0] * p)  # noqa: E731
    (x, count), earlier = lax.scan(advance, (g, 1.0), length=2)
    return x / count + earlier.mean(0)


def halved_until_small(g, _):
    """Each slice of the leading axis takes its own number of steps."""
    one = lambda x: lax.while_loop(lambda x: jnp.abs(x).sum() > 0.03, lambda x: x / 2, x)  # noqa: E731
    return jax.vmap(one)(g)


def normalized_in_a_loop(g, _):
    return lax.fori_loop(0, 2, lambda _, x: polished(x) / (1 + jnp.abs(x).sum()), g)


def refreshed_sometimes(g, p):
    return lax.cond(p.ravel()[0] > 0, polished, lambda x: x / 2, g)


# Half of these are not independent from layer to layer, each in another way.
TRANSFORMS = [
    optax.clip_by_global_norm(0.1),
    optax.scale_by_adam(eps=1e-2),
    optax.scale_by_factored_rms(min_dim_size_to_factor=2, epsilon=1e-4),
    optax.scale_by_trust_ratio(min_norm=0.1),
    optax.trace(0.9, nesterov=True),
    optax.ema(0.5),
    optax.add_decayed_weights(0.1),
    optax.add_noise(0.01, 0.5, key=0),
    optax.centralize(),
    optax.zero_nans(),
    optax.apply_every(2),
    optax.flatten(optax.trace(0.5)),
    optax.stateless(first_leaf_steers),
    leafwise(lambda g, p: g / (1 + jnp.abs(g).max())),
    leafwise(lambda g, p: jnp.cumsum(g, 0) / len(g)),
    leafwise(lambda g, p: g + 0.1 * p[::-1]),
    leafwise(lambda g, p: g + 0.1 * jnp.roll(p, 1, 0)),
    leafwise(lambda g, p: g - g.mean(0) / 2),
    leafwise(lambda g, p: g + 0.1 * (g.T if g.shape == g.shape[::-1] else g)),
    leafwise(lambda g, p: g.at[jnp.array([1, 0])].apply(jnp.sin)),
    leafwise(lambda g, p: g.at[jnp.array([-1, 1, 1, 99])].add(0.1 * p[0], mode="clip")),
    on_matrices(lambda g, p: g + g @ p.mT @ g),
    on_matrices(lambda g, p: lax.reshape(g, g.shape, tuple(reversed(range(g.ndim))))),
    on_matrices(orthogonalized),
    on_matrices(with_history),
    on_matrices(halved_until_small),
    on_matrices(normalized_in_a_loop),
    on_matrices(refreshed_sometimes),
]
WRAPPERS = [
    lambda optimizer: optimizer,
    lambda optimizer: optimizer,
    lambda optimizer: optax.apply_if_finite(optimizer, 2),
    lambda optimizer: optax.MultiSteps(optimizer, 2),
]


def _ids(rng, extent, mode):
    """Row numbers in any order and dtype. They repeat, and may be out of bounds."""
    dtype = rng.choice(["int32", "int32", "uint32", "int16", "uint8"])
    beyond = 0 if mode == "promise_in_bounds" else 2
    low = 0 if dtype.startswith("u") else -extent - beyond
    return jnp.array([rng.randrange(low, extent + beyond) for _ in range(5)], dtype)


def _mode(rng):
    return rng.choice(["clip", "fill", "promise_in_bounds"])


def gathered(rng, g, _):
    source = rng.choice([g, g * g, jnp.abs(g).reshape(len(g), -1).sum(1)])
    mode = _mode(rng)
    ids = tuple(_ids(rng, extent, mode) for extent in source.shape[: rng.choice([1, 1, 2])])
    return source.at[ids].get(mode=mode, fill_value=0.25 if mode == "fill" else None)


def scattered(rng, g, p):
    mode = _mode(rng)
    ids = tuple(_ids(rng, extent, mode) for extent in g.shape[: rng.choice([1, 1, 2])])
    at = g.at[ids]
    write = rng.choice([at.add, at.add, at.subtract, at.multiply, at.max, at.min])
    return jnp.tanh(write(p.ravel()[0], mode=mode)).sum(rng.choice([0, -1]))


def indexed(rng, g, _):
    return rng.choice([g[-1], g[::2], g[1:] - g[:-1], g[jnp.argmax(g.reshape(len(g), -1).sum(1))]])


def reduced(rng, g, p):
    axis = rng.choice([0, 0, -1, None])
    return rng.choice([
        lambda: g.sum(axis),
        lambda: (g - 1).max(axis),
        lambda: (g + 1).min(axis),
        lambda: (1 + g / 8).prod(axis),
        lambda: (p > 0.5).any(axis),
        lambda: (p > -0.5).all(axis),
        lambda: (jnp.round(8 * jnp.tanh(p)) + 0 * g).astype(jnp.bfloat16).sum(axis),
        lambda: (p + 0 * g > 0).sum(axis),
        lambda: jnp.tensordot(g, p, (0, 0)) if g.size < 500 else jnp.vdot(g, p),
        lambda: jnp.argmax(p + 0 * g, axis),
    ])()  # fmt: skip


def walked(rng, g, _):
    """A loop that reads and writes rows at indices that it computes."""
    count = len(g)
    place = rng.choice([
        lambda i: i,
        lambda i: count - 1 - i,
        lambda i: i - 2,
        lambda i: 2 * i,
        lambda i: (i < 2).astype(int) - (i < 1).astype(int),
        lambda i: (i - 1).astype(bool).astype(int),
        lambda i: i * 2**30 * 4 + i,
    ])  # fmt: skip

    def visit(i, state):
        total, rows = state
        return total + g[place(i)] * (i + 1), rows.at[place(i)].set(total)

    return lax.fori_loop(0, rng.choice([count, count - 1]), visit, (0 * g[0], jnp.ones_like(g)))


def weakly_typed(rng, g, _):
    return jnp.where(g > -99, 1.0, 2.0) * rng.choice([0.5, 3])


# Each takes a random generator, a gradient and its weights.
METRICS = [gathered, gathered, scattered, indexed, reduced, reduced, walked, weakly_typed]
