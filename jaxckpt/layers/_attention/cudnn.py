"""A `Kernel` on cuDNN, which knows less than a kernel says.

It takes a causal mask, a window, a dense bias and a length for each example. A dense bias doubles
its time, so padding becomes lengths instead. The keys `. . a b c .` are sorted to `a b c . . .`,
with a length of 3, and under a causal mask the queries are sorted with them.

It gives hidden keys no weight at all, and its gradient is wrong for a query that sees no key. Such
a query gets its result from a formula. Where the data make either differ from the written form, as
large scores do beside a fill of -10,000, the call runs in tiles instead.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt.layers._attention import cudnn_call, tiles
from jaxckpt.layers._attention.kernel import Empty, Kernel, Operands
from jaxckpt.layers._chunks import sum_to

# From here on, float32 scores are whole numbers apart, so that rounding decides their weights.
# What only such scores could make wrong is not checked.
MEANINGLESS = 2.0**24
# The bias of a hidden key, as JAX has it: cuDNN goes wrong on much lower ones.
_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
# Above these, the highest bias of a query rounds its written scores by more than the kernel would.
_HIGHEST_BIAS, _HIGHEST_HALF_BIAS = 2.0**15, 2.0**8
# A log-sum-exp that gives every key a weight of 0.
_NO_WEIGHT = 2.0**30


class _Setup(NamedTuple):
    """How cuDNN runs one call. Booleans and `shift` broadcast to `(batch, queries, heads)`.

    Attributes:
        query_order: For each place in what cuDNN gets, the query that is there; or None.
        key_order: The same for the keys.
        sees: The queries that see a key, or None for all.
        shift: What a query's scores are lower by, for cuDNN, than the written ones.
        checks: Booleans that are all true if cuDNN gives the written result.
    """

    settings: cudnn_call.CudnnSettings
    query_order: Any = None
    key_order: Any = None
    sees: Any = None
    shift: Any = 0.0
    checks: tuple[Any, ...] = ()


def forward(kernel: Kernel, x: Operands, *, spread: bool) -> list[jax.Array]:
    """As `tiles.forward`. The compiler may divide the arrays among devices if they are `spread`."""
    setup = _setup(kernel, x, spread=spread)

    def fused() -> list[jax.Array]:
        out, lse = cudnn_call.forward(setup.settings, *_given(setup, x))
        out = _restored(setup, out, 0)[..., : x.v.shape[3]]
        peak = _restored(setup, lse.swapaxes(1, 2), 0) + setup.shift
        total = jnp.ones_like(peak)
        if setup.sees is None:
            return [out, peak, total]
        out = jnp.where(setup.sees[..., None], out, _unseeing(kernel, *x[:3]))
        if x.live is not None:
            out = jnp.where(x.live[..., None, None], out, 0)
        return [out, jnp.where(setup.sees, peak, 0), jnp.where(setup.sees, total, 0)]

    return _either(setup, x, fused, lambda: tiles.forward(kernel, x, tiles.TileSkipping.BATCH))


def backward(kernel: Kernel, x: Operands, *, spread: bool) -> list[jax.Array]:
    """As `tiles.backward`. The forward pass may have run either way, as in other slices."""
    setup = _setup(kernel, x, spread=spread)

    def fused() -> list[jax.Array]:
        lse, out, cotangent = x.peak - setup.shift + jnp.log(x.total), x.out, x.cotangent
        if (used := _all([setup.sees, _live(x)])) is not None:
            lse = jnp.where(used, lse, _NO_WEIGHT)
            out, cotangent = (jnp.where(used[..., None], each, 0) for each in (out, cotangent))
        saved = (_padded(_sorted(each, setup.query_order), x) for each in (out, cotangent))
        arrays = *_given(setup, x), _sorted(lse, setup.query_order).swapaxes(1, 2), *saved
        found = cudnn_call.backward(setup.settings, *arrays, trained=bool(kernel.trained))
        gradients = [
            _restored(setup, gradient, side)[..., : like.shape[3]]
            for gradient, side, like in zip(found, (0, 1, 1), (x.q, x.k, x.v), strict=False)
        ]
        if setup.sees is not None and kernel.empty in (Empty.MEAN, Empty.ABSORBED):
            unseeing = _all([~setup.sees, _live(x)])[..., None]
            pull_back = jax.vjp(functools.partial(_unseeing, kernel), *x[:3])[1]
            extra = pull_back(jnp.where(unseeing, x.cotangent, 0))
            gradients = [a + b for a, b in zip(gradients, extra, strict=True)]
        for index in kernel.trained:
            bias, change = x.biases[index], found[3].astype(jnp.float32)
            change = sum_to(change, bias.shape) * kernel.biases[index].factor
            gradients.append(change.astype(bias.dtype))
        return gradients

    def in_tiles() -> list[jax.Array]:
        # cuDNN's statistics say nothing of a query that sees no key.
        out, peak, total = tiles.forward(kernel, x, tiles.TileSkipping.BATCH)
        own = x._replace(out=out, peak=peak, total=total)
        return tiles.backward(kernel, own, tiles.TileSkipping.BATCH)

    return _either(setup, x, fused, in_tiles)


def _either(setup: _Setup, x: Operands, fused: Callable[[], Any], exact: Callable[[], Any]) -> Any:
    if not setup.checks:
        return fused()

    def typed(y: jax.Array) -> jax.Array:
        # Inside a `shard_map`, older versions of JAX don't say that cuDNN's results vary.
        wanted, has = (jax.typeof(each).manual_axis_type.varying for each in (x.q, y))
        return lax.pcast(y, tuple(wanted - has), to="varying") if wanted - has else y

    passed = _all([jnp.all(check) for check in setup.checks])
    # The time model knows this name, and prices the branch that is taken.
    with jax.named_scope("usually_true"):
        return lax.cond(passed, lambda: [*map(typed, fused())], lambda: [*map(typed, exact())])


def _setup(kernel: Kernel, x: Operands, *, spread: bool) -> _Setup:
    """Spread arrays get no lengths, as JAX's rule would not divide those with the batch."""
    shapes = kernel.operands([each.shape for each in x.flat()])
    causal = kernel.is_causal(shapes.q, shapes.k) and kernel.empty != Empty.UNMASKED
    settings = cudnn_call.CudnnSettings(kernel.scale, causal, None, None, None)
    if kernel.reads_dense_bias(shapes) or (kernel.masks and spread):
        setup = _with_bias(kernel, x, settings)
    elif kernel.masks:
        setup = _with_lengths(x, settings)
    else:
        setup = _Setup(settings._replace(window=None if kernel.left is None else kernel.left + 1))
    settings = setup.settings
    # cuDNN may not take lengths with a window, and would leave a bias's gradient unwritten.
    if x.live is not None and not (settings.window or kernel.trained or spread):
        keys = settings.lengths[1] if settings.lengths else jnp.full(len(x.k), x.k.shape[1])
        lengths = _length(_sorted(x.live, setup.query_order)), keys.astype(jnp.int32)
        settings = settings._replace(lengths=lengths)
    return setup._replace(settings=settings, checks=(*setup.checks, *_checks(kernel, x, setup)))


