"""The losses and steps of the plans in `released/`. Their code must stay as it is.

Run as a script with a release on the path, it saves that release's plans for this JAX:
`python released_models.py FOLDER NAME...`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax import numpy as jnp

import jaxckpt
import jaxckpt.nnx


def normal(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(values / shape[-2] ** 0.5)


def mlp(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def language_model(params, tokens):
    x = params["table"][tokens]
    for w in params["layers"]:
        scores = jnp.einsum("bqd,bkd->bqk", x @ w, x)
        x = x + jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)) @ x
    odds = jax.nn.log_softmax(x @ params["table"].T)
    return -jnp.take_along_axis(odds, tokens[..., None], -1).mean()


def recurrent(w, xs):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return h, None

    return jnp.mean(lax.scan(step, xs[0], xs)[0] ** 2)


def normalized_convnet(kernels, x):
    for kernel in kernels:
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jnp.tanh(x - x.mean((0, 1, 2)))
    return jnp.mean(x**2)


def contrastive(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jax.nn.logsumexp(x @ x.T, axis=1).mean()


def with_branch(weights, x):
    x = lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x @ weights[0])
    return mlp(weights[1:], x[:, :32] + jnp.roll(x, 1, 0)), {"largest": x.max()}


def scanned_contrastive(weights, x):
    x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)
    return jax.nn.logsumexp(x @ x[:256].T, axis=1).mean()


_SQUARES = [normal(i, 32, 32) for i in range(6)]
_WIDE = [normal(0, 8, 512), normal(1, 512, 512), normal(2, 512, 8)]
# For each model: its loss, its arguments and the options of its plan.
MODELS = {
    "mlp": (mlp, (_SQUARES, 20 * normal(9, 1024, 32)), {"budget": "30%"}),
    "language_model": (
        language_model,
        ({"table": 9 * normal(0, 512, 32), "layers": _SQUARES[:2]}, jnp.arange(256)[None]),
        {"budget": "50%"},
    ),
    "recurrent": (recurrent, (_SQUARES[0], normal(1, 200, 1, 32)), {"budget": "30%"}),
    "normalized_convnet": (
        normalized_convnet,
        ([normal(i, 3, 3, 8, 8) for i in range(6)], normal(9, 4, 32, 32, 8)),
        {"budget": "min"},
    ),
    "contrastive": (contrastive, (_WIDE, 9 * normal(9, 256, 8)), {"budget": "min"}),
    "scanned_contrastive": (
        scanned_contrastive,
        (normal(0, 6, 16, 16), 20 * normal(1, 512, 16)),
        {"budget": "40%"},
    ),
    "with_branch": (
        with_branch,
        (_SQUARES, 20 * normal(9, 1024, 32)),
        {"budget": "min", "has_aux": True},
    ),
}


def descent(gradient):
    """A whole step for a loss's gradient function."""

    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient(weights, x))

    return step


def scanned(weights, x):
    return jnp.mean(lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)[0] ** 2)


def nnx_step(model, optimizer, x):
    _, gradients = jaxckpt.nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, gradients)


def nnx_arguments():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 256, rngs=rngs), jnp.tanh, nnx.Linear(256, 4, rngs=rngs))
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param), normal(9, 512, 8)


_STACKED = jnp.stack(_SQUARES), 20 * normal(9, 256, 32)
# For each whole step: its function, its arguments and the options of its plan.
STEPS = {
    "fitting": (descent(jax.grad(mlp)), MODELS["mlp"][1], {"memory": "1GiB"}),
    "stock": (descent(jax.grad(mlp)), MODELS["mlp"][1], {"memory": "50%", "donate_argnums": 0}),
    "offloaded": (
        descent(jaxckpt.grad(scanned)),
        _STACKED,
        {"memory": "80%", "host_memory": "1MiB", "offload": True, "donate_argnums": 0},
    ),
}

if __name__ == "__main__":
    folder, version = Path(sys.argv[1]), f"jax-{jax.__version__}"
    for name in sys.argv[2:]:
        if name in MODELS:
            loss, args, options = MODELS[name]
            plan = jaxckpt.plan(loss, *args, **options)
        elif name in STEPS:
            function, args, options = STEPS[name]
            plan = jaxckpt.jit(function, **options).plan(*args)
        else:
            step = jaxckpt.nnx.jit(nnx_step, memory="30%", donate_argnums=(0, 1))
            plan = step.plan(*nnx_arguments())
        plan.save(folder / f"{name}.{version}.json")
