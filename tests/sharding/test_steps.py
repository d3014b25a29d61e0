"""Whole steps on a mesh: the memory is each device's, and state stays sharded where it lives."""

import functools

import jax
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxckpt
from tests.sharding import layouts
from tests.step import steps

pytestmark = pytest.mark.eight_devices
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))


def placed(layout, kind=AxisType.Auto):
    """A mesh, and a step's arguments on it."""
    shape, specs = layouts.LAYOUTS[layout]
    mesh = layouts.mesh_of(shape, kind)
    weights, x = layouts.put(layouts.arguments(), (specs, P("data")), mesh)
    return mesh, (weights, OPTIMIZER.init(weights), x)


@functools.cache
def expected():
    function = steps.training(OPTIMIZER, jax.value_and_grad(layouts.loss))
    return steps.run(jax.jit(function), steps.arguments(OPTIMIZER, *layouts.arguments()), 2)


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        ("data", AxisType.Auto, {"memory": "60%"}),
        ("fsdp", AxisType.Auto, {"memory": "1GiB", "offload": True}),
        ("fsdp", AxisType.Explicit, {"memory": "1GiB", "offload": True}),
    ],
)
def test_a_sharded_step_gives_one_device_s_result(layout, kind, options):
    mesh, args = placed(layout, kind)
    out = P("data") if kind == AxisType.Explicit else None
    loss = functools.partial(layouts.loss, scanned=True, out=out)
    step = jaxckpt.jit(
        steps.training(OPTIMIZER, jaxckpt.value_and_grad(loss)), **options, **steps.DONATE
    )
    reference, spec = expected(), args[0][0].sharding.spec
    with jax.set_mesh(mesh):
        plan, found = step.plan(*args), steps.run(step, args, 2)
        assert step.plan(*found[:2], args[2]) is plan
    steps.assert_same(found, reference)
    assert plan.memory <= plan.budget
    for x, place in zip(
        jax.tree.leaves(found[:2]), jax.tree.leaves(plan.in_shardings[:2]), strict=True
    ):
        assert x.sharding.is_equivalent_to(place, x.ndim)
        assert tuple(place.spec) == tuple(spec)
    # One host has all eight devices, and so all of the weights, their momentum and the batch.
    weights, x = layouts.arguments()
    state = 2 * sum(w.nbytes for w in weights) + x.nbytes
    assert plan.host_memory == state * ("offload" in options)


def test_a_gradient_inside_shard_map_with_shardings_as_options():
    mesh = layouts.mesh_of((8, 1))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def gradient(weights, x):
        weights = jax.lax.pcast(weights, "data", to="varying")
        return jax.lax.pmean(jaxckpt.value_and_grad(layouts.loss)(weights, x), "data")

    args, reference = steps.arguments(OPTIMIZER, *layouts.arguments()), expected()
    options = {"in_shardings": (P(), P(), P("data")), "out_shardings": P(), **steps.DONATE}
    step = jaxckpt.jit(steps.training(OPTIMIZER, gradient), memory="70%", **options)
    with jax.set_mesh(mesh):
        steps.assert_same(steps.run(step, args, 2), reference)
        assert step.plan(*args).in_shardings[2].spec == P("data")