def _with_lengths(x: Operands, settings: cudnn_call.CudnnSettings) -> _Setup:
    """For masks that each depend on the keys alone, or on the queries alone."""
    of_keys = [mask[:, 0, 0] for mask in x.masks if mask.shape[2] == 1]
    of_queries = [mask[:, 0, :, 0] for mask in x.masks if mask.shape[2] > 1]
    keys = _all([jnp.ones(x.k.shape[:2], bool), *of_keys])
    sees = _all([jnp.ones(x.q.shape[:2], bool), *of_queries])
    order, count = jnp.argsort(~keys, 1, stable=True), keys.sum(1, dtype=jnp.int32)
    before = jnp.cumsum(keys, 1) if settings.causal else count[:, None]
    sees &= before > 0
    checks = ()
    if settings.causal:
        # A query whose own key is hidden is sorted after all the keys, and so sees them all.
        in_a_gap = (sees & ~keys & (before < count[:, None]))[..., None]
        checks = (~_all([in_a_gap, _live(x)]),)
    query_order = order if settings.causal else None
    lengths = _length(_sorted(sees, query_order)), jnp.maximum(count, 1)
    return _Setup(
        settings._replace(lengths=lengths), query_order, order, sees[..., None], 0, checks
    )


def _with_bias(kernel: Kernel, x: Operands, settings: cudnn_call.CudnnSettings) -> _Setup:
    """For any masks and biases, which become one array in the kernel's dtype."""
    queries, keys, hidden = x.q.shape[1], x.k.shape[1], _HIDDEN[x.q.dtype.name]
    i, j = jnp.arange(queries).reshape(1, 1, -1, 1), jnp.arange(keys).reshape(1, 1, 1, -1)
    visible = _all([jnp.ones((1, 1, queries, keys), bool), *x.masks, *tiles.in_band(kernel, i, j)])
    sees = visible.any(3, keepdims=True)
    visible |= ~sees
    bias, shift = 0.0, jnp.zeros(sees.shape, jnp.float32)
    if kernel.biases:
        terms = zip(x.biases, kernel.biases, strict=True)
        bias = sum(term.astype(jnp.float32) * how.factor for term, how in terms)
        # A softmax is the same under a shift. This one lets half precision hold the biases that
        # matter, which are those near their query's highest.
        shift = jnp.where(visible, bias, -jnp.inf).max(3, keepdims=True)
        bias = jnp.where(sees, jnp.maximum(bias - shift, hidden), 0)
    settings = settings._replace(bias=jnp.where(visible, bias, hidden).astype(x.q.dtype))
    if kernel.fill and kernel.empty == Empty.UNMASKED:
        shift = jnp.where(sees, shift, kernel.fill.value)
    sees, shift = (each[..., 0].swapaxes(1, 2) for each in (sees, shift))
    all_see = kernel.empty in (None, Empty.UNMASKED)
    return _Setup(settings, sees=None if all_see else sees, shift=shift)


