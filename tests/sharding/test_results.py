"""Shardings that only the step itself names: for its results, and for its devices."""

import jax
import numpy as np
import pytest
from jax import P, lax
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding

import jaxckpt
from jaxckpt._step.driver import shardings
from tests.step.steps import assert_same

pytestmark = pytest.mark.eight_devices
W = np.random.default_rng(0).standard_normal((8, 64), np.float32) / 4
X = np.random.default_rng(1).standard_normal((1024, 8), np.float32)


def spread(*spec):
    # Not the first devices, and not in their order.
    return NamedSharding(Mesh(np.array(jax.devices()[7:3:-1]), ("d",)), P(*spec))


def gradient(w, x):
    return jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w) @ w.T) ** 2))(w)


def test_which_results_a_step_has_a_say_in():
    def step(w, x):
        by_columns = jax.jit(lambda w: lax.with_sharding_constraint(w, spread(None, "d")))
        mapped = jax.shard_map(jnp.sin, mesh=spread().mesh, in_specs=P("d"), out_specs=P("d"))
        looped = lax.fori_loop(0, 2, lambda _, w: by_columns(w), w)
        return by_columns(w), w - by_columns(w), mapped(w), looped, w - gradient(w, mapped(x))

    assert shardings.of_results(jax.make_jaxpr(step)(W, X).jaxpr) == {
        0: spread(None, "d"),
        1: shardings.INFLUENCED,
        2: spread("d"),
        3: shardings.INFLUENCED,
    }


@pytest.mark.slow
def test_a_planned_step_keeps_the_constraint_on_its_result():
    def step(w, x):
        return lax.with_sharding_constraint(w - gradient(w, x), spread(None, "d"))

    args = jax.device_put((W, X), (spread(), spread("d")))
    found, expected = jaxckpt.jit(step, memory="50%")(*args), jax.jit(step)(*args)
    assert found.sharding.is_equivalent_to(expected.sharding, 2)
    assert_same(found, expected)


@pytest.mark.parametrize("by", ["constraint", "shard_map", "inner jit", "closure", "set_mesh"])
def test_devices_that_no_argument_names(by):
    frozen = jax.device_put(X, spread("d"))
    step = {
        "constraint": lambda x: lax.with_sharding_constraint(x, spread("d")) + 1,
        "shard_map": jax.shard_map(jnp.sin, mesh=spread().mesh, in_specs=P("d"), out_specs=P("d")),
        "inner jit": lambda x: jax.jit(jnp.sin, out_shardings=spread("d"))(x),
        "closure": lambda x: x + frozen,
        "set_mesh": lambda x: lax.with_sharding_constraint(x, P("d")),
    }[by]
    ours, x = jaxckpt.jit(step, memory="1GiB"), jnp.asarray(X)
    with jax.set_mesh(spread().mesh if by == "set_mesh" else None):
        for given in x, x, x, frozen:
            found, expected = ours(given), jax.jit(step)(given)
            assert found.sharding.is_equivalent_to(expected.sharding, 2)
    assert_same(found, expected)


def test_results_are_spelled_as_the_arguments_are_and_both_spellings_share_a_plan():
    step = jaxckpt.jit(jnp.sin)
    long, short = jax.device_put((X, X), (spread("d", None), spread("d")))
    assert step(long).sharding == jax.jit(jnp.sin)(long).sharding
    assert step.plan(long) is step.plan(short)


def test_unreduced_arguments_and_results():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("d"))
        product = lambda x: jnp.einsum("bi,bj->ij", x, x, out_sharding=P(unreduced={"d"}))  # noqa: E731
        whole = jaxckpt.jit(lambda x: jax.sharding.reshard(x, P()))(jaxckpt.jit(product)(x))
    assert_same(whole, X.T @ X)
