"""Shifts, pairs, edges and experts: work that needs tiles, or more than one pass."""

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import WIDTH


def _picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def token_shift(x, other, w, key):
    h = jnp.tanh(x @ w["up"])
    return other + (h * jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1]) @ w["up"].T


def rolled(x, other, w, key):
    h = x @ w["up"]
    return jnp.tanh(jnp.roll(h, 1, 1) - jnp.roll(h, -1, 1)) @ w["up"].T + other


def prefixed(x, other, w, key):
    prefix = jnp.broadcast_to(w["a"][:2], (len(x), 2, WIDTH))
    return jnp.tanh(jnp.concatenate([prefix, x], 1) @ w["up"])[:, 1:-1] @ w["up"].T


def down_and_up(x, other, w, key):
    layout = "NWC", "WIO", "NWC"
    h = lax.conv_general_dilated(x, w["stack"], (2,), "SAME", dimension_numbers=layout)
    h = lax.conv_transpose(jnp.tanh(h), w["stack"], (2,), "SAME", dimension_numbers=layout)
    return other + h[:, : x.shape[1]]


def experts(x, other, w, key):
    rows = x.reshape(-1, WIDTH)
    expert = (rows @ w["a"][:, :3]).argmax(-1)
    order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=3)
    y = lax.ragged_dot(rows[order], w["stack"] @ w["up"], sizes)
    return other + (jnp.tanh(y) @ w["up"].T)[jnp.argsort(order)].reshape(x.shape)


def edge_softmax(x, other, w, key):
    nodes = x.reshape(-1, WIDTH)
    count = len(nodes)
    senders, receivers = np.random.default_rng(0).integers(count, size=(2, 6 * count))
    messages = jnp.tanh((nodes[senders] - nodes[receivers] / 2) @ w["up"])
    scores = messages @ w["up"][0]
    odds = jnp.exp(scores - jax.ops.segment_max(scores, receivers, count)[receivers])
    odds /= jax.ops.segment_sum(odds, receivers, count)[receivers]
    pooled = jax.ops.segment_sum(odds[:, None] * messages, receivers, count)
    return other + (pooled @ w["up"].T).reshape(x.shape)


def whitened(x, other, w, key):
    factor = jnp.linalg.cholesky(x @ x.mT / 16 + jnp.eye(x.shape[1]))
    return jax.scipy.linalg.solve_triangular(factor, other @ w["a"], lower=True)


def filtered(x, other, w, key):
    spectrum = jnp.fft.rfft(x @ w["up"], axis=1)
    return jnp.sort(jnp.fft.irfft(spectrum * 0.5j, x.shape[1], axis=1)) @ w["up"].T + other


def next_token(x, w, tokens):
    return _picked((x @ w["embed"].T)[:, :-1], tokens[:, 1:])


def next_token_flattened(x, w, tokens):
    logits = (x @ w["embed"].T)[:, :-1]
    return _picked(logits.reshape(-1, logits.shape[-1]), tokens[:, 1:].ravel())


def _towers(x, w):
    rows = x.reshape(-1, WIDTH)
    return jnp.tanh(rows @ w["a"]), jnp.tanh(rows)


def contrastive_both_ways(x, w, tokens):
    a, b = _towers(x, w)
    logits, labels = a @ b.T, jnp.arange(len(a))
    return _picked(logits, labels) + _picked(logits.T, labels)


def nearest_both_ways(x, w, tokens):
    a, b = _towers(x, w)
    distances = jnp.square(a[:, None] - b[None, 1:]).sum(-1)
    return distances.min(0).mean() + distances.min(1).mean()


def transport(x, w, tokens):
    a, b = _towers(x, w)
    scores, g = jnp.einsum("id,jd->ij", a, a) + a @ b.T, jnp.zeros(len(a))
    for _ in range(2):
        f = -jax.nn.logsumexp(scores + g, 1)
        g = -jax.nn.logsumexp(scores + f[:, None], 0)
    return (jnp.exp(scores + f[:, None] + g) * scores.T).sum() / len(a)


def softmax_over_all_pairs(x, w, tokens):
    a, b = _towers(x, w)
    return jax.nn.logsumexp(3 * a @ b.T)


LAYERS = [token_shift, rolled, prefixed, down_and_up, experts, edge_softmax, whitened, filtered]
HEADS = [next_token, next_token_flattened, contrastive_both_ways, nearest_both_ways, transport]
HEADS += [softmax_over_all_pairs]
