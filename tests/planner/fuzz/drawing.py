"""The long mode's programs: pieces and drawn operations, in and out of loops and checkpoints.

An operation is a function of (draw, h) to an array of any shape. `draw` is a `random.Random`, from
which it takes all its parameters, and `h` is any float32 array of three axes, between -1 and 1. A
site makes a layer of it, and a context may then go around that layer:

    in_a_scan(on_weights(gather))    gathers from the weights in each step of a scan, so that its
                                     transpose scatters each slice's part of their gradient
"""

import functools
import math
import random

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.fuzz import arithmetic, attention, indexing, libraries, rules
from tests.planner.fuzz.programs import WIDTH, pieces, program

PURE = [*indexing.OPERATIONS, *arithmetic.OPERATIONS, *rules.OPERATIONS, *libraries.OPERATIONS]
OPERATIONS = [*PURE, *rules.EFFECTS]


def fitted(y, shape):
    """Any array in a shape of three axes, by steps that can be sliced along the first two.

    Each of those is an axis of `y` that is about as long, if there is one. The rest are mixed.
    """
    y = y.astype(jnp.float32)
    for place, n in enumerate(shape[:2]):
        near = [d for d in range(place, y.ndim) if abs(y.shape[d] - n) <= n // 3]
        if near:
            y = jnp.moveaxis(y, min(near, key=lambda d: abs(y.shape[d] - n)), place)
            edges = [(0, n - m if d == place else 0, 0) for d, m in enumerate(y.shape)]
            y = y if y.shape[place] == n else lax.pad(y, 0.0, edges)
        else:
            y = jnp.expand_dims(y, place)
    rest = math.prod(y.shape[2:])
    mix = np.random.default_rng(0).standard_normal((rest, shape[2]), np.float32) / rest**0.5
    return jnp.broadcast_to(jnp.tanh(y.reshape(*y.shape[:2], rest) @ mix), shape)


def on_activations(operation, x, other, w):
    return other + fitted(operation(jnp.tanh(x @ w["up"])), x.shape)


def on_weights(operation, x, other, w):
    return other + jnp.tanh(x @ fitted(operation(jnp.tanh(w["stack"])), w["stack"].shape).sum(0))


def on_a_sum_over_the_batch(operation, x, other, w):
    total = jnp.tanh(x @ w["up"]).mean(0).reshape(-1, 4, WIDTH)
    return other + x * fitted(operation(total), (len(total), 1, WIDTH))[:, 0]


def under_vmap(operation, x, other, w):
    h = jnp.tanh(x @ w["up"]).reshape(*x.shape[:2], 4, WIDTH)
    return other + fitted(jax.vmap(operation)(h), x.shape)


SITES = [on_activations] * 4 + [on_weights, on_weights, on_a_sum_over_the_batch, under_vmap]


def in_a_checkpoint(draw, layer, *args):
    policies = jax.checkpoint_policies
    policy = draw.choice([None, None, policies.dots_saveable, policies.everything_saveable])
    return jax.checkpoint(layer, policy=policy, prevent_cse=draw.random() < 0.7)(*args)


def in_our_checkpoint(draw, layer, *args):
    return jaxckpt.checkpoint(layer)(*args)


def in_a_jit(draw, layer, *args):
    return jax.jit(layer)(*args)


def in_a_scan(draw, layer, x, other, w, key):
    """One carry is a weakly typed number. The steps may have weights and results of their own."""
    own, stacks = draw.random() < 0.6, draw.random() < 0.4

    def step(state, a):
        x, share = state
        weights = w | {"a": a, "up": a @ w["up"]} if own else w
        x = jnp.tanh(layer(x, other, weights, key)) * share
        return (x, share * 0.9), x if stacks else None

    options = {"reverse": draw.random() < 0.3, "unroll": draw.choice([1, 1, 1, 2])}
    (x, _), ys = lax.scan(step, (x, 1.0), w["stack"][: draw.choice([1, 2, 3, 3])], **options)
    return x + ys.mean(0) if stacks else x


def in_a_branch(draw, layer, x, other, w, key):
    branches = [lambda x: layer(x, other, w, key), jnp.sin, lambda x: x @ w["a"]]
    index = jnp.where(w["a"][0, 0] < 9, draw.choice([0, 0, 0, -1, 1]), 2)
    return lax.switch(index, branches[: draw.randint(2, 3)], x)


def in_a_while_loop(draw, layer, x, other, w, key):
    """It has no gradient."""
    fixed = lax.stop_gradient((other, w))
    steps = jnp.where(w["a"][0, 0] < 9, draw.randint(0, 2), 3)
    z = lax.fori_loop(0, steps, lambda _, z: jnp.tanh(layer(z, *fixed, key)), lax.stop_gradient(x))
    return jnp.tanh(x @ w["a"]) * z


def on_each_example(draw, layer, x, other, w, key):
    def one(pair):
        return layer(pair[0][None], pair[1][None], w, key)[0]

    return lax.map(one, (x, other))


CONTEXTS = [in_a_checkpoint] * 3 + [in_a_scan] * 4 + [in_a_branch] * 2
CONTEXTS += [in_our_checkpoint, in_a_jit, in_a_while_loop, on_each_example]


def _named(layer, outer, inner):
    layer.__name__ = f"{outer.__name__}({inner.__name__})"
    if hasattr(inner, "epsilon"):
        layer.epsilon = inner.epsilon
    return layer


def layer_of(operation, site, seed):
    """Every trace of it draws the same parameters."""

    def layer(x, other, w, key):
        return site(functools.partial(operation, random.Random(seed)), x, other, w)

    return _named(layer, site, operation)


def inside(context, inner, seed):
    # A new function each time, as JAX keeps the traces of those that it has seen.
    def layer(*args):
        return context(random.Random(seed), lambda *args: inner(*args), *args)

    return _named(layer, context, inner)


def head_of(operation, seed):
    """The operation takes a sum over the batch, and might be thought linear in each part of it."""

    def head(x, w, tokens):
        total = jnp.tanh(x @ w["up"]).mean(0).reshape(-1, 4, WIDTH)
        y = operation(random.Random(seed), total)
        return jnp.mean(y * np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)) * 9

    return _named(head, head_of, operation)


