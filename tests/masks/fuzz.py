"""Random models on random padding, against plain JAX: `python -m tests.masks.fuzz 200 [FIRST]`."""

import collections
import dataclasses
import random
import sys
from unittest import mock

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.fusing import XLA
from jaxckpt._planner.driver.planning import Planning
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.masks import needs, skipping
from jaxckpt._planner.masks.sources import Sources
from jaxckpt._planner.masks.zeros import Zeros
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings
from tests.masks import pieces
from tests.planner.checks import normal, quickly
from tests.planner.fuzz import programs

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


def _of_the_main_fuzzer(piece):
    def layer(x, w, batch):
        return piece(x, jnp.tanh(x), w, jax.random.key(0))

    layer.__name__ = piece.__name__
    return layer


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The share of a model's arithmetic that can skip, and whether it could be compared."""

    share: float
    ill_conditioned: bool


def drawn(seed):
    """The layers and the head of a seed."""
    rng, layers = random.Random(seed), []
    exact = [piece for piece in programs.pieces("LAYERS") if not hasattr(piece, "epsilon")]
    for _ in range(rng.choice([1, 2, 2, 3])):
        ours = rng.random() < 0.75
        layer = rng.choice(pieces.LAYERS) if ours else _of_the_main_fuzzer(rng.choice(exact))
        loops = ours and rng.random() < 0.3
        layers.append(pieces.scanned(layer, remat=rng.random() < 0.5) if loops else layer)
    return layers, rng.choice(pieces.HEADS)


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


def compared(seed, layers, head, *, sliced=True, poison=False):
    """Runs a model on each kind of padding, by a schedule that is drawn from the solver's."""
    with mock.patch.object(skipping, "liveness", poisoned if poison else needs.liveness):
        return _compared(seed, layers, head, sliced)


def _compared(seed, layers, head, sliced):
    rng = random.Random(seed)
    metrics = [None] * 4 + [lambda x, _: x.max(), lambda x, b: (x.argmax(-1) * b["real"]).sum()]
    loss, w = model(layers, head, metric=rng.choice(metrics)), weights(seed)
    shape = rng.choice([(4, 12), (4, 24), (3, 17), (1, 24)])
    batches = {padding: batch_of(padding, seed, *shape) for padding in PADDINGS}
    call = trace(loss, (w, batches["full"]), {}, 0, True, arrays=(jax.Array,))
    call.capture.discard()
    graph = Planning(call.program).variant(rng.choice(["", XLA])).program.graph
    names = "MICROBATCHES", "SLICE_LEVELS", "FUSED_LEVELS"
    settings = Settings(smallest=0) if sliced else Settings(thorough=False, microbatches=False)
    with mock.patch.multiple(tuning, **{n: (rng.choice(getattr(tuning, n)),) for n in names}):
        schedule = rng.choice(all_candidates(graph, settings)).build()
    padded = Padded(schedule, rng.choice([1, 2]), always=seed % 4 > 0)

    def inputs(batch):
        given = jax.tree.leaves((w, batch))
        return *given, *call.inputs[len(given) :]

    ours = quickly(PlannedStep(graph, schedule, padded=padded).whole, *inputs(batches["full"]))
    plain = quickly(jax.value_and_grad(loss, has_aux=True), w, batches["full"])
    names, ill = ", ".join(piece.__name__ for piece in (*layers, head)), False
    for padding, batch in batches.items():
        expected = plain(w, batch)
        if (error := _distance(ours(*inputs(batch)), expected)) > 2e-4:
            noise = max(_distance(plain(_nudged(w, i), batch), expected) for i in range(8))
            assert error <= 2 * noise, f"seed {seed}: {names} on {padding} {shape}: {error:.2g}"
            ill = True
    return Verdict(skipping.skipping_of(graph, padded).share, ill)


def _nudged(w, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x * (1 + 2e-7 * rng.uniform(-1, 1, x.shape)).astype("f4"), w)


def _distance(actual, expected):
    """The largest error of an array. A NaN in plain JAX's may have come from discarded work."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    pairs = [(np.asarray(a, "f8")[np.isfinite(e)], np.asarray(e)[np.isfinite(e)]) for a, e in pairs]
    floor = 1e-3 * max(np.linalg.norm(e) for _, e in pairs[-4:]) + 1e-9
    errors = (np.linalg.norm(a - e) / max(np.linalg.norm(e), floor) for a, e in pairs)
    return max(np.nan_to_num(error, nan=np.inf) for error in errors)


def main(count, first=0):
    found = collections.Counter()
    for seed in range(first, first + count):
        try:
            verdict = compared(seed, *drawn(seed), poison=seed % 3 > 0)
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}"[:400], flush=True)
            found["failed"] += 1
        else:
            found["ill-conditioned" if verdict.ill_conditioned else "equal"] += 1
            found["with rows to skip"] += verdict.share > 0
        jax.clear_caches()
    print(dict(found))
    return found["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
