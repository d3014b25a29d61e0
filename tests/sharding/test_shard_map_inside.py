"""A `shard_map` inside the loss is planned inside, and sliced through."""

import jax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests.planner.checks import assert_close, compiled_step, memory, normal

pytestmark = pytest.mark.eight_devices


@pytest.mark.parametrize(
    ("explicit", "check_vma"), [(False, True), (False, False), (True, True)], ids=str
)
def test_a_budget_reaches_micro_batches_on_each_device(explicit, check_vma):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices()[:4])
    specs = (P(None, "model"), P("model")), P("data")

    def local(weights, x):
        for _ in range(3):
            x = x + lax.psum(jnp.tanh(x @ weights[0]) @ weights[1], "model")
        # A row that moved to another device would get another weight.
        return jnp.mean(x**2) * (1 + lax.axis_index("data"))

    def accumulated(weights, x):
        return lax.map(jax.checkpoint(lambda x: local(weights, x)), x.reshape(8, -1, 8)).mean()

    def on_mesh(local):
        def mean(weights, x):
            return lax.pmean(local(weights, x), "data")

        return jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)

    args = (normal(0, 8, 512), normal(1, 512, 8)), normal(2, 2048, 8) * 45
    args = jax.device_put(args, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))
    loss = on_mesh(local)
    with jax.set_mesh(mesh):
        by_hand = compiled_step(on_mesh(accumulated), *args)
        plan = jaxckpt.plan(loss, *args, budget=int(1.25 * memory(by_hand)))
        planned = compiled_step(plan.apply(loss), *args)
        assert memory(planned) <= plan.budget < plan.baseline_memory / 2
        assert_close(planned(*args), by_hand(*args))
