"""LoRA, and the quantized weights that it is trained beside."""

import json

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxckpt.models import Llama, LlamaConfig, LoRA
from jaxckpt.models._quantized import Quantized, quantize
from tests.models.helpers import LLAMA, jit, random_like

MODEL = Llama(LlamaConfig(**LLAMA), lora=LoRA(rank=2, alpha=3, targets=("up_proj", "q_proj")))
TOKENS = np.random.default_rng(0).integers(50, size=(2, 9))


@pytest.fixture(scope="module")
def variables():
    return random_like(MODEL.shapes())


@pytest.fixture
def saved(variables, tmp_path):
    MODEL.save_pretrained(variables["params"], tmp_path / "base")
    MODEL.save_adapter(variables["lora"], tmp_path / "adapter", base=tmp_path / "base")
    return tmp_path


@pytest.mark.slow
def test_a_new_adapter_changes_nothing(variables):
    params, adapter = variables["params"], MODEL.init_adapter(jax.random.key(0, impl="rbg"))
    first, second = adapter["layers"]["mlp"]["up_proj"]["lora_A"]["kernel"]
    assert first.shape == (32, 2) and 0 < np.abs(first).max() <= 32**-0.5
    assert (first != second).all()
    found = jit(MODEL.apply)({"params": params, "lora": adapter}, TOKENS)
    expected = jit(Llama(MODEL.config).apply)({"params": params}, TOKENS)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.torch
def test_peft_loads_a_saved_adapter_and_its_own_loads_here(variables, saved):
    import peft
    import torch

    peer = peft.AutoPeftModelForCausalLM.from_pretrained(saved / "adapter")
    expected = peer(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(jit(MODEL.apply)(variables, TOKENS), expected, atol=1e-5)
    peer.save_pretrained(saved / "theirs")
    model, adapter = Llama(MODEL.config).load_adapter(saved / "theirs")
    assert model.lora == MODEL.lora
    jax.tree.map(np.testing.assert_array_equal, adapter, variables["lora"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not implemented"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["lm_head"]}, "must be some of q_proj"),
        ({"r": 3}, r"adapter_config.json: .*lora_A.weight has shape \(2, 32\), not \(3, 32\)"),
    ],
)
def test_an_adapter_of_another_kind_is_refused(saved, change, message):
    path = saved / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        MODEL.load_adapter(path.parent)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.09)])
@pytest.mark.parametrize("inputs", [128, 24])
def test_quantizing_keeps_normal_weights_to_their_last_bit(bits, error, inputs):
    kernel = np.random.default_rng(0).normal(0, 0.02, (inputs, 40)).astype(np.float32)
    kernel[:, 0] = 0
    rounded = quantize(kernel, bits)
    found = np.asarray(jit(lambda q: q.astype(jnp.float32))(rounded))
    assert np.linalg.norm(found - kernel) < error * np.linalg.norm(kernel)
    assert not found[:, 0].any()
    assert rounded.codes.nbytes * 8 == kernel.size * bits


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_act_as_the_kernels_that_they_stand_for(variables, saved, bits):
    model, params = Llama.from_pretrained(saved / "base", bits=bits, lora=MODEL.lora)
    assert params["layers"]["mlp"]["up_proj"]["kernel"].codes.nbytes == 2 * 32 * 64 * bits / 8

    @jit
    def both(params):
        is_leaf = lambda x: isinstance(x, Quantized)  # noqa: E731
        expanded = jax.tree.map(lambda x: x.astype(jnp.float32), params, is_leaf=is_leaf)
        logits = [
            m.apply({"params": p, "lora": variables["lora"]}, TOKENS)
            for m, p in ((model, params), (MODEL, expanded))
        ]
        return expanded, *logits

    expanded, found, expected = both(params)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), expanded, variables["params"])
    assert 0 < max(jax.tree.leaves(gaps)) < 1.3 / 2 ** (bits - 1)
    with pytest.raises(ValueError, match="save_adapter"):
        model.save_pretrained(params, saved / "again")
