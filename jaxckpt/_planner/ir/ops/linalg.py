"""Factorizations and solves, which work on each matrix of a batch by itself."""

from collections.abc import Iterator

from jaxckpt._planner.ir.ops.parameters import is_none
from jaxckpt._planner.ir.ops.record import Rule, Site, Split, SplitRule, along, each


def _batched(rank: int) -> SplitRule:
    """The rule of a primitive whose first operand has that many axes after its batch."""
    return lambda site: along(range(len(site.ins[0]) - rank), site)


def _triangular_solve(site: Site) -> Iterator[Split]:
    yield from _batched(2)(site)
    # Each right-hand side is solved for by itself.
    d = len(site.ins[1]) - (1 if site.params["left_side"] else 2)
    yield Split((None, d), (d,))


_ON_MATRICES, _ON_VECTORS = (Rule(_batched(rank), mergeable=True) for rank in (2, 1))
# Their pivots, orders and signs jump when an operand changes in its last bit.
_JUMPING = _ON_MATRICES.but(compares=True)

RULES = {
    **each("cholesky cholesky_update geqrf hessenberg householder_product", _ON_MATRICES),
    "ormqr": _ON_MATRICES.taking("left transpose"),
    "symmetric_product": _ON_MATRICES.taking("alpha beta"),
    "tridiagonal": _ON_MATRICES.taking("lower"),
    "eig": _JUMPING.taking(
        "compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs implementation"
    ),
    "eigh": _JUMPING.taking("lower sort_eigenvalues subset_by_index algorithm"),
    "geqp3": _JUMPING.taking("use_magma"),
    "lu": _JUMPING,
    "qr": _JUMPING.taking("pivoting full_matrices use_magma"),
    # Two functions read alike as settings, so nodes that differ only in that would be merged.
    "schur": _JUMPING.taking("compute_schur_vectors sort_eig_vals", select_callable=is_none),
    "svd": _JUMPING.taking("full_matrices compute_uv subset_by_index algorithm"),
    "lu_pivots_to_permutation": _ON_VECTORS.taking("permutation_size"),
    "triangular_solve": _ON_MATRICES.but(splits=_triangular_solve, additive=slice(1, 2)).taking(
        "left_side lower transpose_a conjugate_a unit_diagonal"
    ),
    "tridiagonal_solve": _ON_VECTORS.but(additive=slice(3, 4)).taking("perturb_singular"),
}
