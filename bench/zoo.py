"""Losses at any size, with a hook for checkpointing each block by hand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import lax
from jax import numpy as jnp
from jax.lax import scan

from jaxckpt.models.bart import Bart, BartConfig, BartDecoderLayer, _EncoderLayer
from jaxckpt.models.gpt2 import GPT2, GPT2Block, GPT2Config


@dataclasses.dataclass(frozen=True)
class Workload:
    """A loss and its arguments' shapes. `loss(params, *data, wrap=f)` applies `f` to each block."""

    loss: Callable[..., Any]
    shapes: tuple[Any, ...]
    classes: int = 2

    def wrapped(self, wrap):
        return functools.partial(self.loss, wrap=wrap)

    def arguments(self, seed=0):
        """Random values for `shapes`. Integers are below `classes`."""
        rng = np.random.default_rng(seed)

        def draw(like, scaled):
            if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jax.random.key(seed)
            if jnp.issubdtype(like.dtype, jnp.integer):
                return jnp.asarray(rng.integers(self.classes, size=like.shape), like.dtype)
            values = rng.standard_normal(like.shape, np.float32)
            if scaled:
                fan_in = like.size // like.shape[-1] if like.ndim == 4 else like.shape[-2:][0]
                values = values / fan_in**0.5 if like.ndim > 1 else 1 + 0.1 * values
            return jnp.asarray(values, like.dtype)

        return tuple(
            jax.tree.map(functools.partial(draw, scaled=i == 0), tree)
            for i, tree in enumerate(self.shapes)
        )


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def unchanged(block):
    return block


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _rms_norm(x, scale):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def _rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _attend(p, x, heads, *, causal, rotary=False):
    h = _rms_norm(x, p["norm1"])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    if rotary:
        q, k = _rotate(q), _rotate(k)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    if causal:
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    return x + mixed.reshape(x.shape) @ p["o"]


def _feed_forward(p, x):
    h = _rms_norm(x, p["norm2"])
    hidden = jax.nn.silu(h @ p["gate"]) * (h @ p["up"]) if "gate" in p else jax.nn.gelu(h @ p["up"])
    return x + hidden @ p["down"]


def _attention_shapes(width):
    norms = {"norm1": floats(width), "norm2": floats(width)}
    return {name: floats(width, width) for name in "qkvo"} | norms


def _layer_shapes(width, *, gated=False):
    hidden = width * 11 // 4 if gated else 4 * width
    shapes = {"up": floats(width, hidden), "down": floats(hidden, width)}
    return _attention_shapes(width) | shapes | ({"gate": shapes["up"]} if gated else {})


def decoder(*, batch, length, width, layers, heads, vocab, llama=False, scanned=False):
    """A language model with a tied output layer; with `llama`, rotary positions and SwiGLU."""

    def loss(params, tokens, labels, wrap=unchanged):
        block = wrap(lambda p, x: _feed_forward(p, _attend(p, x, heads, causal=True, rotary=llama)))
        x = params["embed"][tokens]
        if scanned:
            x, _ = scan(lambda x, p: (block(p, x), None), x, params["layers"])
        else:
            for p in params["layers"]:
                x = block(p, x)
        return cross_entropy(_rms_norm(x, params["norm"]) @ params["embed"].T, labels)

    layer = _layer_shapes(width, gated=llama)
    stack = jax.tree.map(lambda s: floats(layers, *s.shape), layer) if scanned else [layer] * layers
    params = {"embed": floats(vocab, width), "norm": floats(width), "layers": stack}
    return Workload(loss, (params, ints(batch, length), ints(batch, length)), vocab)


def vit(*, batch, size, patch, width, layers, heads, classes):
    """A vision transformer with a class token."""
    side = size // patch

    def loss(params, images, labels, wrap=unchanged):
        block = wrap(lambda p, x: _feed_forward(p, _attend(p, x, heads, causal=False)))
        x = images.reshape(-1, side, patch, side, patch, 3).swapaxes(2, 3)
        x = x.reshape(len(x), side * side, -1) @ params["patch"]
        x = jnp.concatenate([jnp.broadcast_to(params["cls"], (len(x), 1, width)), x], 1)
        x += params["position"]
        for p in params["layers"]:
            x = block(p, x)
        return cross_entropy(_rms_norm(x[:, 0], params["norm"]) @ params["head"], labels)

    params = {
        "patch": floats(3 * patch * patch, width),
        "cls": floats(width),
        "position": floats(side * side + 1, width),
        "layers": [_layer_shapes(width)] * layers,
        "norm": floats(width),
        "head": floats(width, classes),
    }
    return Workload(loss, (params, floats(batch, size, size, 3), ints(batch)), classes)


