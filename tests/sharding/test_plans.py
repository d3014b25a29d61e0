import contextlib
import dataclasses
import functools
import re
import warnings

import jax
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxckpt
from tests.planner.checks import assert_close, compiled_step, memory
from tests.sharding import layouts
from tests.sharding.layouts import loss, on_one_device, sharded

pytestmark = pytest.mark.eight_devices


@pytest.mark.parametrize(
    ("layout", "scanned"), [("data", False), ("fsdp", True), ("tensor", False)]
)
def test_plan_keeps_gradients_shardings_and_budget(layout, scanned):
    _, args = sharded(layout)
    function = layouts.pinned(functools.partial(loss, scanned=scanned), layout)
    plan = jaxckpt.plan(function, *args, budget="35%")
    step = compiled_step(plan.apply(function), *args)
    result = step(*args)

    assert re.search("slices|micro-batches|tiles", "".join(plan.actions)), plan
    assert memory(step) == plan.memory <= 0.35 * memory(compiled_step(function, *args))
    assert_close(result, on_one_device())
    layouts.assert_sharded_alike(result[1], args[0])
    layouts.assert_moves_only_weights(step)
    assert layout == "fsdp" or not layouts.moved_shapes(step)


def test_slicing_a_sharded_axis_by_hand_does_gather_it():
    def in_slices(weights, x):
        return lax.map(lambda part: loss(weights, part), x.reshape(8, -1, *x.shape[1:])).mean()

    step = jax.jit(in_slices).lower(*sharded("data")[1]).compile()
    with pytest.raises(AssertionError):
        layouts.assert_moves_only_weights(step)


@pytest.mark.parametrize(
    ("kind", "layout", "entered"),
    [
        (AxisType.Explicit, "tensor", True),
        (AxisType.Explicit, "data", False),
        (AxisType.Auto, "data", True),
    ],
)
def test_value_and_grad_under_jit(kind, layout, entered):
    mesh, args = sharded(layout, kind)
    out = P("data") if layout == "tensor" else None
    function = functools.partial(loss, scanned=True, out=out)
    with jax.set_mesh(mesh) if entered else contextlib.nullcontext():
        limit = int(0.4 * memory(compiled_step(function, *args)))
        # Automatic axes hide the shardings, so a share would be one of the unsharded step.
        budget = "40%" if kind is AxisType.Explicit else limit
        step = jax.jit(jaxckpt.value_and_grad(function, budget=budget)).lower(*args).compile()
        result = step(*args)
        assert memory(step) <= limit
    assert_close(result, on_one_device())
    layouts.assert_sharded_alike(result[1], args[0])
    assert not layouts.moved_shapes(step)


def test_value_and_grad_inside_shard_map():
    mesh, args = sharded("data")

    def compiled(transform):
        local = transform(lambda weights, x: lax.pmean(loss(weights, x, scanned=True), "data"))
        step = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        return jax.jit(step).lower(*args).compile()

    step = compiled(functools.partial(jaxckpt.value_and_grad, budget="35%"))
    assert memory(step) <= 0.35 * memory(compiled(jax.value_and_grad))
    assert_close(step(*args), on_one_device())
    assert not layouts.moved_shapes(step)


def test_plan_from_an_abstract_mesh_is_saved_and_applied(tmp_path):
    _, args = sharded("data")
    mesh = AbstractMesh((8, 1), ("data", "model"), (AxisType.Auto,) * 2)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, x.sharding.spec)
        ),
        args,
    )
    jaxckpt.plan(loss, *shapes, budget="35%").save(tmp_path / "plan.json")
    plan = jaxckpt.Plan.load(tmp_path / "plan.json")
    step = compiled_step(plan.apply(loss), *args)
    assert memory(step) == plan.memory
    assert_close(step(*args), on_one_device())

    # Made for another device, it is verified here, with the shardings that the tracers hide.
    elsewhere = dataclasses.replace(plan, device="h100")
    with warnings.catch_warnings(action="error"):
        assert memory(compiled_step(elsewhere.apply(loss), *args)) == plan.memory


def test_a_mesh_larger_than_the_machine_is_an_error():
    sharding = NamedSharding(AbstractMesh((16,), ("data",), (AxisType.Auto,)), P("data"))
    x = jax.ShapeDtypeStruct((32, 4, layouts.WIDTH), "float32", sharding=sharding)
    with pytest.raises(ValueError, match="16 devices, and only 8 are attached"):
        jaxckpt.plan(loss, layouts.arguments()[0], x, budget="50%")
