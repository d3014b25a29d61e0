"""With data parallelism, each device skips its own rows."""

import re

import jax
import pytest
from jax import P, lax
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding

import jaxckpt
from jaxckpt._planner.devices.hlo import Module
from tests.masks import pieces
from tests.masks.fuzz import batch_of, weights
from tests.planner.checks import assert_close

pytestmark = [pytest.mark.eight_devices, pytest.mark.slow]


def loss(w, x, batch):
    x = pieces.scanned(pieces.mlp)(pieces.causal(x @ w["a"], w, batch), w, batch)
    return jnp.mean(jnp.square(x @ w["embed"].T).mean(-1) * batch["scored"])


def loops_over_rows(compiled):
    """The operations in the body of each."""
    module = Module(text := compiled.as_text())
    bodies = re.findall(r' while\(.*body=%([\w.\-]+).*live_rows_\d+/while"', text)
    return [[line.op for line in module[body].instructions.values()] for body in bodies]


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_no_device_waits_for_another_inside_a_loop(kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices()[:2])
    batch = batch_of("right", 0, 4, 48)
    x = weights()["embed"][batch["tokens"]]
    batch = {name: batch[name] for name in ("real", "scored")}
    expected = jax.jit(jax.grad(loss))(weights(), x, batch)
    step = jax.grad(loss)
    if kind == "shard_map":
        local = jax.grad(lambda *args: lax.pmean(loss(*args), "data"))
        step = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    places = (NamedSharding(mesh, spec) for spec in (P(), P("data"), P("data")))
    args = jax.device_put((weights(), x, batch), tuple(places))
    with jax.set_mesh(mesh):
        planned = jaxckpt.jit(step, memory="1GiB")
        assert_close(planned(*args), expected)
        loops = loops_over_rows(planned.lower(*args).compile())
    assert len(loops) >= 4
    assert not [op for loop in loops for op in loop if re.match("all-|collective-|reduce-s", op)]
