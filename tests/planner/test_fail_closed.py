"""A rule or a rewrite applies only to the parameters that it is proved for."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.extend.core import Primitive, primitives

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.emit.nodes import bind
from jaxckpt._planner.frontend.flatten import graph_of
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.frontend.rewrites import REWRITES
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.decisions import ties
from jaxckpt._planner.ir.linearity import is_linear
from tests.planner.catalogue import compare
from tests.planner.checks import assert_close, normal, quickly

X = normal(0, 8, 6)


def graph_for(function, *args):
    return compare.graph_for(function, args)[0]


def node_of(graph, name):
    (node,) = (node for node in graph.nodes if node.eqn.primitive.name == name)
    return node


def rewritten(function, *args):
    """A function's graph, and its results by that."""
    graph, inputs = compare.graph_for(function, args)

    def run(*inputs):
        env = {**graph.literals, **dict(zip(graph.inputs, inputs, strict=True))}
        compare.MACHINE.run(graph, graph.step.forward, env, graph.step.outputs)
        return [env[v] for v in graph.step.outputs]

    return graph, quickly(run, *inputs)(*inputs)


def with_parameter(jaxpr, name, **params):
    """The program as a later JAX might write it."""
    return jaxpr.replace(
        eqns=[
            eqn.replace(params=eqn.params | params) if eqn.primitive.name == name else eqn
            for eqn in jaxpr.eqns
        ]
    )


def test_every_rewrite_has_its_parameters_declared():
    assert sorted(REWRITES.keys() - ops.RULES.keys()) == []


def test_no_record_accepts_a_parameter_that_it_has_not_heard_of():
    names = {record.primitive or op for op, record in ops.RULES.items()}
    assert {name for name in names if ops.op_for(name, {"new": None}) in ops.RULES} == set()


@pytest.mark.parametrize(
    "name, layer",
    [
        ("tanh", lax.tanh),
        ("jit", jax.jit(lax.tanh)),
        ("stop_gradient", lax.stop_gradient),
        ("scan", lambda h: lax.scan(lambda h, _: (lax.tanh(h), None), h, length=2)[0]),
    ],
)
def test_a_new_parameter_leaves_an_equation_whole_and_the_obstacle_says_so(name, layer):
    def step(w, x, _):
        return lax.reduce_sum(layer(x @ w) @ w.T, (0, 1))

    jaxpr = jax.make_jaxpr(step)(normal(0, 2, 64), normal(1, 512, 2), 1.0).jaxpr
    assert obstacles(graph_of(jaxpr, 1), None, least=False) == ()
    graph = graph_of(with_parameter(jaxpr, name, flavour="mint"), 1)
    node = node_of(graph, name)
    assert not (node.loop or ops.splits(node, graph.values) or ops.slides(node, graph.values))
    (line,) = obstacles(graph, None, least=False)
    assert line.startswith(f"{name} at ")
    assert "has flavour='mint', for which no slicing rule is proved" in line


def test_a_comparison_with_a_new_parameter_still_sees_one_copy_of_its_operands():
    def step(x, _):
        h = lax.sin(x)
        return lax.eq(h, lax.reduce_max(h, (0, 1)))

    graph = graph_of(with_parameter(jax.make_jaxpr(step)(X, 1.0).jaxpr, "eq", flavour="mint"), 1)
    (tie,) = ties(graph, graph.step.forward)
    assert tie.forks == {*node_of(graph, "sin").outs}


def test_a_value_that_is_not_proved_has_no_rule():
    graph = graph_for(lambda x: x.at[np.array([1, 3])].get(mode="one_hot"), X)
    assert "has mode=" in ops.why_unproved(node_of(graph, "gather"))[0]

    # Under vmap, this maximum is over an axis of its operand.
    maximum = jax.vmap(lambda x: lax.pmax(x, "i"), axis_name="i", out_axes=None)
    graph = graph_for(maximum, normal(0, 4, 4))
    assert ops.splits(node_of(graph, "pmax"), graph.values) == []


def test_a_scatter_add_that_does_not_add_has_no_rule():
    def scatter(method):
        return jax.make_jaxpr(lambda x: getattr(x.at[0], method)(1.0))(X).eqns[-1]

    adding, multiplying = scatter("add"), scatter("multiply")
    assert op_of(adding) == "scatter-add"
    assert op_of(adding.replace(params=multiplying.params)) == "unproved scatter-add"


def test_a_namesake_of_a_primitive_has_no_rule():
    square = Primitive(primitives.square_p.name)
    square.def_abstract_eval(lambda x: x)
    graph = graph_for(square.bind, X)
    node = node_of(graph, "square")
    assert ops.splits(node, graph.values) == []
    assert "is not JAX's primitive" in ops.why_unproved(node)[0]


