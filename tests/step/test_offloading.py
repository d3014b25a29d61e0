"""The search behind offload="auto", for a card whose compiler strays from the estimates.

The step, its schedules and its placements are real. Only the compiler's figures are made up.
"""

import dataclasses
import math
import random

import jax
import pytest

import jaxckpt
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Request
from jaxckpt._planner.driver.planning import forget
from jaxckpt._planner.driver.search import Trial
from jaxckpt._planner.ir.choice import AS_WRITTEN, PLAIN, Choice
from jaxckpt._step.driver.offloading import Offloading
from jaxckpt._step.driver.planning import StepPlanner
from jaxckpt._step.driver.rivals import rivals
from jaxckpt._step.driver.search import REWRITTEN, StepSearch
from tests.step import steps

ADAMW = steps.OPTIMIZERS["adamw"]
FUNCTION = steps.training(ADAMW, jax.value_and_grad(steps.loss))


class Card:
    """Plans one step again and again, with the same fronts and layouts."""

    def __init__(self):
        model = steps.decoder(scanned=True, layers=12, width=64, hidden=128, batch=1, length=16)
        self.args = steps.arguments(ADAMW, *model)
        self.variants = steps.variants_of(FUNCTION, self.args, **steps.DONATE)
        first = StepSearch(self.variants, always=False)
        self.fronts, self.real = first.fronts, first.baseline
        self.state = sum(x.nbytes for x in jax.tree.leaves(self.args[:2]))
        self.seed = 0

    def compile(self, choice):
        """The estimate, with temporaries that are up to a quarter smaller or larger."""
        if choice == PLAIN:
            return self.real
        placer = self.variants.layout(choice.schedules, choice.mode).placer(choice.ahead)
        offloaded = set() if choice.mode == AS_WRITTEN else placer.offloaded(choice.hosted)
        found = placer.estimate(offloaded)
        state = sum(group.size for group in placer.groups if group.state and group not in offloaded)
        error = random.Random(f"{self.seed} {choice}").uniform(0.75, 1.25)
        memory = state + int(error * (found.memory - state))
        return Trial(choice, memory, found.host, self.real.compiled._replace(seconds=found.seconds))

    def plan(self, memory, host="1GiB", offload="auto"):
        forget()
        boundary, leaves = self.variants.boundary, jax.tree.leaves(self.args)
        planning = StepPlanner(boundary, Request.parse(memory, host, offload), {}, leaves)
        search = planning.search(REWRITTEN)
        search.variants, search.fronts = self.variants, self.fronts
        return planning.choose()


@pytest.fixture(scope="module")
def any_card():
    card, quirks = Card(), Target.quirks.fget

    def apart(target):
        return dataclasses.replace(quirks(target), separate_host_memory=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "quirks", property(apart))
        patch.setattr(StepSearch, "_compile", lambda _, choice, run_in: card.compile(choice))
        yield card
    forget()


@pytest.fixture(params=range(3))
def card(any_card, request):
    any_card.seed = request.param
    return any_card


def test_every_limit_from_the_least_is_kept_and_only_what_must_go_is_offloaded(card):
    least = card.plan("min")
    assert least.memory < card.state / 3
    limits = [least.memory, *(int(share * card.state) for share in (0.4, 0.6, 0.8, 1.0))]
    plans = [card.plan(limit) for limit in limits]
    for limit, plan in zip(limits, plans, strict=True):
        assert plan.memory <= limit and plan.host_memory >= card.state - limit
    assert plans[-1].host_memory < plans[1].host_memory / 2
    assert card.plan(card.real.memory)._choice == PLAIN


def test_no_offloading_is_compiled_that_does_not_promise_to_beat_a_plan_that_fits(card):
    """The compiles of a large model take minutes each."""
    search = StepSearch(card.variants, always=False)
    search.fronts = card.fronts
    fastest = Choice(card.fronts.any_batch[0].schedules)
    offloading, limit = Offloading(search, card.variants), card.state // 2
    assert offloading.fastest(limit, math.inf, card.compile(fastest)) is None
    assert not search.trials
    assert offloading.fastest(limit, math.inf).memory <= limit


def test_a_refusal_names_a_limit_that_is_kept(card):
    with pytest.raises(jaxckpt.BudgetError, match="memory=1000 can't be kept") as refusal:
        card.plan(1000)
    assert card.plan(refusal.value.minimum).memory <= refusal.value.minimum


def test_a_refusal_of_the_host_names_a_limit_that_is_kept(card):
    limit = card.state // 2
    with pytest.raises(jaxckpt.BudgetError, match=r"(?s)host_memory of 1000 B.*state") as refusal:
        card.plan(limit, host=1000)
    least = refusal.value.minimum
    plan = card.plan(limit, host=least)
    assert plan.memory <= limit and card.state - limit <= plan.host_memory <= least


def test_the_least_memory_keeps_to_the_host_s_limit(card):
    free, limited = card.plan("min"), card.plan("min", host=card.state // 2)
    assert limited.host_memory <= card.state // 2 < free.host_memory
    assert free.memory < limited.memory < card.state


def test_a_rival_has_the_same_arguments_on_the_host(card):
    best = card.plan(limit := int(0.8 * card.state))._choice
    search = StepSearch(card.variants, always=False)
    search.fronts, hosted = card.fronts, card.variants.program(best).hosted
    others = list(rivals(search, best, hosted, limit))
    assert hosted and others and best not in others
    assert all(card.variants.program(rival).hosted == hosted for rival in others)


@pytest.mark.slow
def test_what_it_chooses_gives_the_plain_step_s_results(any_card):
    choice = any_card.plan(int(0.6 * any_card.state), host=math.ceil(any_card.state))._choice
    found = steps.as_step(any_card.variants, choice)(*any_card.args)
    assert steps.kinds(found[:2]) == {"device", "pinned_host"}
    steps.assert_same(found, jax.jit(FUNCTION)(*any_card.args))