def moe(*, batch, length, width, layers, heads, vocab, experts):
    """A Switch-style decoder: top-1 routing with a capacity, and a load-balancing loss."""
    capacity = batch * length * 5 // (4 * experts)

    def layer(p, x):
        x = _attend(p, x, heads, causal=True)
        h = _rms_norm(x, p["norm2"]).reshape(-1, width)
        odds = jax.nn.softmax(h @ p["router"])
        expert = odds.argmax(-1)
        chosen = jax.nn.one_hot(expert, experts)
        slot = ((chosen.cumsum(0) - 1) * chosen).sum(-1).astype(jnp.int32)
        queues = jnp.zeros((experts, capacity, width)).at[expert, slot].add(h, mode="drop")
        hidden = jax.nn.gelu(jnp.einsum("ecd,edh->ech", queues, p["up"]))
        served = jnp.einsum("ech,ehd->ecd", hidden, p["down"])
        y = served.at[expert, slot].get(mode="fill", fill_value=0) * odds.max(-1, keepdims=True)
        return x + y.reshape(x.shape), experts * jnp.sum(chosen.mean(0) * odds.mean(0))

    def loss(params, tokens, labels, wrap=unchanged):
        x, balance = params["embed"][tokens], 0.0
        for p in params["layers"]:
            x, term = wrap(layer)(p, x)
            balance += term
        logits = _rms_norm(x, params["norm"]) @ params["embed"].T
        return cross_entropy(logits, labels) + 0.01 * balance

    shapes = _attention_shapes(width) | {
        "router": floats(width, experts),
        "up": floats(experts, width, 4 * width),
        "down": floats(experts, 4 * width, width),
    }
    params = {"embed": floats(vocab, width), "norm": floats(width), "layers": [shapes] * layers}
    return Workload(loss, (params, ints(batch, length), ints(batch, length)), vocab)


def mlp(*, batch, width, layers):
    """Residual MLP blocks."""

    def loss(params, x, y, wrap=unchanged):
        for p in params:
            x = wrap(lambda p, x: x + jax.nn.gelu(x @ p["up"]) @ p["down"])(p, x)
        return jnp.mean((x - y) ** 2)

    params = [{"up": floats(width, 4 * width), "down": floats(4 * width, width)}] * layers
    return Workload(loss, (params, floats(batch, width), floats(batch, width)))


def _conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _normalized_relu(x, scale):
    return jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale)


def unet(*, batch, size, width, levels, classes=4):
    """A U-Net with batch normalization."""

    def double_conv(p, *pieces):
        x = jnp.concatenate(pieces, -1)
        for kernel, scale in p:
            x = _normalized_relu(_conv(x, kernel), scale)
        return x

    def loss(params, x, labels, wrap=unchanged):
        skips = []
        for p in params["down"]:
            skips.append(wrap(double_conv)(p, x))
            window = (1, 2, 2, 1)
            x = lax.reduce_window(skips[-1], -jnp.inf, lax.max, window, window, "VALID")
        x = wrap(double_conv)(params["middle"], x)
        for p in params["up"]:
            x = wrap(double_conv)(p, skips.pop(), x.repeat(2, 1).repeat(2, 2))
        return cross_entropy(x @ params["head"], labels)

    def convs(inputs, outputs):
        return [(floats(3, 3, n, outputs), floats(outputs)) for n in (inputs, outputs)]

    widths = [width << level for level in range(levels + 1)]
    params = {
        "down": [convs(a, b) for a, b in zip([3, *widths], widths[:-1], strict=False)],
        "middle": convs(widths[-2], widths[-1]),
        "up": [convs(3 * n, n) for n in reversed(widths[:-1])],
        "head": floats(width, classes),
    }
    return Workload(loss, (params, floats(batch, size, size, 3), ints(batch, size, size)), classes)


def resnet(*, batch, size, width, layers, classes=10):
    """Residual blocks of one convolution each, with batch normalization."""

    def loss(params, x, labels, wrap=unchanged):
        block = wrap(lambda p, x: x + _conv(_normalized_relu(x, p[1]), p[0]))
        x = _conv(x, params["stem"])
        for p in params["layers"]:
            x = block(p, x)
        return cross_entropy(x.mean((1, 2)) @ params["head"], labels)

    params = {
        "stem": floats(3, 3, 3, width),
        "layers": [(floats(3, 3, width, width), floats(width))] * layers,
        "head": floats(width, classes),
    }
    return Workload(loss, (params, floats(batch, size, size, 3), ints(batch)), classes)


