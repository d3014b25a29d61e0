"""The memory that is named is kept, by the compiler's figure for what a user would compile."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.quirks import quirks_of
from tests.step import steps
from tests.step.steps import DONATE, OPTIMIZERS

SGD = OPTIMIZERS["sgd"]


def kept(function, args, memory, **options):
    """Runs a step once in `memory`, checks its figure and its results, and returns its plan."""
    step = jaxckpt.jit(function, memory=memory, **DONATE, **options)
    plan = step.plan(*args)
    compiled = step.lower(*args).compile()
    assert steps.total(compiled) == plan.memory <= plan.budget
    steps.assert_same(compiled(*args), jax.jit(function)(*args))
    return plan


@pytest.mark.slow
def test_a_step_that_fits_is_left_as_it_is():
    optimizer, traces = OPTIMIZERS["clipped"], []
    args = steps.arguments(optimizer, *steps.decoder(scanned=True))
    function = steps.training(optimizer)
    step = jaxckpt.jit(lambda *args: traces.append(1) or function(*args), memory="100%", **DONATE)
    plain = jax.jit(function, **DONATE)
    steps.assert_same(steps.run(step, args), steps.run(plain, args), 0)
    plan = step.plan(*args)
    assert plan.memory == plan.baseline_memory == steps.total(plain.lower(*args).compile())
    assert (plan.actions, plan.host_memory, traces) == (("runs the plain step",), 0, [1])
    assert steps.kinds(plan.in_shardings) == {"device"}


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
def test_it_reaches_accumulation_with_a_checkpoint_for_each_block(scanned):
    optimizer = OPTIMIZERS["clipped"]
    args = steps.arguments(optimizer, *steps.decoder(scanned=scanned, batch=8, length=128))
    one = jax.value_and_grad(functools.partial(steps.loss, wrap=jax.checkpoint))

    def accumulated(params, batch):
        def add(total, example):
            found = one(params, jax.tree.map(lambda x: x[None], example))
            return jax.tree.map(lambda a, b: a + b / 8, total, found), None

        return lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), batch)[0]

    by_hand = jax.jit(steps.training(optimizer, accumulated), **DONATE).lower(*args).compile()
    kept(steps.training(optimizer), args, steps.total(by_hand), offload=False)


@pytest.mark.slow
def test_the_whole_gradient_never_exists_if_layers_update_alone():
    params, batch = steps.decoder(scanned=True, layers=24, width=64, hidden=128, batch=1)
    args, size = steps.arguments(SGD, params, batch), sum(x.nbytes for x in jax.tree.leaves(params))
    # Where barriers don't hold, XLA copies one of the two stacks that are updated in place.
    copied = 0 if quirks_of().barriers_hold else params["layers"]["up"].nbytes
    plan = kept(steps.training(SGD), args, int(1.4 * size) + copied)
    assert plan.baseline_memory > 1.9 * size
    assert "updates each layer's state inside the backward pass" in plan.actions


def clipped_by_example(params, batch):
    def one(*example):
        value, grads = jax.value_and_grad(steps.loss)(params, [x[None] for x in example])
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
        return value, jax.tree.map(lambda g: g * jnp.minimum(1, 0.1 / norm), grads)

    return jax.tree.map(lambda x: x.mean(0), jax.vmap(one)(*batch))


def hessian_vector_product(params, batch):
    gradient = jax.value_and_grad(lambda params: steps.loss(params, batch))
    (value, _), (_, product) = jax.jvp(gradient, (params,), (params,))
    return value, product


def with_metrics(params, batch):
    def loss(params):
        logits = steps.logits_of(params, batch[0])
        return steps.cross_entropy(logits, batch[1]), logits

    (value, logits), grads = jaxckpt.value_and_grad(loss, has_aux=True)(params)
    return (value, (logits.argmax(-1) == batch[1]).mean(), jnp.square(logits).mean()), grads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gradient", "scanned", "sizes"),
    [
        (clipped_by_example, True, {"batch": 64, "length": 2}),
        (hessian_vector_product, True, {"batch": 16, "length": 32}),
        (jax.value_and_grad(steps.loss), False, {"batch": 16, "length": 32}),
        (with_metrics, True, {"batch": 16, "length": 32, "vocab": 512}),
    ],
    ids=["per-example clipping", "Hessian-vector product", "stock gradient", "metrics of logits"],
)
def test_other_programs_run_in_a_quarter(gradient, scanned, sizes):
    args = steps.arguments(SGD, *steps.decoder(scanned=scanned, layers=2, **sizes))
    plan = kept(steps.training(SGD, gradient), args, "25%")
    assert plan.memory <= plan.baseline_memory / 4


@pytest.mark.slow
def test_several_gradients_in_one_step_and_in_a_loop():
    def sharpness_aware(params, batch):
        first = jaxckpt.grad(steps.loss)(params, batch)
        shifted = jax.tree.map(lambda p, g: p + 0.05 * g, params, first)
        each = lambda half: jax.jit(jaxckpt.value_and_grad(steps.loss))(shifted, half)  # noqa: E731
        halves = jax.tree.map(lambda x: x.reshape(2, 8, -1), batch)
        return jax.tree.map(lambda x: x.mean(0), lax.map(each, halves))

    args = steps.arguments(SGD, *steps.decoder(scanned=False, layers=1, batch=16, length=64))
    kept(steps.training(SGD, sharpness_aware), args, "25%")


@pytest.mark.slow
def test_a_refusal_names_the_least_and_consumes_nothing():
    params, batch = steps.decoder(scanned=False, layers=1, batch=1)
    args = jax.tree.map(jnp.asarray, steps.arguments(SGD, params, batch))
    function = steps.training(SGD, jax.value_and_grad(steps.loss))
    with pytest.raises(jaxckpt.BudgetError, match=r'memory="1KiB" can\'t be kept') as refusal:
        jaxckpt.jit(function, memory="1KiB", **DONATE)(*args)
    message, least = str(refusal.value), refusal.value.minimum
    assert "the argument params" in message
    assert " at steps.py:" in message
    assert not any(x.is_deleted() for x in jax.tree.leaves(args))
    assert jaxckpt.jit(function, memory=least, **DONATE).plan(*args).memory == least


@pytest.mark.slow
def test_the_host_has_a_limit_too():
    args = steps.arguments(SGD, *steps.decoder(scanned=True))
    limited = functools.partial(jaxckpt.jit, steps.training(SGD), offload=True, **DONATE)
    with pytest.raises(jaxckpt.BudgetError, match=r"host_memory of 1\.0 KiB") as refusal:
        limited(memory="1GiB", host_memory="1KiB").plan(*args)
    assert refusal.value.minimum == sum(np.asarray(x).nbytes for x in jax.tree.leaves(args[0]))
    plan = limited(memory="1GiB", host_memory=refusal.value.minimum).plan(*args)
    assert plan.host_memory == refusal.value.minimum


def test_a_refusal_names_what_blocks_slicing():
    def step(w, x):
        return w - jaxckpt.grad(lambda w: jnp.tanh(jnp.sort(x * w)).sum())(w)

    blocked = r"In the way of slicing:[\s\S]*sort at test_memory.py:\d+ mixes"
    with pytest.raises(jaxckpt.BudgetError, match=blocked):
        jaxckpt.jit(step, memory="1KiB").plan(1.0, jax.ShapeDtypeStruct((1 << 16,), "float32"))
