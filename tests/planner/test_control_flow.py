"""Budgets reach inside and through branches, loops and derivatives, as hand-written losses do."""

import equinox as eqx
import jax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental.ode import odeint

import jaxckpt
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.ir.schedule import ScanPass, directives, stacked
from jaxckpt._planner.solve.bodies import SolvedBody
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.microbatches import separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import assert_close, compiled_step, memory, normal, run_schedule


def assert_reaches(loss, reference, *args):
    """A budget of 1.25 times the reference's memory is kept, with the reference's gradients."""
    by_hand = compiled_step(reference, *args)
    budget = int(1.25 * memory(by_hand))
    plan = jaxckpt.plan(loss, *args, budget=budget)
    assert 1.25 * budget <= plan.baseline_memory
    planned = compiled_step(plan.apply(loss), *args)
    assert memory(planned) <= budget
    assert_close(planned(*args), by_hand(*args), 2e-4)


def layers(count, width, hidden):
    return [(normal(i, width, hidden), normal(99 + i, hidden, width)) for i in range(count)]


def rows(seed, count, width):
    return normal(seed, count, width) * count**0.5


def mlp(layers, x):
    for up, down in layers:
        x = x + jnp.tanh(x @ up) @ down
    return x


def normalized(x):
    """It couples the examples, so that no micro-batch can do."""
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


def in_slices(function, count, *arrays):
    cut = [x.reshape(count, -1, *x.shape[1:]) for x in arrays]
    return lax.map(jax.checkpoint(lambda xs: function(*xs)), cut)


def graph_of(loss, *args):
    return prepare(loss, args, None, 0, False, None)[0].program.graph


@pytest.mark.slow
def test_a_cond_that_skips_a_layer_is_sliced_through():
    def loss(weights, x, keep):
        for i, layer in enumerate(weights * 2):
            x = lax.cond(keep[i], lambda w, x: mlp([w], x), lambda w, x: x, layer, x)
        return jnp.mean(x**2)

    def reference(weights, x, keep):
        return in_slices(lambda x: loss(weights, x, keep), 16, x).mean()

    keep = jnp.array([True, False, True, True])
    assert_reaches(loss, reference, layers(2, 8, 256), rows(0, 1024, 8), keep)


@pytest.mark.slow
def test_a_deep_branch_is_planned_inside():
    def loss(weights, x, which, wrap=lambda f: f):
        def deep(x):
            for layer in weights:
                x = wrap(lambda w, x: normalized(mlp([w], x)))(layer, x)
            return x

        return jnp.mean(lax.switch(which, [deep, jnp.sin], x) ** 3)

    def reference(*args):
        return loss(*args, wrap=jax.checkpoint)

    assert_reaches(loss, reference, layers(6, 8, 256), rows(0, 256, 8), jnp.int32(0))


@pytest.mark.slow
def test_a_while_loop_of_each_example_is_sliced_through():
    def example(weights, x):
        def update(weights, z):
            return x + 0.1 * jnp.tanh(mlp(weights, z))

        def iterate(state):
            new = update(lax.stop_gradient(weights), state[0])
            return new, jnp.abs(new - state[0]).max(), state[2] + 1

        z, *_ = lax.while_loop(lambda s: (s[1] > 1e-5) & (s[2] < 20), iterate, (x, jnp.inf, 0))
        return jnp.mean(update(weights, z) ** 2)

    def loss(weights, x):
        return jax.vmap(example, (None, 0))(weights, x).mean()

    def reference(weights, x):
        return in_slices(lambda x: loss(weights, x), 16, x).mean()

    assert_reaches(loss, reference, layers(1, 8, 256), rows(0, 1024, 8))


def _solved_by_odeint(weights, y):
    return odeint(lambda y, t, w: mlp(w, y), y, jnp.array([0.0, 1.0]), weights)[-1]


def _root(weights, y):
    def newton(f, z):
        return lax.while_loop(lambda z: abs(f(z)).max() > 1e-4, lambda z: z - f(z) / 8, z)

    def linear(g, b):
        def solve(g, b):
            return newton(lambda z: g(z) - b, b)

        return lax.custom_linear_solve(g, b, solve, solve)

    return lax.custom_root(lambda z: 7 * z + mlp(weights, z) - y, y, newton, linear)


@pytest.mark.parametrize("solve", [_solved_by_odeint, _root])
def test_a_solver_is_sliced_only_if_each_example_has_its_own_steps(solve):
    def apart(weights, x):
        return jnp.mean(jax.vmap(solve, (None, 0))(weights, x) ** 2)

    def together(weights, x):
        return jnp.mean(solve(weights, x) ** 2)

    args = layers(1, 3, 5), rows(0, 32, 3)
    assert separable(graph_of(apart, *args), Settings()).chunk.units == 32
    region = separable(graph_of(together, *args), Settings())
    assert region is None or region.chunk.units != 32


