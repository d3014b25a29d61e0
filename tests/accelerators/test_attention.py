"""cuDNN's attention in plans for an H100. A plan's kernels also run on a CPU, written out."""

import functools
import re
import warnings
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.costs import flops
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.devices.cudnn import cudnn_obstacle, unattached_options
from jaxckpt._planner.devices.target import target_of
from jaxckpt._planner.devices.topologies import unattached
from jaxckpt._planner.driver import fusing, planning, reuse
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.written import in_order
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.regions import prove
from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import Empty, Kernel, Operands
from tests.accelerators.compiling import compiled_step
from tests.planner.attention import styles
from tests.planner.checks import assert_close, quickly, run_schedule

HALF = {"length": 64, "dtype": jnp.bfloat16}


@pytest.fixture(autouse=True)
def _cudnn():
    unattached("h100")
    if obstacle := cudnn_obstacle("h100"):
        pytest.skip(obstacle)


@pytest.mark.parametrize("style", ["where", "window", "flax bias"])
def test_written_attention_compiles_to_the_kernel_in_its_budget(style, tmp_path):
    loss, args = styles.problem(styles.PROVED[style][0], batch=2, **HALF | {"length": 512})
    plan = jaxckpt.plan(loss, *args, budget="60%", device="h100")
    assert "as cuDNN's fused kernel" in plan.actions[0], plan
    plan.save(tmp_path / "plan.json")
    planning.forget()
    # The card is attached now, as far as a plan can tell, and nothing may be compiled to verify it.
    attached = mock.patch.object(reuse, "target_of", return_value=SimpleNamespace(kind="h100"))
    with warnings.catch_warnings(action="error"), attached:
        step = compiled_step(jaxckpt.Plan.load(tmp_path / "plan.json").apply(loss), args, "h100")
    assert "__cudnn$fmha" in step.as_text()
    assert step.memory_analysis().temp_size_in_bytes == plan.memory
    here, plain = (quickly(jax.grad(f), *args)(*args) for f in (plan.apply(loss), loss))
    assert_close(here, plain, 3e-2)


@pytest.mark.parametrize(
    ("style", "shared", "axis", "units"),
    [("two wheres", 2, 0, 3), ("two wheres", 2, 2, 2), ("window", 1, 2, 4)],
)
def test_the_kernel_is_sliced_along_its_batch_and_its_heads(style, shared, axis, units):
    loss, args = styles.problem(styles.PROVED[style][0], shared=shared, **HALF)
    graph = prepare(loss, args, None, 0, False, None)[0].variant(fusing.CUDNN).program.graph
    nodes = (*graph.step.forward, *graph.step.backward)
    (backward,) = (n for n in nodes if graph.nodes[n].op == "attention_backward")
    (forward,) = (n for n in nodes if graph.nodes[n].op == "attention_forward")

    def around(n, nodes):
        start = graph.nodes[n].outs[0], axis
        keep = range(len(graph.values))
        region = prove(graph, nodes, [n], start, keep=keep, devices=1, floor=float("inf"))
        assert region.chunk.units == units
        return (*region.before, region.chunk, *region.after)

    schedule = Schedule(around(forward, graph.step.forward), around(backward, graph.step.backward))
    expected = quickly(jax.value_and_grad(loss), *args)(*args)
    assert_close(run_schedule(graph, schedule, *args)[1], expected[1], 3e-2)


@pytest.mark.parametrize(
    ("style", "size", "target"),
    [
        ("where", 256, "fmhaSoftmaxBackward"),
        ("flax padded", 64, "PADDING_CAUSAL"),
        ("mild padding", 64, "fmhaScaleBiasSoftmaxBackward"),
        ("relative bias", 64, "fmhaScaleBiasSoftmaxBackward"),
        ("masked tiles", 64, "PADDING_CAUSAL"),
    ],
)
def test_each_form_of_call_compiles(style, size, target):
    """This also fails if JAX changes the operands of cuDNN's primitives."""
    loss, args = styles.problem(styles.PROVED[style][0], size=size, **HALF | {"length": 128})
    graph = prepare(loss, args, None, 0, False, None)[0].variant(fusing.CUDNN).program.graph
    leaves = jax.tree.leaves(args)
    on = target_of(leaves, "h100", arguments=len(leaves))
    placed = jax.sharding.make_single_device_sharding(on.hardware[0])
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed) for x in leaves]
    lowered = jax.jit(PlannedStep(graph, in_order(graph)).whole).lower(*shapes)
    assert target in lowered.compile(unattached_options("h100")).as_text()


@pytest.mark.parametrize("masks", [(), ((2, 1, 128, 128),)])
def test_live_queries_compile_to_lengths(masks):
    kernel = Kernel(0.1, None, 0, len(masks), empty=Empty.ZERO, live=True, implementation="cudnn")
    placed = jax.sharding.make_single_device_sharding(unattached("h100")[0])
    array = functools.partial(jax.ShapeDtypeStruct, sharding=placed)
    q = array((2, 128, 4, 64), jnp.bfloat16)
    x = Operands(q, q, q, (), tuple(array(shape, bool) for shape in masks), array((2, 128), bool))

    def both(x):
        out, peak, total = passes.forward(kernel, x)
        return passes.backward(kernel, x._replace(out=out, peak=peak, total=total, cotangent=out))

    text = jax.jit(both).lower(x).compile(unattached_options("h100")).as_text()
    assert re.findall(r'"mask_type": ?"(\w+)"', text) == ["PADDING_CAUSAL"] * 2


def test_large_heads_need_hopper():
    loss, args = styles.problem(styles.PROVED["where"][0], size=256, **HALF)
    kernels = prepare(loss, args, None, 0, False, None)[0].variant(fusing.CUDNN).kernels
    reasons = [
        fusing.obstacle(fusing.CUDNN, kernels, target_of((), card, arguments=0))
        for card in ("h100", "a100")
    ]
    assert reasons[0] is None and "only on Hopper" in reasons[1]


def test_a_step_with_the_kernel_can_be_mapped():
    loss, args = styles.problem(styles.PROVED["two wheres"][0], **HALF)
    graph = prepare(loss, args, None, 0, False, None)[0].variant(fusing.CUDNN).program.graph
    stacks = jax.tree.map(lambda x: jnp.stack([x, x[::-1]], 1), args)
    ours = jax.vmap(PlannedStep(graph, in_order(graph)).whole, 1)
    flat = jax.tree.leaves(stacks)
    assert_close(
        quickly(ours, *flat)(*flat)[1], jax.jit(jax.vmap(jax.grad(loss), 1))(*stacks), 3e-2
    )


def test_its_flops_are_those_of_the_visible_scores():
    x = jax.ShapeDtypeStruct((2, 128, 4, 16), jnp.bfloat16)

    def counted(transform=lambda f: f, **options):
        def attend(x):
            return jax.nn.dot_product_attention(x, x, x, implementation="cudnn", **options).sum()

        return flops(jax.make_jaxpr(transform(attend))(x).jaxpr)

    product = 2 * 2 * 4 * 128 * 128 * 16
    assert [counted(), counted(is_causal=True), counted(jax.grad)] == [
        2 * product,
        product,
        7 * product,
    ]


def test_a_checkpointed_kernel_is_one_node_again():
    def loss(x):
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        return jnp.square(jax.checkpoint(attend)(x, x, x)).sum()

    x = jax.ShapeDtypeStruct((2, 128, 4, 16), jnp.bfloat16)
    graph = prepare(loss, [x], None, 0, False, None)[0].program.graph
    assert sum("attention_fwd" in node.op for node in graph.nodes) == 1
