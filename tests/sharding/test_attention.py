import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.planner.attention.styles import PROVED, problem
from tests.planner.attention.test_sites import assert_same_step, fusion_of


def spread(kind, attend):
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",), axis_types=(kind,))
    loss, args = problem(attend(mesh), batch=4)
    return mesh, loss, jax.device_put(args, NamedSharding(mesh, jax.P("data")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_that_is_spread(kind):
    mesh, loss, args = spread(kind, lambda _: PROVED["two wheres"][0])
    with jax.set_mesh(mesh):
        fusion, call = fusion_of(loss, args)
        assert fusion.kernels and not fusion.left()
        assert_same_step(fusion, call)


@pytest.mark.slow
def test_inside_a_shard_map():
    def mapped(mesh):
        specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        return jax.shard_map(PROVED["relative bias"][0], mesh=mesh, **specs)

    fusion, call = fusion_of(*spread(AxisType.Auto, mapped)[1:])
    assert fusion.kernels and not fusion.left()
    assert_same_step(fusion, call)
