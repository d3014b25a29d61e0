"""The call that takes the place of written-out attention."""

import enum
from typing import Any, Literal, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner import tuning

Implementation = Literal["cudnn", "xla"]
# JAX allows 256 on Hopper, but only with the card attached, and a plan must trace alike without it.
_LARGEST_HEAD = 128


class Empty(enum.Enum):
    """What a query that sees no key gets. A kernel's own answer is another, so it is replaced."""

    NAN = "NaN, as from scores that are all -inf."
    MEAN = "The mean of all values, as from scores that are all one constant."
    ABSORBED = "The same, as adding the mask rounded the scores away. They still have a gradient."
    UNMASKED = "What it would get with no mask, as the same number was added to each score."


class Kernel(NamedTuple):
    """All that is static about one attention.

    Attributes:
        shape: The batch, queries, keys, heads, keys' heads, and the larger size of a head.
        masked: Whether it reads a mask.
        precise: Whether the user asked for more than the default precision.
    """

    shape: tuple[int, int, int, int, int, int]
    dtype: Any
    scale: float
    causal: bool
    window: int | None
    masked: bool
    empty: Empty | None
    precise: bool = False

    def obstacle(self, implementation: Implementation) -> str | None:
        """Why an implementation can't run it, or gains nothing; or None."""
        _, queries, keys, *_, size = self.shape
        if implementation == "xla":
            return None
        if self.dtype.itemsize > 2:
            return "cuDNN takes only bfloat16 and float16, and it is in float32"
        if size > _LARGEST_HEAD:
            return f"its heads are larger than {_LARGEST_HEAD}"
        if min(queries, keys) < tuning.SHORTEST_FUSED:
            return "it is too short to gain"
        if self.masked and (queries % 2 or keys % 2):
            return "cuDNN takes a mask only for even lengths"
        return None

    def __str__(self) -> str:
        words = (
            self.shape[3] > self.shape[4] and "grouped heads",
            self.causal and "causal",
            self.window and f"a window of {self.window}",
            self.masked and "a mask",
        )
        return ", ".join(word for word in words if word) or "no mask"

    def attend(self, implementation: Implementation, q: Any, k: Any, v: Any, mask: Any) -> Any:
        """As `jax.nn.dot_product_attention`. The heads of `v` may have another size."""
        if self.empty is None:
            return self._call(implementation, q, k, v, mask)
        sees = (mask & jnp.tri(q.shape[1], dtype=bool) if self.causal else mask).any(-1)
        # cuDNN's backward pass is wrong for a row that is all masked, so it is given none.
        out = self._call(implementation, q, k, v, mask | ~sees[..., None])
        if self.empty == Empty.UNMASKED:
            return out
        return jnp.where(sees.swapaxes(1, 2)[..., None], out, self._unseeing(q, k, v))

    def _call(self, implementation: Implementation, q: Any, k: Any, v: Any, mask: Any) -> Any:
        size, dtype = self.shape[-1] + -self.shape[-1] % 8, self.dtype
        if implementation == "xla" and dtype == jnp.float16:
            dtype = jnp.float32  # JAX asks for a precision that only GPUs compile.

        window = (self.window - 1, 0) if self.window else None
        if self.window and implementation == "xla":
            # JAX would make this mask from constant arrays, and those would become inputs.
            window, mask = None, ~jnp.tri(q.shape[1], k=-self.window, dtype=bool)

        def padded(x: Any) -> Any:
            extra = size - x.shape[3]
            return (jnp.pad(x, [(0, 0)] * 3 + [(0, extra)]) if extra else x).astype(dtype)

        with jax.default_matmul_precision("highest" if self.precise else None):
            out = jax.nn.dot_product_attention(
                *map(padded, (q, k, v)),
                mask=mask,
                scale=self.scale,
                is_causal=self.causal,
                local_window_size=window,
                implementation=implementation,
            )
        return lax.slice_in_dim(out, 0, v.shape[3], axis=3).astype(self.dtype)

    def _unseeing(self, q: Any, k: Any, v: Any) -> Any:
        if self.empty == Empty.NAN:
            return jnp.full((), jnp.nan, self.dtype)
        mean = v.mean(1, keepdims=True)
        grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
        out = jnp.broadcast_to(mean[:, :, :, None], (*grouped.shape[:4], v.shape[3]))
        if self.empty == Empty.ABSORBED:
            # To first order in scores of 0, attention is linear attention, which is cheap.
            centered = lax.stop_gradient(v - mean)
            moments = jnp.einsum("bskh,bskd->bkhd", k, centered, preferred_element_type=jnp.float32)
            moments = (moments * (self.scale / k.shape[1])).astype(q.dtype)
            change = jnp.einsum("btkgh,bkhd->btkgd", grouped, moments)
            out += change - lax.stop_gradient(change)
        return out.reshape(*q.shape[:3], -1)
