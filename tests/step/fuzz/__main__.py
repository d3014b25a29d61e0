"""Random whole steps against `jax.jit`: `python -m tests.step.fuzz 200`."""

import functools

from tests.planner.fuzz import campaign
from tests.step.fuzz.compare import check


def case_of(seed):
    options = {"sharded": seed % 5 == 4, "on_a_card": seed % 2 == 1}
    name = " ".join(["step", *(option for option, value in options.items() if value)])
    return f"{name} | seed {seed}", functools.partial(check, seed, **options)


if __name__ == "__main__":
    campaign.main(case_of)