def mean_square(x, w, tokens):
    """The cheapest head to compile."""
    return jnp.mean(x * x)


def in_turn(choices, turn):
    """Each comes once before any comes twice, so a short run meets as many as it can."""
    rounds, place = divmod(turn, len(choices))
    return random.Random(rounds).sample(choices, len(choices))[place]


def random_program(seed, *, effects=True, length=None):
    """The program of a seed. Of five, two try a piece, two an operation and one attention."""
    draw, (turn, place) = random.Random(f"program {seed}"), divmod(seed, 5)
    operations = [*OPERATIONS, *rules.OPERATIONS, *rules.EFFECTS[::2]] if effects else PURE
    heads, depths = [mean_square], [0, 0, 0, 0, 1]
    if place < 2:
        layer = in_turn(pieces("LAYERS"), 2 * turn + place)
        heads = [in_turn(pieces("HEADS"), turn)] if place else heads
    elif place < 4:
        operation = in_turn(operations, 2 * turn + place)
        layer, depths = layer_of(operation, draw.choice(SITES), draw.random()), [0, 0, 0, 1, 1, 2]
        heads = [mean_square, head_of(operation, draw.random())]
    else:
        layer = attention.layer_of(*attention.drawn(seed))
    for _ in range(draw.choice(depths)):
        layer = inside(draw.choice(CONTEXTS), layer, draw.random())
    others = draw.choice(pieces("LAYERS")), layer_of(draw.choice(operations), on_activations, seed)
    layers = draw.choice([[layer]] * 14 + [[others[0], layer], [layer, others[1]]])
    # With a length of `WIDTH`, no axis can be told from another by its size.
    length = length or draw.choice([24, 24, 17, WIDTH])
    head = draw.choice(heads)
    return program(seed, layers=layers, head=head, length=length)