def lstm(*, batch, length, width, vocab):
    """An LSTM language model, as one scan over time."""

    def loss(params, tokens, labels, wrap=unchanged):
        def step(state, pair):
            (h, c), (token, label) = state, pair
            gates = params["embed"][token] + h @ params["recurrent"]
            i, f, g, o = jnp.split(gates, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), cross_entropy(h @ params["head"], label)

        zeros = jnp.zeros((tokens.shape[1], width))
        return scan(wrap(step), (zeros, zeros), (tokens, labels))[1].mean()

    params = {
        "embed": floats(vocab, 4 * width),
        "recurrent": floats(width, 4 * width),
        "head": floats(width, vocab),
    }
    return Workload(loss, (params, ints(length, batch), ints(length, batch)), vocab)


def densenet(*, batch, size, growth, depth, classes=10):
    """DenseNet-BC with three blocks of `depth` layers. A block to checkpoint is one layer."""

    def layer(p, *pieces):
        x = jnp.concatenate(pieces, -1)
        for kernel, scale in p:
            x = _conv(_normalized_relu(x, scale), kernel)
        return x

    def loss(params, x, labels, wrap=unchanged):
        x = _conv(x, params["stem"])
        for layers, transition in params["blocks"]:
            pieces = [x]
            for p in layers:
                pieces.append(wrap(layer)(p, *pieces))
            x = wrap(layer)(transition, *pieces)
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        return cross_entropy(x.mean((1, 2)) @ params["head"], labels)

    def unit(side, inputs, outputs):
        return floats(side, side, inputs, outputs), floats(inputs)

    blocks, width = [], 2 * growth
    for _ in range(3):
        widths = range(width, width + depth * growth, growth)
        layers = [[unit(1, n, 4 * growth), unit(3, 4 * growth, growth)] for n in widths]
        blocks.append((layers, [unit(1, widths.stop, width := widths.stop // 2)]))
    params = {"stem": floats(3, 3, 3, 2 * growth), "blocks": blocks, "head": floats(width, classes)}
    return Workload(loss, (params, floats(batch, size, size, 3), ints(batch)), classes)


def _from_flax(model, blocks, inputs, vocab):
    """A language model's loss, in which each module of a class in `blocks` is a block."""

    def loss(params, *data, wrap=unchanged):
        def intercept(call, args, kwargs, context):
            module = context.module
            inside = module.parent is None or not module.path
            if inside or context.method_name != "__call__" or not isinstance(module, blocks):
                return call(*args, **kwargs)
            alone, variables = module.unbind()
            return wrap(lambda: alone.apply(variables, *args, **jax.tree.map(unchanged, kwargs)))()

        with nn.intercept_methods(intercept):
            return cross_entropy(model.apply({"params": params}, *data[:-1]), data[-1])

    params = jax.eval_shape(model.init, jax.random.key(0), *inputs)["params"]
    return Workload(loss, (params, *inputs, inputs[-1]), vocab)


def gpt2(*, batch, length, width, layers, heads, vocab):
    """The library's GPT-2, without dropout."""
    sizes = {"n_positions": length, "n_embd": width, "n_layer": layers, "n_head": heads}
    model = GPT2(GPT2Config(vocab_size=vocab, **sizes))
    return _from_flax(model, GPT2Block, [ints(batch, length)], vocab)


def bart(*, batch, length, width, layers, heads, vocab):
    """The library's BART, without dropout, with `layers` in each half."""
    halves = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in halves.items()}
    model = Bart(
        BartConfig(vocab_size=vocab, max_position_embeddings=length, d_model=width, **sizes)
    )
    return _from_flax(model, (_EncoderLayer, BartDecoderLayer), [ints(batch, length)] * 2, vocab)


def state_space(*, batch, length, width, layers, state, vocab):
    """A Mamba-style language model, whose selective recurrence is an associative scan over time."""

    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    def block(p, x):
        u, gate = jnp.split(_rms_norm(x, p["norm"]) @ p["in"], 2, -1)
        past = jnp.pad(u, ((0, 0), (len(p["conv"]) - 1, 0), (0, 0)))
        u = jax.nn.silu(sum(tap * past[:, i : i + length] for i, tap in enumerate(p["conv"])))
        step = jax.nn.softplus(u @ p["step"] - 2)[..., None]
        write, read = jnp.split(u @ p["select"], 2, -1)
        terms = jnp.exp(-step * jnp.exp(p["decay"])), step * u[..., None] * write[:, :, None]
        _, states = lax.associative_scan(combine, terms, axis=1)
        return x + ((states * read[:, :, None]).sum(-1) + u) * jax.nn.silu(gate) @ p["out"]

    def loss(params, tokens, labels, wrap=unchanged):
        apply = wrap(block)
        x, _ = scan(lambda x, p: (apply(p, x), None), params["embed"][tokens], params["layers"])
        return cross_entropy(_rms_norm(x, params["norm"]) @ params["embed"].T, labels)

    inner = 2 * width
    shapes = {"norm": (width,), "in": (width, 2 * inner), "conv": (4, inner), "out": (inner, width)}
    shapes |= {"step": (inner, inner), "select": (inner, 2 * state), "decay": (inner, state)}
    stack = {name: floats(layers, *shape) for name, shape in shapes.items()}
    params = {"embed": floats(vocab, width), "norm": floats(width), "layers": stack}
    return Workload(loss, (params, ints(batch, length), ints(batch, length)), vocab)


def neural_ode(*, batch, width, hidden, steps):
    """An MLP's flow, integrated by Runge-Kutta steps of fixed size. A block is one step."""

    def loss(params, start, end, wrap=unchanged):
        def field(t, y):
            h = jnp.tanh(y @ params["in"] + t * params["time"])
            return jnp.tanh(h @ params["middle"]) @ params["out"]

        def step(y, t, dt=1 / steps):
            k1 = field(t, y)
            k2 = field(t + dt / 2, y + dt / 2 * k1)
            k3 = field(t + dt / 2, y + dt / 2 * k2)
            k4 = field(t + dt, y + dt * k3)
            return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        y, _ = scan(wrap(step), start, jnp.arange(steps) / steps)
        return jnp.mean((y - end) ** 2)

    params = {
        "in": floats(width, hidden),
        "time": floats(hidden),
        "middle": floats(hidden, hidden),
        "out": floats(hidden, width),
    }
    return Workload(loss, (params, floats(batch, width), floats(batch, width)))


def force_field(*, atoms, edges, width, layers, basis=32):
    """A SchNet-style graph network, fitted to forces: the loss holds its energy's gradient."""

    def loss(params, positions, kinds, senders, receivers, forces, wrap=unchanged):
        def interact(p, h, radial):
            filters = jax.nn.silu(radial @ p["radial"]) @ p["filter"]
            messages = jax.ops.segment_sum((h @ p["in"])[senders] * filters, receivers, atoms)
            return h + jax.nn.silu(messages * (atoms / edges)) @ p["out"]

        def energy(positions):
            distances = jnp.sqrt(
                jnp.sum((positions[senders] - positions[receivers]) ** 2, -1) + 0.1
            )
            radial = jnp.exp(-4 * (distances[:, None] - jnp.linspace(0, 5, basis)) ** 2)
            h = kinds @ params["embed"]
            for p in params["layers"]:
                h = wrap(interact)(p, h, radial)
            return jnp.sum(jax.nn.silu(h) @ params["head"])

        return jnp.mean((-jax.grad(energy)(positions) - forces) ** 2)

    layer = {name: floats(width, width) for name in ("filter", "in", "out")}
    layer["radial"] = floats(basis, width)
    params = {"embed": floats(8, width), "layers": [layer] * layers, "head": floats(width, 1)}
    data = floats(atoms, 3), floats(atoms, 8), ints(edges), ints(edges), floats(atoms, 3)
    return Workload(loss, (params, *data), atoms)


def contrastive(*, batch, length, width, layers, heads, vocab):
    """Two transformer towers under CLIP's loss, which compares each example with all the others."""

    def loss(params, patches, tokens, wrap=unchanged):
        block = wrap(lambda p, x: _feed_forward(p, _attend(p, x, heads, causal=False)))

        def encode(tower, x):
            x += tower["position"]
            for p in tower["layers"]:
                x = block(p, x)
            pooled = x.mean(1) @ tower["project"]
            return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

        images = encode(params["image"], patches @ params["patch"])
        logits = 10 * images @ encode(params["text"], params["embed"][tokens]).T
        pairs = jnp.arange(len(logits))
        return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2

    tower = {
        "position": floats(length, width),
        "layers": [_layer_shapes(width)] * layers,
        "project": floats(width, width),
    }
    params = {
        "image": tower,
        "text": tower,
        "patch": floats(48, width),
        "embed": floats(vocab, width),
    }
    return Workload(loss, (params, floats(batch, length, 48), ints(batch, length)), vocab)
