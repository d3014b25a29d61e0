"""Attention as people write it. Each takes (batch, length, heads, size) arrays, and who is real."""

import equinox as eqx
import jax
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import lax
from jax import numpy as jnp

from jaxckpt import layers


def repeated(q, *others):
    return [jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in others]


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, *repeated(q, k)).astype(jnp.float32) * 0.25


def mixed(scores, q, v, softmax=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(scores).astype(v.dtype), *repeated(q, v))


def masking(function):
    """Attention with a function of the scores, the distances and the real keys in its middle."""

    def attend(q, k, v, real):
        distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None]
        return mixed(function(scores_of(q, k), distance, real[:, None, None]), q, v)

    return attend


def tri(scores):
    return jnp.tri(scores.shape[-1], dtype=bool)


def matmuls(q, k, v, real):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, *repeated(q, k, v)))
    scores = q @ k.swapaxes(-1, -2) / jnp.sqrt(q.shape[-1]).astype(q.dtype)
    table = jnp.tril(jnp.ones((1, 1, 256, 256)))[:, :, : q.shape[2], : q.shape[2]]
    scores = jnp.where(table == 0, -jnp.inf, scores)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)


def grouped(q, k, v, real):
    """As in Gemma, with the keys' axis last and the heads joined for the softmax."""
    (b, t, n, h), shared = q.shape, k.shape[2]
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(b, t, shared, -1, h) * h**-0.5, k)
    scores = jnp.where(tri(scores)[None, :, None], scores.reshape(b, t, n, t), -2.38e38)
    weights = jax.nn.softmax(scores).reshape(b, t, shared, -1, t)
    return jnp.einsum("btkgs,bskh->btkgh", weights, v).reshape(q.shape)


def tiled_heads(q, k, v, real):
    k, v = (jnp.concatenate([x] * (q.shape[2] // x.shape[2]), 2) for x in (k, v))
    return mixed(scores_of(q, k), q, v)


def keys_first(q, k, v, real):
    k, v = repeated(q, k, v)
    scores = jnp.einsum("bkhd,bqhd->bhkq", k, q) / 4
    weights = jax.nn.softmax(jnp.where(tri(scores).T, scores, -1e9), axis=2)
    return jnp.einsum("bkhd,bhkq->bqhd", v, weights)


def widened(q, k, v, real):
    q, k, v = (x.astype(jnp.float32) for x in (q, *repeated(q, k, v)))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / 4, k)
    return mixed(jnp.where(tri(scores), scores, -1e30), q, v)


def narrow_values(q, k, v, real):
    return jnp.tile(mixed(scores_of(q, k), q, v[..., :4]), (1, 1, 1, q.shape[3] // 4))


def flax_causal(q, k, v, real):
    return nn.dot_product_attention(q, *repeated(q, k, v), mask=nn.make_causal_mask(real))


def flax_padded(q, k, v, real):
    mask = nn.combine_masks(nn.make_attention_mask(real, real), nn.make_causal_mask(real))
    return nnx.dot_product_attention(q, *repeated(q, k, v), mask=mask)


def flax_bias(q, k, v, real):
    """As the Flax models of transformers did."""
    mask = nn.combine_masks(real[:, None, None], nn.make_causal_mask(real))
    bias = lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, jnp.finfo("f").min))
    k, v = repeated(q, k, v)
    weights = nn.dot_product_attention_weights(q, k, bias=bias, dtype=jnp.float32)
    return jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v)


def equinox(q, k, v, real):
    def head(q, k, v):
        return eqx.nn._attention.dot_product_attention(q, k, v, jnp.tri(len(q), dtype=bool))

    return jax.vmap(jax.vmap(head, 1, 1))(q, *repeated(q, k, v))


def stock(**options):
    return lambda q, k, v, real: jax.nn.dot_product_attention(q, k, v, **options)


def stock_lengths(q, k, v, real):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=real.sum(1, dtype="int32"))


def numpy_mask(s, d, real):
    return jnp.where(np.tri(s.shape[-1], dtype=bool), s, -1e30)


def relative_bias(q, k, v, real):
    """As in T5: a trained number for each head and distance, which the examples share."""
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None]
    bias = q[0, :, :, 0][abs(distance)].transpose(2, 0, 1)[None]
    return mixed(jnp.where(real[:, None, None], (scores_of(q, k) + bias) / 2, -1e30), q, v)


