"""Attention a tile of scores at a time (Rabe and Staats, 2021; Dao et al., 2022).

The forward pass keeps each query's running maximum and sum of exponentials, and the backward pass
computes each tile again from them. The two are kept apart, since their sum in log space rounds
away under a bias such as -1e30.

Only the tiles that can matter are visited. With a causal mask, and the last third of an example
hidden and not needed, those are three of nine:

    x . .
    x x .
    . . .

A finite fill leaves a hidden score some weight if its query sees nothing much higher, or nothing at
all. Such queries get a second round, over the rest of their tiles, so the result is the written
form's for scores of any size.

Arrays here are (batch, key heads, heads per key head, length, features).
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from jaxckpt.layers._arrays import accumulator
from jaxckpt.layers._attention.kernel import Addition, Empty, Kernel, Operands
from jaxckpt.layers._chunks import AxisRange, sum_to

# A score this far below its query's highest has no weight that float32 can tell, in any length.
NEGLIGIBLE = 40.0
# With so many scores for each head, one example's tile is about all that a CPU's cache holds.
_FILLS_CACHE = 128 * 128
_LOWEST = float(np.finfo(np.float32).min)


class TileSkipping(enum.Enum):
    """Which tiles are left out."""

    STATIC = "Those that the shapes rule out. The loops can then be differentiated and mapped."
    BATCH = "Also those that no example needs. The batch may be spread over devices."
    EXAMPLES = "Each example has tiles of its own."


class _ScoreTile(NamedTuple):
    examples: AxisRange
    rows: AxisRange
    columns: AxisRange

    def _box(self, x: jax.Array, chunks: tuple[AxisRange, ...]) -> tuple[list[Any], list[int]]:
        starts, sizes = [jnp.int32(0)] * x.ndim, list(x.shape)
        for axis, chunk in zip((0, 3, 4), (self.examples, *chunks), strict=False):
            if x.shape[axis] > chunk.size:
                starts[axis], sizes[axis] = chunk.start, chunk.size
        return starts, sizes

    def of(self, x: jax.Array, *chunks: AxisRange) -> jax.Array:
        """Its examples of `x`, and `chunks` of the last two axes. An axis of size 1 stays whole."""
        return lax.dynamic_slice(x, *self._box(x, chunks), allow_negative_indices=False)

    def put(self, x: jax.Array, part: jax.Array, *chunks: AxisRange) -> jax.Array:
        starts = self._box(x, chunks)[0]
        return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)

    def add(self, x: jax.Array, part: jax.Array, *chunks: AxisRange) -> jax.Array:
        return self.put(x, self.of(x, *chunks) + part, *chunks)


# From what is carried, a tile, its scores and where they are visible, to what is carried next.
_TileUpdate = Callable[[Any, _ScoreTile, jax.Array, Any], Any]


@dataclasses.dataclass(frozen=True)
class _Grid:
    """The tiles of one call. A choice of them is booleans of (examples or 1, rows, columns)."""

    kernel: Kernel
    x: Operands
    skipping: TileSkipping
    sides: tuple[int, int]
    meets: np.ndarray

    @classmethod
    def of(cls, kernel: Kernel, x: Operands, skipping: TileSkipping) -> "_Grid":
        sides, meets = kernel.tiling(x.q.shape, x.k.shape)
        one_by_one = skipping == TileSkipping.EXAMPLES and math.prod(sides) >= _FILLS_CACHE
        if not (kernel.masks or kernel.live or kernel.fill or one_by_one):
            skipping = TileSkipping.STATIC
        return cls(kernel, x, skipping, sides, meets)

    def grouped(self, x: jax.Array) -> jax.Array:
        """An array whose second axis is the heads, or the keys' heads, with the groups apart."""
        key_heads = min(self.x.k.shape[2], x.shape[1])
        return x.reshape(len(x), key_heads, x.shape[1] // key_heads, *x.shape[2:])

    def by_head(self, x: jax.Array) -> jax.Array:
        """From (batch, length, heads), with or without features."""
        return self.grouped(x.reshape(*x.shape[:3], -1).swapaxes(1, 2))

    def dot(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """A product in the dtype of `b`, summed in at least float32."""
        precision = "highest" if self.kernel.precise else None
        options = {"preferred_element_type": accumulator(b), "precision": precision}
        return jnp.einsum(subscripts, a.astype(b.dtype), b, **options)

    def zeros(self, like: jax.Array, shape: tuple[int, ...], after: jax.Array) -> jax.Array:
        """Zeros for a loop to add to. A CPU would fill plain ones for all layers at the start."""
        zeros = jnp.zeros_like(like, accumulator(self.x.q), shape=shape)
        if self.skipping != TileSkipping.EXAMPLES or not after.size:
            return zeros
        corner = lax.stop_gradient(after[(0,) * after.ndim]).astype(zeros.dtype)
        return zeros + 0 * jnp.where(jnp.isfinite(corner), corner, 0)

    def any_in(self, flags: jax.Array) -> jax.Array:
        """The tiles in which booleans that broadcast to the grouped scores are true anywhere."""
        flags = flags.any((1, 2))
        for axis, side, count in zip((1, 2), self.sides, self.meets.shape, strict=True):
            if flags.shape[axis] > 1:
                widths = [
                    (0, count * side - n if d == axis else 0) for d, n in enumerate(flags.shape)
                ]
                shape = (*flags.shape[:axis], count, side, *flags.shape[axis + 1 :])
                flags = jnp.pad(flags, widths).reshape(shape).any(axis + 1)
        return flags

    def visible(self, rows: jax.Array) -> jax.Array:
        """The tiles in which one of these `rows` may see a key."""
        found = self.any_in(rows) & self.meets[None]
        for mask in self.x.masks:
            found &= self.any_in(self.grouped(mask))
        return self._for_loop(found)

    def unsettled(self, rows: jax.Array, peak: jax.Array) -> jax.Array:
        """All the tiles of those `rows` in which a hidden score may have weight."""
        settled = peak > highest_hidden(self.kernel, self.x) + NEGLIGIBLE
        return self._for_loop(self.any_in(rows & ~settled))

    def _for_loop(self, tiles: jax.Array) -> jax.Array:
        tiles = jnp.broadcast_to(tiles, (len(self.x.q), *self.meets.shape))
        return tiles if self.skipping == TileSkipping.EXAMPLES else tiles.any(0, keepdims=True)

    def live(self) -> jax.Array:
        live = jnp.ones((1, 1), bool) if self.x.live is None else self.x.live
        return live[:, None, None, :, None]

    def visitor(self, step: _TileUpdate) -> Callable[..., Any]:
        """A function of what is carried, and a choice of tiles or None for the static one."""
        kernel, lengths = self.kernel, (self.x.q.shape[1], self.x.k.shape[1])
        q, k = self.by_head(self.x.q), self.by_head(self.x.k)
        biases, masks = jax.tree.map(self.grouped, (self.x.biases, self.x.masks))

        def visit(carry: Any, number: Any) -> Any:
            example, place = jnp.divmod(number.astype(jnp.int32), self.meets.size)
            row, column = jnp.divmod(place, self.meets.shape[1])
            starts = row * self.sides[0], column * self.sides[1]
            # A last tile that would overhang is moved back, and what it then repeats is left out.
            rows, columns = (
                AxisRange(jnp.minimum(start, length - side), side)
                for start, length, side in zip(starts, lengths, self.sides, strict=True)
            )
            examples = AxisRange(example, 1 if self.skipping == TileSkipping.EXAMPLES else len(q))
            tile = _ScoreTile(examples, rows, columns)
            i = rows.start + jnp.arange(rows.size).reshape(1, 1, 1, -1, 1)
            j = columns.start + jnp.arange(columns.size).reshape(1, 1, 1, 1, -1)
            conditions = [tile.of(mask, rows, columns) for mask in masks] + in_band(kernel, i, j)
            visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
            products = self.dot("bkgtf,bksf->bkgts", tile.of(q, rows), tile.of(k, columns)[:, :, 0])
            scores = _scores(kernel, products, [tile.of(b, rows, columns) for b in biases], visible)
            if lengths[0] % rows.size or lengths[1] % columns.size:
                scores = jnp.where((i >= starts[0]) & (j >= starts[1]), scores, -jnp.inf)
            return step(carry, tile, scores, visible)

        def over(carry: Any, tiles: Any, rounds: int = 1) -> Any:
            if tiles is None:
                chosen = np.ones_like(self.meets) if kernel.fill else self.meets
                numbers = np.flatnonzero(chosen).astype(np.int32)
                return lax.scan(lambda c, number: (visit(c, number), None), carry, numbers)[0]
            (numbers,) = jnp.nonzero(tiles.ravel(), size=tiles.size)
            # This name tells the time model the loop's length: the tiles of a batch with no
            # padding, shared among the rounds.
            with jax.named_scope(f"live_rows_{len(tiles) * int(self.meets.sum()) // rounds}"):
                return lax.fori_loop(0, tiles.sum(), lambda n, c: visit(c, numbers[n]), carry)

        return over


def in_band(kernel: Kernel, i: jax.Array, j: jax.Array) -> list[jax.Array]:
    """The conditions for key `j` to be in the band of query `i`."""
    conditions = [] if kernel.right is None else [j <= i + kernel.right]
    return conditions if kernel.left is None else [*conditions, j >= i - kernel.left]


def largest_product(kernel: Kernel, x: Operands) -> jax.Array:
    """A bound on the size of every score before its biases, by the Cauchy-Schwarz inequality."""
    q, k = (jnp.square(each.astype(accumulator(each))).sum(3).max() for each in (x.q, x.k))
    return abs(kernel.scale) * jnp.sqrt(q) * jnp.sqrt(k)


def highest_hidden(kernel: Kernel, x: Operands) -> jax.Array:
    """A bound on the scores that are hidden by a fill. Half the fill allows for any rounding."""
    assert kernel.fill is not None
    value, addition, after = kernel.fill
    terms = list(zip(x.biases, kernel.biases, strict=True))[0 if addition else after :]
    highest = value / 2 + sum((b.astype(jnp.float32) * how.factor).max() for b, how in terms)
    return highest + largest_product(kernel, x) if addition else jnp.asarray(highest)


def _scores(kernel: Kernel, products: jax.Array, biases: list[jax.Array], visible: Any) -> Any:
    """What the softmax gets, with the biases and the fill in their written order."""

    def added(scores: jax.Array, term: Any, how: Addition) -> jax.Array:
        total = scores / how.factor + term
        return (total.astype(how.dtype).astype(scores.dtype) if how.dtype else total) * how.factor

    def biased(scores: jax.Array, which: slice) -> jax.Array:
        for bias, how in zip(biases[which], kernel.biases[which], strict=True):
            scores = added(scores, bias.astype(scores.dtype), how)
        return scores

    value, addition, after = kernel.fill or (-np.inf, None, len(biases))
    scores = biased(products * kernel.scale, slice(after))
    if visible is not None:
        if addition:
            # Undoing the factor must not round the lowest float to -inf.
            value = added(scores, max(value / addition.factor, _LOWEST), addition)
        scores = jnp.where(visible, scores, value)
    return biased(scores, slice(after, None))


def less_the_peak(scores: jax.Array, peak: jax.Array) -> jax.Array:
    """`scores - peak`, for scores that were masked and then scaled.

    XLA may fuse the subtraction with the product, which it then does not round. In a row that is
    all -1e30, the difference would be about 1e22, and its exponential 0 or infinite.
    """
    return jnp.where(scores == peak, peak - peak, scores - peak)


def _exponentials(kernel: Kernel, scores: jax.Array, peak: jax.Array) -> jax.Array:
    additions = (*kernel.biases, kernel.fill and kernel.fill.addition)
    is_scaled = any(how and abs(how.factor) != 1 for how in additions)
    return jnp.exp(less_the_peak(scores, peak) if is_scaled else scores - peak)


def _by_position(x: jax.Array) -> jax.Array:
    """Back to (batch, length, heads, features)."""
    return x.reshape(len(x), -1, *x.shape[3:]).swapaxes(1, 2)


def _reciprocal(kernel: Kernel, total: jax.Array, live: jax.Array) -> jax.Array:
    """What a query's exponentials are multiplied by. With no key it is infinite, as written."""
    spared = True if kernel.empty == Empty.ZERO else ~live
    return 1 / jnp.where(spared & (total == 0), 1, total)


def forward(kernel: Kernel, x: Operands, skipping: TileSkipping) -> list[jax.Array]:
    """The output, and each query's largest score and sum of exponentials relative to it."""
    grid, wide = _Grid.of(kernel, x, skipping), accumulator(x.q)
    q, v = grid.by_head(x.q), grid.by_head(x.v)

    def step(carry: Any, tile: _ScoreTile, scores: jax.Array, _: Any) -> Any:
        out, peak, total = (tile.of(each, tile.rows) for each in carry)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(4, keepdims=True)))
        decay, exp = jnp.exp(peak - new_peak), _exponentials(kernel, scores, new_peak)
        out = out * decay + grid.dot("bkgts,bksf->bkgtf", exp, tile.of(v, tile.columns)[:, :, 0])
        parts = out, new_peak, total * decay + exp.sum(4, keepdims=True)
        return tuple(tile.put(a, b, tile.rows) for a, b in zip(carry, parts, strict=True))

    total, out = (grid.zeros(q, (*q.shape[:4], size), x.q) for size in (1, v.shape[4]))
    carry, over, live = (out, total + jnp.finfo(wide).min, total), grid.visitor(step), grid.live()
    if grid.skipping == TileSkipping.STATIC:
        carry = over(carry, None)
    elif kernel.fill is None:
        carry = over(carry, grid.visible(live))
    else:
        visible = grid.visible(live)

        def one_round(number: jax.Array, carry: Any) -> Any:
            rest = grid.unsettled(live, carry[1]) & ~visible
            return over(carry, jnp.where(number == 0, visible, rest), rounds=2)

        carry = lax.fori_loop(0, 2, one_round, carry)
    out, peak, total = carry
    out = (out * _reciprocal(kernel, total, live)).astype(q.dtype)
    return [_by_position(out), _by_position(peak)[..., 0], _by_position(total)[..., 0]]


