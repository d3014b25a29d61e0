"""Plans stay right when each copy of a matmul rounds in its own way, as other kernels may."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir.check import ScheduleError, check
from jaxckpt._planner.ir.decisions import routing
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings, unbeaten
from tests.planner.checks import normal, run_schedule


def over_rows(h):
    return h.max(0)


def over_segments(h):
    return jax.ops.segment_max(h, jnp.arange(len(h)) // 2 % 4, 4)


def mean_of_the_best(h):
    best = h == h.max(0)
    return (h * best).sum(0) / best.sum(0)


def pooled(pool, rows):
    """Each row comes twice, so the weights' gradient is the same whichever of the two wins."""

    def loss(w, x):
        return jnp.sum(jnp.sin(pool(jnp.tanh(x @ w / 8))))

    args = normal(0, 4, 32), jnp.repeat(normal(1, rows // 2, 4), 2, 0)
    return prepare(loss, args, None, 0, False, None)[0].program.graph, loss, args


@pytest.mark.parametrize("pool", [over_rows, over_segments, mean_of_the_best])
def test_a_saved_count_may_not_meet_a_recomputed_search(pool):
    graph = pooled(pool, 34)[0]
    forward, backward = graph.step[:2]
    uncounted = [n for n in forward if graph.nodes[n].op not in ("reduce_sum", "scatter-add")]
    check(graph, Schedule(forward, (*forward, *backward)))
    with pytest.raises(ScheduleError, match="a saved value with a recomputed one"):
        check(graph, Schedule(forward, (*uncounted, *backward)))


@pytest.mark.slow
@pytest.mark.parametrize("pool", [over_rows, over_segments])
def test_equal_maxima_are_counted_as_they_are_found_in_blocks(pool, monkeypatch):
    graph, loss, args = pooled(pool, 2048)
    expected = jax.grad(loss)(*args)
    bind, rng = lax.dot_general_p.bind, np.random.default_rng(0)

    def rounded(*operands, **params):
        product = bind(*operands, **params)
        return product * np.float32(1 + 2.0**-20 * rng.integers(0, 2, product.shape))

    monkeypatch.setattr(lax.dot_general_p, "bind", rounded)
    for candidate in unbeaten(all_candidates(graph, Settings(smallest=0)), tolerance=0.3):
        _, actual = run_schedule(graph, candidate.build(), *args)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=candidate.scheme)


def test_winners_are_saved_if_the_gradients_depend_on_them():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return jnp.sum(h * jax.nn.one_hot(h.argmax(-1), 32)), (h.argmin(-1) == 0).mean()

    graph = prepare(loss, (normal(0, 4, 32), normal(1, 8, 4)), None, 0, True, None)[0].program.graph
    assert [graph.nodes[n].op for n in routing(graph)] == ["argmax"]
