"""How convolutional networks are cut into blocks and priced."""

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.costs.model import Roofline
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.solve import blocks
from jaxckpt._planner.solve.regions import prove


def graph_of(loss, *shapes):
    *weights, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    return prepare(loss, (weights, x), None, 0, False, None)[0].program.graph


def layer(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    return jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers))


def sliced_costs(graph):
    """The forward pass's cost on a CPU in 8 slices of the batch, and of the features."""
    nodes, costs = graph.needed(graph.step.forward, graph.step.outputs), Roofline(REFERENCE["cpu"])
    center = next(graph.nodes[n].outs[0] for n in nodes if graph.nodes[n].op == "tanh")
    options = {"keep": graph.step.outputs, "devices": 1, "floor": 0}
    regions = (prove(graph, nodes, nodes, (center, axis), **options) for axis in (0, 3))
    return [usage(graph, (*r.before, r.in_slices(8), *r.after), costs).cost for r in regions]


def test_each_slice_of_features_pays_for_gathering_the_windows():
    graph = graph_of(lambda w, x: layer(x, w[0]).sum(), (7, 7, 3, 32), (16, 48, 48, 3))
    examples, features = sliced_costs(graph)
    assert features > 3 * examples


def test_slices_of_a_minor_axis_pay_for_whole_cache_lines():
    graph = graph_of(lambda w, x: (jnp.tanh(x) * w[0]).sum(), (16,), (16, 48, 48, 16))
    examples, features = sliced_costs(graph)
    assert features > 1.2 * examples


def test_the_layers_under_a_skip_connection_are_blocks_of_their_own():
    def loss(w, x):
        skipped = layer(x, w[0])
        inner = layer(layer(layer(skipped, w[1]), w[2]), w[3])
        return layer(jnp.concatenate([skipped, inner], -1), w[4]).sum()

    features = (3, 16), (16, 8), (8, 8), (8, 16), (32, 16)
    graph = graph_of(loss, *((3, 3, *pair) for pair in features), (2, 16, 16, 3))
    found = blocks.cut(graph, graph.step, blocks.Derived(graph, graph.step))
    convolutions = [[n for n in block.forward if graph.nodes[n].flops] for block in found]
    assert max(map(len, convolutions)) <= 2
