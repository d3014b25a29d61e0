"""Differentiable Vietoris-Rips persistence (Carrière et al., 2021).

Every birth and death is the length of one edge. GUDHI finds those edges on the host, and JAX
measures them again, which is all that a derivative of any order needs.
"""

import dataclasses
import functools
import math
import numbers
from typing import Any, Literal

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxckpt._base.errors import import_extra
from jaxckpt.layers._arrays import accumulator, as_float, check_count

# In place of a vertex: the end of a bar that never dies, and a row that holds no bar.
_NEVER, _EMPTY = -1, -2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagram:
    """The bars of one homology dimension, longest first.

    Attributes:
        bars: `(max_bars, 2)`, each a (birth, death). Unused rows are zero.
        mask: `(max_bars,)`, true for a real bar.
        overflow: Whether there were more than `max_bars` bars, and the shortest were left out.
    """

    bars: jax.Array
    mask: jax.Array
    overflow: jax.Array


@dataclasses.dataclass(frozen=True)
class _RipsOptions:
    max_dim: int
    max_bars: int
    precomputed: bool
    max_edge_length: float
    infinite_death: float | None


def rips_persistence(
    points: ArrayLike,
    *,
    max_dim: int = 1,
    max_bars: int | None = None,
    metric: Literal["euclidean", "precomputed"] = "euclidean",
    max_edge_length: float = math.inf,
    infinite: Literal["drop", "keep"] | float = "drop",
) -> tuple[Diagram, ...]:
    """The persistence diagrams of a point cloud's Vietoris-Rips filtration, over Z/2.

    Bars of length zero are left out. A point that is not finite, or a distance that is NaN or
    negative, makes every bar and gradient NaN. For a batch of clouds, use `jax.vmap`.

    Args:
        points: `(points, coordinates)`, or a distance matrix with `metric="precomputed"`. Only
            the entries above a matrix's diagonal are read, and `inf` is no edge.
        max_dim: The highest homology dimension.
        max_bars: The rows of each diagram. The default is four for each point.
        metric: "euclidean" or "precomputed".
        max_edge_length: Where the filtration stops. Bars that are alive there are infinite.
        infinite: What becomes of infinite bars: "drop" leaves them out, "keep" gives them the
            death `inf`, and a number gives them that death.

    Returns:
        One `Diagram` for each dimension from 0 to `max_dim`, in at least float32.

    Examples:
        >>> square = jnp.array([[0.0, 0.0], [3.0, 0.0], [3.0, 4.0], [0.0, 4.0]])
        >>> _, loops = rips_persistence(square)
        >>> loops.bars[loops.mask]
        Array([[4., 5.]], dtype=float32)
    """
    _gudhi()
    points = as_float(points, "points")
    if metric not in ("euclidean", "precomputed"):
        raise ValueError(f'metric={metric!r} must be "euclidean" or "precomputed".')
    precomputed = metric == "precomputed"
    if points.ndim != 2 or (precomputed and points.shape[0] != points.shape[1]):
        wanted = "a square distance matrix" if precomputed else "(points, coordinates)"
        raise ValueError(
            f"points has shape {points.shape}, but must be {wanted}. For a batch, use jax.vmap."
        )
    if not _is_length(max_edge_length):
        raise ValueError(f"max_edge_length={max_edge_length!r} must be a number, at least 0.")
    if not _is_length(infinite) and not (
        isinstance(infinite, str) and infinite in ("drop", "keep")
    ):
        raise ValueError(f'infinite={infinite!r} must be "drop", "keep" or a number, at least 0.')
    options = _RipsOptions(
        check_count(max_dim, "max_dim", least=0),
        4 * len(points) if max_bars is None else check_count(max_bars, "max_bars", least=0),
        precomputed,
        float(max_edge_length),
        None if infinite == "drop" else math.inf if infinite == "keep" else float(infinite),
    )
    return _diagrams(points.astype(accumulator(points)), options)


