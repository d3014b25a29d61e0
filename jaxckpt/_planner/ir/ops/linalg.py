"""Factorizations and solves, which work on each matrix of a batch by itself."""

from collections.abc import Iterator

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

RULES = {
    **each("cholesky cholesky_update geqrf hessenberg householder_product ormqr", _ON_MATRICES),
    **each("symmetric_product tridiagonal", _ON_MATRICES),
    # Their pivots, orders and signs jump when an operand changes in its last bit.
    **each("eig eigh geqp3 lu qr schur svd", _ON_MATRICES.but(compares=True)),
    "lu_pivots_to_permutation": _ON_VECTORS,
    "triangular_solve": _ON_MATRICES.but(splits=_triangular_solve, additive=slice(1, 2)),
    "tridiagonal_solve": _ON_VECTORS.but(additive=slice(3, 4)),
}
