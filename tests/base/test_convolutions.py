import functools
import re

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.convolutions import convolve
from tests.planner.checks import assert_close, compiled_step, normal

CASES = {
    "NCHW": ((2, 4, 7, 6), (6, 4, 3, 2), {"window_strides": (2, 1), "rhs_dilation": (1, 2)}),
    "grouped": ((2, 4, 9), (6, 2, 3), {"window_strides": (1,), "feature_group_count": 2}),
    "transposed": ((2, 4, 5), (3, 4, 3), {"window_strides": (1,), "lhs_dilation": (2,)}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_any_layout(name):
    *shapes, options = CASES[name]
    args = [normal(i, *shape) for i, shape in enumerate(shapes)]

    def plain(x, kernel):
        return lax.conv_general_dilated(x, kernel, padding=[(1, 2)] * (x.ndim - 2), **options)

    def step(conv):
        return compiled_step(lambda args: jnp.sin(conv(*args)).sum(), args)(args)

    params = jax.make_jaxpr(plain)(*args).eqns[-1].params
    assert_close(step(lambda *args: convolve(*args, params)), step(plain))


@pytest.mark.slow
@pytest.mark.parametrize("planned", [False, True])
def test_every_compiled_convolution_has_the_fast_layout(planned):
    def block(x, kernel):
        return jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))

    def loss(kernels, x, block=block):
        for kernel in kernels:
            x = block(x, kernel)
        return (x**2).mean()

    args = [normal(i, 8, 8, 3, 3) / 8 for i in range(4)], normal(4, 8, 8, 32, 32)
    if planned:
        ours = jaxckpt.plan(loss, *args, budget="30%").apply(loss)
    else:
        ours = functools.partial(loss, block=jaxckpt.checkpoint(jax.jit(block)))
    step = compiled_step(ours, *args)
    assert set(re.findall(r"dim_labels=([\w>-]+)", step.as_text())) == {"b01f_01io->b01f"}
    assert_close(step(*args), compiled_step(loss, *args)(*args))
