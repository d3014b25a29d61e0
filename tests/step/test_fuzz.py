"""Random steps, each with a random schedule, order and placement, against `jax.jit`.

`JAXCKPT_FUZZ_STEPS=100:200 pytest tests/step/test_fuzz.py` tries other seeds.
"""

import os
import random

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._step.driver.describe import Description
from jaxckpt._step.driver.fronts import Fronts
from jaxckpt._step.driver.variants import ORDERED, STREAMED, TABLES, Choice
from tests.step import steps

SEEDS = range(*map(int, os.environ.get("JAXCKPT_FUZZ_STEPS", "0:6").split(":")))
WIDTH = 6


def leafwise(function):
    return optax.stateless(lambda updates, params: jax.tree.map(function, updates, params))


def first_leaf_steers(updates, _):
    return jax.tree.map(lambda g: g * (1 + jax.tree.leaves(updates)[-1].ravel()[-1]), updates)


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
    leafwise(lambda g, p: g + g @ p.mT @ g if g.ndim > 1 else g),
]
WRAPPERS = [
    lambda optimizer: optimizer,
    lambda optimizer: optimizer,
    lambda optimizer: optax.apply_if_finite(optimizer, 2),
    lambda optimizer: optax.MultiSteps(optimizer, 2),
]


def random_step(seed):
    """A step, its arguments, and whether it returns them in another order."""
    rng, draw = random.Random(seed), np.random.default_rng(seed).standard_normal
    depth, vocab = rng.choice([2, 3, 5, WIDTH]), rng.choice([WIDTH, 37, 200])
    looped, reverse, twice, noisy, peeks, aux, swapped = (
        rng.random() < p for p in (0.7, *[0.3] * 6)
    )
    shapes = {"w": (depth, WIDTH, WIDTH), "b": (depth, WIDTH), "table": (vocab, WIDTH)}
    params = {name: draw(shape, np.float32) / 3 for name, shape in shapes.items()}
    frozen = draw(shapes["w"], np.float32) / 3
    if not looped:
        params["w"], frozen = list(params["w"]), list(frozen)
    wrap, mode = rng.choice([jax.checkpoint, lambda f: f]), rng.choice(["clip", "fill"])
    unroll = rng.choice([1, 1, 2])

    def loss(params, frozen, tokens, key):
        def block(x, layer):
            w, b, fixed, key = layer
            y = jnp.tanh(x @ (w + fixed) + b)
            y = y * jax.random.bernoulli(key, 0.8, y.shape) if noisy else y
            y = y + 0.1 * x @ params["w"][0] if peeks else y
            return x + y, y.mean(0)

        x = params["table"].at[tokens].get(mode=mode, fill_value=0.5)
        layers = params["w"], params["b"], frozen, jax.random.split(key, depth)
        for _ in range(1 + twice):
            if looped:
                x, means = lax.scan(wrap(block), x, layers, reverse=reverse, unroll=unroll)
            for i in () if looped else range(depth):
                x, means = wrap(block)(x, [each[i] for each in layers])
        return jax.nn.logsumexp(x @ params["table"].T, -1).mean(), means if aux else None

    chain = optax.chain(*rng.sample(TRANSFORMS, rng.randint(1, 3)), optax.scale(-0.05))
    optimizer = rng.choice(WRAPPERS)(chain)
    gradient = rng.choice([jaxckpt, jaxckpt, jax]).value_and_grad(loss, has_aux=True)

    def step(params, state, others):
        values, grads = gradient(params, *others)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        values = values, optax.tree.norm(params) if peeks else grads["b"]
        return (state, params, values) if swapped else (params, state, values)

    tokens = np.random.default_rng(seed).integers(-2, vocab + 2, (4, 5), dtype=np.int32)
    return step, params, optimizer, (frozen, tokens, jax.random.key(seed)), swapped


def without_keys(tree):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, tree)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_steps(seed):
    function, params, optimizer, others, swapped = random_step(seed)
    rng, init = random.Random(~seed), jax.jit(optimizer.init)

    def run(step):
        now = params, init(params)
        now = jax.tree.map(lambda x: x.copy(), now)
        for _ in range(2):
            *now, values = step(*now, others)
            now = now[::-1] if swapped else now
        return without_keys((now, values))

    donated = rng.choice([(0, 1), (0, 1), (1,), ()])
    variants = steps.variants_of(function, (params, init(params), others), donate_argnums=donated)
    fronts = Fronts(variants)
    front = getattr(fronts, rng.choice(["offloaded", "whole_batch", "any_batch"]))
    schedules = rng.choice(front).schedules
    mode, ahead = rng.choice([ORDERED, STREAMED, TABLES, TABLES]), rng.random() < 0.7
    share, groups = rng.choice([0.5, 1]), variants.layout(schedules, mode).placer(ahead).groups
    hosted = tuple(group.values[0] for group in groups if group.movable and rng.random() < share)
    choice = Choice(schedules, mode, hosted, ahead)
    steps.assert_same(run(steps.as_step(variants, choice)), run(jax.jit(function)), 1e-3)
    assert Description(variants, choice).fills()
    assert sum(row[1] for row in Description(variants, choice).timeline()) == pytest.approx(1, 0.1)
