import warnings

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.driver import fusing, planning
from jaxckpt._planner.frontend.attention.signatures import Signature
from jaxckpt.layers._attention import cudnn_call
from jaxckpt.layers._attention.kernel import Empty, Fill, Kernel, Operands
from tests.planner.attention import styles
from tests.planner.checks import assert_close, compiled_step, memory
from tests.planner.fuzz import compare, programs
from tests.planner.fuzz.pieces import kernels

SIZES = {"batch": 4, "length": 64}
SAYS = "runs the attention at styles.py:"


@pytest.fixture(scope="module")
def planned():
    loss, args = styles.problem(styles.PROVED["two wheres"][0], **SIZES)
    return loss, args, jaxckpt.plan(loss, *args, budget="50%", fuse_attention=True)


@pytest.mark.slow
def test_the_plan_says_so_and_survives_a_file(planned, tmp_path, compiles):
    loss, args, plan = planned
    assert plan.actions[0].startswith(SAYS) and "causal, a mask" in plan.actions[0]
    plan.save(tmp_path / "plan.json")
    planning.forget()
    loaded = jaxckpt.Plan.load(tmp_path / "plan.json")
    step, plain = compiled_step(loaded.apply(loss), *args), compiled_step(loss, *args)
    assert loaded == plan and not compiles
    assert memory(step) == plan.memory <= memory(plain) / 2 == plan.baseline_memory / 2
    assert "fused_attention" in step.as_text()
    assert_close(step(*args), plain(*args))


def test_it_is_refused_for_another_loss(planned):
    _, args, plan = planned
    other, _ = styles.problem(styles.UNPROVEN["soft cap"][0], **SIZES)
    with pytest.raises(ValueError, match="doesn't match"):
        jax.eval_shape(plan.apply(other), *args)


@pytest.mark.parametrize(
    ("options", "cudnn", "other"),
    [
        ({}, fusing.CUDNN, ""),
        ({"objective": "flops"}, "", ""),
        ({"fuse_attention": False}, "", ""),
        ({"fuse_attention": True, "objective": "flops"}, fusing.CUDNN, fusing.XLA),
    ],
)
def test_the_option(options, cudnn, other):
    chosen = [fusing.rewrite_for(planning.Options(**options), has_cudnn=has) for has in (1, 0)]
    assert chosen == [cudnn, other]


def test_a_cpu_gets_tiles_by_default_only_for_long_attention():
    def kernels(length):
        loss, args = styles.problem(styles.PROVED["where"][0], batch=1, length=length)
        planned, target = prepare(loss, args, None, 0, False, None)
        return planned.variant(planned.fused(target)).kernels

    assert kernels(256) and not kernels(128)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.grad, lambda f: f], ids=["gradient", "forward"])
def test_a_stock_step_with_a_checkpointed_scan(transform):
    mask = np.tri(64, dtype=bool)
    attend = jax.checkpoint(styles.masking(lambda s, d, real: jnp.where(mask & real, s, -1e30)))

    def layers(q, k, v, real):
        return jax.lax.scan(lambda x, _: (attend(x, k, v, real), None), q, length=2)[0]

    loss, args = styles.problem(layers, **SIZES)
    step = jaxckpt.jit(transform(loss), memory="80%", fuse_attention=True)
    assert any(line.startswith(SAYS) for line in step.plan(*args).actions)
    assert_close(step(*args), jax.jit(transform(loss))(*args), 1e-4)


def test_a_bad_option_is_an_error():
    with pytest.raises(ValueError, match="fuse_attention='flash' must be"):
        jaxckpt.grad(jnp.sum, budget="min", fuse_attention="flash")


def test_a_budget_that_the_plain_step_meets_changes_nothing(planned):
    loss, args, _ = planned
    plan = jaxckpt.plan(loss, *args, budget="100%", fuse_attention=True)
    assert plan.actions == ("runs the plain step",)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jitted"])
def test_losses_that_close_over_other_masks_share_no_plan(wrap):
    def loss_with(mask):
        attend = styles.masking(lambda s, d, real: jnp.where(mask, s, -1e30))
        return styles.problem(wrap(attend), **SIZES)

    causal = np.tri(64, dtype=bool)
    for mask in (causal, causal & ~np.tri(64, k=-9, dtype=bool)):
        loss, args = loss_with(mask)
        with warnings.catch_warnings(action="error"):
            step = jaxckpt.value_and_grad(loss, budget="80%", fuse_attention=True)
            assert_close(step(*args), compiled_step(loss, *args)(*args))


def signature(*masks):
    kernel = Kernel(0.3, None, 0, len(masks), fill=Fill(-1e4), empty=Empty.MEAN)
    shapes = Operands((8, 24, 8, 8), *[(8, 24, 4, 8)] * 2, masks=masks)
    return Signature(kernel._replace(implementation="cudnn"), shapes, np.dtype(jnp.bfloat16))


def test_the_check_keeps_how_each_mask_broadcasts():
    small = fusing.shortened(signature((8, 1, 1, 24), (1, 8, 24, 24), (8, 1, 24, 1)))
    assert small.shapes.masks == ((2, 1, 1, 24), (1, 4, 24, 24), (2, 1, 24, 1))


@pytest.mark.slow
def test_the_check_passes_a_right_kernel_and_fails_a_wrong_one(written_cudnn, monkeypatch):
    def acausal(settings, *arrays, forward=cudnn_call.forward):
        return forward(settings._replace(causal=False), *arrays)

    check, small = fusing.fault_of.__wrapped__, fusing.shortened(signature((8, 1, 1, 24)))
    assert check(small, jax.devices()[0]) is None
    monkeypatch.setattr(cudnn_call, "forward", acausal)
    assert "is off by" in check(small, jax.devices()[0])


@pytest.mark.slow
@pytest.mark.parametrize("layer", kernels.ATTENTION)
def test_random_programs(layer):
    drawn = programs.program(3, layers=[layer], modules=["dense"])
    fused = prepare(drawn.loss, drawn.args, None, 0, True, None)[0].variant(fusing.XLA)
    assert fused.kernels
    assert compare.forced(drawn, 3) == compare.EQUAL
