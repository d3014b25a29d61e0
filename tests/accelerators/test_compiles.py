"""Each model, and each layer that needs no host callback, compiles with its gradient."""

import jax
import pytest
from jax import numpy as jnp

from jaxckpt._cli import losses
from jaxckpt._planner.devices.cards import CHIPS
from jaxckpt.models import FCN, BartConfig, DenseNet, GPT2Config
from tests.accelerators.compiling import compiled_step
from tests.layers.cases import CASES

TARGETS = pytest.mark.parametrize(
    ("device", "dtype"), [("h100", "bfloat16"), ("h100", "float16"), ("tpu-v5e", "bfloat16")]
)
MODELS = {
    "GPT2": lambda dtype: losses.gpt2(GPT2Config(n_layer=1, vocab_size=512), dtype, 128),
    "Bart": lambda dtype: losses.bart(
        BartConfig(encoder_layers=1, decoder_layers=1, vocab_size=512), dtype, 128
    ),
    "DenseNet": lambda dtype: losses.images(DenseNet(10, (2, 2), dtype=dtype), 32),
    "FCN": lambda dtype: losses.images(
        FCN(8, widths=(8, 16), refine=True, checkpoint=True, dtype=dtype), 32
    ),
}


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


@TARGETS
@pytest.mark.parametrize("name", MODELS)
def test_model(name, device, dtype):
    loss, params, data = MODELS[name](jnp.dtype(dtype))
    step = compiled_step(loss, (params, *data(2)), device, has_aux=True)
    assert types(step.out_info[1]) == types(params)
    assert ("bf16[" if dtype == "bfloat16" else " f16[") in step.as_text()


@TARGETS
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"rips"}))
def test_layer(name, device, dtype):
    layer, *args, _ = CASES[name]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), tuple(args))
    step = compiled_step(lambda *xs: jnp.square(layer(*xs)).sum(), shapes, device, argnums=(0, 1))
    assert types(step.out_info[1]) == types(shapes)


@pytest.mark.parametrize("device", CHIPS)
def test_every_named_device_has_a_compiler(device):
    shapes = (jax.ShapeDtypeStruct((256, 256), jnp.bfloat16),)
    step = compiled_step(lambda w: jnp.tanh(w @ w).sum(), shapes, device)
    assert step.memory_analysis().argument_size_in_bytes == 2 * 256 * 256
