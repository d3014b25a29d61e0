"""Seeded random losses, put together from the pieces in `pieces/`.

Each module there may list:

- `LAYERS`: functions of (x, other, w, key) to an array like `x`. `x` is the last value and `other`
  an earlier one, both f32[batch, length, WIDTH]. `w` has "a" [WIDTH, WIDTH], "up"
  [WIDTH, 4 * WIDTH] and "stack" [3, WIDTH, WIDTH], and layers share it.
- `HEADS`: functions of (x, w, tokens) to a scalar. Their `w` also has "embed" [VOCABULARY, WIDTH].

A piece that computes in less than float32 says so with `rounds_to`.
"""

import dataclasses
import functools
import importlib
import pathlib
import random

import jax
import numpy as np
from jax import numpy as jnp

from tests.planner.checks import normal

WIDTH, VOCABULARY = 8, 40
# A loss that is not linear in its mean needs two passes.
_FINISHES = (lambda x: x, lambda x: x, jnp.square, lambda x: jnp.sqrt(1 + x * x))
_COTANGENTS = (3.0, -0.37, 0.0, 2.0**-20, 2.0**12, 2.0**24, 2.0**40, np.inf)
# In the order of a pytree's leaves.
_METRICS = {
    "odd": lambda x, tokens: (tokens % 2).sum(),
    "rows": lambda x, tokens: jnp.square(x).mean(-1),
    "top": lambda x, tokens: x.max(),
    "weakly typed": lambda x, tokens: jnp.where(jnp.isfinite(x[..., 0]) & (tokens > 9), 1.0, 0.5),
}


def rounds_to(dtype):
    """Marks a piece in which another order of sums may move a value by a step of `dtype`."""

    def mark(piece):
        piece.epsilon = float(jnp.finfo(dtype).eps)
        return piece

    return mark


@functools.cache
def pieces(kind, *modules):
    """The "LAYERS" or "HEADS" of these modules, or of all."""
    found = sorted(path.stem for path in pathlib.Path(__file__).with_name("pieces").glob("*.py"))
    loaded = (importlib.import_module(f"{__package__}.pieces.{name}") for name in modules or found)
    return tuple(piece for module in loaded for piece in getattr(module, kind, ()))


@dataclasses.dataclass(frozen=True)
class Program:
    """A loss of (params, tokens, key) to (value, aux), with arguments and cotangents to try.

    `aux` is a dict with these keys, or None if there are none. Each of `batches` is tried in the
    place of the tokens too.
    """

    name: str
    loss: object
    args: tuple
    cotangents: tuple
    epsilon: float
    aux: tuple
    batches: tuple = ()


def program(seed, *, layers=None, head=None, modules=(), length=None):
    """The program of a seed. What is not given is drawn, from the pieces in `modules`."""
    rng = random.Random(seed)
    layers = layers or rng.choices(pieces("LAYERS", *modules), k=rng.choice([1] * 8 + [2, 2, 2, 3]))
    head = head or rng.choice(pieces("HEADS", *modules))
    batch, length = rng.choice([1, 4, 4, 5]), length or rng.choice([24, 17])
    # Each layer reads the last value and any earlier one, and one of two sets of weights.
    wiring = [(rng.randint(0, i), rng.randint(0, 1)) for i in range(len(layers))]
    decay, finish, has_aux = rng.choice([0, 0, 0.01]), rng.choice(_FINISHES), rng.random() < 0.4
    metrics = _METRICS if has_aux else {}

    def loss(params, tokens, key):
        values = [params["embed"][tokens] + params["place"]]
        for i, (layer, (skip, which)) in enumerate(zip(layers, wiring, strict=True)):
            weights = params["sets"][which]
            values.append(layer(values[-1], values[skip], weights, jax.random.fold_in(key, i)))
        x = values[-1]
        value = finish(head(x, params["sets"][0] | {"embed": params["embed"]}, tokens))
        if decay:
            value += decay * jnp.sum(params["embed"] ** 2)
        return value, {name: metric(x, tokens) for name, metric in metrics.items()} or None

    def weight(i, *shape):
        return normal(100 * seed + i, *shape)

    sets = [
        {
            "a": weight(i, WIDTH, WIDTH),
            "up": weight(i + 2, WIDTH, 4 * WIDTH) / 2,
            "stack": weight(i + 4, 3, WIDTH, WIDTH) / 3,
        }
        for i in range(2)
    ]
    params = {"embed": 4 * weight(6, VOCABULARY, WIDTH), "place": weight(7, length, WIDTH)}
    # The last rows of the table are never looked up, and their gradient must stay zero.
    tokens = np.random.default_rng(seed).integers(VOCABULARY - 4, size=(batch, length))
    chosen = (*layers, head)
    return Program(
        f"seed {seed}: {', '.join(piece.__name__ for piece in chosen)} on [{batch}, {length}]",
        loss,
        (params | {"sets": sets}, jnp.asarray(tokens), jax.random.key(seed)),
        (1.0, *rng.sample(_COTANGENTS, 5)),
        max(getattr(piece, "epsilon", 2.0**-23) for piece in chosen),
        tuple(metrics),
    )
