"""Programs are timed on devices for which only one kind of work costs, so seconds are counts."""

import dataclasses
import math

import jax
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices import pricing

FREE = Speeds(*[math.inf] * 6, launch=0, trip=0, tile=1, hop=0, link=math.inf, host_link=math.inf)
COUNTING = {
    "flops": {"half": 1, "single": 1, "convolution_share": 1, "attention_share": 1},
    "bytes": {"bandwidth": 1},
    "costly": {"costly": 1},
    "trips": {"trip": 1},
}


def count(what, function, *shapes):
    compiled = jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    return pricing.price(compiled.compile(), dataclasses.replace(FREE, **COUNTING[what])).seconds


def timing(text, **figures):
    return pricing.Workload(pricing.read(text), 0).timing(dataclasses.replace(FREE, **figures))


@pytest.mark.parametrize(
    ("formula", "shapes", "products"),
    [
        ("mk,kn->mn", [(24, 40), (40, 56)], 24 * 40 * 56),
        ("bkm,bnk->bmn", [(3, 40, 24), (3, 56, 40)], 3 * 24 * 40 * 56),
        ("abk,abn->kn", [(3, 8, 40), (3, 8, 56)], 24 * 40 * 56),
    ],
)
def test_a_matmul_has_its_flops(formula, shapes, products):
    assert count("flops", lambda *xs: jnp.einsum(formula, *xs), *shapes) == 2 * products


def test_a_convolution_and_its_gradients_have_their_flops():
    def loss(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.sum(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout) ** 2)

    shapes, once = [(2, 16, 16, 8), (3, 3, 8, 12)], 2 * 2 * 16 * 16 * 9 * 8 * 12
    assert count("flops", loss, *shapes) == once
    assert count("flops", jax.grad(loss, (0, 1)), *shapes) == 3 * once


def test_a_fusion_moves_only_its_operands_and_its_result():
    def chain(x, y):
        return jnp.tanh(2 * x + y) * y - 1

    assert count("bytes", chain, (4096,), (4096,)) == 3 * 4 * 4096
    assert count("costly", chain, (4096,), (4096,)) == 4096
    assert count("bytes", lambda x: x[:64] + 1, (4096,)) == 2 * 4 * 64


def test_a_loop_counts_each_trip_and_only_the_rows_that_it_touches():
    def nested(xs, w):
        def inner(h, x):
            return h @ w + x, h

        return lax.scan(lambda h, group: lax.scan(inner, h, group), xs[0, 0], xs)

    shapes = (50, 7, 32, 32), (32, 32)
    assert count("flops", nested, *shapes) == 350 * 2 * 32**3
    assert count("trips", nested, *shapes) == 50 + 350
    assert 6 < count("bytes", nested, *shapes) / (350 * 4 * 32 * 32) < 25


def test_a_branch_counts_as_the_dearest():
    def either(x):
        return lax.switch(x[0, 0].astype(int), [lambda: x, lambda: x @ x @ x, lambda: x @ x])

    assert count("flops", either, (32, 32)) == 2 * 2 * 32**3


def program(*lines, devices=1):
    body = "\n".join(f"  {line}" for line in lines)
    return (
        f"HloModule m, num_partitions={devices}\n\nENTRY %main (x: f32[]) -> f32[] {{\n{body}\n}}\n"
    )


X = "%x = f32[1000]{0} parameter(0)"
WORK = "%y = f32[1000]{0} negate(%x)"


@pytest.mark.parametrize(
    "groups", ["{{0,1,2,3},{4,5,6,7}}", "[2,4]<=[8]", "mesh['a'=2,'b'=4] {'b'}"]
)
@pytest.mark.parametrize(("hidden", "seconds"), [(True, 8000), (False, 14000)])
def test_a_collective_overlaps_only_what_is_scheduled_inside_it(groups, hidden, seconds):
    start = f"%start = f32[1000]{{0}} all-reduce-start(%x), replica_groups={groups}, to_apply=%add"
    done = "%done = f32[1000]{0} all-reduce-done(%start)"
    order = [start, WORK, done] if hidden else [start, done, WORK]
    text = program(X, *order, "ROOT %both = (f32[1000], f32[1000]) tuple(%y, %done)", devices=8)
    found = timing(text, bandwidth=1, link=1)
    assert (found.seconds, found.compute, found.sent) == (seconds, 8000, 6000)