@pytest.mark.parametrize("method", ["apply", "set", "add", "subtract", "multiply", "max", "min"])
def test_an_update_of_a_window_is_the_same(method):
    def function(x):
        return getattr(x.at[:, 1:], method)(jnp.sin if method == "apply" else x[:, :-1])

    assert_close(rewritten(function, X)[1], [function(X)])


def test_an_applied_function_is_sliced_along_the_other_axes():
    graph = graph_for(lambda x: x.at[:, 1:].apply(jnp.sin), X)
    assert ops.splits(node_of(graph, "scatter"), graph.values) == [((0, None, 0), (0,))]


@pytest.mark.parametrize(
    "name, function, linear",
    [
        ("scatter", lambda x: x.at[np.array([0, 5])].apply(jnp.sqrt), False),
        ("scatter", lambda x: x.at[np.array([0, 5])].set(0.0, unique_indices=True), True),
        ("scatter", lambda x: x.at[np.array([5, 5])].set(0.0), False),
        ("mul", lambda x: lax.mul(x, X, out_dtype=jnp.bfloat16), False),
        ("dot_general", lambda x: jnp.dot(x, X.T, precision="highest"), True),
        ("dot_general", lambda x: jnp.dot(x, X.T, precision="TF32_TF32_F32"), True),
        ("dot_general", lambda x: jnp.dot(x, X.T, precision="F16_F16_F32"), False),
        ("dot_general", lambda x: jnp.dot(x, X.T, precision=lax.DotAlgorithm(*["f2"] * 3)), False),
        ("dot_general", lambda x: jnp.dot(x, X.T, precision=lax.DotAlgorithm(*["f4"] * 3)), True),
    ],
)
def test_what_is_linear(name, function, linear):
    graph = graph_for(function, X)
    node = node_of(graph, name)
    assert is_linear(graph, node, node.ins[:1]) == linear


@pytest.mark.parametrize(
    "scatter, gather, blocked",
    [
        ("drop", {"mode": "fill"}, True),
        ("clip", {"mode": "fill"}, True),
        ("clip", {"mode": "clip"}, True),
        ("drop", {"mode": "clip"}, False),
        ("drop", {"mode": "fill", "fill_value": 1.0}, False),
    ],
)
def test_a_search_for_segment_maxima_is_the_same_with_ids_out_of_bounds(scatter, gather, blocked):
    def search(x, ids):
        top = jnp.full((4, 256), -jnp.inf, "f4").at[ids].max(x, mode=scatter)
        return x == top.at[ids].get(**gather)

    args = jnp.clip(32 * normal(0, 1024, 256), -1, 1).round(), jnp.arange(1024) % 6 - 1
    graph, (found,) = rewritten(search, *args)
    assert any(node.op == "scatter-min" for node in graph.nodes) == blocked
    np.testing.assert_array_equal(found, jax.jit(search)(*args))


@pytest.mark.parametrize(
    "index, mode", [(np.int32(3), "drop"), (np.array([2**31 + 1, 2], np.uint32), "clip")]
)
def test_a_scatter_in_tiles_with_one_index_or_a_huge_one(index, mode):
    def function(x, index):
        return x.at[index].add(7.0, mode=mode)

    graph = graph_for(function, X, index)
    single = compare.alone(graph, node_of(graph, "scatter-add"))
    (chunk,) = (chunk for kind, _, chunk in compare.chunks(single) if kind == "tiles")
    shapes = [value.shape for value in single.values]
    operands = X, np.reshape(index, shapes[1]), np.full(shapes[2], 7, np.float32)
    tiled, whole = (
        jax.jit(functools.partial(compare.run, single, step))(operands) for step in (chunk, 0)
    )
    assert_close(tiled, whole)


def test_a_window_that_is_written_over_its_own_source_in_a_thin_slice():
    def shift(h, start):
        return lax.dynamic_update_slice(h, jnp.cos(h[1:, :, :-1]), (start, 0, 1))

    w, x, start = normal(0, 8, 8), normal(1, 4, 3, 1, 8), jnp.int32(1)
    graph = rewritten(shift, x[0], start)[0]
    (node,) = (node for node in graph.nodes if node.op == "dynamic_update_slice")

    def emitted(h, start):
        operands = h, jnp.cos(h[1:, :, :-1]), start, jnp.int32(0), jnp.int32(1)
        return bind(graph, node, operands, quirks_of("cpu"), looped=True)[0]

    def total(shift, x, start):
        return lax.map(lambda h: jnp.tanh(shift(jnp.tanh(h), start) @ w).sum(0), x)

    found = jax.jit(functools.partial(total, emitted))(x, start)
    assert_close(found, jax.disable_jit()(total)(shift, x, start))
