"""Plans for meshes of unattached cards, with attention that becomes cuDNN's."""

from unittest import mock

import jax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.bands import GradientSearch
from jaxckpt._planner.driver.faults import log
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.emit.step import plain_step, planned_step
from jaxckpt._planner.solve.microbatches import one_pass, separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.attention.styles import PROVED


@pytest.mark.parametrize(
    ("sizes", "weights", "kind", "once"),
    [
        ((8, 1), jax.P(), AxisType.Auto, True),
        ((8, 1), jax.P(), AxisType.Explicit, True),
        ((4, 2), jax.P(None, "model"), AxisType.Auto, True),
        ((8, 1), jax.P("data"), AxisType.Auto, False),
    ],
    ids=["data", "explicit", "tensor", "fsdp"],
)
def test_micro_batches_send_what_the_plain_step_does(sizes, weights, kind, once):
    mesh = AbstractMesh(sizes, ("data", "model"), (kind, kind))
    sharding = NamedSharding(mesh, weights)

    def loss(w, x):
        w = lax.with_sharding_constraint(w, sharding) if kind == AxisType.Auto else w
        heads = (x @ w).reshape(*x.shape[:2], 4, 64)
        out = PROVED["where"][0](heads, heads, heads, x[..., 0] > 0)
        return jnp.square(out.astype(jnp.float32)).mean()

    w = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16, sharding=sharding)
    x = w.update(shape=(32, 128, 256), sharding=NamedSharding(mesh, jax.P("data")))
    planning, target = prepare(loss, (w, x), None, 0, False, "h100")
    if obstacle := target.cudnn_obstacle():
        pytest.skip(obstacle)
    assert planning.fused(target) == fusing.CUDNN
    gradient = Gradient(planning, target, fusing.CUDNN)
    search, graph = GradientSearch(gradient, "time"), gradient.batch.graph
    region = separable(graph, Settings(devices=8))
    with mock.patch.object(log, "warning", side_effect=AssertionError):
        sliced = gradient.on_devices(one_pass(graph, region, region.chunk))
        schedule = search.placed(sliced).schedule
    ours = target.compile(planned_step(gradient.graph, schedule, target.quirks).whole)
    plain = target.compile(plain_step(planning.program.step, 1))
    assert (ours.sent <= 1.1 * plain.sent) == once
