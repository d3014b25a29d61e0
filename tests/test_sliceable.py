"""A declared kernel gives its own results and derivatives, and a budget slices it."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.solve.microbatches import separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import assert_close, compiled_step, memory, normal


@jax.custom_vjp
def host_sine(x, scale):
    return jax.pure_callback(lambda x, s: np.sin(x * s), x, x, scale)


def _backward(saved, g):
    slope = g * jax.pure_callback(lambda x, s: np.cos(x * s), saved[0], *saved)
    return slope * saved[1], (slope * saved[0]).sum(0)


host_sine.defvjp(lambda *args: (host_sine(*args), args), _backward)


def with_kernel(kernel):
    return lambda w, x: jnp.mean((kernel(x @ w[0], w[1]) @ w[0].T) ** 2)


ARGS = [normal(0, 4, 128), normal(1, 128)], 20 * normal(2, 768, 4)


def test_a_budget_slices_a_callback_and_its_derivative():
    plain = compiled_step(with_kernel(host_sine), *ARGS)
    loss = with_kernel(jaxckpt.sliceable(host_sine, "n _, _ -> n _"))
    plan = jaxckpt.plan(loss, *ARGS, budget=memory(plain) // 8)
    planned = compiled_step(plan.apply(loss), *ARGS)
    assert memory(planned) <= memory(plain) // 8
    assert_close(planned(*ARGS), plain(*ARGS))


@pytest.mark.parametrize(("multiple", "units"), [(1, 768), (128, 6), (100, None)])
def test_slices_are_multiples_of_a_block(multiple, units):
    kernel = jaxckpt.sliceable(host_sine, "n _, _ -> n _", multiple_of={"n": multiple})
    graph = prepare(with_kernel(kernel), ARGS, None, 0, False, None)[0].program.graph
    region = separable(graph, Settings())
    assert (region and region.chunk.units) == units


def test_transformations_give_the_kernels_own_results():
    def kernel(x, w, picks, *, power):
        return jnp.tanh(x @ w) ** power, (x * picks[..., None]).sum(-2), picks + 1

    declared = jaxckpt.sliceable(
        kernel, "... n _, _ _, ... n -> ... n _, ... _, ... n", summed="n ..."
    )
    x, w, picks = normal(0, 2, 3, 5, 4), normal(1, 4, 4), jnp.arange(15).reshape(3, 5)

    def results(function):
        def loss(w, x):
            y, total, more = jax.vmap(lambda x: function(x, w, picks, power=2))(x)
            return (y * more[..., None]).sum() + jnp.sin(total).sum()

        gradient = jax.grad(loss, (0, 1))
        return jax.jit(lambda: (loss(w, x), jax.jvp(gradient, (w, x), (w, x))))()

    assert_close(results(declared), results(kernel))


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ("n _", {}, 'one "->"'),
        ("n n -> n n", {}, "twice in one array"),
        ("n _ -> n m", {}, "'m' in no argument"),
        ("n ... -> n ...", {}, "a leading"),
        ("n d -> n _", {}, "pass summed='d'"),
        ("n _ -> n _", {"multiple_of": {"m": 2}}, "'m' is no name"),
        ("n _ -> n _", {"multiple_of": {"n": 0}}, "positive integers"),
        ("n -> n", {}, r"gives argument 0 1 axes, but its shape is \[3, 4\]"),
        ("n d -> d n", {}, "has the extent 4, but 3 in result 0"),
    ],
)
def test_a_wrong_declaration_is_refused(axes, options, message):
    with pytest.raises(ValueError, match=message):
        jaxckpt.sliceable(jnp.sin, axes, **options)(np.ones((3, 4)))


def test_a_kernel_must_be_a_function_of_its_arguments_alone():
    def closing(x):
        return jaxckpt.sliceable(lambda y: y * x, "n -> n")(x)

    with pytest.raises(TypeError, match="closes over a traced array"):
        jax.jit(closing)(np.ones(3))
    with pytest.raises(TypeError, match="side effect"):
        jaxckpt.sliceable(lambda x: jax.debug.print("{}", x) or x, "n -> n")(np.ones(3))
    with pytest.raises(TypeError, match="is for 2 arguments"):
        jaxckpt.sliceable(jnp.sin, "n, n -> n")(np.ones(3))