def _is_length(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0


def _gudhi() -> Any:
    return import_extra(
        "gudhi.sklearn.rips_persistence", extra="rips", needed_by="rips_persistence"
    )


def _diagrams(points: jax.Array, options: _RipsOptions) -> tuple[Diagram, ...]:
    dims = options.max_dim + 1
    if not len(points):
        mask = jnp.zeros(options.max_bars, bool)
        return (Diagram(jnp.zeros((len(mask), 2), points.dtype), mask, jnp.array(False)),) * dims
    shapes = (
        jax.ShapeDtypeStruct((dims, options.max_bars, 2, 2), jnp.int32),
        jax.ShapeDtypeStruct((dims,), bool),
        jax.ShapeDtypeStruct((), bool),
    )
    found = jax.pure_callback(
        _finder(options), shapes, lax.stop_gradient(points), vmap_method="sequential"
    )
    return _measure(points, *(checkpoint_name(x, "rips_pairs") for x in found), options)


@functools.lru_cache(maxsize=64)
def _finder(options: _RipsOptions) -> Any:
    """One callable for equal options, so that eager calls compile once."""
    return functools.partial(_find_edges, options=options)


@functools.partial(jax.jit, static_argnames="options")
def _measure(
    points: jax.Array,
    edges: jax.Array,
    overflow: jax.Array,
    valid: jax.Array,
    options: _RipsOptions,
) -> tuple[Diagram, ...]:
    start, end = jnp.maximum(edges[..., 0], 0), jnp.maximum(edges[..., 1], 0)
    if options.precomputed:
        bars = jnp.where(start == end, 0, points[start, end])
    else:
        squares = jnp.square(points[start] - points[end]).sum(-1)
        bars = jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
    if options.infinite_death is not None:
        bars = jnp.where(edges[..., 0] == _NEVER, options.infinite_death, bars)
    # Zero for valid points. Otherwise NaN, in a way that reaches their gradients too.
    bars += (jnp.where(valid, 0, points) * jnp.where(valid, 0, jnp.nan)).sum()
    mask = (edges[:, :, 0, 0] != _EMPTY) | ~valid
    return tuple(Diagram(*parts) for parts in zip(bars, mask, overflow, strict=True))


def _find_edges(points: Any, *, options: _RipsOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the host: each bar's birth and death edges, each dimension's overflow, and validity."""
    from scipy.spatial.distance import pdist, squareform  # Slow to import.

    points, dims = np.asarray(points), options.max_dim + 1
    edges = np.full((dims, options.max_bars, 2, 2), _EMPTY, np.int32)
    overflow = np.zeros(dims, bool)
    lengths = squareform(points, checks=False) if options.precomputed else pdist(points)
    if not np.all(lengths >= 0 if options.precomputed else np.isfinite(points)):
        return edges, overflow, np.array(False)
    # With its position in the last bits of each length, a plain sort gives their order.
    position = (1 << len(lengths).bit_length()) - 1
    keys = np.abs(lengths, dtype=np.float64).view(np.int64) & ~position | np.arange(len(lengths))
    lengths = lengths.astype(points.dtype)
    present = np.isfinite(lengths) & (lengths <= points.dtype.type(options.max_edge_length))
    order = np.sort(keys[present]) & position
    # An edge enters at its rank, so that a birth or death names its edge. The ranks are consecutive
    # float32s from the least normal one, which GUDHI handles faster than float64s.
    levels = (np.arange(len(order), dtype=np.int32) + 2**23).view(np.float32)
    ranks = np.full(len(lengths), np.inf, np.float32)
    ranks[order] = levels
    persistence = _gudhi().RipsPersistence(
        range(dims), float(levels.max(initial=0)), "full distance matrix", homology_coeff_field=2
    )
    # Around the edges come the birth of a vertex, and never.
    levels = np.concatenate([[0], levels, [np.inf]])
    length, pair = np.concatenate([[0], lengths[order], [np.inf]]), np.pad(order, 1)
    row_starts = np.cumsum([0, *range(len(points) - 1, 0, -1)])
    for dim, diagram in enumerate(persistence.fit_transform([squareform(ranks)])[0]):
        bars = np.searchsorted(levels, np.reshape(diagram, (-1, 2)))
        births, deaths = length[bars].T
        wanted = (births < deaths) & (np.isfinite(deaths) | (options.infinite_death is not None))
        bars = bars[wanted][np.lexsort((births[wanted], (births - deaths)[wanted]))]
        overflow[dim] = len(bars) > options.max_bars
        bars = bars[: options.max_bars]
        pairs = pair[bars]
        rows = np.searchsorted(row_starts, pairs, "right") - 1
        found = np.stack([rows, pairs - row_starts[rows] + rows + 1], -1)
        # A vertex is born with an edge from a point to itself.
        found[bars == 0], found[bars > len(order)] = 0, _NEVER
        edges[dim, : len(bars)] = found
    return edges, overflow, np.array(True)
