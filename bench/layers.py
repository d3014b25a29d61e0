"""Each layer's gradient step beside its peer's: `python -m bench.layers [NAME ...]`."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax
from jax import numpy as jnp

from bench import layers_plain as plain
from bench.timing import best_times, run_torch
from jaxckpt import layers
from jaxckpt._base.costs import flops
from jaxckpt._base.memory import working_memory
from jaxckpt._base.sizes import format_size
from jaxckpt.models.densenet import DenseNet

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return jnp.asarray(RNG.standard_normal(shape, np.float32) * np.float32(scale))


def compare(title, losses, args, *, argnums=None, repeats, peers=None):
    """Prints the memory, FLOPs and time of each loss's gradient step, and returns our time."""
    calls, costs = dict(peers or {}), {}
    for name, loss in losses.items():
        step = jax.jit(jax.value_and_grad(loss, argnums or range(len(args)))).trace(*args)
        compiled = step.lower().compile()
        calls[name] = functools.partial(compiled, *args)
        costs[name] = working_memory(compiled), flops(step.jaxpr.jaxpr)
    times = best_times(calls, repeats=repeats, warmup=0)
    print(title)
    for name, time in times.items():
        line = f"  {name:10} {time * 1e3:9.1f} ms {time / times['jaxckpt']:6.2f}x"
        if name in costs:
            memory, work = costs[name]
            line += f" {format_size(memory):>11} {memory / costs['jaxckpt'][0]:6.1f}x"
            line += f" {work / 1e9:9.1f} GFLOP" if work else ""
        print(line, flush=True)
    return times["jaxckpt"]


def squared(layer, **options):
    return lambda *args: jnp.square(layer(*args, **options)).sum()


def domain_transform():
    for shape in ((2, 21, 128, 128), (1, 21, 321, 321)):
        x, w = normal(*shape), jax.nn.sigmoid(normal(shape[0], 1, *shape[2:]))
        losses = {
            "jaxckpt": squared(layers.domain_transform),
            "scan": squared(plain.domain_transform),
        }
        title = f"Domain transform, {shape}, input {format_size(x.nbytes)}"
        ours = compare(title, losses, (x, w), repeats=30)
        if time := run_torch(Path(__file__).with_name("layers_torch.py"), *shape):
            print(f"  {'torch':10} {time * 1e3:9.1f} ms {time / ours:6.2f}x")


def rips():
    from gudhi.sklearn.rips_persistence import RipsPersistence

    forward = RipsPersistence([0, 1], homology_coeff_field=2).fit_transform

    def loss(points):
        return sum(jnp.square(jnp.diff(d.bars)).sum() for d in layers.rips_persistence(points))

    for count in (300, 1000):
        points = normal(count, 3)
        peers = {"GUDHI": functools.partial(forward, [np.asarray(points)])}
        title = f"Rips, {count} points, H0 and H1; GUDHI is forward only"
        compare(title, {"jaxckpt": loss}, (points,), repeats=10, peers=peers)


def densenet():
    images, labels = normal(8, 224, 224, 3), jnp.arange(8)
    shapes = jax.eval_shape(DenseNet().init, jax.random.key(0), images)
    variables = jax.tree.map(lambda x: normal(*x.shape, scale=0.05) + (x.ndim == 1), shapes)

    def loss(model, params, statistics, images):
        variables = {"params": params, "batch_stats": statistics}
        logits, _ = model.apply(variables, images, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    models = {
        "jaxckpt": DenseNet(),
        "plain": plain.DenseNet(),
        "nn.remat": plain.DenseNet(remat=True),
    }
    losses = {name: functools.partial(loss, model) for name, model in models.items()}
    args = variables["params"], variables["batch_stats"], images
    compare(f"DenseNet-121, {images.shape}", losses, args, argnums=(0,), repeats=3)


def cross_entropy():
    labels = jnp.asarray(RNG.integers(50257, size=8192))
    args = normal(8192, 768), normal(768, 50257, scale=0.02), labels
    losses = {"jaxckpt": layers.linear_cross_entropy, "plain": plain.linear_cross_entropy}
    title = "Cross-entropy, 8192 tokens, 768 features, 50257 classes"
    compare(title, losses, args, argnums=(0, 1), repeats=2)


def attention():
    args = [normal(1, 8192, 4, 64) for _ in range(3)]
    peers = {"jaxckpt": layers.attention, "plain": jax.nn.dot_product_attention}
    for is_causal in (False, True):
        losses = {name: squared(peer, is_causal=is_causal) for name, peer in peers.items()}
        compare(f"Attention, {args[0].shape}, {is_causal=}", losses, args, repeats=3)


if __name__ == "__main__":
    benchmarks = {
        f.__name__: f for f in (domain_transform, rips, densenet, cross_entropy, attention)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; default: all")
    names = parser.parse_args().names or list(benchmarks)
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(f"jax {jax.__version__} on {jax.default_backend()}. Ratios are to jaxckpt.")
    for name in names:
        benchmarks[name]()
