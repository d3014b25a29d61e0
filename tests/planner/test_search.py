"""The choice among candidates, against a compiler that strays from the estimates."""

import random
import types

import pytest

from jaxckpt._planner.driver.bands import GradientSearch
from jaxckpt._planner.driver.search import Trial
from jaxckpt._planner.ir.choice import PLAIN, Choice
from jaxckpt._planner.solve.settings import Candidate

ESTIMATES = [int(1e6 * 0.96**i) for i in range(60)]


class Straying(GradientSearch):
    """A schedule is its number, which is also its cost. A `deep` model has a shallow copy."""

    def __init__(self, seed, *, deep):
        graph = types.SimpleNamespace(sizes=[], step=types.SimpleNamespace(gradients=()))
        candidates = [Candidate(size, i, lambda i=i: i) for i, size in enumerate(ESTIMATES)]
        gradient = types.SimpleNamespace(
            graph=graph,
            target=types.SimpleNamespace(devices=1),
            variant="",
            candidates=lambda *args, **options: candidates,
            on_devices=lambda schedule: schedule,
        )
        super().__init__(gradient, "time")
        rng = random.Random(seed)
        self._actual = [int(estimate * rng.uniform(0.7, 1.4)) for estimate in ESTIMATES]
        self._shallow_ratios = [rng.uniform(0.7, 1.4) if deep else None for _ in ESTIMATES]

    def _shallow_ratio(self, point):
        return self._shallow_ratios[point.schedules[0]]

    def placed(self, schedule):
        return self.measure(Choice((schedule,)))

    def _compile(self, choice, run_in):
        if choice == PLAIN:
            return Trial(choice, 1_500_000, 0, types.SimpleNamespace(seconds=0.0))
        number = choice.schedule
        return Trial(choice, self._actual[number], 0, types.SimpleNamespace(seconds=number + 1.0))


def budgets_from(least, seed):
    rng = random.Random(seed)
    return [least, *(rng.randint(least, 1_600_000) for _ in range(200))]


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_larger_budget_never_costs_more(seed, deep):
    search = Straying(seed, deep=deep)
    least = search.least().memory
    found = {budget: search.within(budget) for budget in budgets_from(least, seed)}
    assert all(trial.memory <= budget for budget, trial in found.items())
    costs = [found[budget].seconds for budget in sorted(found)]
    assert costs == sorted(costs, reverse=True) and len(set(costs)) > 5
    assert search.within(least - 1) is None and not search.faults


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_plan_does_not_depend_on_earlier_calls(seed, deep):
    used = Straying(seed, deep=deep)
    for budget in budgets_from(used.least().memory, seed)[:30]:
        assert used.within(budget).choice == Straying(seed, deep=deep).within(budget).choice


def test_a_much_faster_point_is_compiled_though_it_is_predicted_to_be_a_little_too_large():
    search = Straying(0, deep=False)
    # The first band's middle is as estimated, so the first point is predicted at its estimate too.
    search._actual = [960_000, *ESTIMATES[1:]]
    assert search.within(970_000).schedule == 0 and search.within(950_000).schedule == 2
