"""All that is static about one attention, and the order of its operands.

`softmax(where(padding & causal, q @ k.T / 8, -1e9)) @ v` is

    Kernel(scale=1 / 8, right=0, masks=1, fill=Fill(-1e9), empty=Empty.MEAN)

on the operands `(q, k, v, padding)`.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxckpt._base.costs import visible_pairs

FORWARD, BACKWARD = "attention_forward", "attention_backward"
# The number of scores that a tile may have, unless its sides are already this short.
_TILE_SCORES, _SHORTEST_TILE, _LONGEST_TILE = 2**20, 64, 512

Shape = tuple[int, ...]


class Empty(enum.Enum):
    """What a query that sees no key gets."""

    ZERO = "Zeros, and a total of 0."
    NAN = "NaN, as from scores that are all -inf."
    MEAN = "The mean of all values, as from scores that are all one constant."
    ABSORBED = "The same while adding the fill rounds its scores away. They still have a gradient."
    UNMASKED = "What it would get with no mask, as the same number was added to each score."
    OTHER = "Something that only its own scores can tell."


class Addition(NamedTuple):
    """How a term meets the scores: their sum is rounded to `dtype`, and multiplied by `factor`."""

    factor: float = 1.0
    dtype: Any = None


class Fill(NamedTuple):
    """What a mask does to the scores that it hides.

    Attributes:
        value: What the softmax gets in their place, or added to them.
        addition: How it is added, or None if it takes their place.
        after: How many biases are added before it.
    """

    value: float
    addition: Addition | None = None
    after: int = 0


class Operands(NamedTuple):
    """The operands of a pass, or their shapes or numbers. The last four are the backward pass's.

    Attributes:
        q: `(batch, queries, heads, features)`.
        k: `(batch, keys, key heads, features)`.
        v: `(batch, keys, key heads, value features)`.
        biases: Floats that broadcast to `(batch, heads, queries, keys)`.
        masks: Booleans that do. A query sees a key where all are true.
        live: `(batch, queries)`: the queries whose results are needed, if not all are. The others
            get anything finite, and count as having a cotangent of zero.
        out: The first result of the forward pass, `(batch, queries, heads, value features)`.
        peak: Its second, `(batch, queries, heads)`. A key's weight is `exp(score - peak) / total`.
        total: Its third, of the same shape.
        cotangent: That of `out`.
    """

    q: Any
    k: Any
    v: Any
    biases: tuple[Any, ...] = ()
    masks: tuple[Any, ...] = ()
    live: Any = None
    out: Any = None
    peak: Any = None
    total: Any = None
    cotangent: Any = None

    def flat(self) -> list[Any]:
        return [x for x in (*self[:3], *self.biases, *self.masks, *self[5:]) if x is not None]


class Kernel(NamedTuple):
    """What a forward or a backward pass computes.

    The backward pass gives the gradients of `q`, `k`, `v` and the `trained` biases.

    Attributes:
        scale: What the products of queries and keys are multiplied by.
        left: Query `i` sees no key before `i - left`.
        right: It sees none after `i + right`. A causal mask has 0.
        masks: How many of the operands are masks.
        biases: How each bias is added.
        fill: What hidden scores become, or None if they get no weight whatever the others are.
        empty: None if each query is known to see a key.
        live: Whether it has that operand.
        trained: The biases that need a gradient.
        precise: Whether its matmuls need more than the default precision.
        implementation: What runs it on an NVIDIA card. Anywhere else it runs in tiles.
        tile: A tile has this many queries and keys. The default follows from the shapes.
    """

    scale: float
    left: int | None = None
    right: int | None = None
    masks: int = 0
    biases: tuple[Addition, ...] = ()
    fill: Fill | None = None
    empty: Empty | None = None
    live: bool = False
    trained: tuple[int, ...] = ()
    precise: bool = False
    implementation: Literal["cudnn", "tiles"] = "tiles"
    tile: int | None = None

    def operands(self, flat: Sequence[Any]) -> Operands:
        """Names the entries of a list that has one for each operand."""
        q, k, v, *rest = flat
        biases, rest = rest[: len(self.biases)], rest[len(self.biases) :]
        masks, rest = rest[: self.masks], rest[self.masks :]
        return Operands(
            q, k, v, tuple(biases), tuple(masks), *(rest if self.live else [None, *rest])
        )

    def tiling(self, q: Shape, k: Shape) -> tuple[tuple[int, int], np.ndarray]:
        """The queries and keys in a tile, and which tiles meet the band, by row and column."""
        size = self.tile or _default_tile(q, k)
        counts = [-(-length // size) for length in (q[1], k[1])]
        height, width = -(-q[1] // counts[0]), -(-k[1] // counts[1])
        rows, columns = height * np.arange(counts[0])[:, None], width * np.arange(counts[1])[None]
        meets = np.ones(counts, bool)
        if self.right is not None:
            meets &= columns < rows + height + self.right
        if self.left is not None:
            meets &= rows < columns + width + self.left
        return (height, width), meets

    def is_causal(self, q: Shape, k: Shape) -> bool:
        """Whether no query sees a later key, and each may see its own, as cuDNN needs it."""
        return self.right == 0 and q[1] == k[1] and (self.left is None or self.left >= 0)

    def reads_dense_bias(self, x: Operands) -> bool:
        """Whether cuDNN has to be given an array like the scores, for operands of these shapes."""
        if self.biases or self.empty == Empty.UNMASKED:
            return True
        if (self.left, self.right) != (None, None) and not self.is_causal(x.q, x.k):
            return True
        # It takes no window together with a mask, and lengths are the same for all heads.
        return any(self.left is not None or n > 1 or min(t, s) > 1 for _, n, t, s in x.masks)

    def flops(self, op: str, shapes: Sequence[Shape]) -> int:
        """With nothing to skip. The backward pass makes the scores again, then four gradients."""
        x = self.operands(shapes)
        if self.implementation == "cudnn":
            causal = self.is_causal(x.q, x.k) and self.empty != Empty.UNMASKED
            windowed = causal and self.left is not None and not self.reads_dense_bias(x)
            window = (self.left or 0) + 1 if windowed else None
            pairs = visible_pairs(x.q[1], x.k[1], causal=causal, window=window)
        else:
            sides, meets = self.tiling(x.q, x.k)
            pairs = math.prod(sides) * int(meets.sum())
        of_keys, of_values = (3, 2) if op == BACKWARD else (1, 1)
        return 2 * x.q[0] * x.q[2] * pairs * (of_keys * x.k[3] + of_values * x.v[3])


def _default_tile(q: Shape, k: Shape) -> int:
    """The longest side that keeps a tile small, and leaves four tiles in a row to skip among."""
    size = _LONGEST_TILE
    while size > _SHORTEST_TILE and (
        q[0] * q[2] * size**2 > _TILE_SCORES or 4 * size > max(q[1], k[1])
    ):
        size //= 2
    return size
