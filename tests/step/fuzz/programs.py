"""Random training steps."""

import random
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

import jaxckpt
from tests.planner.fuzz import attention
from tests.step.fuzz import pieces

WIDTH = 6


class Step(NamedTuple):
    """A step with its arguments.

    Attributes:
        swapped: Whether it returns the optimizer's state before the weights.
        log: What its effects have recorded.
        ordered: Whether they keep their order.
    """

    function: Any
    params: Any
    optimizer: Any
    others: Any
    swapped: bool
    log: list
    ordered: bool


def random_loss(rng, seed):
    """A loss, its weights, and its other arguments."""
    draw = np.random.default_rng(seed).standard_normal
    depth, vocab = rng.choice([2, 3, 5, WIDTH]), rng.choice([WIDTH, 37, 200])
    looped, tied = rng.random() < 0.7, rng.random() < 0.5
    # Layers that are written out are compiled one by one.
    depth = depth if looped else min(depth, 3)
    reverse, noisy, peeks, aux = (rng.random() < 0.3 for _ in range(4))
    shapes = {"w": (depth, WIDTH, WIDTH), "b": (depth, WIDTH), "table": (vocab, WIDTH)}
    params = {name: draw(shape, np.float32) / 3 for name, shape in shapes.items()}
    frozen = draw(shapes["w"], np.float32) / 3
    if not looped:
        params["w"], frozen = list(params["w"]), list(frozen)
    wrap, mode = rng.choice([jax.checkpoint, lambda f: f]), rng.choice(["clip", "fill"])
    unroll, repeats = rng.choice([1, 1, 2]), rng.choice([1, 1, 1, 1, 1, 2, 3])
    attends, masked, taught = (rng.random() < p for p in (0.15, 0.3, 0.15))
    rule = attention.CHANGES[rng.choice(["clipped", "normalized", "shifted", "reversed"])]
    rule, attend = rng.choice([rule, lambda y: y, lambda y: y]), attention.drawn(seed, {})[1]

    def features(params, frozen, key, tokens):
        def block(x, layer):
            w, b, fixed, key = layer
            y = rule(jnp.tanh(x @ (w + fixed) + b))
            if attends and looped and tokens.shape[1] > 3:
                q, k, v = (each.reshape(*tokens.shape, 2, -1) for each in (y, x, x * y))
                y = attend(q, k, v, tokens % 3 > 0).reshape(x.shape)
            y = y * jax.random.bernoulli(key, 0.8, y.shape) if noisy else y
            y = y + 0.1 * x @ params["w"][0] if peeks else y
            return x + y / 2, y.mean(0)

        x = params["table"].at[tokens].get(mode=mode, fill_value=0.5)
        layers = params["w"], params["b"], frozen, jax.random.split(key, depth)
        for _ in range(repeats):
            if looped:
                x, means = lax.scan(wrap(block), x, layers, reverse=reverse, unroll=unroll)
            for i in () if looped else range(depth):
                x, means = wrap(block)(x, [each[i] for each in layers])
        return x, means

    def loss(params, frozen, key, tokens):
        x, means = features(params, frozen, key, tokens)
        if taught:
            x -= features(lax.stop_gradient(params), frozen[::-1], key, tokens)[0]
        terms = jax.nn.logsumexp(x @ params["table"].T if tied else x, -1)
        return (terms * (tokens % 3 == 1) if masked else terms).mean(), means if aux else None

    tokens = np.random.default_rng(seed).integers(-2, vocab + 2, (3, 4, 2), dtype=np.int32)
    return loss, params, (frozen, jax.random.key(seed), tokens)


def accumulated(rng, gradient):
    """`gradient` for three batches: at once, or added up in one of the ways that people do."""
    add = rng.choice([jnp.add, lambda total, g: total + g / 3, lambda total, g: (total + g) / 2])

    def at_once(params, frozen, key, tokens):
        return gradient(params, frozen, key, tokens.reshape(4, 6))

    def in_a_scan(params, frozen, key, tokens):
        def one(total, batch):
            values, grads = gradient(params, frozen, key, batch)
            return jax.tree.map(add, total, grads), (values, optax.tree.norm(total))

        total, values = lax.scan(one, jax.tree.map(jnp.zeros_like, params), tokens)
        return values[: rng.choice([1, 2])], total

    def in_a_while_loop(params, frozen, key, tokens):
        def one(i, total):
            return jax.tree.map(add, total, gradient(params, frozen, key, tokens[i])[1])

        count = 2 + tokens[0, 0, 0] % 2
        return count, lax.fori_loop(0, count, one, jax.tree.map(jnp.zeros_like, params))

    def written_out(params, frozen, key, tokens):
        values, total = gradient(params, frozen, key, tokens[0])
        for batch in tokens[1:]:
            total = jax.tree.map(add, total, gradient(params, frozen, key, batch)[1])
        return values, total

    return rng.choice([at_once] * 10 + [in_a_scan] * 2 + [in_a_while_loop, written_out])


def random_step(seed):
    rng, log = random.Random(seed), []
    loss, params, others = random_loss(rng, seed)
    chain = optax.chain(*rng.sample(pieces.TRANSFORMS, rng.randint(1, 2)), optax.scale(-0.05))
    optimizer = rng.choice(pieces.WRAPPERS)(chain)
    one_gradient = rng.choice([jaxckpt, jax, jax]).value_and_grad(loss, has_aux=True)
    swapped, logs, repeats, ordered = (rng.random() < p for p in (0.3, 0.3, 0.15, 0.5))

    def update(params, state, others):
        # Each trace must make the same choices.
        rng = random.Random(seed + 0.5)
        values, grads = accumulated(rng, one_gradient)(params, *others)
        leaves = list(zip(jax.tree.leaves(grads), jax.tree.leaves(params), strict=True))
        chosen = rng.choices(pieces.METRICS, k=rng.randint(1, 2))
        metrics = [metric(rng, *rng.choice([leaves[-1], rng.choice(leaves)])) for metric in chosen]
        for g, _ in leaves[-2:] if logs else ():
            io_callback(lambda x: log.append(np.array(x)), None, jnp.abs(g).sum(), ordered=ordered)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (values, metrics, optax.tree.norm(params))

    def step(params, state, others):
        if repeats:
            (params, state), values = lax.scan(
                lambda now, _: update(*now, others), (params, state), length=2
            )
        else:
            (params, state), values = update(params, state, others)
        return (state, params, values) if swapped else (params, state, values)

    return Step(step, params, optimizer, others, swapped, log, ordered)
