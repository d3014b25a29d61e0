"""Checks our rules on a case from JAX's own catalogue of primitives, which we did not write.

A case is traced into a graph, in float32 with its transpose and under `vmap` too. Then:

- each parameter in it must be declared;
- the graph, with its rewrites, must give what the case gives;
- each node, run in slices or tiles along each axis that its rule allows, must give its own results;
- each node that is taken to be linear must be so.
"""

import collections
import dataclasses
import functools
import math
from unittest import mock

import jax
import numpy as np
from jax import numpy as jnp
from jax._src.internal_test_util import test_harnesses  # noqa: TID251

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner import tuning
from jaxckpt._planner.emit.machine import Machine
from jaxckpt._planner.frontend.flatten import graph_of
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Body, Graph
from jaxckpt._planner.ir.linearity import is_linear
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.solve import windows
from tests.planner.checks import quickly

MACHINE = Machine(quirks_of())


def cases():
    """Those that JAX can run on a CPU."""
    return [case for case in test_harnesses.all_harnesses if case.filter("cpu")]


def forms(case):
    """The case as functions of arrays, each with its arguments."""
    args = [jnp.asarray(x) for x in case.dyn_args_maker(np.random.RandomState(0))]
    yield case.dyn_fun, args
    floats = [i for i, x in enumerate(args) if x.dtype == jnp.float32]
    if not floats:
        return

    def transposed(*args):
        def function(varied):
            results = case.dyn_fun(*(varied.get(i, x) for i, x in enumerate(args)))
            return [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.inexact)]

        results, pull_back = jax.vjp(function, {i: args[i] for i in floats})
        return pull_back(results)

    batch = [np.stack([x, x / 2]) if i in floats else np.stack([x, x]) for i, x in enumerate(args)]
    for function, given in (transposed, args), (jax.vmap(case.dyn_fun), batch):
        try:
            jax.eval_shape(function, *given)
        except (NotImplementedError, TypeError, ValueError):
            continue  # JAX has no such rule.
        yield function, given


def graph_for(function, args):
    """The graph of a function, which has no backward half, and the values that it closes over."""
    closed = jax.make_jaxpr(lambda *xs: jax.tree.leaves(function(*xs)))(*args)
    count = len(closed.consts)
    step = jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(closed.jaxpr, xs[:count], *xs[count:-1]))(
        *closed.consts, *args, 1.0
    )
    return graph_of(step.jaxpr, len(step.out_avals)), [*closed.consts, *args]


def unproved(graph):
    nodes = (node for node in graph.nodes if node.op.startswith(ops.UNPROVED))
    return [f"{node.op} {ops.why_unproved(node)[0]}" for node in nodes]


def alone(graph, node):
    """A graph of one node, whose operands are values of their own even if they were one."""
    ends, count = (*node.ins, *node.outs), len(node.ins)
    ins, outs = tuple(range(count)), tuple(range(count, len(ends)))
    return Graph(
        [graph.values[v] for v in ends],
        [dataclasses.replace(node, ins=ins, outs=outs)],
        Body((0,), (), outs, ()),
        ins,
        -1,
        [graph.avals[v] for v in ends],
        {},
    )


def run(graph, step, operands):
    env = dict(enumerate(operands))
    MACHINE.run(graph, (step,), env, graph.step.outputs)
    return [env[v] for v in graph.step.outputs]


def chunk_for(graph, split, *, extreme=False):
    """The one node of a graph in slices of one unit, where `split` may be a slide too."""
    (node,) = graph.nodes
    ends = list(zip((*node.ins, *node.outs), (*split.ins, *split.outs), strict=True))
    axes = tuple((v, axis) for v, axis in ends if axis not in (None, ops.SUM))
    sums = () if extreme else tuple(v for v, axis in ends if axis == ops.SUM)
    units = math.gcd(*(graph.values[v].shape[axis] for v, axis in axes))
    assembled = tuple(v for v in node.outs if v not in sums)
    return Chunk((0,), axes, 1, units, 1, assembled, tuple((v, v) for v in sums))