def backward(kernel: Kernel, x: Operands, skipping: TileSkipping) -> list[jax.Array]:
    """The gradients of the queries, the keys, the values and the trained biases."""
    grid, wide = _Grid.of(kernel, x, skipping), accumulator(x.q)
    q, k, v, out, peak, total, cotangent = map(grid.by_head, (*x[:3], *x[-4:]))
    rows, tiles = grid.live(), None
    if grid.skipping != TileSkipping.STATIC:
        # The pass is linear, so a query with a cotangent of zero adds nothing.
        rows &= (cotangent != 0).any(4, keepdims=True)
        tiles = grid.visible(rows)
        tiles = tiles | grid.unsettled(rows, peak) if kernel.fill else tiles
    share = jnp.where(rows, _reciprocal(kernel, total, rows), 0)
    peak = jnp.where(rows, peak, jnp.inf)
    expected = jnp.where(rows, (cotangent.astype(wide) * out).sum(4, keepdims=True), 0)
    # A fill that takes a score's place stops the gradient of all that came before it.
    replaces = kernel.fill is not None and kernel.fill.addition is None
    stopped = kernel.fill.after if kernel.fill else 0

    def step(carry: Any, tile: _ScoreTile, scores: jax.Array, visible: Any) -> Any:
        (dq, dk, dv, *dbiases), (_, rows, columns) = carry, tile
        g = tile.of(cotangent, rows)
        weights = _exponentials(kernel, scores, tile.of(peak, rows)) * tile.of(share, rows)
        dweights = grid.dot("bkgtf,bksf->bkgts", g, tile.of(v, columns)[:, :, 0])
        dscores = weights * (dweights - tile.of(expected, rows))
        dproducts = jnp.where(visible, dscores, 0) if replaces and visible is not None else dscores
        dq_part = grid.dot("bkgts,bksf->bkgtf", dproducts, tile.of(k, columns)[:, :, 0])
        dk_part = grid.dot("bkgts,bkgtf->bksf", dproducts, tile.of(q, rows))[:, :, None]
        dv_part = grid.dot("bkgts,bkgtf->bksf", weights, g)[:, :, None]
        for n, index in enumerate(kernel.trained):
            part = (dproducts if index < stopped else dscores) * kernel.biases[index].factor
            dbiases[n] = tile.add(dbiases[n], sum_to(part, dbiases[n].shape), rows, columns)
        dq = tile.add(dq, dq_part * kernel.scale, rows)
        dk = tile.add(dk, dk_part * kernel.scale, columns)
        return [dq, dk, tile.add(dv, dv_part, columns), *dbiases]

    biases = [x.biases[index] for index in kernel.trained]
    summed = q, k, v, *map(grid.grouped, biases)
    zeros = [grid.zeros(each, each.shape, x.cotangent) for each in summed]
    found = grid.visitor(step)(zeros, tiles)
    return [
        *(_by_position(gradient.astype(q.dtype)) for gradient in found[:3]),
        *(g.reshape(b.shape).astype(b.dtype) for g, b in zip(found[3:], biases, strict=True)),
    ]
