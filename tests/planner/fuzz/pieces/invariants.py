"""Scans whose steps all read large values that are made from small ones."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import WIDTH

EDGES = 512


def _ends(key, count):
    return jax.random.randint(key, (2, EDGES), 0, count)


def _rollout(x, w, key, edges, *, wrap=lambda step: step, steps=3):
    """Passes messages between the tokens. `edges` gives the features of each edge, in each step."""
    nodes = x.reshape(-1, WIDTH)
    source, target = _ends(key, len(nodes))

    def advance(nodes, a):
        messages = jnp.tanh((nodes @ w["up"])[source] + edges(target)) @ w["up"].T @ a
        return nodes / 2 + jax.ops.segment_sum(messages, target, len(nodes)) / 16, None

    return lax.scan(wrap(advance), nodes, w["stack"][:steps])[0].reshape(x.shape)


def _embedded(w, key):
    features = jax.random.normal(key, (EDGES, 1))
    return jax.nn.standardize(jnp.tanh(features @ w["up"][:1] + w["up"][1]))


def shared_gather(x, other, w, key):
    return _rollout(x, w, key, lambda target: (other.reshape(-1, WIDTH) @ w["up"])[target])


def shared_network_under_a_checkpoint(x, other, w, key):
    return _rollout(x, w, key, lambda _: _embedded(w, key), wrap=jax.checkpoint)


def edges_embedded_before_the_loop(x, other, w, key):
    edges = _embedded(w, key) + w["up"][_ends(key, WIDTH)[0]]
    return _rollout(x, w, key, lambda _: edges)


def edges_read_outside_the_loop_too(x, other, w, key):
    edges = _embedded(w, key)
    return _rollout(x, w, key, lambda _: edges) + jnp.sin(edges).mean(0)[:WIDTH]


def edges_with_a_clipped_cotangent(x, other, w, key):
    """The rule is not linear, so it must see the sum over all the steps."""
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-5, 1e-5),))
    edges = clip(_embedded(w, key))
    return _rollout(x, w, key, lambda _: edges)


def edges_shared_by_nested_loops(x, other, w, key):
    edges = _embedded(w, key)
    advance = lambda x, _: (_rollout(x, w, key, lambda _: edges, steps=2), None)  # noqa: E731
    return lax.scan(advance, x, length=2)[0]


LAYERS = [
    shared_gather,
    shared_network_under_a_checkpoint,
    edges_embedded_before_the_loop,
    edges_read_outside_the_loop_too,
    edges_with_a_clipped_cotangent,
    edges_shared_by_nested_loops,
]