def pair_bias(q, k, v, real):
    """As in AlphaFold: a mask that is a float, and a bias for each pair from a matmul."""
    hidden = 1e30 * (jnp.tanh(100.0 * real) - 1)[:, None, None]
    pairs = jnp.einsum("qkc,ch->hqk", q[0, :, None, 0] * k[0, None, :, 0], q[0, 0].T)
    return mixed(scores_of(q, k) + hidden + pairs[None] / 2, q, v)


def stock_bias(q, k, v, real):
    bias = jnp.sin(q[:, None, :, 0, :1] * k[:, None, None, :, 0, 0])
    return jax.nn.dot_product_attention(q, k, v, bias=bias, is_causal=True)


def softmax_with_its_rule(q, k, v, real):
    softmax = jax.custom_jvp(lambda s: jax.nn.softmax(s))

    @softmax.defjvp
    def _(primals, tangents):
        weights = softmax(*primals)
        return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))

    scores = scores_of(q, k)
    return mixed(jnp.where(tri(scores), scores, -1e30), q, v, softmax)


def keys_read_twice(q, k, v, real):
    """The gradient of the repeated keys gets another term before it is summed over each group."""
    k, v = repeated(q, k, v)
    return mixed(scores_of(q, k), q, v) + k


GROUPED = "grouped heads, "
# Each with what the plan says of it.
PROVED = {
    "where": (masking(lambda s, d, real: jnp.where(tri(s), s, -1e30)), GROUPED + "causal"),
    "unmasked": (masking(lambda s, d, real: s), "grouped heads"),
    "added": (
        masking(lambda s, d, real: s + jnp.triu(jnp.full(s.shape[-2:], -jnp.inf), 1)),
        GROUPED + "causal",
    ),
    "subtracted": (masking(lambda s, d, real: s - 1e9 * (1 - (d >= 0))), GROUPED + "causal"),
    "scaled last": (masking(lambda s, d, real: jnp.where(d < 0, -1e9, s) / 3), GROUPED + "causal"),
    "window": (
        masking(lambda s, d, real: jnp.where((d < 0) | (d >= 5), -1e30, s)),
        GROUPED + "causal, a window of 5",
    ),
    "two-sided window": (
        masking(lambda s, d, real: jnp.where(abs(d) <= 3, s, -1e30)),
        GROUPED + "a window of 7",
    ),
    "strictly causal": (
        masking(lambda s, d, real: jnp.where(d > 0, s, -1e30)),
        GROUPED + "a band",
    ),
    "one ahead": (masking(lambda s, d, real: jnp.where(d >= -1, s, -1e30)), GROUPED + "a band"),
    "every other": (
        masking(lambda s, d, real: jnp.where((d == 0) | (d == 2), s, -1e30)),
        GROUPED + "causal, a window of 3, a mask",
    ),
    "padding": (masking(lambda s, d, real: jnp.where(real, s, -1e30)), GROUPED + "a mask"),
    "two wheres": (
        masking(lambda s, d, real: jnp.where(real, jnp.where(d >= 0, s, -1e9), -1e9)),
        GROUPED + "causal, a mask",
    ),
    "padded window": (
        masking(lambda s, d, real: jnp.where(real & (d >= 0) & (d < 4), s, -1e30)),
        GROUPED + "causal, a window of 4, a mask",
    ),
    "mild padding": (masking(lambda s, d, real: s + (1.0 - real) * -1e4), GROUPED + "a mask"),
    "numpy mask": (masking(numpy_mask), GROUPED + "causal"),
    "matmuls": (matmuls, GROUPED + "causal"),
    "grouped": (grouped, GROUPED + "causal"),
    "tiled heads": (tiled_heads, "no mask"),
    "keys first": (keys_first, GROUPED + "causal"),
    "widened": (widened, GROUPED + "causal"),
    "narrow values": (narrow_values, "grouped heads"),
    "flax causal": (flax_causal, GROUPED + "causal"),
    "flax padded": (flax_padded, GROUPED + "causal, a mask"),
    "flax bias": (flax_bias, GROUPED + "causal, a mask"),
    "equinox": (equinox, GROUPED + "causal"),
    "stock": (stock(is_causal=True), GROUPED + "causal"),
    "stock window": (
        stock(is_causal=True, local_window_size=(6, 0)),
        GROUPED + "causal, a window of 7",
    ),
    "tiles": (
        lambda q, k, v, real: layers.attention(q, k, v, is_causal=True, local_window_size=3),
        GROUPED + "causal, a window of 4",
    ),
    "masked tiles": (
        lambda q, k, v, real: layers.attention(q, k, v, mask=real[:, None, None], is_causal=True),
        GROUPED + "causal, a mask",
    ),
    "stock lengths": (stock_lengths, GROUPED + "a mask"),
    "alibi": (masking(lambda s, d, real: s - 0.5 * abs(d)), GROUPED + "a bias"),
    "two added masks": (
        masking(lambda s, d, real: s + jnp.where(d >= 0, 0, -1e30) + jnp.where(real, 0, -1e30)),
        GROUPED + "causal, a bias",
    ),
    "relative bias": (relative_bias, GROUPED + "a mask, a bias"),
    "pair bias": (pair_bias, GROUPED + "a bias"),
    "stock bias": (stock_bias, GROUPED + "causal, a bias"),
    "softmax with its rule": (softmax_with_its_rule, GROUPED + "causal"),
    "keys read twice": (keys_read_twice, "no mask"),
    "stopped scores": (masking(lambda s, d, real: lax.stop_gradient(s)), "grouped heads"),
}


