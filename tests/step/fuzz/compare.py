"""A random step under a random schedule, order and placement, against `jax.jit`."""

import contextlib
import dataclasses
import random
import re
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxckpt._step.driver.describe import Description
from jaxckpt._step.driver.variants import AS_WRITTEN, ORDERED, STREAMED, TABLES
from jaxckpt._step.emit.step import run_flow
from tests.planner.fuzz import compare, schedules
from tests.step import steps
from tests.step.fuzz.programs import WIDTH, random_step


class Outcome(NamedTuple):
    """All that a caller can see of two steps."""

    results: Any
    types: list
    shardings: list
    deleted: list
    log: list


def _plain(x):
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _own_copy(x):
    """One that a step may donate. On jax 0.10.2, `device_put` makes none of a sharded key."""
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x.copy() if is_key else jax.device_put(x, may_alias=False)


def _observed(step, function, arguments, place):
    """Runs two steps. `place` puts arguments where `function` wants them."""
    step.log.clear()
    *state, others = jax.tree.map(_own_copy, arguments)
    for _ in range(2):
        given = place((*state, others))
        *state, values = function(*given)
        state = state[::-1] if step.swapped else state
    jax.effects_barrier()
    results = state, values
    leaves = jax.tree.leaves(results)
    return Outcome(
        jax.tree.map(_plain, results),
        [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in leaves],
        [x.sharding.with_memory_kind("device") for x in leaves],
        [x.is_deleted() for x in jax.tree.leaves(given)],
        list(step.log) if step.ordered else sorted(step.log),
    )


def _spread(rng, arguments):
    """The arguments on two devices, with the batch or the weights divided."""
    mesh, weights = Mesh(np.array(jax.devices()[:2]), ("d",)), rng.random() < 0.5

    def place(x):
        spec = jax.P(None, "d") if x.shape == (3, 4, 2) else jax.P()
        if weights and x.ndim > 1 and x.shape[-1] == WIDTH:
            spec = jax.P(*[None] * (x.ndim - 1), "d")
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(place, arguments)


def _placed(rng, variants, choice):
    """The choice with some values on the host."""
    if choice.mode == AS_WRITTEN:
        return choice
    ahead, share = rng.random() < 0.7, rng.choice([0, 0.5, 1, 1])
    placer = variants.layout(choice.schedules, choice.mode).placer(ahead)
    hosted = tuple(g.values[0] for g in placer.groups if g.movable and rng.random() < share)
    if rng.random() < 0.25:
        room = placer.least().memory * rng.uniform(1, 1.5)
        hosted = placer.within(room, lean=rng.random() < 0.5).hosted
    return choice._replace(hosted=hosted, ahead=ahead)


def _as_on_a_card(rng):
    """Only a GPU gets loops that are pipelined for true copies, but a CPU can run them."""
    # From a link so slow that every loop waits for it, to one that none does.
    link = rng.choice([1e6, 1e6, 1e9, 1e10, 1e12])

    def run(transfers, _, *inputs):
        transfers.uses.speeds = dataclasses.replace(transfers.uses.speeds, host_link=link)
        return run_flow(transfers, transfers.ahead, *inputs)

    return mock.patch("jaxckpt._step.driver.variants.run_flow", run)


def check(seed, *, sharded=False, on_a_card=False):
    """Compares one step. Any difference fails it: no step counts as ill-conditioned."""
    step, rng = random_step(seed), random.Random(~seed)
    arguments = step.params, jax.jit(step.optimizer.init)(step.params), step.others
    arguments = _spread(rng, arguments) if sharded else jax.device_put(arguments, jax.devices()[0])
    options = {"donate_argnums": rng.choice([(0, 1), (0, 1), (1,), ()])}
    boundary = steps.variants_of(step.function, arguments, **options).boundary
    mode = rng.choice([AS_WRITTEN, *[ORDERED] * 3, *[STREAMED] * 2, *[TABLES] * 4])
    front = rng.choice(["offloaded", "whole_batch", "whole_batch", "any_batch", None])
    with schedules.step(rng, boundary, mode, skips=True, front=front) as (variants, choice):
        choice = _placed(rng, variants, choice)
        with _as_on_a_card(rng) if on_a_card else contextlib.nullcontext():
            _compare(step, arguments, options, variants, choice)
    return compare.EQUAL


def _compare(step, arguments, options, variants, choice):
    wanted = variants.boundary.in_shardings(variants.program(choice).hosted)

    def onto(shardings):
        return lambda tree: jax.device_put(tree, jax.tree.structure(tree).unflatten(shardings))

    given = [x.sharding for x in jax.tree.leaves(arguments)]
    plain = compare.plain_jit(step.function, **options)
    expected = _observed(step, plain, arguments, onto(given))
    found = _observed(step, steps.as_step(variants, choice), arguments, onto(wanted))

    steps.assert_same(found.results, expected.results, 1e-3, floor=1e-6)
    steps.assert_same(found.log, expected.log, 1e-3)
    assert found.types == expected.types
    _assert_placed_alike(arguments, found, expected)
    _assert_only_donations_are_lost(arguments, options["donate_argnums"], found.deleted)
    said = Description(variants, choice)
    assert all(held.label for held in said.temporaries())
    assert sum(row[1] for row in said.timeline()) == pytest.approx(1, 0.1)
    schedules.met.update({re.split(r" \S*\d", action)[0] for action in said.actions()})


def _assert_placed_alike(arguments, found, expected):
    """State that `jax.jit` hands back as it came must be so here. XLA places the rest."""
    state = jax.tree.leaves(arguments[:2])
    for x, ours, theirs in zip(state, found.shardings, expected.shardings, strict=False):
        if theirs.is_equivalent_to(x.sharding, x.ndim):
            assert ours.is_equivalent_to(theirs, x.ndim)


def _assert_only_donations_are_lost(arguments, donated, deleted):
    owners = [i for i, argument in enumerate(arguments) for _ in jax.tree.leaves(argument)]
    assert {i for i, lost in zip(owners, deleted, strict=True) if lost} <= set(donated)
