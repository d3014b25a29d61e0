"""Parts of models on padded batches.

A layer is a function of (x, w, batch), and a head gives a scalar. `x` is f32[examples, length,
WIDTH], and `w` has the fuzzer's weights. The batch has "real" and "scored" booleans for each token,
"labels", a "weight" for each example, and "senders" and "receivers" that number the tokens.
"""

import functools
import random

import jax
import optax
from jax import lax
from jax import numpy as jnp


def mlp(x, w, batch):
    return x + jax.nn.gelu(x @ w["up"]) @ w["up"].T


def unit_rows(x, w, batch):
    """A row of zeros becomes NaN."""
    y = x @ w["a"]
    return x + y / jnp.linalg.norm(y, axis=-1, keepdims=True)


def flat_rows(x, w, batch):
    return x + jax.nn.relu(x.reshape(-1, x.shape[-1]) @ w["a"]).reshape(x.shape)


def mapped_rows(x, w, batch):
    return jax.vmap(jax.vmap(lambda row: row + jnp.tanh(w["a"] @ row)))(x)


def modulated(x, w, batch):
    return x + (x @ w["a"]) * jnp.tanh(x[:, :1] @ w["a"]) * batch["weight"][:, None, None]


def shifted(x, w, batch):
    y = x @ w["a"]
    return x + jnp.pad(y / jnp.abs(y).max(-1, keepdims=True), ((0, 0), (1, 0), (0, 0)))[:, :-1]


def running_sum(x, w, batch):
    return x + jnp.cumsum(jnp.tanh(x @ w["a"]), 1) / 8


def routed(x, w, batch):
    gates, chosen = lax.top_k(x @ w["a"], 2)
    picked = jnp.take_along_axis(x @ w["a"].T, chosen, -1)
    return x * jnp.sum(jax.nn.softmax(gates) * jnp.tanh(picked), -1, keepdims=True)


def _attention(masked):
    def layer(x, w, batch):
        # Skipped rows are NaN here, so a key that gets no weight must be kept out of the product.
        y = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        q, k, v = (jnp.reshape(y @ each, (*x.shape[:2], 2, -1)) for each in w["stack"])
        v = v / jnp.linalg.norm(v, axis=-1, keepdims=True)
        causal, real = jnp.tri(x.shape[1], dtype=bool), batch["real"][:, None, None]
        weights = jax.nn.softmax(masked(jnp.einsum("bqhd,bkhd->bhqk", q, k), causal, real))
        return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)

    layer.__name__ = masked.__name__
    return layer


@_attention
def causal(scores, causal, real):
    return jnp.where(causal, scores, -jnp.inf)


@_attention
def causal_and_real(scores, causal, real):
    return jnp.where(causal & real, scores, jnp.finfo(scores.dtype).min)


@_attention
def two_choices(scores, causal, real):
    return jnp.where(~real, -1e9, jnp.where(causal, scores, -1e9)) / 2


@_attention
def added_bias(scores, causal, real):
    return scores + (1 - real.astype(scores.dtype)) * -1e30


@_attention
def shallow_fill(scores, causal, real):
    """Hidden keys keep some weight."""
    return jnp.where(causal & real, scores, -3.0)


@_attention
def fill_that_is_not_followed(scores, causal, real):
    """A query whose past is all padding attends to the future."""
    return jnp.where(causal, jnp.minimum(scores, jnp.where(real, 99, -1e30)), -1e9)


@_attention
def fill_in_a_computed_bias(scores, causal, real):
    bias = jnp.sin(real.cumsum(-1)) + jnp.where(real, 0, -1e30)
    return scores + 2 * bias + jnp.where(causal, 0, -1e9)


def library_attention(x, w, batch):
    q, k, v = (jnp.reshape(x @ each, (*x.shape[:2], 2, -1)) for each in w["stack"])
    mask = batch["real"][:, None, None]
    return x + jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True).reshape(x.shape)


def messages(x, w, batch):
    nodes = x.reshape(-1, x.shape[-1]) @ w["a"]
    apart = nodes[batch["senders"]] - 2 * nodes[batch["receivers"]]
    sent = jnp.tanh(apart @ w["a"]) / jnp.linalg.norm(apart, axis=-1, keepdims=True)
    return x + jax.ops.segment_sum(sent, batch["receivers"], len(nodes)).reshape(x.shape) / 4


def _with_rule(backward):
    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, y), lambda y, cotangent: (backward(y, cotangent),))

    def layer(x, w, batch):
        return x + identity(jnp.tanh(x @ w["a"]))

    layer.__name__ = backward.__name__
    return layer


@_with_rule
def clipping_rule(y, cotangent):
    return jnp.clip(cotangent, -1e-3, 1e-3)


@_with_rule
def rule_with_its_own_loss(y, cotangent):
    return cotangent + 1e-3 * y


