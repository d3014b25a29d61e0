"""The two passes, in tiles and around cuDNN, against the attention that their kernel stands for."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxckpt.layers._attention import cudnn_call, passes, tiles
from jaxckpt.layers._attention.kernel import Addition, Empty, Fill, Kernel, Operands
from tests.planner.checks import assert_close, quickly

BATCH, LENGTH, HEADS = 4, 14, 4
PLACES = np.arange(LENGTH)
# Whole, padded on the right, padded on both sides, and all padding.
REAL = (np.array([[0], [0], [5], [0]]) <= PLACES) & (np.array([[14], [6], [11], [0]]) > PLACES)
KEYS, QUERIES = REAL[:, None, None], REAL[:, None, :, None]
GAPS = KEYS & (PLACES % 4 != 2)
SCATTERED = np.random.default_rng(0).random((1, HEADS, LENGTH, LENGTH)) < 0.2
ADDED, CAUSAL = Addition(), {"right": 0}
MEAN = {"fill": Fill(-1e30), "empty": Empty.MEAN}
ABSORBED = {"fill": Fill(-1e9, ADDED), "empty": Empty.ABSORBED}

# Each has its kernel's fields, its masks, and what its queries are multiplied by.
CASES = {
    "window": ({"left": 3, "right": 0}, [], 1),
    "both sides": ({"left": 2, "right": 3}, [], 1),
    "padding": (MEAN, [KEYS], 1),
    "causal padding": (CAUSAL | MEAN, [KEYS, QUERIES], 1),
    "gaps": (CAUSAL | MEAN, [GAPS], 1),
    "scattered": (CAUSAL | MEAN, [SCATTERED], 1),
    "absorbed": (CAUSAL | ABSORBED, [KEYS], 1),
    "too large to absorb": (CAUSAL | ABSORBED, [KEYS], 60),
    "unmasked": (CAUSAL | {"fill": Fill(-1024.0, ADDED), "empty": Empty.UNMASKED}, [KEYS], 1),
    "below the fill": (CAUSAL | {"fill": Fill(-1000.0)}, [], 1),
    "trained bias": (MEAN | {"fill": Fill(-1e30, None, 1), "biases": (Addition(0.5),)}, [KEYS], 1),
    "bias after the fill": (
        {"fill": Fill(-1e3), "empty": Empty.OTHER, "biases": (ADDED,)},
        [KEYS],
        1,
    ),
}


def problem(case, dtype):
    fields, masks, gain = CASES[case]
    kernel = Kernel(0.4, masks=len(masks), tile=4, **fields)
    kernel = kernel._replace(trained=tuple(range(len(kernel.biases))))
    rng = np.random.default_rng(1)
    shapes = [(BATCH, LENGTH, *each) for each in ((HEADS, 6), (2, 6), (2, 5), (HEADS, 5))]
    q, k, v, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    biases = [rng.standard_normal((1, HEADS, LENGTH, LENGTH), np.float32) for _ in kernel.biases]
    if case == "below the fill":
        q[..., 0], k[..., 0] = 4096, -1
    q, k, v, cotangent = (x.astype(dtype) for x in (q * gain, k, v, cotangent))
    return kernel, Operands(q, k, v, tuple(biases), tuple(masks)), cotangent


def written(kernel, masks, q, k, v, *biases):
    k, v = (jnp.repeat(x, 2, 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * kernel.scale
    distance = (PLACES[:, None] - PLACES)[None, None]
    visible = (distance <= (kernel.left or LENGTH)) & (
        -distance <= (LENGTH if kernel.right is None else kernel.right)
    )
    for mask in masks:
        visible = visible & mask
    value, addition, after = kernel.fill or (-jnp.inf, None, 0)
    terms = [bias * how.factor for bias, how in zip(biases, kernel.biases, strict=True)]
    scores += sum(terms[:after])
    scores = jnp.where(visible, scores, scores + value if addition else value) + sum(terms[after:])
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def both_passes(kernel, x, cotangent):
    out, peak, total = passes.forward(kernel, x)
    saved = x._replace(out=out, peak=peak, total=total, cotangent=cotangent)
    return [out, *passes.backward(kernel, saved)]


def check(kernel, x, cotangent, tolerance, live=None):
    def results(x, cotangent):
        own, flat = (kernel, x.flat()) if live is None else passes.with_live(kernel, x.flat(), live)
        ours = both_passes(own, own.operands(flat), cotangent)
        needed = jnp.asarray(True if live is None else live[..., None, None])
        floats = (each.astype("float32") for each in (*x[:3], *x.biases))
        out, pull_back = jax.vjp(lambda *xs: written(kernel, x.masks, *xs), *floats)
        theirs = [out * needed, *pull_back(cotangent.astype("float32") * needed)]
        return [each.astype("float32") for each in (ours[0] * needed, *ours[1:])], theirs

    assert_close(*quickly(results, x, cotangent)(x, cotangent), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["causal padding", "too large to absorb", "below the fill", "bias after the fill"]
)
def test_tiles(case):
    check(*problem(case, np.float32), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_around_cudnn(case, written_cudnn):
    kernel, x, cotangent = problem(case, jnp.bfloat16)
    check(kernel._replace(implementation="cudnn"), x, cotangent, 3e-2)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [("causal padding", "tiles"), ("padding", "cudnn"), ("scattered", "cudnn")],
)
def test_only_the_live_queries_count(case, implementation, written_cudnn):
    kernel, x, cotangent = problem(case, jnp.bfloat16)
    live = REAL & (PLACES % 5 != 4)
    check(kernel._replace(implementation=implementation), x, cotangent, 3e-2, live)


def test_cudnn_gets_padding_as_lengths(written_cudnn, monkeypatch):
    def spy(settings, *arrays, forward=cudnn_call.forward):
        given.append(settings)
        return forward(settings, *arrays)

    given = []
    monkeypatch.setattr(cudnn_call, "forward", spy)
    kernel, x, _ = problem("padding", jnp.bfloat16)

    def lengths(x):
        passes.forward(kernel._replace(implementation="cudnn"), x)
        assert given[0].bias is None
        return given[0].lengths

    np.testing.assert_array_equal(quickly(lengths, x)(x), [[14, 14, 14, 1], [14, 6, 6, 1]])


def test_tiles_skip_the_padding_of_each_example(monkeypatch):
    def counting(kernel, products, *rest, scores=tiles._scores):
        jax.debug.callback(lambda: visits.append(products.shape[0]))
        return scores(kernel, products, *rest)

    visits = []
    monkeypatch.setattr(tiles, "_scores", counting)
    kernel, x, _ = problem("causal padding", np.float32)
    x = x._replace(live=REAL)
    jax.jit(lambda x: tiles.forward(kernel._replace(live=True), x, tiles.TileSkipping.EXAMPLES))(x)
    jax.effects_barrier()
    # The real tokens of the examples meet 4, 2, 2 and 0 rows of tiles.
    assert visits == [1] * (10 + 3 + 3)
