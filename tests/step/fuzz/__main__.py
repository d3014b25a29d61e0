"""Random whole steps against `jax.jit`: `python -m tests.step.fuzz 200`."""

import functools

from tests.planner.fuzz import campaign
from tests.step.fuzz.compare import check


def case_of(seed):
    sharded = seed % 5 == 4
    name = f"{'sharded ' if sharded else ''}step | seed {seed}"
    return name, functools.partial(check, seed, sharded=sharded)


if __name__ == "__main__":
    campaign.main(case_of)
