"""Llama-style decoders in bfloat16, as people write them: grouped heads, rotary positions, LoRA."""

import dataclasses

import jax
from jax import lax
from jax import numpy as jnp

from bench import zoo


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    vocab: int
    tied: bool = True


def _norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * scale


def written_attention(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def cudnn_attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


ATTENTION = {"cuDNN": cudnn_attention, "written": written_attention}


def llama(sizes, *, batch, length, attention, scanned=True, rank=0, dtype=jnp.bfloat16):
    """A decoder. With a `rank`, only LoRA adapters are trained.

    Its arguments are the weights, or else the adapters and the weights; then tokens and labels.
    """

    def block(layer, x):
        weights, adapters = layer

        def linear(name, x):
            y = x @ weights[name]
            return y + x @ adapters[name]["a"] @ adapters[name]["b"] if rank else y

        h = _norm(x, weights["norm1"])
        q, k, v = (linear(name, h).reshape(*x.shape[:2], -1, sizes.head_size) for name in "qkv")
        mixed = ATTENTION[attention](zoo._rotate(q), zoo._rotate(k), v)
        x += linear("o", mixed.reshape(*x.shape[:2], -1))
        h = _norm(x, weights["norm2"])
        return x + linear("down", jax.nn.silu(linear("gate", h)) * linear("up", h))

    def loss(*args, wrap=zoo.unchanged):
        *adapters, weights, tokens, labels = args
        stack = adapters[0] if rank else None if scanned else [None] * sizes.layers
        x, apply = weights["embed"][tokens], wrap(block)
        if scanned:
            x, _ = zoo.scan(lambda x, layer: (apply(layer, x), None), x, (weights["layers"], stack))
        else:
            for layer in zip(weights["layers"], stack, strict=True):
                x = apply(layer, x)
        logits = _norm(x, weights["norm"]) @ weights["embed" if sizes.tied else "head"].T
        return zoo.cross_entropy(logits.astype(jnp.float32), labels)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    def stacked(layer):
        if not scanned:
            return [layer] * sizes.layers
        return jax.tree.map(lambda x: array(sizes.layers, *x.shape), layer)

    width, hidden = sizes.width, sizes.hidden
    queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    matrices = {
        "q": (width, queries),
        "k": (width, keys),
        "v": (width, keys),
        "o": (queries, width),
    }
    matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layer = {name: array(*shape) for name, shape in matrices.items()}
    layer |= {"norm1": array(width), "norm2": array(width)}
    weights = {"embed": array(sizes.vocab, width), "norm": array(width), "layers": stacked(layer)}
    weights |= {} if sizes.tied else {"head": array(sizes.vocab, width)}
    lora = {name: {"a": array(m, rank), "b": array(rank, n)} for name, (m, n) in matrices.items()}
    tokens = zoo.ints(batch, length)
    shapes = (*([stacked(lora)] if rank else []), weights, tokens, tokens)
    return zoo.Workload(loss, shapes, sizes.vocab)
