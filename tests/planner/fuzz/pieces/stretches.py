"""Scans whose steps read and write more than what is around them."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import rounds_to


def _selective(x, w, *, reverse=False):
    def advance(state, terms):
        state = terms[0] * state + terms[1]
        return state, state

    decay = jnp.exp(-jnp.square(x[..., None] * w["a"]))
    drive = x[..., None] * jnp.tanh(x @ w["a"])[:, :, None]
    terms = decay.swapaxes(0, 1), drive.swapaxes(0, 1)
    last, states = lax.scan(advance, jnp.zeros_like(drive[:, 0]), terms, reverse=reverse)
    return last, states.swapaxes(0, 1)


def selective_scan(x, other, w, key):
    return x + jnp.einsum("btdn,btn->btd", _selective(x, w)[1], other) / 8


def scan_read_against_its_end(x, other, w, key):
    last, states = _selective(x - x.mean(1, keepdims=True), w, reverse=True)
    return x + jnp.tanh(states * other[..., None]).sum(-1) / 8 + last.mean(-1)[:, None]


def scan_with_a_sum_over_time(x, other, w, key):
    states = _selective(x, w)[1]
    return x + states.max(-1) / (1 + jnp.square(states).sum((1, 3))[:, None])


def stacked_recurrences(x, other, w, key):
    h = x.swapaxes(0, 1)
    for a in w["stack"][:2]:

        def step(state, gates, a=a):
            return (state := jnp.tanh(state @ a + gates[:, :8] * gates[:, 8:16])), state

        h = lax.scan(step, other[:, 0], h @ w["up"])[1]
    return h.swapaxes(0, 1)


def selective_scans_in_a_scan(x, other, w, key):
    def layer(x, a):
        return selective_scan(x, other, {"a": a}, key), None

    return lax.scan(jax.checkpoint(layer), x, w["stack"])[0]


@rounds_to(jnp.bfloat16)
def selective_scan_in_half(x, other, w, key):
    half = (each.astype(jnp.bfloat16) for each in (x, other))
    return selective_scan(*half, {"a": w["a"].astype(jnp.bfloat16)}, key).astype(x.dtype)


LAYERS = [
    selective_scan,
    scan_read_against_its_end,
    scan_with_a_sum_over_time,
    stacked_recurrences,
    selective_scans_in_a_scan,
    selective_scan_in_half,
]
