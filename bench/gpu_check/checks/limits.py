"""Steps at the limits of the card and of the host, with default settings."""

import contextlib
import io
import re
import warnings

import jax
import numpy as np
import psutil
from jax import lax
from jax import numpy as jnp

import jaxckpt
from bench.gpu_check.rows import Check, Row, error_row
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.target import target_of

GiB = 1 << 30


def _capacity(setting):
    return 1 << 20 if setting.toy else target_of((), None, arguments=0).capacity()


def _against_slices(loss, weights, x, *, fills=False, **limits):
    """The rows for a gradient whose batch is too large for its plain form."""
    step = jaxckpt.jit(jaxckpt.grad(loss), **limits)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = jax.device_get(step(weights, x))
    plan = step.plan(weights, x)
    words = format_size(plan.memory)
    yield Row("it runs, in", words, format_size(plan.budget), plan.memory <= plan.budget)
    if fills:
        # A plan seldom needs all of its budget, so the rest is taken too.
        rest = jnp.zeros(((plan.budget - plan.memory) >> 20, 1 << 20), jnp.uint8)
        again = jax.device_get(step(weights, x))
        yield error_row(f"again, beside {format_size(rest.nbytes)} more", again, found, 5e-2)
        del rest
    untuned = [str(each.message) for each in warned if "untuned" in str(each.message)]
    yield Row("its kernels", untuned[0] if untuned else "tuned", "tuned", not untuned)

    @jax.jit
    def by_hand(weights, x):
        parts = lax.map(lambda rows: jax.grad(loss)(weights, rows), x.reshape(64, -1, x.shape[1]))
        return parts.astype(jnp.float32).mean(0)

    yield error_row("gradients against 64 slices by hand", found, by_hand(weights, x), 5e-2)


def _random(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape, jnp.bfloat16)


def _untunable(setting):
    """The logits alone are larger than the card, so the tuner can't hold their matmul's result."""
    capacity, (width, vocab) = _capacity(setting), (8, 256) if setting.toy else (256, 1 << 16)
    rows = -(-3 * capacity // (4 * vocab * 1024)) * 1024

    def loss(head, x):
        return jax.nn.logsumexp((x @ head).astype(jnp.float32), -1).mean()

    head = _random(width, vocab) / width**0.5
    yield from _against_slices(loss, head, _random(rows, width), memory=capacity // 2)


def _auto(setting):
    """Its residuals are over twice the card, and all that "auto" finds must be there to have."""
    layers, width = (4, 8) if setting.toy else (32, 1024)
    rows = 64 if setting.toy else _capacity(setting) // (layers * width * 2) // 1024 * 1024

    def loss(weights, x):
        x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w) / layers, None), x, weights)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    weights = _random(layers, width, width) / width**0.5
    yield from _against_slices(loss, weights, _random(rows, width), fills=not setting.toy)


def _pinned(setting):
    """State of 70 GiB, which is over XLA's default cap, made and updated on the host."""
    shapes = [jax.ShapeDtypeStruct((4, 64, 64) if setting.toy else (70, 8192, 8192), "float32")] * 4
    if not setting.toy and (free := psutil.virtual_memory().available) < 84 * GiB:
        yield Row("70 GiB", f"skipped: the host has {format_size(free)} free")
        return

    def update(state, rate):
        state = [rate * x + 1 for x in state]
        return state, [(x.min(), x.max()) for x in state]

    def init(value):
        return [jnp.full(like.shape, value + i) for i, like in enumerate(shapes)]

    limits = {"memory": "1GiB", "offload": True} if setting.toy else {"memory": "4GiB"}
    step = jaxckpt.jit(update, donate_argnums=0, **limits)
    plan = step.plan(shapes, np.float32(2))
    state = jaxckpt.jit(init, offload=True, out_shardings=plan.in_shardings[0])(np.float32(1))
    state, extremes = step(state, np.float32(2))
    right = np.array_equal(extremes, [[2 * i + 3] * 2 for i in range(len(shapes))])
    yield Row("every value is updated", format_size(plan.host_memory), "", right)
    yield Row("the host then has free", format_size(psutil.virtual_memory().available))


def _train(setting):
    from jaxckpt._cli import main

    sizes = ["--layers", "1", "--width", "32", "--seq-len", "16"] if setting.toy else []
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        status = main(["train", "--memory", "auto", "--steps", "10", "--log-every", "1", *sizes])
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", printed.getvalue())]
    falls = status == 0 and len(losses) == 10 and losses[-1] < losses[0]
    yield Row("the loss falls", " to ".join(map(str, losses[:1] + losses[-1:])), "", falls)


CHECKS = {
    "a plain step that can't be tuned": Check(_untunable, alone=True, seconds=60),
    "auto": Check(_auto, alone=True, seconds=60),
    "over 64 GiB pinned": Check(_pinned, alone=True, seconds=120),
    "jaxckpt train": Check(_train, alone=True, seconds=60),
}
