"""The processor time from a step's first call to its first result, over that of `jax.jit`.

Run it with `python -m bench.first_call [CASE...] [--write]`.
"""

import functools
import os
import tempfile
import time
from unittest import mock

import jax
import numpy as np
import optax
from jax import numpy as jnp

import jaxckpt
from bench import zoo
from bench.tables import Table, parser_of, run_tables, spread
from jaxckpt._base.memory import total_memory
from jaxckpt._planner.driver.planning import forget

# The limit is this share of the plain step's memory, in bytes, as for a card of a given size.
SHARE = 0.3
KINDS = {"first": "first call", "other": "new length", "restarted": "restarted job"}


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5


def _layers(count, length):
    """The smallest layers there are, so that the planner's share of the time is the largest."""

    def loss(weights, x):
        for w in weights:
            x = x + jnp.tanh(x @ w)
        return jnp.mean(x**2)

    return loss, optax.sgd(0.1), [_normal(32, 32)] * count, [_normal(length, 32)]


def _leaves(count, length):
    def loss(weights, x):
        x = x + sum(weights["offsets"])
        for w in weights["layers"]:
            x = x + jnp.tanh(x @ w)
        return jnp.mean(x**2)

    weights = {"offsets": [_normal(32)] * count, "layers": [_normal(32, 32)] * 8}
    return loss, optax.sgd(0.1), weights, [_normal(32 * length, 32)]


def _decoder(layers, length, *, scanned=False):
    sizes = {"width": 64, "heads": 4, "vocab": 1024, "scanned": scanned}
    model = zoo.decoder(batch=4, length=length, layers=layers, **sizes)
    weights, *batch = jax.device_get(model.arguments())
    return model.loss, optax.adamw(1e-3), weights, batch


# Each case's builder, its first length, and a later length that is prime.
CASES = {
    **{f"layers-{n}": (functools.partial(_layers, n), 512, 499) for n in (100, 300, 1000)},
    **{f"leaves-{n}": (functools.partial(_leaves, n), 512, 499) for n in (1000, 10_000)},
    "decoder-8": (functools.partial(_decoder, 8), 256, 251),
    "scanned-decoder-8": (functools.partial(_decoder, 8, scanned=True), 256, 251),
}


def _step_of(build, length):
    """A step that only `jit` is to be changed in, and its arguments."""
    loss, optimizer, weights, batch = build(length)

    def step(weights, state, *batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return step, (weights, jax.device_get(optimizer.init(weights)), *batch)


def _first_result(jitted, args):
    """The seconds of all threads."""
    start = time.process_time()
    jax.block_until_ready(jitted(*args))
    return round(time.process_time() - start, 3)


def _measure(name, options):
    build, length, other_length = CASES[name]
    (step, args), (_, other) = _step_of(build, length), _step_of(build, other_length)
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, JAXCKPT_CACHE_DIR=empty),
    ):
        # Starting the compiler and calibrating happen once, and belong to neither side.
        small, small_args = _step_of(functools.partial(_layers, 2), 1024)
        jaxckpt.jit(small, memory="90%")(*small_args)
        jax.clear_caches()
        plain = jax.jit(step, donate_argnums=(0, 1))
        figures = {"plain": _first_result(plain, args)}
        memory = int(SHARE * total_memory(plain.lower(*args).compile(), jax.default_backend()))
        make = functools.partial(jaxckpt.jit, step, memory=memory, donate_argnums=(0, 1))
        jax.clear_caches()
        ours = make()
        figures |= {"first": _first_result(ours, args), "other": _first_result(ours, other)}
        forget()
        jax.clear_caches()
        return figures | {"restarted": _first_result(make(), args)}


def _rows(name, figures):
    ratios = (f"{figures[kind] / figures['plain']:.1f}x" for kind in KINDS)
    yield name, f"{figures['plain']:.1f}", *ratios


def _summary(results):
    for kind, words in KINDS.items():
        ratios = {name: figures[kind] / figures["plain"] for name, figures in results.items()}
        yield f"- A {words} over the first call of `jax.jit`: {spread(ratios)}."


FIRST_CALL = Table(
    "first_call",
    f"From the first call to the first result, in {SHARE:.0%} of the memory",
    CASES,
    ("Step", "`jax.jit`, s", *(words.capitalize() for words in KINDS.values())),
    _measure,
    _rows,
    _summary,
    command="python -m bench.first_call --write",
    left=1,
)


if __name__ == "__main__":
    parser = parser_of([FIRST_CALL], __doc__)
    run_tables([FIRST_CALL], parser, parser.parse_args())
