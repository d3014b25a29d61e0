"""However a sharded step is sliced, its devices add up their gradients once."""

import dataclasses
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P, lax
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding

import jaxckpt
from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.devices.pricing import price
from jaxckpt._planner.driver.faults import log
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.written import in_order
from jaxckpt._planner.ir.schedule import with_residuals
from jaxckpt._planner.solve.microbatches import one_pass, separable
from jaxckpt._planner.solve.regions import between, prove
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._step.driver.variants import Choice
from tests.planner.checks import assert_close, compiled_step, memory, normal, run_schedule
from tests.planner.fuzz import compare, programs
from tests.sharding import layouts
from tests.step import steps

pytestmark = pytest.mark.eight_devices
WIDTH, VOCABULARY = 16, 512


def language_model(params, tokens, *, middle=lambda x: x, out=None):
    x = params["embed"].at[tokens].get(out_sharding=out)
    x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["layers"])
    logits = middle(x) @ params["head"]
    losses = jax.nn.logsumexp(logits, -1) - (logits * jax.nn.one_hot(tokens, VOCABULARY)).sum(-1)
    return (losses * (tokens > 9)).sum() / (tokens > 9).sum() + jnp.sum(params["head"] ** 2)


def arguments(mesh, batch=32):
    shapes = {
        "embed": (VOCABULARY, WIDTH),
        "head": (WIDTH, VOCABULARY),
        "layers": (2, WIDTH, WIDTH),
    }
    params = {name: normal(i, *shape) / 4 for i, (name, shape) in enumerate(shapes.items())}
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(batch, 32))
    return layouts.put((params, tokens), (P(), P("data")), mesh)


def sent(step):
    return price(step, REFERENCE["cpu"]).sent


def assert_reduces_once(loss, args, budget="25%"):
    with mock.patch.object(log, "warning", side_effect=AssertionError):
        plan = jaxckpt.plan(loss, *args, budget=budget)
    step, plain = compiled_step(plan.apply(loss), *args), compiled_step(loss, *args)
    assert memory(step) == plan.memory
    assert 0 < sent(step) <= 1.1 * sent(plain), plan
    assert_close(step(*args), plain(*args))
    layouts.assert_sharded_alike(step(*args)[1], args[0])


@pytest.mark.parametrize(("batch", "budget"), [(32, "25%"), (8, "50%")])
def test_data_parallel(batch, budget):
    assert_reduces_once(language_model, arguments(layouts.mesh_of((8, 1)), batch), budget)


def test_with_constraints_on_the_activations():
    mesh = layouts.mesh_of((4, 2))

    def pinned(x):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P("data")))

    assert_reduces_once(lambda *args: language_model(*args, middle=pinned), arguments(mesh))


def test_with_statistics_of_the_whole_batch():
    def centered(x):
        return x - x.mean((0, 1))

    args = arguments(layouts.mesh_of((8, 1)))
    assert_reduces_once(lambda *args: language_model(*args, middle=centered), args, "40%")


def test_on_explicit_axes():
    with jax.set_mesh(mesh := layouts.mesh_of((8, 1), AxisType.Explicit)):
        assert_reduces_once(lambda *args: language_model(*args, out=P("data")), arguments(mesh))