@_with_rule
def rule_that_normalizes(y, cotangent):
    return cotangent / (1 + jnp.abs(cotangent * y).sum())


def batch_statistics(x, w, batch):
    y = x @ w["a"]
    return x + (y - y.mean((0, 1))) / (1 + y.std((0, 1)))


def masked_statistics(x, w, batch):
    y, real = x @ w["a"], batch["real"][..., None]
    return x + jnp.tanh(y - (y * real).sum((0, 1)) / (1 + real.sum()))


def held_over_padding(x, w, batch):
    def step(h, row):
        h = jnp.where(row[1][:, None], jnp.tanh(h @ w["a"] + row[0]), h)
        return h, h

    rows = (x @ w["stack"][0]).swapaxes(0, 1), batch["real"].T
    return lax.scan(step, jnp.zeros_like(x[:, 0]), rows)[1].swapaxes(0, 1)


def pushed_along_by_each_layer(x, w, batch):
    """The live rows differ from layer to layer, and each layer has a result of its own."""

    def step(state, a):
        y, z = state
        return (jnp.roll(jnp.tanh(z @ a), 1, 1), y * batch["real"][..., None]), y @ a

    (y, z), each = lax.scan(step, (x, jnp.zeros_like(x)), w["stack"])
    return y + z + each.mean(0)


def mixed_over_time(x, w, batch):
    """As in an MLP-Mixer, a matmul sums over the very axis that is padded."""
    y = (x @ w["a"]) * batch["real"][..., None]
    weights = jnp.sin(jnp.arange(x.shape[1])[:, None] * w["a"][0])
    return (
        x + jnp.einsum("bsd,ts->btd", jnp.tanh(jnp.einsum("btd,ts->bsd", y, weights)), weights) / 9
    )


def two_experts(x, w, batch):
    odd = (batch["tokens"] % 2 == 1)[..., None]
    return jnp.where(odd, jnp.tanh(x @ w["a"]), 0) + ~odd * jnp.cos(x @ w["stack"][0])


def bounded_after_a_mask(x, w, batch):
    """Only some of these keep a zero."""
    y = (x @ w["a"]) * batch["real"][..., None]
    terms = jnp.maximum(y, 0.1), jnp.minimum(y, 0.2), lax.clamp(0.1, y, 1.0), y**0, y**2, y / 2
    return sum(term @ w["stack"][i % 3] for i, term in enumerate(terms)) / 4


def scanned(layer, *, remat=False):
    @functools.wraps(layer)
    def layers(x, w, batch):
        def step(x, a):
            return layer(x, w | {"a": a}, batch), None

        return lax.scan(jax.checkpoint(step) if remat else step, x, w["stack"])[0]

    layers.__name__ = f"scanned {layer.__name__}{' under a checkpoint' * remat}"
    return layers


def _losses(x, w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w["embed"].T, labels)


def product(x, w, batch):
    mask = batch["scored"].astype(x.dtype)
    return (_losses(x, w, batch["labels"]) * mask).sum() / jnp.maximum(mask.sum(), 1)


def choice(x, w, batch):
    return jnp.where(~batch["scored"], 0, _losses(x, w, batch["labels"])).mean()


def sum_where(x, w, batch):
    return jnp.sum((x @ w["a"]) ** 2, where=batch["scored"][..., None]) / 100


def ignored_label(x, w, batch):
    labels = jnp.where(batch["scored"], batch["labels"], -100)
    chosen = jax.nn.one_hot(labels, len(w["embed"])) * jax.nn.log_softmax(x @ w["embed"].T)
    return -(chosen.sum(-1) * (labels != -100)).mean()


def lengths(x, w, batch):
    within = jnp.arange(x.shape[1]) < batch["real"].sum(1, keepdims=True)
    return (_losses(x, w, batch["labels"]) * within).mean()


