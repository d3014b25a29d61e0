"""Products, windows, reductions and sorts, with every parameter drawn. See `drawing.py`."""

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import rounds_to


def _like(h, shape):
    """An array of any shape that has a gradient."""
    waves = np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
    return jnp.cos(3 * waves + h.ravel()[0]) / 2


def _product(draw, h, dtypes, **options):
    order = draw.sample(range(3), 3)
    contracted = draw.choice([0, 1, 1, 1, 2])
    summed, batch = order[:contracted], order[contracted:][: draw.randint(0, 3 - contracted)]
    if contracted + len(batch) >= 2 and draw.random() < 0.6:
        theirs, right = list(range(3)), jnp.cos(h)
    else:
        theirs = [*summed, *batch, None]
        draw.shuffle(theirs)
        right = _like(h, [3 if d is None else h.shape[d] for d in theirs])
    numbers = [(ours, [theirs.index(d) for d in ours]) for ours in (summed, batch)]
    operands = [h.astype(dtypes[0]), right.astype(dtypes[1])]
    if draw.random() < 0.5:
        operands, numbers = operands[::-1], [pair[::-1] for pair in numbers]
    return lax.dot_general(*operands, tuple(numbers), **options) / 4


def dot_general(draw, h):
    precision = draw.choice([None, "high", "highest", ("default", "highest"), "F32_F32_F32"])
    preferred = draw.choice([None, jnp.float32])
    return _product(draw, h, ["float32"] * 2, precision=precision, preferred_element_type=preferred)


@rounds_to(jnp.bfloat16)
def dot_general_in_half(draw, h):
    half, wide = draw.choice(["bfloat16", "float16"]), "float32"
    dtypes = draw.choice([(half, half), (half, half), (half, wide), (wide, wide)])
    if dtypes == (wide, wide):
        return _product(draw, h, dtypes, precision="F16_F16_F16")
    preferred = draw.choice([None, wide])
    return _product(draw, h, dtypes, preferred_element_type=preferred)


def dot_general_of_integers(draw, h):
    signs = lax.stop_gradient(jnp.sign(h) * 9)
    counts = _product(draw, signs, ["int8"] * 2, preferred_element_type=draw.choice(["int8", "i4"]))
    return h * jnp.cos(counts).mean()


