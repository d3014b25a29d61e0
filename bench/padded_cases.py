"""Workloads whose batches are about half padding, each also as an expert would pack it by hand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

from bench import zoo
from bench.llama import Sizes

IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Padded:
    """`loss(params, batch)` is the model as people write it, and with `recipe=True` tuned by hand.

    Attributes:
        shapes: Those of the parameters.
        batches: The "padded" batch, the same data "packed", and a "full" one of the first's shape.
        real: Which rows of the padded batch are not padding.
        frozen: The shapes of weights that are not trained. They are `batch["frozen"]`.
    """

    loss: Callable[..., Any]
    shapes: Any
    batches: dict[str, dict[str, np.ndarray]]
    real: np.ndarray
    frozen: Any = None

    def parameters(self):
        return zoo.Workload(self.loss, (self.shapes,)).arguments()[0]


def _norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def _rotate(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _written(q, k, v, seen, causal):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    if causal:
        seen = jnp.tri(q.shape[1], dtype=bool) & (True if seen is None else seen)
    weights = jax.nn.softmax(jnp.where(seen, scores, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _cudnn(q, k, v, seen, causal):
    if seen is not None:  # cuDNN takes no mask that is broadcast along the queries.
        seen = jnp.broadcast_to(seen, (len(q), 1, q.shape[1], k.shape[1]))
    return jax.nn.dot_product_attention(
        q, k, v, mask=seen, is_causal=causal, implementation="cudnn"
    )


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Llama's layers. On a `card` they are in bfloat16, and the recipe has cuDNN's attention."""

    sizes: Sizes
    causal: bool = True
    scanned: bool = True
    rank: int = 0
    card: bool = False

    def cut(self, layers):
        """With so many layers, if that is not None."""
        sizes = dataclasses.replace(self.sizes, layers=layers or self.sizes.layers)
        return dataclasses.replace(self, sizes=sizes)

    def shapes(self):
        """Those of what is trained, and of what is frozen."""
        sizes, dtype = self.sizes, jnp.bfloat16 if self.card else jnp.float32
        width, hidden = sizes.width, sizes.hidden
        queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        matrices = {"q": (width, queries), "k": (width, keys), "v": (width, keys)}
        matrices |= {"o": (queries, width), "gate": (width, hidden), "up": (width, hidden)}
        matrices |= {"down": (hidden, width)}

        def layers(shapes):
            stack = (sizes.layers,) if self.scanned else ()
            layer = {name: jax.ShapeDtypeStruct(stack + s, dtype) for name, s in shapes.items()}
            return layer if self.scanned else [layer] * sizes.layers

        ends = {"embed": (sizes.vocab, width), "norm": (width,)}
        ends |= {} if sizes.tied else {"head": ends["embed"]}
        weights = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in ends.items()}
        weights["layers"] = layers(matrices | {"norm1": (width,), "norm2": (width,)})
        if not self.rank:
            return weights, None
        down = {f"{name}_a": (m, self.rank) for name, (m, _) in matrices.items()}
        up = {f"{name}_b": (self.rank, n) for name, (_, n) in matrices.items()}
        return layers(down | up), weights

    def _hidden(self, weights, adapters, batch, recipe):
        tokens, seen = batch["tokens"], None
        positions = batch.get("positions", jnp.arange(tokens.shape[1])[None])
        if "segments" in batch:
            seen = (batch["segments"][:, :, None] == batch["segments"][:, None])[:, None]
        elif "real" in batch:
            seen = batch["real"][:, None, None]

        def block(x, layer):
            def linear(name, x):
                y = x @ layer[0][name]
                return y + x @ layer[1][f"{name}_a"] @ layer[1][f"{name}_b"] if self.rank else y

            h = _norm(x, layer[0]["norm1"])
            q, k, v = (linear(n, h).reshape(*x.shape[:2], -1, self.sizes.head_size) for n in "qkv")
            attend = _cudnn if recipe and self.card else _written
            mixed = attend(_rotate(q, positions), _rotate(k, positions), v, seen, self.causal)
            x += linear("o", mixed.reshape(*x.shape[:2], -1))
            h = _norm(x, layer[0]["norm2"])
            return x + linear("down", jax.nn.silu(linear("gate", h)) * linear("up", h)), None

        x, apply = weights["embed"][tokens], jax.checkpoint(block) if recipe else block
        if self.scanned:
            x, _ = lax.scan(apply, x, (weights["layers"], adapters))
        else:
            for i, layer in enumerate(weights["layers"]):
                x, _ = apply(x, (layer, adapters and adapters[i]))
        return _norm(x, weights["norm"])

    def losses(self, params, batch, labels, recipe):
        """Each token's. The recipe makes the logits a chunk at a time."""
        weights, adapters = (batch["frozen"], params) if self.rank else (params, None)
        hidden = self._hidden(weights, adapters, batch, recipe)

        def head(pair):
            logits = pair[0] @ weights["embed" if self.sizes.tied else "head"].T
            return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), pair[1])

        if not recipe:
            return head((hidden, labels))
        chunk = min(2048 if self.card else 384, labels.size)
        chunk = next(n for n in range(chunk, 0, -1) if labels.size % n == 0)
        pairs = hidden.reshape(-1, chunk, hidden.shape[-1]), labels.reshape(-1, chunk)
        return lax.map(jax.checkpoint(head), pairs).reshape(labels.shape)


