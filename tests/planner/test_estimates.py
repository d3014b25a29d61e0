"""The solver's estimates, where they must follow what XLA makes of a program."""

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.ir.schedule import with_residuals

ROWS, AT_ONCE = 1000, 4


def layer(rows):
    return jnp.tanh(jnp.sin(rows))


def mapped(x):
    return lax.map(layer, x.reshape(-1, AT_ONCE, x.shape[1])).sum()


def in_windows(x):
    """The same, as AlphaFold's sub-batches are written."""

    def step(y, start):
        rows = layer(lax.dynamic_slice_in_dim(x, start, AT_ONCE))
        return lax.dynamic_update_slice_in_dim(y, rows, start, 0), None

    return lax.scan(step, jnp.zeros_like(x), jnp.arange(0, ROWS, AT_ONCE))[0].sum()


def seconds(loss):
    x = jax.ShapeDtypeStruct((ROWS, 1 << 17), "float32")
    graph = prepare(loss, (x,), None, 0, False, None)[0].program.graph
    steps = with_residuals(graph, (*graph.step.forward, *graph.step.backward))
    costs = Roofline(REFERENCE["h100"], fuses_reductions=True)
    return usage(graph, steps, costs, keep=graph.step.gradients).cost


def test_a_loop_over_windows_of_an_array_costs_about_what_a_map_does():
    """If each step paid for the whole array, that would hide the differences between plans."""
    assert 0.5 < seconds(in_windows) / seconds(mapped) < 2
