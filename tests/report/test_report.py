import dataclasses
import itertools
import pickle
import re

import jax
import pytest
from flax import linen as nn
from flax import nnx
from jax import numpy as jnp

import jaxckpt
from jaxckpt import report
from jaxckpt._base.quirks import quirks_of
from jaxckpt._base.sizes import format_seconds

DEPTH, ROWS, WIDTH, HIDDEN = 6, 1024, 32, 128
W = jax.ShapeDtypeStruct((DEPTH, WIDTH, HIDDEN), jnp.float32)
X = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)
HIDDEN_BYTES = ROWS * HIDDEN * 4


def block(x, w):
    hidden = jaxckpt.name(jnp.tanh(x @ w), "hidden")
    return x + hidden @ w.T


def unrolled(layer):
    def loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return x.mean()

    return loss


def scanned(layer):
    return lambda weights, x: jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].mean()


def compiled_memory(loss):
    step = jax.jit(jax.value_and_grad(loss)).lower(W, X)
    return step.compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes


def named(arrays):
    return sum(a.size for a in arrays if a.name == "hidden")


@pytest.mark.parametrize("stack", [unrolled, scanned])
def test_plain_step(stack):
    found = report(stack(block), W, X)
    assert found.memory == compiled_memory(stack(block))
    assert sum(a.size for a in found.peak) == pytest.approx(found.memory, rel=0.25)
    assert max(size for _, size in found.timeline) == pytest.approx(found.memory, rel=0.25)
    assert [x for x, _ in found.timeline] == sorted(x for x, _ in found.timeline)
    assert named(found.kept) == DEPTH * HIDDEN_BYTES
    assert (found.recomputed, found.checkpoints, found.warnings) == ((), (), ())
    assert found.parameters == DEPTH * WIDTH * HIDDEN * 4
    largest = found.kept[0]
    assert (largest.shape, largest.dtype, largest.role) == ((ROWS, HIDDEN), "float32", "kept")
    assert largest.source == f"test_report.py:{block.__code__.co_firstlineno + 1}"
    assert largest.code.startswith("hidden = ")
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("stack", "checkpoint"), [(unrolled, jaxckpt.checkpoint), (scanned, jax.checkpoint)]
)
def test_checkpoints_that_work(stack, checkpoint):
    loss = stack(checkpoint(block))
    found = report(loss, W, X)
    assert found.memory == compiled_memory(loss)
    assert sum(a.size for a in found.peak) == pytest.approx(found.memory, rel=0.4)
    assert (named(found.kept), named(found.recomputed)) == (0, DEPTH * HIDDEN_BYTES)
    (site,) = found.checkpoints
    assert (site.calls, site.memory_without) == (DEPTH, compiled_memory(stack(block)))
    assert found.extra_flops == pytest.approx(1 / 6, rel=0.1)
    assert not found.warnings
    assert found.seconds != found.baseline_seconds == report(stack(block), W, X).seconds


def test_what_a_policy_keeps():
    layer = jaxckpt.checkpoint(block, policy=jaxckpt.policies.names("hidden"))
    found = report(scanned(layer), W, X)
    assert (named(found.kept), named(found.recomputed)) == (DEPTH * HIDDEN_BYTES, 0)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (jax.checkpoint(scanned(block)), "comes back at once"),
        (jaxckpt.checkpoint(unrolled(block)), "comes back at once"),
        (unrolled(jax.checkpoint(block, prevent_cse=False)), "XLA merges"),
    ],
)
def test_checkpoints_that_save_nothing(loss, cause):
    (warning,) = report(loss, W, X).warnings
    assert re.match(r"The checkpoint at test_report.py:\d+ saves nothing", warning)
    assert cause in warning


def test_stock_checkpoints_are_flagged_only_where_xla_merges_them():
    warnings = report(unrolled(jax.checkpoint(block)), W, X).warnings
    hold = quirks_of().barriers_hold
    assert ["Use jaxckpt.checkpoint" in w for w in warnings] == ([] if hold else [True])


