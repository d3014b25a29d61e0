"""A derivative of a sharded step is planned too."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding

import jaxckpt
from tests.planner.checks import assert_close, memory, quickly
from tests.planner.test_derivatives import WEIGHTS, X, forward_over_reverse, regression

pytestmark = [pytest.mark.eight_devices, pytest.mark.slow]


def compare(ours, plain, mesh):
    args = jax.device_put((WEIGHTS, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    ours, plain = (quickly(function, *args) for function in (ours(args), plain))
    assert memory(ours) <= 0.35 * memory(plain)
    assert_close(ours(*args), plain(*args))


def test_a_hessian_vector_product_of_a_sharded_plan_keeps_its_share():
    def ours(args):
        plan = jaxckpt.plan(regression, *args, budget="30%")
        return forward_over_reverse(jax.grad(plan.apply(regression)))

    mesh = Mesh(np.array(jax.devices()[:2]), ("d",))
    compare(ours, forward_over_reverse(jax.grad(regression)), mesh)


def test_a_hessian_vector_product_inside_a_shard_map_keeps_its_share():
    mesh = Mesh(np.array(jax.devices()[:2]), ("d",))

    def mapped(grad, **options):
        gradient = grad(lambda w, x: jax.lax.pmean(regression(w, x), "d"), **options)
        product = forward_over_reverse(gradient)
        return jax.shard_map(product, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())

    compare(lambda _: mapped(jaxckpt.grad, budget="30%"), mapped(jax.grad), mesh)