def _checks(kernel: Kernel, x: Operands, setup: _Setup) -> list[Any]:
    """What must hold for hidden keys to have no weight, and for `_unseeing` to be right."""
    checks, fill, bound = [], kernel.fill, tiles.largest_product(kernel, x)
    used = _all([jnp.ones((1, 1, 1), bool), setup.sees, _live(x)])
    if fill and (kernel.biases or -fill.value / 4 < MEANINGLESS):
        lowest = (setup.shift if kernel.biases else 0) - bound
        checks.append(~used | (lowest > tiles.highest_hidden(kernel, x) + tiles.NEGLIGIBLE))
    if setup.settings.bias is not None and x.q.dtype == jnp.float16:
        checks.append(2 * bound + tiles.NEGLIGIBLE < -_HIDDEN["float16"])
    if kernel.biases:
        is_half = any(how.dtype for how in kernel.biases)
        checks.append(
            ~used | (abs(setup.shift) < (_HIGHEST_HALF_BIAS if is_half else _HIGHEST_BIAS))
        )
    if setup.sees is not None and fill:
        unseeing = _all([~setup.sees, _live(x)])
        if kernel.empty == Empty.OTHER:
            checks.append(~unseeing)
        elif kernel.empty == Empty.ABSORBED and fill.addition:
            absorbed = spacing(fill.value, fill.addition.dtype) / 4
            checks += [~unseeing | (bound < absorbed)] if absorbed < MEANINGLESS else []
    return checks


def spacing(value: float, dtype: Any) -> float:
    """How far apart the floats of a dtype, by default float32, are at a value."""
    return float(jnp.finfo(dtype or jnp.float32).eps) * 2.0 ** (math.frexp(value)[1] - 1)


def _unseeing(kernel: Kernel, q: Any, k: Any, v: Any) -> jax.Array:
    """What each query would get if it saw no key."""
    shape = (*q.shape[:3], v.shape[3])
    if kernel.empty not in (Empty.MEAN, Empty.ABSORBED):
        return jnp.full(shape, jnp.nan if kernel.empty == Empty.NAN else 0, q.dtype)
    mean = v.mean(1, jnp.float32, keepdims=True)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    out = jnp.broadcast_to(mean[:, :, :, None], (*grouped.shape[:4], v.shape[3]))
    if kernel.empty == Empty.ABSORBED:
        # To first order in scores of 0, attention is linear attention, which is cheap.
        centered = lax.stop_gradient((v - mean).astype(v.dtype))
        moments = jnp.einsum("bskh,bskd->bkhd", k, centered, preferred_element_type=jnp.float32)
        moments = (moments * (kernel.scale / k.shape[1])).astype(q.dtype)
        out += _only_gradient(jnp.einsum("btkgh,bkhd->btkgd", grouped, moments))
    return out.reshape(shape).astype(q.dtype)


@jax.custom_jvp
def _only_gradient(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x)


_only_gradient.defjvps(lambda tangent, *_: tangent)


def _given(setup: _Setup, x: Operands) -> list[jax.Array]:
    """The queries, the keys and the values, as cuDNN takes them."""
    orders = setup.query_order, setup.key_order, setup.key_order
    return [_padded(_sorted(each, order), x) for each, order in zip(x[:3], orders, strict=True)]


def _padded(array: jax.Array, x: Operands) -> jax.Array:
    """All heads have one size for cuDNN, which is a multiple of 8."""
    size = max(x.q.shape[3], x.v.shape[3])
    return jnp.pad(array, [(0, 0)] * 3 + [(0, size + -size % 8 - array.shape[3])])


def _sorted(array: jax.Array, order: Any) -> jax.Array:
    if order is None:
        return array
    return jax.vmap(lambda rows, index: rows.at[index].get(mode="promise_in_bounds"))(array, order)


def _restored(setup: _Setup, array: jax.Array, side: int) -> jax.Array:
    """A result for the queries (0) or the keys (1) in their own order, and 0 past their length."""
    if setup.settings.lengths:
        written = jnp.arange(array.shape[1])[None] < setup.settings.lengths[side][:, None]
        array = jnp.where(jnp.expand_dims(written, range(2, array.ndim)), array, 0)
    order = (setup.query_order, setup.key_order)[side]
    return array if order is None else _sorted(array, jnp.argsort(order, 1))


def _length(needed: jax.Array) -> jax.Array:
    """How many rows of each example take in the needed ones, and at least one."""
    return jnp.where(needed, jnp.arange(needed.shape[1], dtype=jnp.int32)[None], 0).max(1) + 1


def _live(x: Operands) -> Any:
    return None if x.live is None else x.live[..., None]


def _all(conditions: Sequence[Any]) -> Any:
    """Where all hold. None stands for everywhere."""
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
