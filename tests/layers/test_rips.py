import sys

import gudhi
import jax
import numpy as np
import pytest
from gudhi.sklearn.rips_persistence import RipsPersistence
from jax import numpy as jnp
from scipy.spatial.distance import cdist

import jaxckpt
from jaxckpt.layers import rips_persistence
from tests.layers.checks import assert_close, assert_same, normal

CLOUD = normal(24, 3)
GRID = np.indices((4, 4)).reshape(2, -1).T.astype(np.float32)


def total_length(points, **options):
    return sum(jnp.diff(d.bars).sum() for d in rips_persistence(points, **options))


def assert_like_gudhi(diagrams, distances, limit=np.inf):
    rips = gudhi.RipsComplex(distance_matrix=distances, max_edge_length=limit)
    tree = rips.create_simplex_tree(max_dimension=len(diagrams))
    tree.compute_persistence(2, persistence_dim_max=tree.dimension() < len(diagrams))
    for dim, diagram in enumerate(diagrams):
        bars, mask = np.asarray(diagram.bars), np.asarray(diagram.mask)
        expected = tree.persistence_intervals_in_dimension(dim).reshape(-1, 2)
        actual, expected = (b[np.lexsort(b.T.round(4))] for b in (bars[mask], expected))
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert not diagram.overflow and not bars[~mask].any()


@pytest.mark.parametrize("limit", [np.inf, 1.2])
@pytest.mark.parametrize(
    "points",
    [
        CLOUD,
        normal(24, 8) / 3,
        CLOUD + 1000,
        GRID,
        np.tile(CLOUD[:12], (2, 1)),
        CLOUD[:1],
        CLOUD[:2],
    ],
    ids=["cloud", "8d", "far", "ties", "duplicates", "one", "two"],
)
def test_diagrams_equal_gudhis(points, limit):
    diagrams = rips_persistence(points, max_dim=2, infinite="keep", max_edge_length=limit)
    assert_like_gudhi(diagrams, cdist(points, points), limit)


def test_a_distance_matrix_is_read_above_its_diagonal():
    distances = cdist(CLOUD, CLOUD, "cityblock")
    upper = np.triu(np.where(distances > 2, np.inf, distances), 1) - np.tri(24)
    diagrams = rips_persistence(upper, metric="precomputed", infinite="keep")
    assert_like_gudhi(diagrams, distances, 2)


def test_points_and_their_distances_give_one_gradient():
    def by_matrix(points):
        distances = jnp.sqrt(jnp.square(points[:, None] - points).sum(-1) + jnp.eye(24))
        return total_length(distances, metric="precomputed")

    assert_same(total_length, by_matrix, CLOUD)


@pytest.mark.parametrize("points", [np.tile(CLOUD[:12], (2, 1)), np.ones_like(CLOUD)])
def test_duplicate_points_have_finite_gradients(points):
    grad = jax.jit(jax.grad(total_length))(points)
    assert np.isfinite(grad).all()
    assert_close(total_length(points), total_length(points[:12]))


def test_overflow_keeps_the_longest_bars():
    (full,), (cut,), (exact,) = (
        rips_persistence(CLOUD, max_dim=0, max_bars=n) for n in (30, 5, 23)
    )
    assert cut.overflow and cut.mask.all() and not exact.overflow
    assert_close(cut.bars[:, 1], np.sort(full.bars[:, 1])[:-6:-1])


@pytest.mark.parametrize(
    ("infinite", "deaths"), [("drop", [5]), ("keep", [np.inf, 5]), (9, [9, 5])]
)
def test_infinite_bars(infinite, deaths):
    (diagram,) = rips_persistence(jnp.array([[0.0, 0], [3, 4]]), max_dim=0, infinite=infinite)
    assert diagram.bars[diagram.mask, 1].tolist() == deaths


@pytest.mark.parametrize("max_dim", [0, 2])
def test_edges_of_one_float32_length_are_told_apart(max_dim):
    # Two edges have the length 4, and only one of them joins two components.
    points = jnp.array([[0.0, 0], [4, 0], [2, 1], [-4, 0]])
    grad = jax.grad(lambda p: rips_persistence(p, max_dim=max_dim)[0].bars[0, 1])
    assert grad(points).tolist() == [[1, 0], [0, 0], [0, 0], [-1, 0]]


def test_no_points():
    diagrams = rips_persistence(jnp.zeros((0, 2)), max_bars=3, infinite="keep")
    assert [(d.bars.shape, d.mask.any(), d.overflow) for d in diagrams] == [((3, 2), 0, 0)] * 2


@pytest.mark.parametrize(("bad", "metric"), [(np.inf, "euclidean"), (-1, "precomputed")])
def test_invalid_input_gives_nan(bad, metric):
    points = jnp.ones((3, 3)).at[0, 1].set(bad)
    value, grad = jax.jit(jax.value_and_grad(lambda p: total_length(p, metric=metric)))(points)
    assert np.isnan(value) and np.isnan(grad).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jaxckpt.checkpoint,
        lambda f: jaxckpt.plan(f, CLOUD, budget="min").apply(f),
        lambda f: jax.checkpoint(
            f, policy=jax.checkpoint_policies.save_only_these_names("rips_pairs")
        ),
    ],
)
def test_one_host_call(monkeypatch, wrap):
    calls, real = [], RipsPersistence.fit_transform
    monkeypatch.setattr(
        RipsPersistence, "fit_transform", lambda *a, **k: calls.append(1) or real(*a, **k)
    )
    loss = wrap(lambda p: total_length(jnp.tanh(p)) ** 2)
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(CLOUD))
    assert len(calls) == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gudhi.sklearn.rips_persistence", None)
    with pytest.raises(ImportError, match=r"\[rips\]"):
        rips_persistence(CLOUD)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"points": CLOUD[None]}, ValueError),
        ({"points": CLOUD.astype(int)}, TypeError),
        ({"points": CLOUD, "metric": "precomputed"}, ValueError),
        ({"metric": "cosine"}, ValueError),
        ({"max_dim": -1}, ValueError),
        ({"max_bars": 2.5}, TypeError),
        ({"max_edge_length": np.nan}, ValueError),
        ({"infinite": True}, ValueError),
    ],
)
def test_errors_name_the_argument(change, error):
    with pytest.raises(error, match=next(iter(change))):
        rips_persistence(**{"points": CLOUD, **change})
