"""A few random steps against `jax.jit`. `python -m tests.step.fuzz 500` tries more."""

import pytest

from tests.step.fuzz.compare import check


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_steps(seed):
    check(seed)


@pytest.mark.slow
def test_a_masked_matmul_that_nothing_reads_gets_no_loop():
    check(7012)
