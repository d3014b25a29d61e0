"""Each layer against plain autograd. Chunk sizes divide no axis, so a short chunk runs too."""

import functools
from typing import Any

import numpy as np
from jax import numpy as jnp
from numpy.random import Generator

import jaxckpt
from jaxckpt import layers
from jaxckpt._parity_suite import references
from jaxckpt._parity_suite.case import Case, Pair, kernel, load


def _attention(rng: Generator) -> Pair:
    """Causal, with two query heads to a key head."""

    def theirs(q: Any, k: Any, v: Any) -> Any:
        k, v = (x.repeat_interleave(2, 2) for x in (k, v))
        past = load("torch").ones(16, 16).tril().bool()
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return references.attention(*heads_first, mask=past).transpose(1, 2)

    args = tuple(rng.normal(size=(2, 16, heads, 8)) for heads in (4, 2, 2))
    return Pair(functools.partial(layers.attention, is_causal=True), theirs, args)


def _concat_linear(rng: Generator) -> Pair:
    def theirs(pieces: Any, weight: Any, bias: Any) -> Any:
        return load("torch.nn.functional").linear(load("torch").cat(pieces, -1), weight.T, bias)

    pieces = [rng.normal(size=(3, 7, width)) for width in (5, 16, 3)]
    return Pair(layers.concat_linear, theirs, (pieces, kernel(rng, 24, 20), rng.normal(size=20)))


def _cross_entropy(rng: Generator, **options: Any) -> Pair:
    labels = rng.integers(40, size=(3, 9))
    labels[0, -3:] = -100

    def ours(hidden: Any, weight: Any, bias: Any) -> Any:
        return layers.linear_cross_entropy(
            hidden, weight, labels, bias=bias, chunk_size=8, **options
        )

    def theirs(hidden: Any, weight: Any, bias: Any) -> Any:
        functional = load("torch.nn.functional")
        logits = functional.linear(hidden, weight.T, bias)
        return functional.cross_entropy(logits.mT, load("torch").tensor(labels), **options)

    args = rng.normal(size=(3, 9, 16)), kernel(rng, 16, 40), rng.normal(size=40)
    return Pair(ours, theirs, args)


def _dense_block(rng: Generator) -> Pair:
    def step(size: int, inputs: int, outputs: int) -> layers.NormConv:
        scale, bias = rng.uniform(0.5, 1.5, inputs), rng.normal(0, 0.3, inputs)
        return layers.NormConv(scale, bias, kernel(rng, size, size, inputs, outputs))  # pyright: ignore[reportArgumentType]

    def theirs(x: Any, steps: Any) -> Any:
        return references.dense_block(x.movedim(-1, 1), steps).movedim(1, -1)

    args = rng.normal(size=(2, 24, 20, 8)), [[step(1, 8, 12), step(3, 12, 4)], [step(3, 12, 4)]]
    return Pair(lambda x, steps: layers.dense_block(x, steps)[0], theirs, args)


def _domain_transform(rng: Generator) -> Pair:
    def ours(x: Any, vertical: Any, horizontal: Any) -> Any:
        return layers.domain_transform(x, (vertical, horizontal), chunk_size=2)

    args = rng.normal(size=(2, 3, 7, 9)), rng.random((2, 1, 7, 9)), rng.random((7, 9))
    return Pair(ours, references.domain_transform, args)


def _custom_vjp(rng: Generator) -> Pair:
    """A straight-through quantizer, whose gradient autodiff would not give."""
    torch = load("torch")

    @jaxckpt.custom_vjp
    def quantize(ctx: Any, x: Any, gain: Any, *, limit: float) -> Any:
        ctx.save(x=x, gain=gain, limit=limit)
        return [jnp.sign(x) * gain, x * gain]

    @quantize.backward
    def _(ctx: Any, grads: Any) -> Any:
        x, gain, limit = ctx.saved.x, ctx.saved.gain, ctx.saved.limit
        return {
            "x": (jnp.where(abs(x) < limit, grads[0], 0) + grads[1]) * gain,
            "gain": (grads[0] * jnp.sign(x) + grads[1] * x).sum(0),
        }

    class Quantize(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, gain: Any, limit: float) -> Any:
            ctx.save_for_backward(x, gain)
            ctx.limit = limit
            return x.sign() * gain, x * gain

        @staticmethod
        def backward(ctx: Any, coarse: Any, fine: Any) -> Any:
            x, gain = ctx.saved_tensors
            passed = coarse.masked_fill(x.abs() >= ctx.limit, 0)
            return gain * (passed + fine), (coarse * x.sign() + fine * x).sum(0), None

    args = rng.normal(size=(12, 24)), rng.normal(size=24)
    return Pair(functools.partial(quantize, limit=1.0), lambda *a: Quantize.apply(*a, 1.0), args)


def _rips_persistence(rng: Generator) -> Pair:
    count = 14

    def ours(points: Any) -> Any:
        diagrams = layers.rips_persistence(points, max_bars=count)
        return [{"bars": diagram.bars, "count": diagram.mask.sum()} for diagram in diagrams]

    def theirs(points: Any) -> Any:
        pad = load("torch.nn.functional").pad
        return [
            {"bars": pad(bars, (0, 0, 0, count - len(bars))), "count": np.array(len(bars))}
            for bars in references.rips_bars(points)
        ]

    # A noisy ring, so that there is a loop to find.
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    ring = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    return Pair(ours, theirs, (ring + rng.normal(0, 0.15, ring.shape),))


CASES = {
    "attention": Case(_attention),
    "concat-linear": Case(_concat_linear),
    "cross-entropy": Case(_cross_entropy),
    "cross-entropy-per-token": Case(
        functools.partial(_cross_entropy, reduction="none", label_smoothing=0.1)
    ),
    "custom-vjp": Case(_custom_vjp),
    "dense-block": Case(_dense_block),
    "domain-transform": Case(_domain_transform),
    "rips-persistence": Case(_rips_persistence, needs=("torch", "gudhi", "sklearn")),
}
