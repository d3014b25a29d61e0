import jax
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt import models
from jaxckpt._planner.costs.attention import work_of
from jaxckpt._planner.emit.step import PlannedStep, plain_step
from jaxckpt._planner.frontend.attention.rewrite import FusedAttention
from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.frontend.written import in_order
from tests.planner.attention import styles
from tests.planner.attention.styles import PROVED, UNPROVEN, problem
from tests.planner.checks import assert_close, quickly

CAUSAL = PROVED["where"][0]


def fusion_of(loss, args, implementation="tiles"):
    call = trace(loss, args, {}, 0, False, arrays=(jax.Array, jax.ShapeDtypeStruct))
    call.capture.discard()
    return FusedAttention(call.program, implementation), call


def fused_step(fusion):
    graph = fusion.program().graph
    return PlannedStep(graph, in_order(graph)).whole


def assert_same_step(fusion, call, tolerance=1e-5):
    program, inputs = call.program, call.inputs

    def both(*inputs):
        return fused_step(fusion)(*inputs), plain_step(program.step, program.outputs)(*inputs)

    assert_close(*quickly(both, *inputs)(*inputs), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("style", PROVED)
def test_it_is_proved_and_gives_the_same_gradients(style):
    attend, words = PROVED[style]
    loss, args = problem(attend)
    fusion, call = fusion_of(loss, args)
    assert {*map(str, fusion.kernels), *fusion.left()} == {words}
    # Adding -10,000 rounds the scores of a row that is all padding.
    assert_same_step(fusion, call, 2e-3 if style == "mild padding" else 1e-5)


@pytest.mark.parametrize("style", PROVED)
def test_in_half_precision_cudnn_can_take_it(style):
    loss, args = problem(PROVED[style][0], length=64, dtype=jnp.bfloat16)
    shapes = fusion_of(loss, args, "cudnn")[0].kernels[0].shapes
    shared = 2 if "grouped" in PROVED[style][1] else 4
    assert shapes[:2] == ((3, 64, 4, 8), (3, 64, shared, 8))


@pytest.mark.parametrize("style", UNPROVEN)
def test_what_is_not_proved_stays_with_its_reason(style):
    attend, reason = UNPROVEN[style]
    fusion = fusion_of(*problem(attend))[0]
    assert not fusion.kernels
    assert [reason in line and "styles.py:" in line for line in fusion.left()] == [True] * bool(
        reason
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": jnp.float32}, "float32"),
        ({"size": 264}, "larger than 256"),
        ({"length": 32}, "too short"),
        ({"length": 65}, "even lengths"),
    ],
)
def test_what_cudnn_does_not_take_stays(options, reason):
    loss, args = problem(PROVED["padding"][0], **{"length": 64, "dtype": jnp.bfloat16} | options)
    fusion = fusion_of(loss, args, "cudnn")[0]
    assert not fusion.kernels and reason in fusion.left()[0]


def test_a_result_that_stays_in_float32_is_not_rounded():
    _, ((q, k, v), *_) = problem(CAUSAL, length=64, dtype=jnp.bfloat16)
    fusion = fusion_of(lambda q: styles.widened(q, k, v, None).sum(), [q], "cudnn")[0]
    assert not fusion.kernels and "float32" in fusion.left()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{"batch": 1}, {"shared": 1}, {"heads": 1, "shared": 1}, {"length": 2, "size": 5}]
)
@pytest.mark.parametrize("style", ["matmuls", "grouped", "flax padded"])
def test_axes_of_one_and_of_equal_extents(style, sizes):
    loss, args = problem(PROVED[style][0], **sizes)
    fusion, call = fusion_of(loss, args)
    assert [each.kernel.right for each in fusion.kernels] == [0]
    assert_same_step(fusion, call)


def in_a_scan(q, k, v, real):
    mask = jnp.tri(q.shape[1], dtype=bool)

    @jaxckpt.checkpoint
    def layer(x, window):
        near = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])[None] < window
        scores = jnp.where(mask & near, styles.scores_of(x, k), -1e30)
        return x + styles.mixed(scores, x, v), x.sum()

    out, sums = lax.scan(layer, q, jnp.array([3, 100, 5]), reverse=True)
    return out + sums[0] / 100


