"""Random models on random padding, against plain JAX: `python -m tests.masks.fuzz 200`."""

import dataclasses
import functools
import random
from unittest import mock

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.masks import needs, skipping
from jaxckpt._planner.masks.sources import Sources
from jaxckpt._planner.masks.zeros import Zeros
from tests.masks import mixers, pieces
from tests.planner.checks import normal
from tests.planner.fuzz import attention, campaign, compare, drawing, programs

WIDTH, VOCABULARY = programs.WIDTH, programs.VOCABULARY
PADDINGS = "right", "left", "scattered", "empty", "full"


def weights(seed=0):
    return {
        "a": normal(seed, WIDTH, WIDTH),
        "up": normal(seed + 1, WIDTH, 4 * WIDTH) / 2,
        "stack": normal(seed + 2, 3, WIDTH, WIDTH) / 3,
        "embed": 4 * normal(seed + 3, VOCABULARY, WIDTH),
    }


def batch_of(padding, seed=0, examples=4, length=12):
    rng, shape = np.random.default_rng(seed), (examples, length)
    short = np.arange(length) < rng.integers(length + 1, size=(examples, 1))
    kinds = short, short[:, ::-1], rng.random(shape) < 0.4, np.zeros(shape), np.ones(shape)
    real = kinds[PADDINGS.index(padding)].astype(bool)
    # Some padding is scored too: a query that sees no key attends to all of them.
    scored = real & (rng.random(shape) < 0.6) | (rng.random(shape) < 0.03)
    senders = rng.integers(real.size, size=2 * real.size)
    batch = {
        "tokens": rng.integers(VOCABULARY, size=shape),
        "labels": rng.integers(VOCABULARY, size=shape),
        "real": real,
        "scored": real if padding in ("empty", "full") else scored,
        "weight": rng.integers(3, size=examples).astype("f4"),
        "senders": senders,
        # Those past the end are dropped.
        "receivers": senders + rng.integers(1, 3, size=len(senders)),
    }
    return jax.tree.map(jnp.asarray, batch)


def model(layers, head, *, metric=None):
    """A loss of (weights, batch) to (value, aux)."""

    def loss(w, batch):
        x = w["embed"][batch["tokens"]] @ w["a"]
        for layer in layers:
            x = layer(x, w, batch)
        return head(x, w, batch), metric and metric(x, batch)

    return loss


def of_the_main_fuzzer(piece, *, masked=False):
    """One of its layers. If it is `masked`, its input is zero in the padding."""

    @functools.wraps(piece)
    def layer(x, w, batch):
        own = x * batch["real"][..., None] if masked else x
        is_attention = piece.__name__.startswith("attention[")
        return piece(own, x, w, batch["real"] if is_attention else jax.random.key(0))

    return layer


def _layer(draw, seed):
    kind = draw.choice(["ours"] * 3 + ["operation"] * 4 + ["attention"] * 2 + ["piece"])
    if kind == "ours":
        return drawing.in_turn([*pieces.LAYERS, *mixers.LAYERS], seed)
    if kind == "attention":
        return of_the_main_fuzzer(attention.layer_of(*attention.drawn(seed)))
    if kind == "piece":
        piece = drawing.in_turn(programs.pieces("LAYERS"), seed)
    else:
        site = draw.choice([drawing.on_activations] * 4 + [drawing.under_vmap])
        piece = drawing.layer_of(drawing.in_turn(drawing.PURE, seed), site, seed)
    return of_the_main_fuzzer(piece, masked=draw.random() < 0.4)


def drawn(seed):
    """The layers and the head of a seed."""
    draw = random.Random(f"model {seed}")
    layers = [_layer(draw, seed + 7 * i) for i in range(draw.choice([0, *[1] * 10, 2]))]
    if layers and draw.random() < 0.2:
        layers[0] = pieces.scanned(layers[0], remat=draw.random() < 0.5)
    written = draw.choice([*pieces.HEADS, *mixers.HEADS])
    return layers, draw.choice([written, *[pieces.drawn_head(seed)] * 2])


_METRICS = {"top": lambda x, _: x.max(), "hits": lambda x, b: (x.argmax(-1) * b["real"]).sum()}


def program(seed, layers, head, shape=None):
    """A model on each kind of padding."""
    draw = random.Random(seed)
    metrics = draw.choice([()] * 6 + [("top",), ("hits",)])
    loss = model(layers, head, metric=lambda *xs: {m: _METRICS[m](*xs) for m in metrics} or None)
    shape = shape or draw.choice([(4, 12), (4, 24), (3, 17), (1, 24), (2, WIDTH)])
    first, *others = (batch_of(padding, seed, *shape) for padding in PADDINGS)
    chosen = (*layers, head)
    return programs.Program(
        f"seed {seed}: {', '.join(piece.__name__ for piece in chosen)} on {list(shape)}",
        lambda w, batch, key: loss(w, batch),
        (weights(seed), first, jax.random.key(0)),
        (1.0, -0.37, 2.0**-20),
        max(getattr(piece, "epsilon", 2.0**-23) for piece in chosen),
        metrics,
        tuple(others),
    )


def poisoned(graph):
    """The true analysis, with a NaN put in each element that it calls unneeded."""
    sources = Sources(graph)
    found = needs._Needs(sources, Zeros(sources))
    guards = {}
    for n, own in found.guards.items():
        node = graph.nodes[n]
        results = enumerate(node.outs, len(node.ins))
        masks = ((i, found.masks.get(v)) for i, v in results if graph.values[v].is_float)
        guards[n] = (*own, *(needs.Guard(i, mask, np.nan) for i, mask in masks if mask))
    # Terms are numbered in the order that they are met, which is the same each time.
    return dataclasses.replace(needs.liveness(graph), guards=guards)


def compared(check, program, seed, *, poison=False, **options):
    """Runs one of the checks in `compare`, by a schedule that skips rows."""
    with mock.patch.object(skipping, "liveness", poisoned if poison else needs.liveness):
        return check(program, seed, skips=True, **options)


def case_of(seed):
    draw, own = random.Random(f"check {seed}"), program(seed, *drawn(seed))
    kind = draw.choice(["whole"] * 4 + ["stock"] * 4 + ["forced", "forward"])
    options = {"poison": draw.random() < 0.5, "sliced": draw.random() < 0.5}
    if len(own.args[1]["tokens"]) % 2 == 0 and draw.random() < 0.2:
        options["mesh"] = campaign.two_devices()
    name = " ".join([kind, *(option for option, value in options.items() if value)])
    check = functools.partial(compared, getattr(compare, kind), own, seed, **options)
    return f"{name} | {own.name}", check


if __name__ == "__main__":
    campaign.main(case_of)
