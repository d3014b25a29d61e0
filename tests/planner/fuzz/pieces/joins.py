"""Rows that are joined along the batch's axis, for what is or is not indifferent to their order."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import WIDTH


def _routed(x, w):
    """Three layers' logits, each with a row for each token."""
    rows, found = x.reshape(-1, WIDTH), []
    for a in w["stack"]:
        found.append(rows @ w["up"])
        rows = jnp.tanh(rows @ a)
    return found


def _balance(logits, mask):
    shares = jax.nn.softmax(logits)
    return jnp.sum((shares * mask).mean(0) * (jnp.square(shares) * mask).mean(0)) * 1e3


def balancing_loss(x, w, tokens):
    mask = jnp.tile((tokens.ravel() % 3 > 0).astype(x.dtype), 3)[:, None]
    return _balance(jnp.concatenate(_routed(x, w)), mask)


def balancing_loss_of_a_scan(x, w, tokens):
    layer = lambda x, a: (jnp.tanh(x @ a), x @ w["up"])  # noqa: E731
    logits = lax.scan(layer, x, w["stack"])[1]
    mask = jnp.broadcast_to(tokens[None, ..., None] % 3 > 0, logits.shape)
    return _balance(*(each.reshape(-1, 4 * WIDTH) for each in (logits, mask)))


def joined_unequal_pieces(x, w, tokens):
    """Each row has a weight of its own, and a running sum depends on their order."""
    first, second, _ = _routed(x, w)
    twice = jnp.stack([second, -2 * second], 1).reshape(-1, 4 * WIDTH)
    rows = jnp.concatenate([first, twice])
    norms = jnp.square(jnp.tanh(rows) @ w["up"].T).mean(-1) * jnp.linspace(0, 2, len(rows))
    return jnp.sin(jnp.cumsum(norms) / len(rows)).mean()


def joined_and_counted(x, w, tokens):
    rows = jnp.concatenate(_routed(x, w) * 6)  # JAX joins this many in groups.
    labels = jnp.concatenate([(tokens.ravel() + i) % 5 for i in range(18)])
    totals = jax.ops.segment_sum(jnp.tanh(rows), labels, 5)
    return jnp.square(totals / len(rows)).sum()


def joined_with_sorted_segments(x, w, tokens):
    rows = jnp.tanh(jnp.concatenate(_routed(x, w)))
    segments = jnp.arange(len(rows)) * 4 // len(rows)
    totals = jax.ops.segment_sum(rows.mean(-1), segments, 4, indices_are_sorted=True)
    return jnp.sin(totals * jnp.arange(4) / 8).sum()


HEADS = [
    balancing_loss,
    balancing_loss_of_a_scan,
    joined_unequal_pieces,
    joined_and_counted,
    joined_with_sorted_segments,
]