def chunks(graph):
    """Each way to divide the one node of a graph, with what kind of check that is."""
    (node,) = graph.nodes
    for split in ops.splits(node, graph.values):
        if (chunk := chunk_for(graph, split)).units > 1:
            yield "sums" if chunk.sums else "slices", split, chunk
    for slide in ops.slides(node, graph.values):
        # The others are the same splits again.
        if slide.params or slide.placed:
            chunk = chunk_for(graph, slide, extreme=bool(ops.rule(node.op).extreme))
            with mock.patch.object(tuning, "WIDEST_TILE", math.inf):
                chunk = windows.tiled(graph, chunk)
            if chunk and chunk.units > 1:
                # Where two units don't divide the axis, the last tile is shorter.
                yield "tiles", slide[:2], dataclasses.replace(chunk, size=min(2, chunk.units - 1))


def linear_operands(graph):
    """The sets of operands in which the one node of a graph is taken to be linear."""
    (node,) = graph.nodes
    jointly = [v for v in node.ins[ops.rule(node.op).additive] if not graph.values[v].zero]
    sets = dict.fromkeys([tuple(jointly), *((v,) for v in node.ins)])
    return [each for each in sets if each and is_linear(graph, node, each)]


def in_two_parts(graph, varying, operands):
    """The sum of a node's results on two parts of the `varying` operands, and the whole's."""
    # A part has zeros, which would meet the infinities of another operand, or of its reciprocal.
    operands = [
        x if value.zero or not value.is_float else jnp.where(jnp.isfinite(x) & (x != 0), x, 1)
        for x, value in zip(operands, graph.values, strict=False)
    ]

    def part(x, parity):
        chosen = (np.arange(x.size) % 2 == parity).reshape(x.shape)
        return jnp.where(chosen, x, jnp.zeros_like(x))

    results = (
        run(graph, 0, [part(x, parity) if v in varying else x for v, x in enumerate(operands)])
        for parity in (0, 1)
    )
    return [a + b for a, b in zip(*results, strict=True)], run(graph, 0, operands)


def check(case, seen):
    """Counts the checks of a case that hold, and raises if one doesn't.

    A node that is in `seen`, by its parameters and types, is not checked again.
    """
    counts = collections.Counter()
    for function, args in forms(case):
        graph, inputs = graph_for(function, args)
        assert not unproved(graph), unproved(graph)
        if seen.issuperset(key_of(graph, node) for node in graph.nodes):
            counts["repeats"] += 1
            continue
        labels, count = [], len(args)
        compare = functools.partial(_pairs, graph, function, count, seen, labels)
        pairs = quickly(compare, *inputs)(*inputs)
        for (kind, label), (actual, expected) in zip(labels, pairs, strict=True):
            for a, e in zip(actual, expected, strict=True):
                assert_same(a, e, f"{kind}: {label}")
            counts[kind] += 1
    return counts


def key_of(graph, node):
    return node.op, node.settings, *(graph.values[v] for v in node.ins)


def _pairs(graph, function, count, seen, labels, *inputs):
    """What each check finds, and what it should. It notes in `labels` what each is."""
    env = {**graph.literals, **dict(zip(graph.inputs, inputs, strict=True))}
    MACHINE.run(graph, graph.step.forward, env, graph.step.outputs)
    expected = jax.tree.leaves(function(*inputs[len(inputs) - count :]))
    pairs = [([env[v] for v in graph.step.outputs], expected)]
    labels.append(("graphs", "the whole"))
    for node in (graph.nodes[n] for n in graph.step.forward):
        if (key := key_of(graph, node)) in seen:
            continue
        seen.add(key)
        if node.loop:
            continue
        single = alone(graph, node)
        operands, results = ([jnp.asarray(env[v]) for v in vs] for vs in (node.ins, node.outs))
        for kind, split, chunk in chunks(single):
            pairs.append((run(single, chunk, operands), results))
            labels.append((kind, f"{key} along {split}"))
        for varying in linear_operands(single):
            pairs.append(in_two_parts(single, varying, operands))
            labels.append(("linear", f"{key} in operands {varying}"))
    return pairs


def assert_same(actual, expected, label):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        actual, expected = map(jax.random.key_data, (actual, expected))
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        np.testing.assert_array_equal(actual, expected, label)
        return
    # A sum in another order differs by a few roundings of its largest terms.
    share = max(4 * float(jnp.finfo(expected.dtype).eps), 2e-5)
    wide = complex if jnp.issubdtype(expected.dtype, jnp.complexfloating) else float
    actual, expected = (np.asarray(x).astype(wide) for x in (actual, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, 0, share * largest, err_msg=label)