def test_an_all_reduce_whose_type_lists_its_operand_too_is_counted_once():
    start = "%start = ((f32[1000]{0}), f32[1000]{0}) all-reduce-start(%x), replica_groups={{0,1}}"
    text = program(X, start, "ROOT %done = f32[1000]{0} all-reduce-done(%start)", devices=2)
    assert timing(text, bandwidth=1, link=1).sent == 4000


def test_copies_to_and_from_the_host_run_at_once():
    text = program(
        X,
        "%h = f32[500]{0:S(5)} parameter(1)",
        "%out = (f32[1000]{0:S(5)}, f32[1000]{0}, u32[]) copy-start(%x)",
        "%in = (f32[500]{0}, f32[500]{0:S(5)}, u32[]) copy-start(%h)",
        "%a = f32[1000]{0:S(5)} copy-done(%out)",
        "ROOT %b = f32[500]{0} copy-done(%in)",
    )
    found = timing(text, host_link=1)
    assert (found.seconds, found.to_host, found.to_device) == (4000, 4000, 2000)


def test_only_large_allocations_pay_for_their_pages():
    speeds = dataclasses.replace(FREE, paging=1)
    assert pricing.Workload((), 1 << 20).timing(speeds).seconds == 0
    assert pricing.Workload((), 1 << 33).timing(speeds).seconds == pytest.approx(1 << 33, rel=0.01)


def test_a_compiler_that_shows_nothing_is_named():
    with pytest.raises(RuntimeError, match="doesn't show its programs"):
        pricing.read("")


@pytest.mark.parametrize(
    ("root", "copied"),
    [
        ('dynamic-slice(%p, %i, %i), backend_config={"dynamic_slice_config":{}}', True),
        ("dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,1000}", False),
        ("slice(%p), slice={[2:3], [0:1000]}", True),
    ],
)
def test_a_transfer_that_is_a_kernel_holds_the_cores(root, copied):
    stack = "f32[4,1000]{1,0:S(5)}"
    lines = f"%p = {stack} parameter(0)", "%i = s32[] parameter(1)", f"ROOT %r = f32[1,1000] {root}"
    fused = "%row (p: f32[4,1000]) -> f32[1,1000] {\n" + "".join(f"  {x}\n" for x in lines) + "}"
    text = program(
        X,
        f"%h = {stack} parameter(1)",
        "%t = s32[] parameter(2)",
        f"%in = (({stack}, s32[]), f32[1,1000]{{1,0}}, u32[]) fusion-start(%h, %t), calls=%row",
        WORK,
        "ROOT %b = f32[1,1000]{1,0} fusion-done(%in)",
    )
    found = timing(f"{text}\n{fused}\n", bandwidth=1, host_link=1)
    assert (found.compute, found.to_device) == (8000, 4000)
    assert found.seconds == found.overlapped == (8000 if copied else 12000)


def test_a_loop_over_live_rows_makes_all_its_trips_unless_a_batch_is_given():
    def padded(x, live):
        with jax.named_scope(f"{pricing.LIVE_ROWS}7"):
            return lax.fori_loop(0, live, lambda _, x: x @ x, x)

    def either(x, live):
        with jax.named_scope(pricing.FULL_OR_PADDED):
            return lax.cond(live < 5, padded, lambda x, _: x @ x @ x, x, live)

    def products(function, trips=None):
        compiled = jax.jit(function).lower(jnp.ones((32, 32)), 3).compile()
        speeds = dataclasses.replace(FREE, readback=0, **COUNTING["flops"])
        return pricing.workload_of(compiled, trips).timing(speeds).seconds / (2 * 32**3)

    assert (products(padded), products(either)) == (7, 2)
    assert products(either, lambda name, most: most / 2) == 3.5
