import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from safetensors.numpy import load_file, save_file

from jaxckpt.models import Llama, LlamaConfig
from tests.models.helpers import LLAMA, jit, random_like

CONFIG = LlamaConfig(**LLAMA)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 24))
ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"sliding_window": 5, "use_sliding_window": True}
FAMILIES = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 50.0}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {**WINDOW, "max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 16, "sliding_window": 5}),
    "smollm3": ("smollm3", {**WINDOW, "no_rope_layer_interval": 2, "pad_token_id": 3}),
}


def logits(model, params, tokens=TOKENS):
    return jit(model.apply)({"params": params}, tokens)


@pytest.fixture(scope="module")
def params():
    return random_like(Llama(CONFIG).shapes())["params"]


@pytest.fixture
def folder(params, tmp_path):
    Llama(CONFIG).save_pretrained(params, tmp_path)
    return tmp_path


def change_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.mark.torch
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_loads_from_shards_and_saves_for_transformers(name, tmp_path):
    import torch
    import transformers

    def theirs(folder):
        auto = transformers.AutoModelForCausalLM
        peer, info = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        return peer(torch.tensor(TOKENS)).logits.detach()

    family, options = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family, **LLAMA, **json.loads(json.dumps(options)))
    peer = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for tensor in peer.parameters():
        torch.nn.init.normal_(tensor, 0 if tensor.ndim > 1 else 0.7, 0.3)
    peer.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()

    expected = theirs(tmp_path / "theirs")
    model, params = Llama.from_pretrained(tmp_path / "theirs")
    np.testing.assert_allclose(logits(model, params), expected, rtol=0, atol=1e-4)
    model.save_pretrained(params, tmp_path / "ours", max_shard_size=20_000)
    np.testing.assert_allclose(theirs(tmp_path / "ours"), expected, rtol=0, atol=1e-6)
    again = LlamaConfig.from_pretrained(tmp_path / "ours")
    assert (again.windows, again.rotary) == (model.config.windows, model.config.rotary)


