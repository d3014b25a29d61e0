"""What a call of each stand-in costs, over a call of the jit that it stands in for.

Run `python -m bench.calls`. The arrays are tiny, so that the time is all dispatch. It is processor
time, and each ratio is the median over rounds in which the two take turns.
"""

import os
import time

os.environ.setdefault("KERAS_BACKEND", "jax")

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxckpt
from bench.tables import Table, parser_of, run_tables
from bench.timing import Ratio, ratio

MEMORY = {"memory": "1GiB"}


def arrays(count):
    return [jnp.array(x) for x in np.ones((count, 4), np.float32)]


def tree(count):
    leaves = iter(arrays(count))
    return {f"layer{i}": {"w": next(leaves), "b": next(leaves)} for i in range(count // 2)}


def halved(state):
    return jax.tree.map(lambda x: 0.5 * x, state)


def looping(step, state, *others):
    """A call that feeds the step's result back to it."""
    held = [state]

    def call():
        held[0] = step(held[0], *others)
        return held[0]

    return call


def update(ours, count):
    jit = jaxckpt.jit(**MEMORY, donate_argnums=0) if ours else jax.jit(donate_argnums=0)
    return looping(jit(lambda state, x: halved(state)), tree(count), np.ones(4, np.float32))


def evaluation(ours, count):
    """One scalar result leaves the stock call least to do."""
    jit = jaxckpt.jit(**MEMORY, static_argnums=1) if ours else jax.jit(static_argnums=1)
    step, state = jit(lambda state, _: jnp.stack(jax.tree.leaves(state)).sum()), tree(count)
    return lambda: step(state, "test")


class Weights(nnx.Module):
    def __init__(self, count):
        self.weights = nnx.List([nnx.Param(x) for x in arrays(count)])


def flax_step(ours):
    jit = jaxckpt.nnx.jit(**MEMORY, donate_argnums=0) if ours else nnx.jit(donate_argnums=0)
    return jit(lambda model: nnx.update(model, halved(nnx.state(model))))


def flax(ours, count):
    step, model = flax_step(ours), Weights(count)
    return lambda: step(model)


def flax_cached(ours, count):
    return nnx.cached_partial(flax_step(ours), Weights(count))


class Layer(eqx.Module):
    w: jax.Array
    b: jax.Array
    activation: object


def equinox(ours, count):
    jit = (
        jaxckpt.equinox.filter_jit(**MEMORY, donate="all") if ours else eqx.filter_jit(donate="all")
    )
    step = jit(lambda model: jax.tree.map(lambda x: 0.5 * x if eqx.is_array(x) else x, model))
    return looping(step, [Layer(**each, activation=jnp.tanh) for each in tree(count).values()])


def keras_batch(ours, count):
    """The function that `fit` calls for each batch, on a model whose step only scales weights."""
    import keras

    class Model(keras.Model):
        def train_step(self, state, data):
            return {}, halved(state)

    model, x = Model(), np.ones(4, np.float32)
    model.compile()
    model.make_train_function()
    if ours:
        limit = jaxckpt.keras.MemoryLimit(**MEMORY)
        limit.set_model(model)
        limit.on_train_begin()
    function = model.train_function
    return looping(lambda state: function(state, iter([x]))[1], (arrays(count), [], [], []))


CASES = {
    "jit, an update": update,
    "jit, an evaluation": evaluation,
    "nnx.jit": flax,
    "nnx.jit, cached_partial": flax_cached,
    "equinox.filter_jit": equinox,
    "keras.MemoryLimit": keras_batch,
}


def seconds(call, repeats):
    start = time.process_time()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(jax.tree.leaves(result)[:1])
    return (time.process_time() - start) / repeats


def compare(case, count, rounds):
    """Our time over the stock jit's, its noise, and the stock jit's seconds."""
    calls = case(True, count), case(False, count)
    for call in calls:
        seconds(call, 4)
    repeats = max(3, round(0.01 / seconds(calls[1], 3)))
    ours, stock = zip(*([seconds(c, repeats) for c in calls] for _ in range(rounds)), strict=True)
    return [float(f"{x:.3g}") for x in (*ratio(ours, stock), np.median(stock))]


def _rows(name, figures):
    yield name, *(f"{Ratio(*r)} of {1e6 * stock:,.0f} µs" for *r, stock in figures["calls"])


LEAVES = 30, 200, 1000
CALLS = Table(
    "calls",
    "A call, over the stock jit's",
    CASES,
    ("Call", *(f"{count:,} leaves" for count in LEAVES)),
    lambda name, options: {"calls": [compare(CASES[name], n, options.rounds) for n in LEAVES]},
    _rows,
    command="python -m bench.calls --write",
    left=1,
)

if __name__ == "__main__":
    parser = parser_of([CALLS], __doc__)
    parser.add_argument("--rounds", type=int, default=41)
    run_tables([CALLS], parser, parser.parse_args())