def convolution(draw, h):
    """Any axis may be the batch, the features or the one that the window moves along."""
    layout = "".join(draw.choice([list("NWC"), draw.sample("NWC", 3)]))
    n, length, features = (h.shape[layout.index(axis)] for axis in "NWC")
    groups = draw.choice([g for g in (1, 1, 2, features) if features % g == 0])
    batch_groups = draw.choice([1, 1, 2]) if groups == 1 and n % 2 == 0 else 1
    width, dilation = draw.randint(1, 3), draw.choice([1, 1, 2])
    spread, reach = draw.choice([1, 1, 1, 2]), (width - 1) * dilation
    paddings = [[(reach, 0)], [(reach + 1, 2)], *([[(-1, reach)]] if length > 1 else [])]
    paddings += ["SAME", "SAME_LOWER"] if spread == 1 else []
    kernel_layout, result = ("".join(draw.sample(axes, 3)) for axes in ("WIO", "NWC"))
    sizes = {"W": width, "I": features // groups, "O": 2 * groups * batch_groups}
    return lax.conv_general_dilated(
        h,
        _like(h, [sizes[axis] for axis in kernel_layout]),
        (draw.choice([1, 1, 2, 3]),),
        draw.choice(paddings),
        (spread,),
        (dilation,),
        (layout, kernel_layout, result),
        groups,
        batch_groups,
        draw.choice([None, "highest"]),
    )


def reduce_window(draw, h):
    start, reduce = draw.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    window = [min(n, draw.choice([1, 1, 2, 3])) for n in h.shape]
    strides = [draw.choice([1, 1, size, 2]) for size in window]
    edges = [(draw.randint(0, size - 1), draw.randint(0, size - 1)) for size in window]
    padding, dilations = draw.choice(["SAME", "VALID", edges]), {}
    # JAX has the derivatives of dilated windows only for sums.
    if reduce is lax.add and draw.random() < 0.5:
        padding = [(size, size) for size in window]
        names = "base_dilation", "window_dilation"
        dilations = {name: [draw.choice([1, 1, 2]) for _ in window] for name in names}
    return lax.reduce_window(h, start, reduce, window, strides, padding, **dilations)


def cumulative(draw, h):
    scan = draw.choice([lax.cumsum] * 4 + [lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp])
    # The derivatives of all but a sum are long programs on a long axis.
    axes = [d for d, n in enumerate(h.shape) if scan is lax.cumsum or n <= max(8, min(h.shape))]
    return scan(h, draw.choice(axes), reverse=draw.random() < 0.5)


def sort(draw, h):
    axis = draw.randrange(h.ndim)
    # Examples with the same token tie, and rounding alone would decide which of them wins.
    apart = h + lax.broadcasted_iota(h.dtype, h.shape, axis) / 1000
    forms = [
        lambda: lax.sort(h, axis, is_stable=draw.random() < 0.5),
        lambda: jnp.sort(h, axis, descending=True),
        lambda: lax.sort((jnp.sign(h), jnp.cos(h), h), axis, num_keys=draw.randint(1, 2))[2],
        lambda: lax.top_k(h, draw.randint(1, h.shape[axis]), axis=axis)[0],
        lambda: h * draw.choice([jnp.argmax, jnp.argmin])(apart, axis, keepdims=True) / 8,
    ]
    return draw.choice(forms)()


def reduction(draw, h):
    axes = tuple(sorted(draw.sample(range(3), draw.choice([0, 1, 1, 1, 2, 2, 3]))))
    forms = [
        lambda: h.mean(axes),
        lambda: h.max(axes),
        lambda: h.min(axes),
        lambda: h.var(axes),
        lambda: (1 + h / 64).prod(min(range(3), key=h.shape.__getitem__)),
        lambda: jax.nn.logsumexp(h, axes),
        lambda: jax.nn.softmax(h, axes),
        lambda: h - h.mean(axes, keepdims=True, where=h > -2),
        lambda: h * (h > 0.5).any(axes, keepdims=True),
        lambda: h * lax.expand_dims(lax.reduce_xor(h > 0, axes), axes),
    ]
    return draw.choice(forms)()


def fourier(draw, h):
    axes = draw.sample([d for d, n in enumerate(h.shape) if n > 1], draw.randint(1, 2))
    transform = draw.choice([jnp.fft.fftn, jnp.fft.ifftn, jnp.fft.rfftn])
    spectrum = transform(h, axes=axes, norm="ortho") * (1 + 0.5j)
    return spectrum.real + spectrum.conj().imag / 2


def elementwise(draw, h):
    other = draw.choice([jnp.cos(h), h.mean(draw.randrange(3), keepdims=True) + 0.1, 0.3])
    forms = [
        lambda: lax.clamp(-0.5, h, 0.5) * other,
        lambda: lax.integer_pow(2 + h, draw.randint(-2, 3)),
        lambda: (2 + h) ** other,
        lambda: h / (2 + other),
        lambda: other / (2 + h),
        lambda: jnp.maximum(h, other),
        lambda: jnp.arctan2(h, 2 + other),
        lambda: lax.select_n((h * 1.4 + 1.5).astype(jnp.int32), h, h * other, -h),
        lambda: h * (lax.bitcast_convert_type(lax.stop_gradient(h), jnp.uint8)[..., 3] >> 7),
        lambda: h + lax.broadcasted_iota(h.dtype, h.shape, draw.randrange(3)) / 9,
    ]
    return draw.choice(forms)()


def noise(draw, h):
    key = jax.random.key(draw.randrange(99), impl=draw.choice(["threefry2x32"] * 3 + ["rbg"]))
    shape = [draw.choice([n, n, 1]) for n in h.shape]
    forms = [
        lambda: jax.random.uniform(key, shape),
        lambda: jax.random.bits(key, shape, draw.choice(["uint8", "uint16", "uint32"])) % 3,
        lambda: jax.vmap(lambda key: jax.random.normal(key, shape[1:]))(
            jax.random.split(key, len(h))
        ),
    ]
    return h * draw.choice(forms)()


def triangular_solve(draw, h):
    left = draw.random() < 0.5
    n = h.shape[1 if left else 2]
    matrices = jnp.eye(n) + _like(h, (len(h), n, n)) / n
    flags = {name: draw.random() < 0.5 for name in ("lower", "transpose_a", "unit_diagonal")}
    return lax.linalg.triangular_solve(matrices, h, left_side=left, **flags)


OPERATIONS = [dot_general, dot_general_in_half, dot_general_of_integers, convolution, reduce_window]
OPERATIONS += [cumulative, sort, reduction, fourier, elementwise, noise, triangular_solve]
