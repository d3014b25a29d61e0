"""A few very large layers are planned as one block, so that they are sliced together."""

import pytest
from jax import numpy as jnp

from jaxckpt._planner.solve.bodies import SolvedBody, solved
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import assert_close, compiled_step, normal, run_schedule
from tests.planner.fuzz.pieces.encoders import an_encoder_of_many_edges
from tests.planner.test_control_flow import graph_of


@pytest.mark.slow
def test_no_array_of_edges_is_whole_in_a_graph_network_s_encoder():
    def loss(weights, x):
        return jnp.mean(an_encoder_of_many_edges(x, x, weights, None) ** 2)

    args = {"a": normal(0, 32, 32), "stack": normal(1, 3, 32, 32) / 6}, normal(2, 1, 64, 32)
    graph, settings = graph_of(loss, *args), Settings(smallest=0)
    edges = 16 * args[1].nbytes
    least = solved(graph, graph.step, settings)[-1]
    assert least.memory < edges < SolvedBody(graph, graph.step, settings).candidates()[-1].memory
    assert_close(run_schedule(graph, least.build(), *args), compiled_step(loss, *args)(*args))