@pytest.mark.torch
@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3"])
def test_absent_settings_are_those_of_transformers(family, tmp_path):
    import transformers

    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours = LlamaConfig.from_pretrained(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    theirs = LlamaConfig.from_pretrained(tmp_path)
    assert (ours.windows, ours.rotary) == (theirs.windows, theirs.rotary)
    derived = {"head_dim": None, "layer_types": None}
    derived["num_key_value_heads"] = ours.num_key_value_heads or 32
    assert theirs.num_key_value_heads == derived["num_key_value_heads"]
    assert dataclasses.replace(ours, **derived) == dataclasses.replace(theirs, **derived)


@pytest.mark.torch
@pytest.mark.hub
def test_smollm2_gives_the_logits_of_transformers():
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "Recomputing an activation costs time, and keeping it costs memory."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    # Its own float32 logits are up to 1e-4 from these, by an amount that depends on the processor.
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    found = logits(*Llama.from_pretrained(name, revision="main"), tokens.numpy())
    np.testing.assert_allclose(found, peer(tokens).logits.detach(), rtol=0, atol=1e-4)


def test_a_window_bounds_what_a_token_changes(params):
    model = Llama(dataclasses.replace(CONFIG, model_type="mistral", sliding_window=3))
    changed = TOKENS.copy()
    changed[:, 5] = (changed[:, 5] + 1) % 50
    before, after = logits(model, params, np.stack([TOKENS, changed]))
    moved = np.abs(before - after).max((0, 2)) > 1e-6
    assert np.flatnonzero(moved).tolist() == [5, 6, 7, 8, 9]


def test_a_model_of_any_size_has_shapes_and_can_be_hashed():
    config = LlamaConfig(rope_scaling=LLAMA3, eos_token_id=[1, 2])
    shapes = jax.tree.leaves(Llama(config, param_dtype=jnp.bfloat16).shapes())
    assert sum(like.size for like in shapes) == 6_738_415_616  # Llama 2 7B.
    assert {like.dtype.name for like in shapes} == {"bfloat16"}
    assert hash(config) == hash(dataclasses.replace(config))


def test_saving_in_shards_replaces_a_single_file_and_back(params, folder):
    for size, files in ((20_000, 8), (10**9, 2)):
        params = jax.tree.map(lambda x: x + 1, params)
        Llama(CONFIG).save_pretrained(params, folder, max_shard_size=size)
        assert len(list(folder.iterdir())) == files
        jax.tree.map(np.testing.assert_array_equal, Llama.from_pretrained(folder)[1], params)


def test_parameters_are_loaded_where_they_will_live(params, folder):
    device = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
    host = device.with_memory_kind("pinned_host")
    shardings = {"embed_tokens": device, "layers": host, "norm": None, "lm_head": lambda _: host}
    _, loaded = Llama.from_pretrained(folder, shardings=shardings, param_dtype=jnp.bfloat16)
    on_host = {k: {x.sharding == host for x in jax.tree.leaves(v)} for k, v in loaded.items()}
    assert on_host == {"embed_tokens": {0}, "layers": {1}, "norm": {0}, "lm_head": {1}}
    expected = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    jax.tree.map(np.testing.assert_array_equal, loaded, expected)
    with pytest.raises(ValueError, match="shardings must be"):
        Llama.from_pretrained(folder, shardings={"layers": host})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2' is not implemented"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not implemented"),
        ({"is_causal": False}, "is_causal=False is not implemented"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1 is not implemented"),
        ({"attn_logit_softcapping": 30}, "attn_logit_softcapping=30 is not implemented"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"sliding_window": 4}, "sliding_window=4 is not implemented for model_type='llama'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "has no low_freq_factor"),
        ({"rope_scaling": LLAMA3 | {"mrope_section": [2]}}, "mrope_section="),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 must divide"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers='2' must be"),
        ({"num_hidden_layers": 1}, "no place for layers.1."),
        ({"model_type": "qwen2"}, "layers.0.self_attn.k_proj.bias is missing"),
        ({"intermediate_size": 8}, "down_proj.weight has shape (32, 64), not (32, 8)"),
        ({"tie_word_embeddings": True}, "differs from"),
    ],
)
def test_what_is_not_implemented_or_doesnt_fit_is_named(folder, change, message):
    change_config(folder, change)
    with pytest.raises(ValueError, match=re.escape(message)):
        Llama.from_pretrained(folder)


def test_a_stored_copy_of_a_tied_head_and_old_rotary_tables_are_accepted(params, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, {"tie_word_embeddings": True})
    assert Llama.from_pretrained(folder)[1].keys() == params.keys() - {"lm_head"}


def test_damaged_shards_are_named(params, folder):
    Llama(CONFIG).save_pretrained(params, folder, max_shard_size=50_000)
    first, second = sorted(folder.glob("model-*"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="is in both"):
        Llama.from_pretrained(folder)
    second.write_bytes(first.read_bytes()[:-8])
    with pytest.raises(ValueError, match=f"{second.name} is cut short"):
        Llama.from_pretrained(folder)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {second.name}"):
        Llama.from_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(ValueError, match="no weight_map to files beside it"):
        Llama.from_pretrained(folder)


def test_every_file_of_a_hub_model_comes_from_the_revision(params, folder, monkeypatch):
    Llama(CONFIG).save_pretrained(params, folder, max_shard_size=50_000)

    def download(name, filename, *, revision):
        if (name, revision) != ("owner/model", "v2") or not (folder / filename).exists():
            raise OSError("404")
        return folder / filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    _, loaded = Llama.from_pretrained("owner/model", revision="v2")
    jax.tree.map(np.testing.assert_array_equal, loaded, params)
    with pytest.raises(FileNotFoundError, match="at revision 'v1'"):
        Llama.from_pretrained("owner/model", revision="v1")
    with pytest.raises(ValueError, match="is a folder, so it has no revision"):
        Llama.from_pretrained(folder, revision="v2")
