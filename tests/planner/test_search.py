"""The choice among candidates, against a compiler that strays from the estimates."""

import random
import types

import pytest

from jaxckpt._planner.driver.search import Outcome, Search
from jaxckpt._planner.solve.settings import Candidate


@pytest.mark.parametrize("seed", range(20))
def test_a_larger_budget_never_costs_more(seed):
    rng = random.Random(seed)
    estimates = [int(1e6 * 0.96**i) for i in range(60)]
    actual = [int(estimate * rng.uniform(0.7, 1.4)) for estimate in estimates]
    graph = types.SimpleNamespace(sizes=[], step=types.SimpleNamespace(gradients=()))
    search = Search(types.SimpleNamespace(graph=graph), types.SimpleNamespace(devices=1), "time")
    search._shallow_ratio = lambda _: None
    search._lessons = types.SimpleNamespace(ratio=lambda *_: None, learn=lambda *_: None)
    search.baseline = Outcome(None, 1_500_000, 0.0)
    search._all = [Candidate(estimate, i, lambda i=i: i) for i, estimate in enumerate(estimates)]
    search.placed = lambda i: Outcome(i, actual[i], i + 1.0)

    least = search.least().memory
    budgets = sorted([least, *(rng.randint(least, 1_600_000) for _ in range(200))])
    found = [search.within(budget) for budget in budgets]
    assert all(outcome.memory <= budget for outcome, budget in zip(found, budgets, strict=True))
    costs = [outcome.extra_flops for outcome in found]
    assert costs == sorted(costs, reverse=True)
    assert search.within(least - 1) is None
