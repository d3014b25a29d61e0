"""Parts of models on padded batches.

A layer is a function of (x, w, batch), and a head gives a scalar. `x` is f32[examples, length,
WIDTH], and `w` has the fuzzer's weights. The batch has "real" and "scored" booleans for each token,
"labels", a "weight" for each example, and "senders" and "receivers" that number the tokens.
"""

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


def scanned(layer, *, remat=False):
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


# With these, every matmul of a model can skip.
TRANSPARENT = [
    *(mlp, unit_rows, flat_rows, mapped_rows, shifted, running_sum, routed, clipping_rule),
    *(causal, causal_and_real, two_choices, added_bias, library_attention, messages),
    *(rule_that_normalizes, masked_statistics),
]
LAYERS = [*TRANSPARENT, modulated, shallow_fill, rule_with_its_own_loss, batch_statistics]
HEADS = [
    *(product, choice, sum_where, ignored_label, lengths, next_token, example_weights, last_token),
    *(pooled, clipped_policy),
]
