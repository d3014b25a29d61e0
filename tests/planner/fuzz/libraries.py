"""Equinox's loops and assertions, which are primitives of its own. See `drawing.py`."""

import equinox as eqx
from equinox import internal
from jax import numpy as jnp


def equinox_loop(draw, h):
    def step(state):
        count, x, rows = state
        return count + 1, jnp.sin(x) + h / 2, rows.at[count].set(x.mean(-1))

    start = 0, h, jnp.zeros((3, *h.shape[:2]))
    options = {"max_steps": 3, "kind": draw.choice(["checkpointed", "bounded"]), "base": 2}
    _, x, rows = internal.while_loop(
        lambda state: state[0] < 2, step, start, buffers=lambda state: state[2], **options
    )
    return x + rows.sum(0)[..., None]


def equinox_assertion(draw, h):
    h, positive = eqx.error_if((h, h > 0), jnp.abs(h).max() > 2, "This never happens.")
    return h * positive


OPERATIONS = [equinox_loop, equinox_assertion]