def test_dropout_in_a_branch_in_a_scan_is_sliced_through():
    def loss(weights, x, keys):
        def layer(x, key):
            def dropped():
                return mlp(weights, x * jax.random.bernoulli(key, 0.9, x.shape))

            return lax.cond(jax.random.bernoulli(key), dropped, lambda: x), None

        return jnp.mean(lax.scan(layer, x, keys)[0] ** 2)

    graph = graph_of(loss, layers(1, 3, 5), rows(0, 32, 3), jax.random.split(jax.random.key(0), 4))
    assert separable(graph, Settings()).chunk.units == 32


@pytest.mark.slow
def test_diffrax_runs_in_micro_batches():
    diffrax = pytest.importorskip("diffrax")

    def loss(weights, x, ends):
        def solve(y, end):
            term = diffrax.ODETerm(lambda t, y, w: mlp(w, y))
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0, end, 0.1, y, weights, max_steps=16)

        # Each example takes another number of steps, and so does each micro-batch.
        return jnp.mean(jax.vmap(solve)(x, ends).ys ** 2)

    args = layers(1, 3, 5), rows(0, 12, 3), jnp.arange(1, 13) / 12
    call = trace(loss, args, {}, 0, False, arrays=(jax.Array,))
    call.capture.discard()
    graph = call.program.graph
    (sliced, *_) = (
        each
        for each in all_candidates(graph, Settings(thorough=False))
        if each.scheme == "4 micro-batches"
    )
    closed_over = call.inputs[call.explicit :]
    planned = run_schedule(graph, sliced.build(), *args, closed_over)
    assert_close(planned, compiled_step(loss, *args)(*args))


@pytest.mark.slow
def test_an_error_in_one_micro_batch_is_still_raised():
    def loss(weights, x):
        def example(x):
            return mlp(weights, eqx.error_if(y := mlp(weights, x), y[0] > 1e3, "far too large"))

        return jnp.mean(jax.vmap(example)(x) ** 2)

    weights, x = layers(1, 4, 256), rows(0, 1024, 4)
    plan = jaxckpt.plan(loss, weights, x, budget="10%")
    planned = compiled_step(plan.apply(loss), weights, x)
    assert_close(planned(weights, x), compiled_step(loss, weights, x)(weights, x))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="far too large"):
        jax.block_until_ready(planned(weights, x.at[700, 0].set(1e4)))


def test_a_count_of_steps_for_the_whole_batch_is_not_taken_from_one_slice():
    def loss(weights, x):
        y = mlp(weights, x)
        steps = jax.vmap(lambda y: eqx.internal.unvmap_max((y > 0).sum()), out_axes=None)(y)
        return jnp.mean(mlp(weights, jnp.where(steps > 0, y, 0)) ** 2), steps

    args = layers(1, 3, 5), rows(0, 32, 3)
    graph = prepare(loss, args, None, 0, True, None)[0].program.graph
    region = separable(graph, Settings())
    assert region is None or region.chunk.units != 32


def test_a_stock_while_loop_points_to_ours():
    def loss(w):
        return lax.while_loop(lambda x: x < 9, lambda x: x * w, w)

    line = loss.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_control_flow.py:{line}.*jaxckpt\.while_loop"):
        jaxckpt.grad(loss, budget="min")(2.0)


@pytest.mark.slow
def test_a_scan_of_inner_steps_over_many_examples():
    def regression(weights, x, y):
        return jnp.mean((mlp(weights, x) - y) ** 2)

    def accumulated(weights, x, y):
        terms = in_slices(lambda x, y: jax.grad(regression)(weights, x, y), 8, x, y)
        return jax.tree.map(lambda g: g.mean(0), terms)

    def loss(weights, x, y, gradient=None, wrap=lambda f: f):
        def adapt(weights, _):
            slopes = (gradient or jax.grad(regression))(weights, x, y)
            return jax.tree.map(lambda w, g: w - 0.05 * g, weights, slopes), None

        return regression(lax.scan(wrap(adapt), weights, length=5)[0], y[:16], x[:16])

    def reference(*args):
        return loss(*args, gradient=accumulated, wrap=jax.checkpoint)

    assert_reaches(loss, reference, layers(1, 4, 64), rows(0, 2048, 4), rows(1, 2048, 4))