def in_a_branch(q, k, v, real):
    turns = np.cos(np.arange(q.shape[3], dtype=np.float32))
    attend = jax.jit(jax.checkpoint(lambda q, *rest: PROVED["numpy mask"][0](q * turns, *rest)))
    return lax.cond(real[0, 0], lambda: attend(q, k, v, real), lambda: q) + attend(-q, k, v, real)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attend", "words"),
    [(in_a_scan, "causal, a mask)"), (in_a_branch, "causal), in 2 places")],
)
def test_it_is_found_inside_calls_loops_and_branches(attend, words):
    loss, args = problem(attend)
    fusion, call = fusion_of(loss, args)
    assert [line.endswith(words) for line in fusion.done()] == [True]
    assert_same_step(fusion, call)


def test_a_custom_rule_is_kept():
    attend = jax.custom_jvp(lambda q, k, v: CAUSAL(q, k, v, jnp.ones(q.shape[:2], bool)))
    attend.defjvp(lambda primals, tangents: (attend(*primals), tangents[0]))
    assert_same_step(*fusion_of(*problem(lambda q, k, v, real: attend(q, k, v))))


@pytest.mark.slow
def test_a_rule_beside_it_still_reads_what_it_closes_over():
    signs = np.resize(np.float32([1, -1, 2]), 8)
    flip = jax.custom_vjp(lambda x: x)
    flip.defvjp(lambda x: (x, None), lambda _, g: (g * np.flip(signs) + signs,))
    fusion, call = fusion_of(*problem(lambda q, *rest: in_a_branch(flip(q), *rest)))
    assert fusion.kernels
    assert_same_step(fusion, call)


def test_a_row_that_is_all_minus_infinity_is_still_nan():
    attend = styles.masking(lambda s, d, real: jnp.where(real, s, -jnp.inf))
    loss, args = problem(attend)
    fusion, call = fusion_of(loss, args)
    (value,), _ = quickly(fused_step(fusion), *call.inputs)(*call.inputs)
    assert np.isnan(value) and np.isnan(loss(*args))


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, d, real: s * 64 + jnp.where((d >= 0) & real, 0, -1e9),
        lambda s, d, real: jnp.where(d >= 0, s * 4096, -1e3),
    ],
    ids=["not rounded away by the fill", "below the fill"],
)
def test_large_scores_meet_a_finite_fill_as_written(masked):
    loss, args = problem(styles.masking(masked))
    fusion, call = fusion_of(loss, args)
    (value,), _ = quickly(fused_step(fusion), *call.inputs)(*call.inputs)
    assert fusion.kernels
    assert_close(value, quickly(loss, *args)(*args), 1e-3)


def test_a_dense_mask_and_a_backward_pass_cost_more():
    def work(style):
        loss, args = problem(PROVED[style][0], length=64, size=128, dtype=jnp.bfloat16)
        graph = fusion_of(loss, args, "cudnn")[0].program().graph
        nodes = (graph.nodes[n] for n in (*graph.step.forward, *graph.step.backward))
        return [work_of(graph, node) / node.flops for node in nodes if "attention" in node.op]

    lengths, dense = work("two wheres"), work("every other")
    assert lengths[0] == 1 < lengths[1] and 1.5 < dense[0] / lengths[0] < 2.5


def test_a_long_mask_is_proved_without_being_made():
    shapes = jax.eval_shape(lambda: problem(CAUSAL, length=2)[1])
    long = jax.tree.map(lambda x: x.update(shape=(3, 2**20, *x.shape[2:])), shapes)
    (found,) = fusion_of(problem(PROVED["window"][0])[0], long)[0].kernels
    assert (found.kernel.left, found.kernel.right) == (4, 0)


def llama():
    config = models.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return models.Llama(config, dtype=jnp.bfloat16), jnp.zeros((2, 64), int)


def gpt2():
    config = models.GPT2Config(n_layer=1, n_embd=32, n_head=4, vocab_size=32)
    return models.GPT2(config, dtype=jnp.bfloat16), jnp.zeros((2, 64), int)


def linen():
    return nn.MultiHeadDotProductAttention(4, dtype=jnp.bfloat16), jnp.ones((2, 64, 32))


@pytest.mark.parametrize(
    ("build", "words"), [(llama, "grouped heads, causal"), (gpt2, "causal"), (linen, "no mask")]
)
def test_models(build, words):
    model, x = build()
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    fusion, _ = fusion_of(lambda p, x: model.apply(p, x).mean(), (params, x), "cudnn")
    assert {*map(str, fusion.kernels), *fusion.left()} == {words}
