"""Frozen kernels in 8 or 4 bits.

Each output's inputs are cut into blocks of 32, and each block has one bfloat16 scale, so a weight
takes 8.5 or 4.5 bits. The levels are evenly spaced, which makes expanding them elementwise work
that the compiler fuses.
"""

import math
from typing import Any

import jax
from flax import struct
from jax import numpy as jnp
from jax.typing import DTypeLike

_BLOCK = 32


@struct.dataclass
class Quantized:
    """A kernel of shape (..., inputs, outputs).

    Attributes:
        codes: uint8, of shape (..., blocks, bytes of a block, outputs). With 4 bits, the low
            halves of the bytes hold the first half of the block.
        scales: Of shape (..., blocks, 1, outputs).
        bits: 8 or 4.
    """

    codes: Any
    scales: Any
    bits: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the kernel."""
        *layers, blocks, size, outputs = self.codes.shape
        return (*layers, blocks * size * 8 // self.bits, outputs)

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The kernel."""
        shifts = jnp.arange(0, 8, self.bits, dtype=jnp.uint8)[:, None, None]
        codes = (self.codes[..., None, :, :] >> shifts) & jnp.uint8(2**self.bits - 1)
        levels = codes.astype(jnp.float32) - 2 ** (self.bits - 1)
        kernel = levels * self.scales[..., None, :, :].astype(jnp.float32)
        return kernel.astype(dtype).reshape(self.shape)


def quantize(kernel: Any, bits: int) -> Quantized:
    """Rounds a kernel of shape (inputs, outputs), in NumPy or in JAX as it was given."""
    xp, (inputs, outputs) = kernel.__array_namespace__(), kernel.shape
    size, middle = math.gcd(inputs, _BLOCK), 2 ** (bits - 1)
    if size * bits % 8:
        raise ValueError(f"bits={bits} needs an even number of inputs, not {inputs}. Use bits=8.")
    blocks = kernel.astype(jnp.float32).reshape(-1, size, outputs)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    # There is one level more below zero than above. The scale's sign gives it to the longer side.
    scales = (xp.where(high > -low, high, low) / -middle).astype(jnp.bfloat16)
    step = scales.astype(jnp.float32)
    levels = xp.round(blocks / xp.where(step == 0, 1, step))
    codes = xp.clip(levels + middle, 0, 2 * middle - 1).astype(jnp.uint8)
    if bits == 4:
        codes = codes[:, : size // 2] | (codes[:, size // 2 :] << 4)
    return Quantized(codes, scales, bits)