def _lengths(rng, batch, length):
    """Most examples are short, and the longest sets the shape."""
    found = rng.lognormal(0, 0.4, batch - 1)
    # All of them together fill half of the batch.
    found = np.clip(found * (batch / 2 - 1) / found.sum(), 0.05, 1)
    return rng.permutation((np.append(found, 1) * length).astype(int))


def _packed(batch, real):
    """The real tokens of a batch in as few rows as first fit gives, the longest first."""
    length, rows = real.shape[1], []
    for example in np.argsort(-real.sum(1)):
        fits = (row for row in rows if real[[*row, example]].sum() <= length)
        if (row := next(fits, None)) is None:
            rows.append(row := [])
        row.append(example)
    columns = {name: np.broadcast_to(x, real.shape) for name, x in batch.items() if name != "real"}
    columns["segments"] = np.broadcast_to(1 + np.arange(len(real))[:, None], real.shape)
    columns["positions"] = np.cumsum(real, 1) - 1

    def packed(name, x):
        pieces = (np.concatenate([x[i][real[i]] for i in row]) for row in rows)
        fill = IGNORED if name == "labels" and batch["labels"].min() < 0 else 0
        return np.stack([np.pad(p, (0, length - len(p)), constant_values=fill) for p in pieces])

    return {name: packed(name, x) for name, x in columns.items()}


def _workload(model, loss, batch, real, full):
    batches = {"padded": batch, "packed": _packed(batch, real), "full": batch | full}
    shapes, frozen = model.shapes()
    return Padded(loss, shapes, batches, real, frozen)


def _tokens(rng, model, batch, length):
    draw = functools.partial(rng.integers, model.sizes.vocab, size=(batch, length), dtype="i4")
    return {"tokens": draw(), "labels": draw()}


def chats(model, batch=8, length=384, seed=0):
    """Fine-tuning with the loss on the replies. The padding is on the right."""
    rng = np.random.default_rng(seed)
    lengths, places = _lengths(rng, batch, length)[:, None], np.arange(length)
    prompts = lengths * rng.uniform(0.2, 0.6, (batch, 1))
    scored = ((places >= prompts) & (places < lengths)).astype("f4")

    def loss(params, batch, recipe=False):
        losses = model.losses(params, batch, batch["labels"], recipe)
        return (losses * batch["scored"]).sum() / batch["scored"].sum()

    data = _tokens(rng, model, batch, length) | {"scored": scored}
    return _workload(model, loss, data, places < lengths, {"scored": np.ones_like(scored)})


def rollouts(model, batch=8, length=384, seed=0):
    """A clipped policy gradient. Prompts are padded on the left, and completions on the right."""
    rng, places, middle = np.random.default_rng(seed), np.arange(length), length // 3
    real = places >= middle - _lengths(rng, batch, middle)[:, None]
    real &= places < middle + _lengths(rng, batch, length - middle)[:, None]
    data = _tokens(rng, model, batch, length) | {
        "real": real,
        "completion": real & (places >= middle),
        "advantages": rng.standard_normal((batch, 1), "f4"),
        "old": rng.normal(-np.log(model.sizes.vocab), 0.1, (batch, length)).astype("f4"),
    }

    def loss(params, batch, recipe=False):
        ratio = jnp.exp(-model.losses(params, batch, batch["labels"], recipe) - batch["old"])
        gains = (each * batch["advantages"] for each in (ratio, jnp.clip(ratio, 0.8, 1.2)))
        return -jnp.mean(jnp.minimum(*gains), where=batch["completion"])

    everything = np.ones_like(real)
    return _workload(model, loss, data, real, {"real": everything, "completion": everything})