def test_a_stock_gradient_in_a_whole_step():
    def step(tokens, params):
        grads = jax.grad(language_model)(params, tokens)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)

    args = arguments(layouts.mesh_of((8, 1)))[::-1]
    variants, leaves = steps.variants_of(step, args), jax.tree.leaves(args)
    (batch,) = (gradient.batch for gradient in variants.gradients)
    sliced = separable(batch.graph, Settings(devices=8))
    chunk = dataclasses.replace(sliced.in_slices(4), steps=with_residuals(batch.graph, sliced.body))
    assert chunk.count == 4
    schedule = batch.reduced_once(one_pass(batch.graph, sliced, chunk))
    planned = jax.jit(variants.program(Choice((schedule,))).function).lower(*leaves).compile()
    plain = jax.jit(step).lower(*args).compile()
    assert 0 < sent(planned) <= 1.1 * sent(plain)
    assert_close(list(planned(*leaves)), jax.tree.leaves(plain(*args)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_checkpoint_around_a_shard_map_is_seen_through(check_vma):
    mesh = layouts.mesh_of((8, 1))

    def local(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]

    def loss(w, x):
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data"), "check_vma": check_vma}
        return jnp.mean(jax.checkpoint(jax.shard_map(local, mesh=mesh, **specs))(w, x) ** 2)

    args = layouts.put((normal(0, 3, 4, 4), normal(1, 16, 4)), (P(), P("data")), mesh)
    graph = prepare(loss, args, None, 0, False, None)[0].program.graph
    loops = (graph.nodes[n] for n in graph.descend(graph.step.forward) if graph.nodes[n].loop)
    assert [(node.loop.kind, node.paired) for node in loops] == [
        ("shard_map", True),
        ("scan", True),
    ]
    assert_close(run_schedule(graph, in_order(graph), *args), compiled_step(loss, *args)(*args))


def test_inside_a_shard_map():
    mesh, args = layouts.sharded("data")

    def compiled(transform):
        local = transform(lambda *args: lax.pmean(layouts.loss(*args, scanned=True), "data"))
        step = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(step).lower(*args).compile()

    with mock.patch.object(log, "warning", side_effect=AssertionError):
        step = compiled(lambda loss: jaxckpt.value_and_grad(loss, budget="20%"))
    assert 0 < sent(step) <= 1.1 * sent(compiled(jax.value_and_grad))
    assert_close(step(*args), layouts.on_one_device())


def test_a_sharded_plan_still_runs_on_one_device():
    args = arguments(layouts.mesh_of((8, 1)))
    plan = jaxckpt.plan(language_model, *args, budget="25%")
    alone = jax.device_get(args)
    with pytest.warns(UserWarning, match="does not carry over"):
        found = jax.grad(plan.apply(language_model))(*alone)
    assert_close(found, jax.jit(jax.grad(language_model))(*alone))


@pytest.mark.parametrize(("layout", "gathers"), [("data", 0), ("fsdp", 1), ("tensor", 0)])
def test_weights_that_each_slice_gathers_are_counted(layout, gathers):
    loss = layouts.pinned(lambda *args: layouts.loss(*args, scanned=True), layout)
    planning, target = prepare(loss, layouts.sharded(layout)[1], None, 0, False, None)
    graph, gradient = planning.program.graph, Gradient(planning, target)
    costs, region = gradient.costs(), separable(graph, Settings(devices=8))
    size = layouts.LAYERS * layouts.WIDTH * layouts.HIDDEN * 4
    # Both stacks of weights are gathered twice, and their gradients scattered once.
    expected = gathers * 6 * target.speeds.collective("all-gather", size, 8)
    assert costs.gathering(graph, region.chunk) == pytest.approx(expected)
    schedule = one_pass(graph, region, region.chunk)
    assert (gradient.on_devices(schedule) == schedule) == bool(gathers)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_random_programs(seed):
    drawn = (
        programs.program(100 * seed + i, modules=("dense", "loops", "sums")) for i in range(99)
    )
    even = next(program for program in drawn if len(program.args[1]) == 4)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    assert compare.forced(even, seed, mesh=mesh) == compare.EQUAL


@pytest.mark.parametrize(
    ("platform", "spec", "guarded"),
    [("tpu", P("data"), True), ("tpu", P(), False), ("cpu", P("data"), False)],
)
def test_a_tpu_gets_no_sharded_scatter_into_a_running_total(platform, spec, guarded):
    def loss(table, tokens):
        return jnp.tanh(table[tokens] @ jnp.ones((WIDTH, 4 * WIDTH))).sum()

    mesh = layouts.mesh_of((8, 1))
    params, tokens = arguments(mesh)
    args = layouts.put(params["embed"], spec, mesh), tokens
    planning, target = prepare(loss, args, None, 0, False, None)
    graph, batch = planning.program.graph, Gradient(planning, target).batch
    nodes = (*graph.step.forward, *graph.step.backward)
    (scatter,) = (graph.nodes[n] for n in nodes if graph.nodes[n].op == "scatter-add")
    options = {"keep": sum(graph.step[2:], ()), "devices": 8, "floor": 0}
    core = between(graph, nodes, {graph.producers[v] for v in (scatter.ins[2], *scatter.outs)})
    region = prove(batch.graph, nodes, core, (scatter.ins[2], 0), **options)
    schedule = batch.reduced_once(one_pass(graph, region, region.chunk))
    traced = PlannedStep(graph, schedule, quirks_of(platform)).whole.trace(*args)

    (name,) = re.findall(r"(\w+):\S+ = scatter-add", text := str(traced.jaxpr))
    assert bool(re.search(rf"optimization_barrier {name}\b", text)) == guarded
    assert_close(traced.lower().compile()(*args)[1], [jax.jit(jax.grad(loss))(*args)])
