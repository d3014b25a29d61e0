"""Fused kernels have their true FLOPs, and are merged and sliced like other nodes."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import pallas as pl

from jaxckpt._base.costs import flops
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir import ops
from jaxckpt._planner.solve.microbatches import one_pass, separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import assert_close, normal, quickly, run_schedule

X, W = normal(0, 48, 8), normal(1, 8, 8)
SIZES = np.int32([5, 0, 3, 4])


def blocked(kernel, **options):
    """A Pallas kernel on blocks of 4 rows and a whole matrix."""

    def call(x, w):
        rows = pl.BlockSpec((4, 8), lambda i: (i, 0))
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(len(x) // 4,),
            **{"in_specs": [rows, pl.BlockSpec((8, 8), lambda i: (0, 0))], "out_specs": rows}
            | options,
            interpret=True,
        )(x, w)

    return call


def centered(x, w, out):
    """It couples the rows of a block, so a slice that cut one would be wrong."""
    out[...] = (x[...] - x[...].mean(0)) @ w[...]


def numbered(x, w, out):
    out[...] = x[...] @ w[...] + pl.program_id(0)


def with_rule(kernel):
    function = jax.custom_vjp(kernel)

    def backward(saved, g):
        x, w = saved
        return kernel(g, w.T), kernel(x, jnp.eye(8)).T @ g

    function.defvjp(lambda x, w: (kernel(x, w), (x, w)), backward)
    return function


def graph_of(loss, *args):
    return prepare(loss, args, None, 0, False, None)[0].program.graph


def node_of(function, op, *args):
    graph = graph_of(lambda w, *xs: w * function(*xs).astype(jnp.float32).sum(), 1.0, *args)
    (node,) = (node for node in graph.nodes if node.op == op)
    return graph, node


def foreign(x, method="broadcast_all"):
    return jax.ffi.ffi_call("kernel", jax.ShapeDtypeStruct(x.shape, x.dtype), vmap_method=method)(x)


def scaled(x, w):
    scales = {"lhs_scale": abs(x[..., ::4]) + 1, "rhs_scale": abs(w[..., ::4, :]) + 1}
    return lax.scaled_dot(x, w, **scales, preferred_element_type=jnp.float32)


def weights_gradient(x, g):
    return jax.vjp(lambda w: lax.ragged_dot(x, w, SIZES), jnp.zeros((4, 8, 6)))[1](g)[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: blocked(centered)(X, W), 2 * 48 * 8 * 8),
        (lambda: jax.vmap(blocked(centered), (0, None))(jnp.stack([X] * 3), W), 6 * 48 * 8 * 8),
        (lambda: blocked(centered, cost_estimate=pl.CostEstimate(77, 0, 0))(X, W), 77),
        (lambda: lax.ragged_dot(X[:12], jnp.ones((4, 8, 6)), SIZES), 2 * 12 * 8 * 6),
        (lambda: weights_gradient(X[:12], X[:12, :6]), 2 * (2 * 12 * 8 * 6)),
        (lambda: scaled(X, W), 2 * 48 * 8 * 8),
    ],
)
def test_flops(function, expected):
    assert flops(jax.make_jaxpr(function)().jaxpr) == expected


def test_a_pallas_kernel_is_sliced_in_whole_blocks():
    def loss(w, x):
        return jnp.sin(jax.checkpoint(with_rule(blocked(centered)))(jnp.tanh(x @ w), w)).sum()

    graph = graph_of(loss, W, X)
    region = separable(graph, Settings())
    assert region.chunk.units == 12
    chunk = dataclasses.replace(region.chunk, size=5)
    expected = quickly(jax.value_and_grad(loss), W, X)(W, X)
    assert_close(run_schedule(graph, one_pass(graph, region, chunk), W, X), expected)


@pytest.mark.parametrize(
    "kernel",
    [
        blocked(numbered),
        blocked(centered, out_specs=pl.BlockSpec((4, 8), lambda i: (11 - i, 0))),
        blocked(centered, out_specs=pl.BlockSpec((4, 8), lambda i: (0, 0))),
    ],
    ids=["asks for its step", "moves its blocks", "shares its result"],
)
def test_a_grid_axis_whose_steps_differ_is_not_sliced(kernel):
    graph, node = node_of(kernel, "pallas_call", X, W)
    assert not ops.splits(node, graph.values)
    graph, node = node_of(jax.vmap(kernel, (0, None)), "pallas_call", jnp.stack([X, -X]), W)
    assert ops.splits(node, graph.values) == [((0, None), (0,))]


def test_two_kernels_that_read_alike_are_not_merged():
    def times(factor):
        def kernel(x, w, out):
            out[...] = x[...] * factor

        return blocked(kernel)

    graph = graph_of(lambda w, x: (w * times(2.0)(x, W) * times(3.0)(x, W)).sum(), 1.0, X)
    assert sum(node.op == "pallas_call" for node in graph.nodes) == 2


@pytest.mark.parametrize(("maps", "axes"), [(0, []), (1, [0]), (2, [0, 1])])
def test_a_foreign_call_is_sliced_only_along_what_vmap_added(maps, axes):
    function = foreign
    for _ in range(maps):
        function = jax.vmap(function)
    graph, node = node_of(function, "ffi_call", X.reshape(6, 8, 8))
    assert ops.splits(node, graph.values) == [((d,), (d,)) for d in axes]
    halves = [value.resized((3, 8, 8)) for value in graph.values]
    assert ops.resized_params(node, graph.values, halves)["result_avals"][0].shape == (3, 8, 8)


@pytest.mark.parametrize(
    ("function", "op", "shapes", "count"),
    [
        (lambda x, w: lax.ragged_dot(x, w, SIZES), "ragged_dot_general", [(12, 8), (4, 8, 6)], 2),
        (weights_gradient, "ragged_dot_general", [(12, 8), (12, 6)], 2),
        (scaled, "scaled_dot", [(2, 6, 8), (2, 8, 4)], 3),
    ],
)
def test_each_split_of_a_product_gives_the_whole(function, op, shapes, count):
    graph = graph_of(lambda w, *xs: w * function(*xs).sum(), 1.0, *map(jnp.ones, shapes))
    (node,) = (graph.nodes[n] for n in graph.step.forward if graph.nodes[n].op == op)
    values = (graph.values[v] for v in node.ins)
    operands = [normal(i, *v.shape) if v.is_float else SIZES for i, v in enumerate(values)]

    def run(*operands):
        return node.eqn.primitive.bind(*operands, **node.params)

    def both_ways(*operands):
        found = []
        for ins, (axis,) in ops.splits(node, graph.values):
            pairs = zip(operands, ins, strict=True)
            halves = zip(
                *([x, x] if d is None else jnp.split(x, 2, d) for x, d in pairs), strict=True
            )
            parts = [run(*half) for half in halves]
            found.append(sum(parts) if axis == ops.SUM else jnp.concatenate(parts, axis))
        return found, [run(*operands)] * count

    assert_close(*quickly(both_ways, *operands)(*operands))
