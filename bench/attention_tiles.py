"""The tiles that plans fuse on a CPU, against attention that is written out.

python -m bench.attention_tiles

Each time is that of a forward and a backward pass in float32, over the written form's. Both take
one example at a time, so that the written form's scores stay in the cache where they can. In a
padded batch, 15% to 80% of each example is needed.
"""

import functools

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from bench.timing import ratio, round_times
from jaxckpt._planner.frontend.attention.rewrite import tile_on_cpu
from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import Fill, Kernel, Operands

# The batch, the length, the heads and their size.
SHAPES = (16, 128, 4, 32), (8, 256, 4, 64), (8, 384, 6, 64), (8, 512, 4, 64), (2, 1024, 8, 32)


def written(is_causal, q, k, v, cotangent, live):
    def attend(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30) if is_causal else scores
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    out, pull_back = jax.vjp(attend, q, k, v)
    return out, pull_back(cotangent)


def tiled(is_causal, q, k, v, cotangent, live):
    kernel = Kernel(q.shape[3] ** -0.5, live=True)
    kernel = kernel._replace(right=0, fill=Fill(-1e30)) if is_causal else kernel
    kernel, x = kernel._replace(tile=tile_on_cpu(kernel, k.shape[1])), Operands(q, k, v, live=live)
    out, peak, total = passes.forward(kernel, x)
    saved = x._replace(out=out, peak=peak, total=total, cotangent=cotangent)
    return out, passes.backward(kernel, saved)


@functools.partial(jax.jit, static_argnums=(0, 1))
def by_example(function, is_causal, *arrays):
    return lax.map(lambda one: function(is_causal, *(x[None] for x in one)), arrays)


def main():
    print("| Batch, length, heads, head size | No mask | Causal | Causal, about half padding |")
    print("|---|--:|--:|--:|")
    for shape in SHAPES:
        arrays = jax.device_put([*np.random.default_rng(0).standard_normal((4, *shape), "f")])
        live = np.arange(shape[1]) < np.linspace(0.15, 0.8, shape[0])[:, None] * shape[1]
        cells, full = [], np.ones_like(live)
        for is_causal, rows in (False, full), (True, full), (True, live):
            calls = {
                each: functools.partial(by_example, each, is_causal, *arrays, rows)
                for each in (tiled, written)
            }
            times = round_times(calls, repeats=9)
            cells.append(f"{ratio(times[tiled], times[written]).median:.2f}x")
        print(f"| {', '.join(map(str, shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