def next_token(x, w, batch):
    logits = (x @ w["embed"].T)[:, :-1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"][:, 1:])
    return jnp.vdot(losses, batch["scored"][:, 1:].astype(x.dtype)) / 100


def example_weights(x, w, batch):
    return jnp.mean(_losses(x, w, batch["labels"]).mean(1) * batch["weight"])


def last_token(x, w, batch):
    last = jnp.maximum(batch["real"].sum(1) - 1, 0)
    return jnp.mean(jnp.tanh(jnp.tanh(x @ w["a"])[jnp.arange(len(x)), last] @ w["a"]) ** 2)


def pooled(x, w, batch):
    real = batch["real"][..., None].astype(x.dtype)
    return jnp.mean(
        jnp.tanh((jnp.tanh(x @ w["a"]) * real).sum(1) / (1 + real.sum(1)) @ w["a"]) ** 2
    )


def clipped_policy(x, w, batch):
    ratio, gain = jnp.exp(3.5 - _losses(x, w, batch["labels"])), batch["weight"][:, None] - 1
    best = jnp.minimum(ratio * gain, jnp.clip(ratio, 0.8, 1.2) * gain)
    return -(best * batch["scored"]).mean()


# Each gives a weight for each token.
_MASKS = [
    lambda b: b["scored"],
    lambda b: b["scored"],
    lambda b: ~b["real"],
    lambda b: b["real"] & (b["labels"] % 3 > 0),
    lambda b: b["scored"] | (b["labels"] == 1),
    lambda b: b["scored"] ^ b["real"],
    lambda b: 1 - b["real"].astype("f4"),
    lambda b: b["scored"] * (b["labels"] % 3 - 1),
    lambda b: b["scored"] * b["weight"][:, None],
    lambda b: b["scored"] / (1 + b["scored"].sum(1, keepdims=True)),
    lambda b: (b["real"] * 0.6 * b["weight"][:, None]).astype("i4"),
    lambda b: jnp.broadcast_to(b["weight"][:, None] > 1, b["real"].shape),
    lambda b: jnp.broadcast_to(b["real"][:1], b["real"].shape),
    lambda b: b["scored"] | (jnp.arange(b["real"].shape[1]) == 0),
    lambda b: ~b["real"] & (jnp.arange(b["real"].shape[1]) < 3),
    lambda b: jnp.roll(b["scored"], 1, 1),
    lambda b: jnp.cumsum(b["real"], 1) % 4 == 1,
    lambda b: jax.nn.one_hot(b["real"].sum(1) - 1, b["real"].shape[1]),
]
# Each gives a scalar from a term and a weight for each token. Some of them keep masked rows alive.
_TOTALS = [
    lambda x, m: (x * m).mean(),
    lambda x, m: (m * x).sum() / (1 + jnp.abs(m * 1.0).sum()),
    lambda x, m: jnp.where(m, x, 0).mean(),
    lambda x, m: jnp.where(m == 0, 2, x).mean(),
    lambda x, m: jnp.where(m > 0, x, lax.stop_gradient(x)).mean(),
    lambda x, m: jnp.where(m, x, x / 4).mean(),
    lambda x, m: jnp.einsum("bt,bt->", x, m * 1.0) / x.size,
    lambda x, m: jnp.cos(x * m + 1).mean(),
    lambda x, m: jnp.square((x * m).mean(1)).mean(),
    lambda x, m: jnp.square((x * m).mean(0) - 1).mean(),
    lambda x, m: jnp.max(x, where=m != 0, initial=-1),
    lambda x, m: (x * m.mean()).mean(),
    lambda x, m: jnp.cos((x * m) @ jnp.cos(x.T @ x / 99)).mean(),
    lambda x, m: jnp.cos((x * m).T @ jnp.cos(x)).mean(),
    lambda x, m: (jnp.cumsum(x, 1) * m).mean() / 9,
    lambda x, m: (x[:, 1:] * m[:, :-1]).mean(),
    lambda x, m: (x.T.reshape(m.shape) * m).mean(),
    lambda x, m: jax.nn.logsumexp(jnp.where(m, x, -1e9), 1).clip(-9).mean(),
    lambda x, m: (jax.nn.softmax(x + (m == 0) * -1e30, 0) * x).mean(),
    lambda x, m: jax.ops.segment_sum(x.ravel(), jnp.where(m, 0, 2).ravel(), 2).sum() / x.size,
    lambda x, m: lax.map(lambda pair: jnp.mean(pair[0] * pair[1]), (x, m)).mean(),
]


def drawn_head(seed):
    """One or two masked terms. They come from a wide value, which a schedule is likely to slice."""

    def head(x, w, batch):
        draw, total = random.Random(f"head {seed}"), 0
        for _ in range(draw.choice([1, 1, 1, 2])):
            if draw.random() < 0.4:
                terms = _losses(x, w, batch["labels"])
            else:
                terms = jnp.square(jnp.tanh(x @ w["up"]) @ w["up"].T).mean(-1)
            total += draw.choice(_TOTALS)(terms, draw.choice(_MASKS)(batch))
        return total

    return head


# With these, every matmul of a model can skip.
TRANSPARENT = [
    *(mlp, unit_rows, flat_rows, mapped_rows, shifted, running_sum, routed, clipping_rule),
    *(causal, causal_and_real, two_choices, added_bias, library_attention, messages),
    *(rule_that_normalizes, masked_statistics),
]
LAYERS = [*TRANSPARENT, modulated, shallow_fill, rule_with_its_own_loss, batch_statistics]
LAYERS += [held_over_padding, pushed_along_by_each_layer, two_experts, bounded_after_a_mask]
LAYERS += [mixed_over_time, fill_that_is_not_followed, fill_in_a_computed_bias]
HEADS = [
    *(product, choice, sum_where, ignored_label, lengths, next_token, example_weights, last_token),
    *(pooled, clipped_policy),
]
