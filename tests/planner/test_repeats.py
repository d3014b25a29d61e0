"""Control flow that a checkpoint runs again is merged with its first run, and joined."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.frontend.written import in_order
from jaxckpt._planner.ir.graph import LOOP_FORWARD
from tests.planner.checks import assert_close, compiled_step, normal, run_schedule
from tests.planner.fuzz.pieces import repeats
from tests.step import steps

TABLE = np.linspace(0.5, 1, 8, dtype=np.float32)


def arguments():
    weights = {"a": normal(0, 8, 8), "up": normal(1, 8, 32) / 2, "stack": normal(2, 3, 8, 8) / 3}
    return weights, normal(3, 2, 6, 8)


def loss_of(piece):
    return lambda both: jnp.mean(piece(both[1], jnp.sin(both[1]), both[0], None) ** 2)


def our_graph(loss, **options):
    call = trace(loss, (arguments(),), {}, 0, False, arrays=(jax.Array,), **options)
    call.capture.discard()
    return call.program.graph


def stock_graph(loss):
    (gradient,) = steps.variants_of(jax.grad(loss), (arguments(),)).gradients
    return gradient.graph


def outline(graph, nodes):
    """Each matmul as "m", and each loop as its kind: in capitals if it has its transpose."""
    found = []
    for node in (graph.nodes[n] for n in nodes):
        if node.loop:
            kind = node.loop.kind.upper() if node.paired else node.loop.kind
            found.append(f"{kind}({outline(graph, node.half()[1])})")
        elif node.op == "dot_general":
            found.append("m")
    return " ".join(found)


def layers(x, w):
    return lax.scan(lambda x, a: (jnp.tanh(x @ a) * TABLE, None), x, w["stack"])[0]


def a_constant_in_a_jitted_checkpoint(x, other, w, key):
    return jax.jit(jax.checkpoint(layers))(x, w)


def checkpoints_in_each_other(x, other, w, key):
    return jax.checkpoint(lambda x: jnp.sin(jax.checkpoint(layers)(x, w)))(x)


def a_scatter_between_scans(x, other, w, key):
    return jax.checkpoint(lambda x: layers(layers(x, w).at[:, jnp.array([0, 0, 2])].add(1), w))(x)


def a_mask_that_jax_hoists(x, other, w, key):
    @jax.checkpoint
    def layer(x, a):
        return jnp.tanh(jnp.where(other * other > 0.5, x, 0) @ a), None

    return lax.scan(layer, x, w["stack"])[0]


@pytest.mark.parametrize("graph_of", [our_graph, stock_graph])
@pytest.mark.parametrize(
    ("piece", "forward"),
    [
        (repeats.checkpoints_around_nested_scans, "SCAN(SCAN(m))"),
        (repeats.blocks_of_rows_in_checkpointed_layers, "SCAN(SCAN(m))"),
        (repeats.carries_that_start_equal, "SCAN(m)"),
        (repeats.a_policy_around_a_scan, "SCAN(m m)"),
        (repeats.a_policy_that_offloads, "SCAN(m)"),
        (repeats.a_checkpoint_around_branches, "COND(m) SCAN(COND(m))"),
        (repeats.a_checkpoint_around_a_solver, "while(m) SCAN(m)"),
        (repeats.maps_over_the_same_rows, "SCAN(m) SCAN(m)"),
        (a_constant_in_a_jitted_checkpoint, "SCAN(m)"),
        (checkpoints_in_each_other, "SCAN(m)"),
        (a_scatter_between_scans, "SCAN(m) SCAN(m)"),
        (a_mask_that_jax_hoists, "SCAN(m)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_matmul_is_there_once_with_its_two_transposes(piece, forward, graph_of):
    graph = graph_of(loss_of(piece))
    assert outline(graph, graph.step.forward) == forward
    differentiated = forward.replace("while(m)", "").count("m")
    assert outline(graph, graph.step.backward).count("m") == 2 * differentiated
    every = graph.descend((*graph.step.forward, *graph.step.backward))
    assert "device_put" not in {graph.nodes[n].op for n in every}


def test_a_repeat_with_no_first_run_is_joined_too():
    graph = our_graph(lambda both: jax.checkpoint(layers)(*both[::-1]).sum(), with_value=False)
    assert outline(graph, graph.step.forward) == "SCAN(m)"


def test_a_repeat_that_carries_something_else_keeps_its_own_carry():
    """A rule may compute another thing under a checkpoint's name, from the same start."""

    def run(x, w, rate):
        return lax.scan(lambda x, a: (jnp.tanh(x @ (a @ a @ a @ a @ a)) * rate, x), x, w["stack"])

    @jax.custom_vjp
    def forged(x, w):
        return run(x, w, 1.0)[0]

    def backward(saved, g):
        with jax.named_scope("rematted_computation"):
            y, rows = run(*saved, 2.0)
        return g * y + rows.sum(0), jax.tree.map(jnp.zeros_like, saved[1])

    forged.defvjp(lambda x, w: (forged(x, w), (x, w)), backward)
    loss, args = loss_of(lambda x, other, w, key: forged(x, w)), arguments()
    graph = our_graph(loss)
    (loop,) = (graph.nodes[n].loop for n in graph.step.forward if graph.nodes[n].loop)
    assert len(loop.forward.carries) == 2
    assert_close(run_schedule(graph, in_order(graph), args), compiled_step(loss, args)(args))


def test_a_checkpoint_with_an_effect_still_runs_it_twice():
    def printing(x, other, w, key):
        def layer(x, a):
            jax.debug.callback(lambda x: None, x)
            return jnp.tanh(x @ a), None

        return jax.checkpoint(lambda x: lax.scan(layer, x, w["stack"])[0])(x)

    graph = our_graph(loss_of(printing))
    assert [outline(graph, half) for half in graph.step[:2]] == ["scan(m)", "scan(m) scan(m m)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", [repeats.two_way_scans_with_a_rule, repeats.forces_through_a_scan]
)
def test_replayed_scans_stack_only_carries_and_give_a_rule_its_whole_cotangent(piece):
    def loss(both):
        return 300 * loss_of(piece)(both)  # Large cotangents, on which the rule is far from linear.

    graph, args = our_graph(loss), arguments()
    (form,) = (form for form in graph.forms if form.name == "replayed scans")

    def widest(body):
        loops = (graph.nodes[n] for n in body.forward if graph.nodes[n].op == LOOP_FORWARD)
        return max(graph.values[v].shape[-1] for node in loops for v, _ in node.half()[0].ys)

    assert (widest(graph.step), widest(form.step)) == (32, 8)
    planned = run_schedule(graph, in_order(graph.in_form(form)), args)
    assert_close(planned, compiled_step(loss, args)(args))
    assert form.name in [each.name for each in stock_graph(loss).forms]