@pytest.mark.slow
def test_forces_through_a_scan_replay_its_steps():
    def loss(weights, x):
        def energy(x):
            return jnp.sum(lax.scan(lambda x, w: (mlp([w], x), None), x, weights)[0] ** 2)

        return jnp.mean(jax.grad(jax.jit(energy))(x) ** 2)

    args = (normal(0, 12, 4, 64) / 9, normal(1, 12, 64, 4) / 9), rows(0, 32, 4)
    graph = graph_of(loss, *args)
    found = all_candidates(graph, Settings(smallest=1 << 14, microbatches=False))
    as_written = min(each.memory for each in found if not each.form)
    best = next(
        each for each in sorted(found, key=lambda c: c.cost) if 2 * each.memory < as_written
    )
    assert_close(run_schedule(graph, best.build(), *args), compiled_step(loss, *args)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_selective_scan_runs_in_time_blocks(wrap):
    def scan(weights, state, x):
        rate, to_input, to_output = weights
        decay = jnp.exp(-jax.nn.softplus(x)[:, :, None] * jnp.exp(rate))

        def advance(state, terms):
            state = terms[0] * state + terms[1]
            return state, state @ terms[2]

        return lax.scan(
            advance, state, (decay, x[:, :, None] * (x @ to_input)[:, None], x @ to_output)
        )

    def loss(weights, x):
        return jnp.mean(wrap(scan)(weights, jnp.zeros((16, 32)), x)[1] ** 2)

    def reference(weights, x):
        block = jax.checkpoint(lambda state, x: scan(weights, state, x))
        return jnp.mean(lax.scan(block, jnp.zeros((16, 32)), x.reshape(16, -1, 16))[1] ** 2)

    assert_reaches(loss, reference, [normal(i, 16, 32) for i in range(3)], rows(3, 512, 16))


@pytest.mark.slow
def test_a_plan_in_time_blocks_is_explained_and_saved(tmp_path):
    def loss(rate, x):
        def advance(state, decay):
            return (state := decay * state + 1), state

        return jnp.mean(lax.scan(advance, rate, jnp.exp(-(x[:, :, None] ** 2) * rate))[1] ** 2)

    args = jnp.abs(normal(0, 8, 32)), rows(1, 256, 8)
    jaxckpt.plan(loss, *args, budget="20%").save(tmp_path / "plan.json")
    plan = jaxckpt.Plan.load(tmp_path / "plan.json")
    assert any("time blocks" in action for action in plan.actions)
    planned = compiled_step(plan.apply(loss), *args)
    assert memory(planned) == plan.memory
    assert_close(planned(*args), compiled_step(loss, *args)(*args))
    assert jaxckpt.report(loss, *args, plan=plan).memory == plan.memory


def test_a_recurrent_model_is_offered_a_checkpoint_for_each_step_and_nested_scans():
    def loss(weights, x):
        def step(h, row):
            keep, new = jnp.split(h @ weights[0] + row @ weights[1], 2, -1)
            h = jax.nn.sigmoid(keep) * h + jnp.tanh(new)
            return h, jax.nn.logsumexp(h, -1).mean()

        return lax.scan(step, jnp.zeros((16, 32)), x)[1].mean()

    graph = graph_of(loss, (normal(0, 32, 64), normal(1, 8, 64)), normal(2, 256, 16, 8))
    settings, kept = Settings(Roofline(REFERENCE["cpu"])), set()
    for candidate in SolvedBody(graph, graph.step, settings).candidates():
        scan = next(s for s in directives(candidate.build().forward) if isinstance(s, ScanPass))
        first = scan.segments[0]
        kept.add((first.stride, sum(graph.sizes[v] for v in stacked(graph, scan.node, first))))
    carry = 16 * 32 * 4
    assert (1, carry) in kept
    assert any(8 <= stride <= 32 and size == carry for stride, size in kept)


def test_unrolled_branches_are_solved_once():
    def loss(weights, x, keep):
        for i, layer in enumerate(weights):
            x = lax.cond(keep[i], lambda w, x: mlp([w], x), lambda w, x: x, layer, x)
        return jnp.mean(x**2)

    counts = []
    for depth in (6, 12):
        graph = graph_of(loss, layers(depth, 4, 8), rows(0, 8, 4), jnp.ones(depth, bool))
        counts.append(SolvedBody(graph, graph.step, Settings()).distinct_blocks)
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_a_key_that_only_one_branch_saves():
    def noisy(w, x, key):
        def layer(state, w):
            key, draw = jax.random.split(state[1])
            return (jnp.tanh(state[0] @ w) * jax.random.uniform(draw, x.shape), key), None

        return lax.scan(jax.checkpoint(layer), (x, key), w)[0][0]

    def loss(w, x, key):
        return lax.cond(x[0, 0] < 9, noisy, lambda w, x, key: x @ w[0], w, x, key).sum()

    args = normal(0, 3, 8, 8), normal(1, 4, 8), jax.random.key(0)
    graph, expected = graph_of(loss, *args), compiled_step(loss, *args)(*args)
    for candidate in all_candidates(graph, Settings(smallest=0, microbatches=False)):
        assert_close(run_schedule(graph, candidate.build(), *args), expected)
