"""A budget reaches the memory of a loss that was sliced by hand, for each kind of coupling.

Each case gives a loss as a user writes it, the same loss with checkpoints and loops, and arguments.
"""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.checks import assert_close, compiled_step, memory, normal


def mlp_weights(seed, width, hidden):
    return normal(seed, width, hidden), normal(seed + 1, hidden, width)


def mlp(weights, x):
    return x + jax.nn.gelu(x @ weights[0]) @ weights[1]


def rows(seed, *shape):
    return normal(seed, 1, *shape)[0] if len(shape) > 1 else normal(seed, *shape)


def in_slices(function, *arrays, count=16):
    parts = [x.reshape(count, -1, *x.shape[1:]) for x in arrays]
    return lax.map(jax.checkpoint(lambda xs: function(*xs)), parts)


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def next_token():
    def loss(params, tokens):
        logits = mlp(params[1], params[0][tokens]) @ params[0].T
        return cross_entropy(logits[:, :-1], tokens[:, 1:]).mean()

    def by_hand(params, tokens):
        hidden, labels = mlp(params[1], params[0][tokens[0]]), jnp.roll(tokens[0], -1)
        terms = in_slices(lambda h, y: cross_entropy(h @ params[0].T, y), hidden, labels)
        return terms.ravel()[:-1].mean()

    tokens = np.random.default_rng(0).integers(2048, size=(1, 1024))
    return loss, by_hand, (rows(0, 2048, 16) / 4, mlp_weights(1, 16, 32)), jnp.asarray(tokens)


def cholesky_for_each_example():
    def example(weights, x, y):
        features = mlp(weights, x)
        factor = jnp.linalg.cholesky(features @ features.T / 8 + jnp.eye(32))
        white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return white @ white / 2 + jnp.log(jnp.diagonal(factor)).sum()

    def loss(weights, x, y):
        return jax.vmap(example, (None, 0, 0))(weights, x, y).mean()

    def by_hand(weights, x, y):
        return in_slices(lambda x, y: loss(weights, x, y), x, y).mean()

    return loss, by_hand, mlp_weights(0, 8, 32), rows(2, 256, 32, 8), rows(3, 256, 32)


def experts():
    def loss(weights, x):
        gates = jax.nn.softmax(x @ weights[0])
        expert = gates.argmax(-1)
        order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=4)
        hidden = jax.nn.gelu(lax.ragged_dot(x[order], weights[1], sizes))
        y = lax.ragged_dot(hidden, weights[2], sizes)[jnp.argsort(order)]
        return jnp.mean((x + gates.max(-1, keepdims=True) * y) ** 2)

    def by_hand(weights, x):
        return in_slices(lambda x: loss(weights, x), x, count=8).mean()

    weights = normal(0, 16, 4), normal(1, 4, 16, 128) / 4, normal(2, 4, 128, 16) / 11
    return loss, by_hand, weights, rows(3, 2048, 16)


def contrastive_both_ways():
    def embed(towers, *inputs):
        return [z / jnp.linalg.norm(z, axis=-1, keepdims=True) for z in map(mlp, towers, inputs)]

    def loss(towers, images, texts):
        a, b = embed(towers, images, texts)
        logits, labels = 10 * a @ b.T, jnp.arange(len(a))
        return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)).mean()

    def by_hand(towers, images, texts):
        def one_way(a, b):
            return in_slices(lambda a, y: cross_entropy(10 * a @ b.T, y), a, jnp.arange(len(a)))

        a, b = embed(towers, images, texts)
        return (one_way(a, b) + one_way(b, a)).mean()

    towers = mlp_weights(0, 8, 16), mlp_weights(2, 8, 16)
    return loss, by_hand, towers, rows(4, 1024, 8), rows(5, 1024, 8)


def scanned_towers_on_a_large_batch():
    def tower(weights, x):
        return lax.scan(lambda x, w: (mlp(w, x), None), x, weights)[0].mean(1)

    def loss(weights, x, y):
        logits, labels = tower(weights, x) @ tower(weights, y).T, jnp.arange(len(x))
        return jnp.mean(jax.nn.logsumexp(logits, 0) + cross_entropy(logits, labels))

    def by_hand(weights, x, y):
        a, b = (in_slices(lambda z: tower(weights, z), z).reshape(len(z), -1) for z in (x, y))
        columns = in_slices(lambda b: jax.nn.logsumexp(b @ a.T, 1), b)
        return jnp.mean(
            columns + in_slices(lambda a, y: cross_entropy(a @ b.T, y), a, jnp.arange(len(a)))
        )

    weights = normal(0, 2, 4, 8) / 2, normal(1, 2, 8, 4) / 3
    return loss, by_hand, weights, normal(2, 1024, 32, 4), normal(3, 1024, 32, 4)