def test_an_idle_checkpoint_among_useful_ones():
    def loss(weights, x):
        x = jax.checkpoint(lambda w: jnp.sin(w).mean())(weights[0, 0]) * x
        return scanned(jax.checkpoint(block))(weights, x)

    found = report(loss, W, X)
    (warning,) = found.warnings
    assert len(found.checkpoints) == 2
    assert f"test_report.py:{loss.__code__.co_firstlineno + 1} saves nothing" in warning


def test_planned_step():
    loss = unrolled(block)
    plan = jaxckpt.plan(loss, W, X, budget="40%", objective="flops")
    found = report(loss, W, X, plan=plan)
    assert (found.label, found.memory) == ("planned step", plan.memory)
    assert (found.seconds, found.baseline_seconds) == (plan.seconds, plan.baseline_seconds)
    assert f"{format_seconds(plan.seconds)}  modelled" in str(found)
    assert sum(a.size for a in found.peak) == pytest.approx(plan.memory, rel=0.4)
    assert 0 < named(found.peak) <= named(found.kept) < DEPTH * HIDDEN_BYTES / 2
    assert plan.actions[0].endswith("micro-batches")
    # Memory rises and falls once for each micro-batch.
    sizes = [size for _, size in found.timeline]
    tops = sum(a < max(sizes) == b for a, b in itertools.pairwise(sizes))
    assert tops > 1 and sizes[-1] < max(sizes) / 2
    with pytest.raises(ValueError, match="doesn't match"):
        report(lambda w, x: block(x, w[0]).sum(), W, X, plan=plan)
    with pytest.raises(TypeError, match="not a Plan"):
        report(loss, W, X, plan="40%")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(WIDTH)(jnp.tanh(nn.Dense(HIDDEN)(x)))


class Stack(nn.Module):
    layer: type = Block

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = self.layer()(x)
        return x


def linen_report(model):
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    return report(lambda variables, x: model.apply(variables, x).mean(), variables, X)


def modules(arrays):
    return {a.module for a in arrays if a.shape == (ROWS, HIDDEN)}


def test_linen_modules():
    found = linen_report(Stack())
    assert modules(found.kept) == {f"Stack/Block_{i}" for i in range(3)}
    assert "Stack/Block_*" in str(found)
    assert "Stack/Block_*" in found.advice[-1]
    again = linen_report(Stack(jaxckpt.linen.checkpoint(Block))).recomputed
    assert {m.removesuffix("/Dense_1") for m in modules(again)} == modules(found.kept)


def test_nnx_modules_with_state_are_left_as_they_were():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
            self.norm = nnx.BatchNorm(HIDDEN, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(self.linear(x)))

    model = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
    before = jax.tree.leaves(model)
    found = report(lambda model, x: (model(x) ** 2).mean(), model, X)
    assert "linear" in modules(found.peak)
    assert found.parameters == (WIDTH + 3) * HIDDEN * 4
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))


def test_advice_for_one_large_array():
    def loss(x, *, scale):
        return jax.nn.logsumexp(scale * x @ x.T, axis=1).mean(), "aux"

    found = report(loss, X, kwargs={"scale": 2.0}, has_aux=True)
    assert any(f"One array, f32[{ROWS},{ROWS}]" in line for line in found.advice)


def test_a_step_with_no_working_memory():
    found = report(lambda w: 2 * w, 1.0)
    assert (found.memory, found.peak) == (0, ())
    assert "0 B  from the compiler" in str(found)
    assert "outweigh the working memory" in found.advice[0]


def test_users_text_is_escaped():
    def loss(w, x):
        with jax.named_scope("<i>scope"):
            return (jaxckpt.name(jnp.tanh(x @ w[0]), "<script>$\x1b") ** 2).sum()  # <b>&

    found = report(loss, W, X)
    page = dataclasses.replace(found, device="<u>")._repr_html_()
    assert not re.search("<script|<i>|<u>|# <b>", page)
    for text in ("&lt;script&gt;", "&lt;i&gt;scope", "# &lt;b&gt;&amp;", "&lt;u&gt;"):
        assert text in page
    assert "<script>$\\x1b" in str(found)
    assert max(map(len, str(found).splitlines())) <= 100
