"""Small training steps, and how they are compared with `jax.jit`'s."""

import functools

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._step.driver.tracing import Tracing
from jaxckpt._step.driver.variants import Variants

DONATE = {"donate_argnums": (0, 1)}
OPTIMIZERS = {
    "adamw": optax.adamw(1e-2, eps=1e-3),
    "clipped": optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(1e-2, eps=1e-3)),
    "lamb": optax.lamb(1e-2, eps=1e-3),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "if finite": optax.apply_if_finite(optax.adam(1e-2, eps=1e-3), 3),
    "multi-steps": optax.MultiSteps(optax.adam(1e-2, eps=1e-3), 2),
    "sgd": optax.sgd(0.1),
}


def decoder(*, scanned, layers=3, width=16, hidden=32, vocab=48, batch=4, length=8):
    """The weights and a batch of a decoder without attention, for `loss`."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    stack = [{"up": draw(width, hidden), "down": draw(hidden, width)} for _ in range(layers)]
    stack = jax.tree.map(lambda *rows: np.stack(rows), *stack) if scanned else stack
    tokens = rng.integers(vocab, size=(2, batch, length), dtype=np.int32)
    return {"embed": draw(vocab, width), "layers": stack}, (tokens[0], tokens[1])


def logits_of(params, tokens, wrap=lambda block: block):
    block = wrap(lambda x, layer: x + jnp.tanh(x @ layer["up"]) @ layer["down"])
    x = params["embed"][tokens]
    if isinstance(params["layers"], list):
        x = functools.reduce(block, params["layers"], x)
    else:
        x, _ = lax.scan(lambda x, layer: (block(x, layer), None), x, params["layers"])
    return x @ params["embed"].T


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss(params, batch, **options):
    return cross_entropy(logits_of(params, batch[0], **options), batch[1])


def training(optimizer, gradient=None):
    """A step, from a function of the weights and a batch to a value and the gradients."""
    gradient = gradient or jaxckpt.value_and_grad(loss)

    def train_step(params, state, batch):
        value, grads = gradient(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def arguments(optimizer, params, batch):
    """A step's arguments, in NumPy, so that they outlive being donated."""
    return params, jax.device_get(jax.jit(optimizer.init)(params)), batch


def run(step, args, count=3):
    params, state, batch = args
    for _ in range(count):
        params, state, value = step(params, state, batch)
    return params, state, value


def assert_same(found, expected, tolerance=2e-4, floor=0):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        a, b, name = np.asarray(a), np.asarray(b), jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale + floor, err_msg=name)


def total(compiled):
    """All that a program holds on one device, by the compiler."""
    stats = compiled.memory_analysis()
    ends = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return stats.temp_size_in_bytes + ends


def kinds(tree):
    return {getattr(x, "sharding", x).memory_kind for x in jax.tree.leaves(tree)}


def variants_of(function, args, **options):
    """The programs of a step, to try one without a search."""
    tracing = Tracing(function, options, "")
    call = tracing.split(args, {})
    return Variants(tracing.trace(call, tracing.setting(call, None)))


def as_step(variants, choice):
    """One of those programs, as a function that takes its arguments from anywhere."""
    boundary, program = variants.boundary, variants.program(choice)
    jitted, shardings = program.jitted(boundary), boundary.in_shardings(program.hosted)

    def step(*args):
        placed = jax.device_put(jax.tree.leaves(args), shardings)
        return boundary.run(jitted, placed)

    return step
