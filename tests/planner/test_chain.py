"""The solvers on plain numbers, against brute force."""

import itertools
import math
import random

import pytest

from jaxckpt._planner.solve import mincut
from jaxckpt._planner.solve.chain import Recompute, Save, Solution, Stage, StageOption


def random_chain(rng, length):
    stages = []
    for i in range(length):
        ends = [i + 1, *rng.sample(range(i + 1, length + 1), 1)] if i + 1 < length else []
        outputs = [(rng.randint(1, 9), min(until, length - 1)) for until in ends]
        made, cost = sum(size for size, _ in outputs), rng.randint(1, 9)
        options = []
        for _ in range(rng.randint(1, 2)):
            held, extra = made + rng.randint(0, 12), rng.randint(0, 9)
            peaks = (held + rng.randint(0, 6) for _ in range(2))
            options.append(StageOption(held, *peaks, cost + extra, rng.randint(0, cost) + extra))
        run_cost = math.inf if rng.random() < 0.1 else cost
        stages.append(
            Stage(options, made + rng.randint(0, 4), run_cost, outputs, rng.randint(0, 5))
        )
    return stages


def every_plan(stages, start, stop):
    if start == stop:
        yield []
        return
    for option in range(len(stages[start].options)):
        yield from ([Save(start, option), *rest] for rest in every_plan(stages, start + 1, stop))
    for end in range(start + 1, stop):
        for again, rest in itertools.product(
            every_plan(stages, start, end), every_plan(stages, end, stop)
        ):
            yield [Recompute(start, end, again), *rest]


def play(stages, moves, stop, below=0):
    """Follows a plan one action at a time, and returns its peak and cost."""
    waiting, peak, cost, held = stages[stop - 1].cotangents, 0, 0, []
    for move in moves:
        base = below + sum(held)
        if isinstance(move, Save):
            option = stages[move.stage].options[move.option]
            peak = max(peak, base + waiting + option.forward)
            cost += option.last_cost if move.stage + 1 == stop < len(stages) else option.cost
            held.append(option.held)
        else:
            live = []
            for i in range(move.start, move.stop):
                peak = max(
                    peak, base + waiting + sum(size for size, _ in live) + stages[i].run_peak
                )
                cost += stages[i].run_cost
                live = [(size, until) for size, until in [*live, *stages[i].outputs] if until > i]
            held.append(sum(size for size, _ in live))
    for move in reversed(moves):
        held.pop()
        if isinstance(move, Save):
            peak = max(peak, below + sum(held) + stages[move.stage].options[move.option].backward)
        else:
            again = play(stages, move.moves, move.stop, below + sum(held))
            peak, cost = max(peak, again[0]), cost + again[1]
    return peak, cost


@pytest.mark.parametrize("seed", range(30))
def test_the_front_is_that_of_all_plans(seed):
    rng = random.Random(seed)
    stages = random_chain(rng, rng.randint(1, 5))
    points = sorted(play(stages, plan, len(stages)) for plan in every_plan(stages, 0, len(stages)))
    front = []
    for memory, cost in points:
        if cost < (front[-1][1] if front else math.inf):
            front.append((memory, cost))
    solution = Solution(stages, tolerance=0)
    assert list(zip(solution.memory, solution.cost, strict=True)) == front
    assert [play(stages, solution.moves(i), len(stages)) for i in range(len(front))] == front


def test_a_long_chain_gets_true_figures_and_nested_recomputation():
    stages = [
        Stage([StageOption(1, 1, 1, 1, 1)], 1, 1, [(1, min(i + 1, 99))], 0) for i in range(100)
    ]
    solution = Solution(stages)
    for i, point in enumerate(zip(solution.memory, solution.cost, strict=True)):
        assert play(stages, solution.moves(i), 100) == point
    assert (solution.memory[-1], solution.cost[-1]) == (100, 100)
    # One level of checkpoints reaches about 2 * sqrt(100), at the cost of a second pass.
    assert solution.cost[solution.memory <= 20].min() < 200
    assert solution.cost[solution.memory <= 10].min() < 400


@pytest.mark.parametrize("seed", range(30))
def test_the_cuts_are_the_corners_of_the_hull_of_all_choices(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 9)
    tasks = [
        mincut.CutNode(
            rng.sample(range(i), min(i, 2)), [i], rng.choice([1, 2, 7, 30, 45, math.inf])
        )
        for i in range(count)
    ]
    sizes = {v: rng.randint(1, 20) for v in range(count)}
    needed = set(rng.sample(range(count), rng.randint(1, count)))
    everything = []
    for flags in itertools.product([False, True], repeat=count):
        recomputed = set(itertools.compress(range(count), flags))
        kept = needed.union(*(tasks[i].ins for i in recomputed)) - recomputed
        everything.append((sum(sizes[v] for v in kept), sum(tasks[i].cost for i in recomputed)))

    found = mincut.choices(tasks, sizes, needed, most=100)
    assert all((choice.size, choice.cost) in everything for choice in found)
    for price in (1e-3, 0.1, 0.3, 1, 2, 5, 20, 1e3):
        best = min(price * size + cost for size, cost in everything)
        assert min(price * c.size + c.cost for c in found) == pytest.approx(best)


def reruns_in(moves):
    again = (move for move in moves if isinstance(move, Recompute))
    return sum(move.stop - move.start + reruns_in(move.moves) for move in again)


def test_a_long_chain_of_equal_layers_has_the_figures_of_its_plans():
    options = [StageOption(12, 14, 16, 3, 2), StageOption(4, 14, 18, 4, 3)]
    stages = [Stage(options, 8, 1, [(4, i + 1)] if i < 199 else [], 4) for i in range(200)]
    solution = Solution(stages)
    assert solution.memory[0] < solution.memory[-1] / 20
    for point in range(0, len(solution.memory), 10):
        moves = solution.moves(point)
        assert play(stages, moves, 200) == (solution.memory[point], solution.cost[point])
        assert reruns_in(moves) == solution.reruns[point]
