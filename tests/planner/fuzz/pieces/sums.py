"""Gathers, scatters and integer sums: what looks linear in a slice's part of a sum, and is not."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import VOCABULARY, WIDTH


def permuted(x, other, w, key):
    return jnp.tanh(x @ w["a"])[:, jax.random.permutation(key, x.shape[1])] + other


def routed(x, other, w, key):
    weights = w["stack"][(x @ w["a"])[..., :3].argmax(-1)]
    return jnp.tanh(jnp.einsum("btd,btde->bte", x, weights))


def top_two(x, other, w, key):
    values, where = lax.top_k(x @ w["up"], 2)
    return jnp.einsum("btk,btkd->btd", values, w["up"].T[where])


def scattered(x, other, w, key):
    where = jax.random.randint(key, x.shape[1:2], 0, x.shape[1])
    return other.at[:, where].add(jnp.tanh(x @ w["a"]))


def overwritten(x, other, w, key):
    return jnp.tanh(x @ w["a"]).at[..., : WIDTH // 2].set(other[..., WIDTH // 2 :])


def filled_gather(x, w, tokens):
    totals = jnp.square(jnp.tanh(x @ w["up"])).mean((0, 1))
    return jnp.take(totals, jnp.array([0, 5, 999]), mode="fill", fill_value=1.0).sum()


def wrapping_count(x, w, tokens):
    h = jnp.tanh(x @ w["up"])
    counts = jnp.sum((h > 0).astype(jnp.uint8) * 37, (0, 1), jnp.uint8)
    return jnp.mean(h**2) + counts.astype(h.dtype).mean() / 100


def padded_sum(x, w, tokens):
    return jnp.pad(jnp.square(x @ w["up"]).mean((0, 1)), 2, constant_values=1.0).mean()


def histogram(x, w, tokens):
    totals = jnp.ones((VOCABULARY, WIDTH)).at[tokens].add(jnp.tanh(x @ w["a"]) ** 2)
    return totals.mean()


def picked(x, w, tokens):
    """Labels outside the row, with each way to treat them, and rows that are picked by `arange`."""
    logits, labels = jnp.tanh(x @ w["up"]), tokens[..., None] - 2
    ends = (jnp.take_along_axis(logits, labels, -1, mode=m, fill_value=0) for m in ("clip", "fill"))
    flat = logits.reshape(-1, 4 * WIDTH)
    down = jnp.take_along_axis(logits, jnp.ones_like(logits[:, :1], int), 1)
    return sum(ends).mean() + flat[jnp.arange(len(flat)), tokens.ravel() % 32].mean() + down.mean()


LAYERS = [permuted, routed, top_two, scattered, overwritten]
HEADS = [filled_gather, wrapping_count, padded_sum, histogram, picked]
