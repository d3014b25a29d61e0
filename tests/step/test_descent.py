"""A step's walk along a front, against made-up figures of a compiler."""

import random
import types

import pytest

from jaxckpt._planner import tuning
from jaxckpt._step.driver.descent import descend

FRONT = [types.SimpleNamespace(memory=int(1e6 * 0.95**i), cost=1.02**i) for i in range(60)]
HELD = 200_000


def walked(limit, figure):
    tried = []

    def compiled(point):
        tried.append(point)
        return types.SimpleNamespace(memory=figure(point), seconds=point.cost)

    return descend(FRONT, compiled, limit, held=HELD, beside=0), tried


@pytest.mark.parametrize("seed", range(20))
def test_it_ends_near_the_cheapest_point_that_fits(seed):
    rng = random.Random(seed)
    slope, limit = rng.uniform(0.6, 1.8), rng.randint(400_000, 1_000_000)

    def figure(point):
        return HELD + slope * point.memory

    best, tried = walked(limit, figure)
    cheapest = min(point.cost for point in FRONT if figure(point) <= limit)
    assert best.memory <= limit and best.seconds <= 1.03 * cheapest and len(tried) <= 3


def test_it_gives_up_soon_if_no_schedule_changes_the_figure():
    best, tried = walked(600_000, lambda point: 700_000)
    assert best is None and len(tried) <= tuning.MOST_TRIALS + tuning.LATE_TRIALS
