import dataclasses
import json

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from safetensors.numpy import load_file, save_file

from jaxckpt.models import GPT2, GPT2Config
from tests.models.helpers import random_like

CONFIG = GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=2, n_head=2, n_inner=24)
MODEL = GPT2(CONFIG)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 9))


@pytest.fixture(scope="module")
def params():
    return random_like(jax.eval_shape(MODEL.init, jax.random.key(0), TOKENS)["params"])


@pytest.fixture
def folder(params, tmp_path):
    MODEL.save_pretrained(params, tmp_path)
    return tmp_path


def logits(model, params, tokens):
    return jax.jit(model.apply)({"params": params}, tokens)


def test_a_token_changes_only_later_logits(params):
    changed = TOKENS.copy()
    changed[:, 5] = (changed[:, 5] + 1) % 50
    before, after = logits(MODEL, params, np.stack([TOKENS, changed]))
    np.testing.assert_allclose(before[:, :5], after[:, :5], atol=1e-6)
    assert (np.abs(before - after)[:, 5:].max(-1) > 1e-5).all()


def test_half_precision_gives_float32_logits_close_to_full(params):
    half = logits(GPT2(CONFIG, jnp.bfloat16), params, TOKENS)
    assert half.dtype == jnp.float32
    assert 0 < np.abs(half - logits(MODEL, params, TOKENS)).max() < 0.05


def test_too_many_tokens(params):
    with pytest.raises(ValueError, match="n_positions=12"):
        logits(MODEL, params, np.zeros((1, 13), int))


@pytest.mark.parametrize(
    "change", [{"n_head": 3}, {"n_layer": 0}, {"n_embd": "16"}, {"attn_pdrop": 1.5}]
)
def test_bad_config(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        dataclasses.replace(CONFIG, **change)


def test_a_stored_head_must_equal_the_embedding(folder):
    path = folder / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["transformer.wte.weight"]}, path)
    GPT2.from_pretrained(folder)
    save_file(tensors | {"lm_head.weight": tensors["transformer.wte.weight"] + 1}, path)
    with pytest.raises(ValueError, match=r"(?=.*lm_head\.weight).* differs from"):
        GPT2.from_pretrained(folder)


def test_round_trip(params, folder):
    config = dataclasses.replace(CONFIG, pad_token_id=7)
    GPT2(config).save_pretrained(params, folder)
    model, loaded = GPT2.from_pretrained(folder)
    assert model.config == config
    jax.tree.map(np.testing.assert_array_equal, loaded, params)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_loads_half_precision_weights_of_the_base_model(params, folder, dtype):
    path = folder / "model.safetensors"
    tensors = {k.removeprefix("transformer."): v.astype(dtype) for k, v in load_file(path).items()}
    save_file({**tensors, "h.0.attn.bias": np.ones((1, 1, 12, 12), bool)}, path)
    _, loaded = GPT2.from_pretrained(folder)
    expected = jax.tree.map(lambda p: p.astype(dtype).astype(np.float32), params)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, r"doesn't fit.*h\.2\..* is missing"),
        ({"n_layer": 1}, r"doesn't fit.*no place for h\.1\."),
        ({"vocab_size": 51}, r"wte.weight has shape \(50, 16\), not \(51, 16\)"),
        ({"model_type": "bart"}, "model_type='bart'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"is_causal": False}, "is_causal=False"),
        ({"n_head": 5}, "config.json: n_head=5"),
    ],
)
def test_weights_that_dont_fit_the_config(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        GPT2.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_damaged_and_missing_files(folder, name):
    path = folder / name
    for keep in (-20, 0):
        path.write_bytes(path.read_bytes()[:keep])
        with pytest.raises(ValueError, match=f"{name} is (cut short|not valid JSON)"):
            GPT2.from_pretrained(folder)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        GPT2.from_pretrained(folder)


def test_source_that_is_not_a_folder(folder):
    with pytest.raises(NotADirectoryError, match="Name the folder"):
        GPT2.from_pretrained(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        GPT2.from_pretrained(str(folder / "absent"))


def test_saving_other_parameters_writes_nothing(params, tmp_path):
    with pytest.raises(ValueError, match='Pass the "params" collection'):
        MODEL.save_pretrained({"params": params}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.torch
def test_transformers_loads_what_is_saved(params, folder):
    import torch
    import transformers

    peer, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    expected = peer(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(logits(MODEL, params, TOKENS), expected, atol=1e-5)


@pytest.mark.torch
@pytest.mark.hub
def test_distilgpt2_gives_the_logits_of_transformers():
    import transformers

    name = "distilbert/distilgpt2"
    text = "Recomputing an activation costs time, and keeping it costs memory."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)(tokens).logits.detach()
    found = logits(*GPT2.from_pretrained(name), tokens.numpy())
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
