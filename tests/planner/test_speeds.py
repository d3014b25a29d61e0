import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt._planner.costs.speeds import REFERENCE, bytes_sent

H100 = REFERENCE["h100"]
devices = st.sampled_from(sorted(REFERENCE)).map(REFERENCE.get)
sides = st.integers(1, 1 << 15)


def rate(speeds, m, n, k, dtype="bfloat16"):
    return 2 * m * n * k / speeds.matmul(1, m, n, k, dtype)


@pytest.mark.slow
@given(devices, st.tuples(st.integers(1, 64), sides, sides, sides), st.integers(0, 3), sides)
def test_a_larger_matmul_is_never_faster_and_none_passes_the_peak(speeds, shape, axis, more):
    larger = [side + more * (i == axis) for i, side in enumerate(shape)]
    assert speeds.matmul(*larger, "float32") >= speeds.matmul(*shape, "float32")
    assert rate(speeds, *shape[1:]) < speeds.half


@given(devices, st.integers(0, 1 << 34), st.integers(2, 64))
def test_moving_more_is_never_faster(speeds, size, factor):
    assert speeds.launch <= speeds.fusion(size) <= speeds.fusion(factor * size)
    assert speeds.collective("all-gather", size, 8) <= speeds.collective("all-reduce", size, 8)


def test_small_thin_and_odd_matmuls_run_far_below_the_peak():
    peak = rate(H100, 8192, 8192, 8192)
    assert 700e12 < peak < 989e12
    assert rate(H100, 256, 256, 256) < peak / 50
    assert rate(H100, 8192, 8192, 16) < peak / 10
    assert rate(H100, 16, 8192, 8192) < peak / 10
    assert H100.matmul(512, 65, 65, 1024, "float64") > 1.5 * H100.matmul(
        512, 64, 64, 1024, "float64"
    )


def test_narrower_types_are_faster():
    dtypes = ["complex128", "float64", "float32", "bfloat16", "float8_e4m3fn"]
    rates = [rate(H100, 8192, 8192, 8192, dtype) for dtype in dtypes]
    assert rates == sorted(set(rates))
    assert H100.rate("float16") == H100.rate("bfloat16")


def test_attention_on_short_sequences_runs_below_that_on_long_ones():
    def reached(length, rows=1 << 20):
        flops = 2 * rows * length * 128
        return flops / H100.attention(flops, 8 * rows * 128, "bfloat16")

    assert reached(256) < reached(8192) / 3
    assert 450e12 < reached(8192) < 650e12


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("all-reduce", 1500),
        ("all_gather", 750),
        ("reduce-scatter", 750),
        ("collective-permute", 1000),
    ],
)
def test_a_collective_takes_the_time_of_a_ring(kind, sent):
    speeds = dataclasses.replace(H100, launch=0, hop=0, link=10, link_ramp=0)
    assert bytes_sent(kind, 1000, 4) == sent
    assert speeds.collective(kind, 1000, 4) == sent / 10
    assert H100.collective(kind, 1000, 1) == 0