def dropout(q, k, v, real):
    def softmax(scores):
        kept = jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)
        return jnp.where(kept, jax.nn.softmax(scores) / 0.9, 0)

    return mixed(scores_of(q, k), q, v, softmax)


def scores_kept(q, k, v, real):
    scores = scores_of(q, k)
    return mixed(scores, q, v) + jax.nn.logsumexp(scores, -1).mean().astype(q.dtype)


clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def straight_through(function, x):
    with_rule = jax.custom_jvp(function)
    with_rule.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return with_rule(x)


def stopped_sum(q, k, v, real):
    def softmax(scores):
        return jnp.exp(scores) / lax.stop_gradient(jnp.exp(scores).sum(-1, keepdims=True))

    return mixed(scores_of(q, k), q, v, softmax)


# Each with a part of the reason, or None if it is not even attention.
UNPROVEN = {
    "dropout": (dropout, "dropout"),
    "soft cap": (masking(lambda s, d, real: 30 * jnp.tanh(s / 30)), "soft cap"),
    "scores kept": (scores_kept, "used elsewhere"),
    "weak mask": (masking(lambda s, d, real: jnp.where(d >= 0, s, -5.0)), "some weight"),
    "two fills": (
        masking(lambda s, d, real: jnp.where(real, jnp.where(d >= 0, s, -1e9), -1e30)),
        "may see no key",
    ),
    "clipped scores": (masking(lambda s, d, real: clipped(s)), "derivative rule"),
    "clipped weights": (
        lambda q, k, v, real: mixed(scores_of(q, k), q, v, lambda s: clipped(jax.nn.softmax(s))),
        "derivative rule",
    ),
    "stopped sum": (stopped_sum, "derivative rule"),
    "unmasked gradient": (
        masking(lambda s, d, real: straight_through(lambda s: jnp.where(real, s, -1e30), s)),
        "derivative rule",
    ),
    "scale by data": (masking(lambda s, d, real: s * real.mean()), "mul"),
    "negative scale": (masking(lambda s, d, real: jnp.where(d >= 0, s, 1e9) * -1), "mul"),
    "over queries": (
        lambda q, k, v, real: mixed(scores_of(q, k), q, v, lambda s: jax.nn.softmax(s, -2)),
        "over the queries",
    ),
    "one more": (
        lambda q, k, v, real: mixed(
            scores_of(q, k), q, v, lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))
        ),
        None,
    ),
}


def problem(attend, *, batch=3, length=12, heads=4, shared=2, size=8, dtype=jnp.float32):
    """A loss and its arguments. One example is padded on the left, and one is all padding."""
    rng = np.random.default_rng(0)
    shapes = [(batch, length, n, size) for n in (heads, shared, shared, heads)]
    *operands, weights = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    real = np.arange(length) >= np.resize([0, length // 3, length], batch)[:, None]

    def loss(operands, weights, real):
        return (attend(*operands, real).astype(dtype) * weights).astype(jnp.float32).sum()

    return loss, jax.device_put((operands, weights, real))
