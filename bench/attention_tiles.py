"""The tiles that plans fuse on a CPU, against attention that is written out.

python -m bench.attention_tiles

Each time is the processor time of a causal forward and backward pass in float32, as a share of
`jax.nn.dot_product_attention`'s. In a padded batch, 15% to 80% of each example is needed.
"""

import functools
import time

import jax
import numpy as np

from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import Fill, Kernel, Operands

# The batch, the length, the heads and their size, with the tile that a plan would take.
SHAPES = {(16, 128, 4, 32): 64, (8, 256, 4, 64): 64, (8, 384, 6, 64): 64, (2, 1024, 8, 32): 128}


def written(q, k, v, cotangent):
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    out, pull_back = jax.vjp(attend, q, k, v)
    return out, pull_back(cotangent)


def tiled(tile, q, k, v, cotangent, live):
    kernel = Kernel(q.shape[3] ** -0.5, right=0, fill=Fill(-1e30), live=True, tile=tile)
    x = Operands(q, k, v, live=live)
    out, peak, total = passes.forward(kernel, x)
    saved = x._replace(out=out, peak=peak, total=total, cotangent=cotangent)
    return out, passes.backward(kernel, saved)


def seconds(function, *args, repeats=5):
    """The least of several calls, of which the first compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        jax.block_until_ready(function(*args))
        times.append(time.process_time() - start)
    return min(times)


def main():
    for shape, tile in SHAPES.items():
        arrays = jax.device_put([*np.random.default_rng(0).standard_normal((4, *shape), "f")])
        live = np.arange(shape[1]) < np.linspace(0.15, 0.8, shape[0])[:, None] * shape[1]
        ours, peer = jax.jit(functools.partial(tiled, tile)), seconds(jax.jit(written), *arrays)
        full, padded = (seconds(ours, *arrays, rows) / peer for rows in (np.ones_like(live), live))
        print(f"{shape}: {full:.2f}x on a full batch, {padded:.2f}x on a padded one")


if __name__ == "__main__":
    main()
