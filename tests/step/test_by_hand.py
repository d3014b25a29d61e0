"""Steps that people rewrite by hand to save memory fit as they are written."""

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.quirks import quirks_of
from tests.step import steps

pytestmark = pytest.mark.slow
ADAM = optax.adam(1e-2, eps=1e-3)


def draw(*shape):
    rng = np.random.default_rng(shape)
    return rng.standard_normal(shape, np.float32) / np.float32(shape[-2] ** 0.5)


def ids(high, *shape):
    return np.random.default_rng([high, *shape]).integers(high, size=shape, dtype=np.int32)


def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def fitted(optimizer, gradient, params, batch, spare):
    """The actions of a step that fits in its arguments and `spare` bytes, with the same results."""
    function, args = steps.training(optimizer, gradient), steps.arguments(optimizer, params, batch)
    step = jaxckpt.jit(function, memory=size(args) + int(spare), **steps.DONATE)
    plan = step.plan(*args)
    assert plan.memory <= plan.budget < plan.baseline_memory
    steps.assert_same(step(*args), jax.jit(function)(*args), 1e-3)
    return "\n".join(plan.actions)


def layers(w, x):
    return jnp.mean(lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T / 4, None), x, w)[0] ** 2)


def test_muon_runs_a_layer_at_a_time_after_a_global_norm():
    shapes = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.muon(0.02, muon_weight_dimension_numbers=shapes)
    optimizer, w = optax.chain(optax.clip_by_global_norm(0.1), muon), draw(16, 32, 64)
    said = fitted(optimizer, jax.value_and_grad(layers), w, draw(32, 32), 2.2 * size(w))
    assert "matrix work a few layers at a time" in said


def test_the_gradients_of_large_tables_are_never_whole():
    def loss(tables, batch):
        users, items = tables
        return jnp.sum(jnp.tanh(100 * users[batch[0]] + 100 * items[batch[1]].sum(1)) ** 2)

    tables, batch = (draw(8192, 8), draw(4096, 8)), (ids(8192, 32), ids(4096, 32, 3))
    # Where barriers don't hold, XLA copies the state that two kernels read and one updates.
    update = optax.adamw(1e-2, eps=1e-3) if quirks_of().barriers_hold else optax.sgd(1.0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), update)
    said = fitted(optimizer, jax.value_and_grad(loss), tables, batch, size(tables) / 4)
    assert "from the rows that were used" in said


@pytest.mark.parametrize("loop", ["scan", "while", "written out"])
def test_a_total_of_gradients_takes_one_buffer(loop):
    def add(w, total, x):
        value, grads = jax.value_and_grad(layers)(w, x)
        return total + grads / 4, value

    def accumulated(w, batches):
        total = jnp.zeros_like(w)
        if loop == "scan":
            return lax.scan(lambda total, x: add(w, total, x), total, batches)[::-1]
        if loop == "while":
            count = jnp.isfinite(batches).all((1, 2)).sum()
            return count, lax.fori_loop(0, count, lambda i, t: add(w, t, batches[i])[0], total)
        for x in batches:
            total, value = add(w, total, x)
        return value, total

    w = draw(16, 64, 64)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))
    fitted(optimizer, accumulated, w, draw(4, 2, 64), 1.6 * size(w))


def test_a_statistic_of_the_joined_logits_of_all_layers():
    def loss(routers, x):
        routed = []
        for router in routers:
            routed.append(x @ router)
            x = x + jax.nn.softmax(routed[-1]) @ router.T
        shares = jax.nn.softmax(jnp.concatenate(routed))
        picks = jax.nn.one_hot(shares.argmax(-1), 64)
        return 64 * jnp.sum(picks.mean(0) * shares.mean(0)) + jnp.mean(x**2)

    logits = 2048 * 64 * 4
    fitted(ADAM, jax.value_and_grad(loss), [draw(4, 64), -draw(4, 64)], draw(2048, 4), logits / 2)


def test_a_rollout_whose_steps_share_their_edges():
    def loss(params, batch):
        (embed, table, out), (nodes, features, source, target) = params, batch
        edges = jnp.tanh(features @ embed)

        def advance(nodes, _):
            messages = jnp.tanh((nodes @ out.T)[source] + table[target] + edges) @ out
            return nodes + jax.ops.segment_sum(messages, target, len(nodes)) / 64, None

        return jnp.mean(lax.scan(advance, nodes, length=3)[0] ** 2)

    params = draw(2, 32), draw(128, 32), draw(32, 4)
    batch = draw(128, 4), draw(8192, 2), *ids(128, 2, 8192)
    fitted(ADAM, jax.value_and_grad(loss), params, batch, 8192 * 32 * 4 / 2)


def test_the_natural_gradient_of_per_example_derivatives():
    def energy(w, r):
        amplitude = lambda r: jnp.tanh(jnp.tanh((r[:, None] - r)[..., None] * w[0]) @ w + 1).sum()  # noqa: E731
        return jnp.trace(jax.hessian(amplitude)(r)), amplitude(r)

    def natural(w, walkers):
        energies = jax.vmap(lambda r: energy(w, r)[0])(walkers)
        rows = jax.vmap(lambda r: jaxckpt.grad(lambda w: energy(w, r)[1])(w).ravel())(walkers)
        rows -= rows.mean(0)
        mix = jnp.linalg.solve(rows @ rows.T + 99 * jnp.eye(len(rows)), energies - energies.mean())
        return energies.mean(), (mix @ rows).reshape(w.shape)

    fitted(optax.sgd(0.1), natural, draw(8, 8), 8 * draw(64, 8), 1 << 19)