def nearest_both_ways():
    def distances(a, b):
        return jnp.square(a[:, None] - b[None]).sum(-1)

    def loss(weights, x, y):
        both = distances(mlp(weights, x), y)
        return both.min(0).mean() + both.min(1).mean()

    def by_hand(weights, x, y):
        def one_way(a, b):
            return in_slices(lambda a: distances(a, b).min(1), a).mean()

        return one_way(moved := mlp(weights, x), y) + one_way(y, moved)

    # Each target is there twice, so every nearest one is a tie.
    return loss, by_hand, mlp_weights(0, 3, 8), rows(2, 768, 3), jnp.tile(rows(3, 256, 3), (2, 1))


def one_large_image():
    def loss(kernels, x, target):
        for kernel in kernels:
            layout = "NHWC", "HWIO", "NHWC"
            x = jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout))
        return jnp.mean((x - target) ** 2)

    def by_hand(kernels, x, target):
        def strip(top):
            image = lax.dynamic_slice_in_dim(x, top, 22, 1)
            return loss(kernels, image, lax.dynamic_slice_in_dim(target, top, 16, 1))

        return lax.map(jax.checkpoint(strip), jnp.arange(0, 256, 16)).mean()

    kernels = [normal(i, 3, 3, a, b) / 6 for i, (a, b) in enumerate([(1, 8), (8, 8), (8, 1)])]
    return loss, by_hand, kernels, normal(4, 1, 262, 70, 1), normal(5, 1, 256, 64, 1)


def maximum_over_a_cloud():
    def features(weights, x):
        return jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1])

    def loss(weights, x):
        return jnp.sum(features(weights, x).max(0) ** 2)

    def by_hand(weights, x):
        return jnp.sum(in_slices(lambda x: features(weights, x).max(0), x).max(0) ** 2)

    # Each point is there twice, in two blocks.
    return loss, by_hand, (normal(0, 3, 32), normal(1, 32, 32)), jnp.tile(rows(2, 4096, 3), (2, 1))


def softmax_over_edges():
    def messages(weights, nodes, senders, receivers):
        return jax.nn.gelu(jnp.concatenate([nodes[senders], nodes[receivers]], -1) @ weights[0])

    def shares(scores, receivers):
        odds = jnp.exp(scores - jax.ops.segment_max(scores, receivers, 128)[receivers])
        return odds / jax.ops.segment_sum(odds, receivers, 128)[receivers]

    def loss(weights, nodes, senders, receivers):
        sent = messages(weights, nodes, senders, receivers)
        weighted = shares(sent @ weights[1], receivers)[:, None] * sent
        return jnp.mean(jax.ops.segment_sum(weighted, receivers, 128) ** 2)

    def by_hand(weights, nodes, senders, receivers):
        def received(share, senders, receivers):
            sent = share[:, None] * messages(weights, nodes, senders, receivers)
            return jax.ops.segment_sum(sent, receivers, 128)

        edges = senders, receivers
        scores = in_slices(lambda *ends: messages(weights, nodes, *ends) @ weights[1], *edges)
        return jnp.mean(in_slices(received, shares(scores.ravel(), receivers), *edges).sum(0) ** 2)

    edges = jnp.asarray(np.random.default_rng(0).integers(128, size=(2, 8192)))
    return loss, by_hand, (normal(0, 32, 64), normal(1, 64) / 8), rows(2, 128, 16), *edges


CASES = [next_token, cholesky_for_each_example, experts, contrastive_both_ways]
CASES += [
    scanned_towers_on_a_large_batch,
    nearest_both_ways,
    one_large_image,
    maximum_over_a_cloud,
    softmax_over_edges,
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_budget_reaches_what_slicing_by_hand_does(case):
    loss, by_hand, *args = case()
    reference = compiled_step(by_hand, *args)
    plan = jaxckpt.plan(loss, *args, budget=memory(reference) * 5 // 4)
    assert 3 * memory(reference) <= plan.baseline_memory
    planned = compiled_step(plan.apply(loss), *args)
    assert memory(planned) <= plan.budget
    assert_close(planned(*args), reference(*args), 2e-4)
