"""Inside `jaxckpt.jit`, the gradients of JAX, Flax and Equinox get all that ours gets."""

import random
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.sources import module_path
from jaxckpt._planner import tuning
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.driver.deferring import options_of
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._step.driver.variants import Choice
from tests.planner.checks import normal
from tests.planner.fuzz import programs
from tests.planner.fuzz.pieces.repeats import LAYERS
from tests.step import steps

SCALES = np.linspace(0.5, 1, 4, dtype=np.float32)


def pair_loss(x, weights):
    """As in AlphaFold: checkpointed layers of attention within rows, four rows at a time."""

    def layer(x, w):
        def attend(rows):
            return jax.nn.softmax(jnp.einsum("rqc,rkc->rqk", rows @ w, rows * SCALES)) @ rows

        y = lax.map(attend, x.reshape(-1, 4, *x.shape[1:])).reshape(x.shape)
        return x + y.swapaxes(0, 1), None

    return jnp.mean(lax.scan(jax.checkpoint(layer), x, weights)[0] ** 2)


def with_flax(x, weights):
    return nnx.grad(lambda design: pair_loss(design[...], weights))(nnx.Param(x))


def with_a_metric(x, weights):
    def both(x):
        return pair_loss(x, weights), jnp.tanh(x)[..., :2]

    gradient, aux = jaxckpt.grad(both, has_aux=True)(x)
    return gradient, aux.max()


SHAPES = jax.ShapeDtypeStruct((256, 256, 4), "float32"), jax.ShapeDtypeStruct((3, 4, 4), "float32")


@pytest.mark.parametrize(
    "step",
    [jax.grad(jax.jit(pair_loss)), eqx.filter_grad(pair_loss), with_flax, with_a_metric],
    ids=["jax", "equinox", "flax", "a metric of aux"],
)
def test_every_loop_under_a_checkpoint_is_joined_with_its_transpose(step):
    (region,) = steps.variants_of(step, SHAPES).outline.regions
    graph = region.program.graph
    every = (graph.nodes[n] for n in graph.descend((*graph.step.forward, *graph.step.backward)))
    assert [node.paired for node in every if node.loop] == [True] * 4


@pytest.mark.slow
def test_a_checkpoint_around_a_loop_fits_in_half_of_one_layer_s_scores():
    assert jaxckpt.jit(jax.grad(pair_loss), memory="32MiB").plan(*SHAPES).memory <= 32 << 20


def test_the_inputs_with_gradients_are_known_to_be_weights():
    def step(x, frozen, w):
        return jax.grad(lambda w: jnp.tanh(x @ frozen @ w).sum())(w)

    args = normal(0, 16, 4), normal(1, 4, 8), normal(2, 8, 8)
    (region,) = steps.variants_of(step, args).outline.regions
    assert (region.sources, region.parameters) == ([2, 0, 1], 1)


@pytest.mark.parametrize("grad", [jax.grad, jaxckpt.grad])
def test_the_zeros_that_a_loop_s_totals_start_from_are_inside_the_region(grad):
    def loss(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), x.sum()), x, length=3)[1].sum()

    (region,) = steps.variants_of(grad(loss), (normal(0, 8, 8), normal(1, 16, 8))).outline.regions
    assert region.sources == [0, 1]


def test_each_gradient_keeps_its_own_options_and_they_name_no_module():
    def step(w, x):
        loss = lambda w: jnp.tanh(x @ w).sum()  # noqa: E731
        w -= jaxckpt.grad(loss, fuse_attention=False, objective="flops")(w)
        w -= jax.vmap(jaxckpt.grad(loss, fuse_attention=True))(w[None])[0]
        return w - jax.grad(loss)(w)

    regions = steps.variants_of(step, (normal(0, 4, 8), normal(1, 16, 4))).outline.regions
    assert [options_of(region.eqns, Options(skip_masked=False)) for region in regions] == [
        Options("flops", False, False),
        Options("time", True, False),
        Options("time", "auto", False),
    ]
    eqns = (eqn for region in regions for eqn in region.eqns)
    assert {module_path((eqn.source_info, None)) for eqn in eqns} == {""}


def check_stock_gradient(drawn, seed):
    """Runs a stock gradient by a schedule that was solved with no value too small to slice."""
    step, rng = jax.value_and_grad(drawn.loss, has_aux=True), random.Random(seed)
    variants, schedules = steps.variants_of(step, drawn.args), []
    for gradient in variants.gradients:
        # One schedule runs, so a number of slices is drawn for each use, and the rest go unsolved.
        names = "MICROBATCHES", "SLICE_LEVELS", "FUSED_LEVELS"
        with mock.patch.multiple(tuning, **{n: (rng.choice(getattr(tuning, n)),) for n in names}):
            found = all_candidates(gradient.graph, Settings(smallest=0))
        kind = rng.choice(sorted({candidate.kind for candidate in found}))
        ranked = sorted((c for c in found if c.kind == kind), key=lambda c: c.memory)
        schedules.append(rng.choice([ranked[0], rng.choice(ranked)]).build())
    planned = steps.as_step(variants, Choice(tuple(schedules)))
    steps.assert_same(planned(*drawn.args), jax.jit(step)(*drawn.args), 1e-3, floor=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_schedules_keep_a_stock_gradient(seed):
    drawn = programs.program(seed, layers=LAYERS[seed::4], modules=("dense",), length=6)
    check_stock_gradient(drawn, seed)