def masked_words(model, batch=8, length=384, seed=0):
    """A masked language model, which scores 15% of the real tokens. Other labels are ignored."""
    rng = np.random.default_rng(seed)
    real = np.arange(length) < _lengths(rng, batch, length)[:, None]
    data = _tokens(rng, model, batch, length) | {"real": real}
    full = {"real": np.ones_like(real), "labels": data["labels"]}
    data["labels"] = np.where(real & (rng.random(real.shape) < 0.15), data["labels"], IGNORED)

    def loss(params, batch, recipe=False):
        scored = batch["labels"] != IGNORED
        losses = model.losses(params, batch, jnp.where(scored, batch["labels"], 0), recipe)
        return jnp.where(scored, losses, 0).sum() / scored.sum()

    return _workload(model, loss, data, real, full)


def graphs(width=128, layers=4, count=32, nodes=2048, edges=16384, seed=0):
    """Molecules in one graph. As in Jraph, the padding is a last graph that the loss leaves out."""
    rng = np.random.default_rng(seed)

    def batch_of(share):
        """Graphs in a `share` of the nodes and edges."""
        owners = np.sort(rng.integers(count, size=int(share * nodes)))
        senders = np.sort(rng.integers(len(owners), size=int(share * edges)))
        first, last = (np.searchsorted(owners, owners[senders], side) for side in ("left", "right"))
        ends = {"senders": senders, "receivers": rng.integers(first, last)}
        spare = edges - len(senders)
        found = {k: np.pad(x, (0, spare), constant_values=nodes - 1) for k, x in ends.items()}
        found["owners"] = np.pad(owners, (0, nodes - len(owners)), constant_values=count)
        return {name: x.astype("i4") for name, x in found.items()} | {
            "atoms": rng.standard_normal((nodes, 16), "f4"),
            "energies": rng.standard_normal(count + 1, "f4"),
            "real": np.arange(count + 1) < count,
        }

    def loss(params, batch, recipe=False):
        def mlp(weights, x):
            return jax.nn.silu(x @ weights[0]) @ weights[1]

        def layer(h, weights):
            pairs = jnp.concatenate([h[batch["senders"]], h[batch["receivers"]]], -1)
            heard = jax.ops.segment_sum(mlp(weights[:2], pairs), batch["receivers"], len(h))
            return h + mlp(weights[2:4], jnp.concatenate([_norm(h, weights[4]), heard / 8], -1))

        h = batch["atoms"] @ params["embed"]
        for weights in params["layers"]:
            h = (jax.checkpoint(layer) if recipe else layer)(h, weights)
        energies = jax.ops.segment_sum(h, batch["owners"], count + 1) @ params["head"] / 32
        return jnp.mean((energies[:, 0] - batch["energies"]) ** 2, where=batch["real"])

    mlp = zoo.floats(2 * width, 2 * width), zoo.floats(2 * width, width)
    shapes = {"embed": zoo.floats(16, width), "head": zoo.floats(width, 1)}
    shapes["layers"] = [(*mlp, *mlp, zoo.floats(width))] * layers
    padded = batch_of(0.5)
    cut = {"senders": edges // 2, "receivers": edges // 2}
    cut |= {"owners": nodes // 2, "atoms": nodes // 2}
    packed = {name: x[: cut.get(name)] for name, x in padded.items()}
    batches = {"padded": padded, "packed": packed, "full": batch_of(1)}
    return Padded(loss, shapes, batches, np.arange(edges) < edges // 2)


SMALL = Sizes(width=384, layers=6, heads=6, kv_heads=6, head_size=64, hidden=1024, vocab=8192)
# Each takes the most layers to have, or None.
CASES = {
    "chats": lambda layers: chats(Transformer(SMALL).cut(layers)),
    "rollouts": lambda layers: rollouts(Transformer(SMALL, scanned=False).cut(layers)),
    "masked-words": lambda layers: masked_words(Transformer(SMALL, causal=False).cut(layers)),
    "graphs": lambda layers: graphs(layers=layers or 4),
}
