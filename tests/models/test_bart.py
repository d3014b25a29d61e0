import functools
import inspect

import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp
from safetensors.numpy import load_file, save_file

import jaxckpt.linen
from jaxckpt._base.memory import working_memory
from jaxckpt.models import Bart, BartConfig, BartDecoderLayer
from jaxckpt.models.bart import _FORMAT
from tests.models.helpers import assert_close, jit, random_like

CONFIG = BartConfig(
    vocab_size=30,
    max_position_embeddings=8,
    d_model=8,
    encoder_layers=1,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=4,
    encoder_ffn_dim=12,
    decoder_ffn_dim=10,
)
SOURCE = np.array([[0, 5, 9, 7, 4, 2], [0, 8, 2, 1, 1, 1]])
TARGET = np.array([[2, 0, 5, 6, 2], [2, 0, 2, 1, 1]])


@pytest.fixture(scope="module")
def params():
    return random_like(jax.eval_shape(Bart(CONFIG).init, jax.random.key(0), SOURCE, TARGET))[
        "params"
    ]


def loss_and_logits(model, params, source, target, **rngs):
    logits = model.apply(
        {"params": params}, source, target[:, :-1], attention_mask=source != 1, **rngs
    )
    labels = target[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.mean(losses, where=labels != 1), logits


def gradient(model):
    return jit(jax.value_and_grad(functools.partial(loss_and_logits, model), has_aux=True))


def decoded_in_pieces(model, params, source, target, cuts):
    @jit
    def run(params):
        bound, mask = model.bind({"params": params}), source != 1
        encoded = bound.encode(source, attention_mask=mask)
        pieces, cache = [], None
        for tokens in np.split(target, cuts, axis=1):
            logits, _, cache = bound.decode(tokens, encoded, attention_mask=mask, cache=cache)
            pieces.append(logits)
        return jnp.concatenate(pieces, 1)

    return run(params)


def check_against_transformers(folder, source, target):
    import torch
    import transformers

    model, params = Bart.from_pretrained(folder, checkpoint=True)
    (loss, logits), grads = gradient(model)(params, source, target)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).double()
    expected = peer(
        torch.tensor(source),
        attention_mask=torch.tensor(source != 1),
        decoder_input_ids=torch.tensor(target[:, :-1]),
        labels=torch.tensor(np.where(target == 1, -100, target)[:, 1:]),
    )
    expected.loss.backward()
    assert_close(
        (loss, logits), (expected.loss.item(), expected.logits.detach().float().numpy()), atol=2e-4
    )
    found = dict(_FORMAT.named(grads, params))
    assert found.keys() - dict(peer.named_parameters()).keys() == {"final_logits_bias"}
    for name, tensor in peer.named_parameters():
        # A key's bias has no effect, so its gradient is rounding noise around zero.
        error = np.linalg.norm(found[name] - tensor.grad.float().numpy())
        assert error <= 1e-4 * tensor.grad.norm().item() + 1e-6, name
    return model, params, logits


@pytest.mark.slow
def test_checkpointing_changes_no_gradient_or_dropout_mask(params):
    found, expected = (
        gradient(Bart(CONFIG, train=True, checkpoint=on))(
            params, SOURCE, TARGET, rngs=jax.random.key(1, impl="unsafe_rbg")
        )
        for on in (True, False)
    )
    assert_close(found, expected)


@pytest.mark.slow
def test_cached_decoding_equals_uncached(params):
    model = Bart(CONFIG, checkpoint=True)
    expected = jit(model.apply)({"params": params}, SOURCE, TARGET, attention_mask=SOURCE != 1)
    assert_close(decoded_in_pieces(model, params, SOURCE, TARGET, [1, 3]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_the_checkpointed_layer_keeps_its_signature_and_cache(params, masked):
    checkpointed = jaxckpt.linen.checkpoint(BartDecoderLayer)
    assert inspect.signature(checkpointed.__call__) == inspect.signature(BartDecoderLayer.__call__)
    x, encoded = random_like([np.empty((2, 5, 8)), np.empty((2, 6, 8))])
    masks = {
        "encoder_attn_mask": SOURCE == 1 if masked else None,
        "decoder_padding_mask": TARGET == 1 if masked else None,
        "causal_mask": np.triu(np.full((5, 5), -np.inf), 1) if masked else None,
    }

    def loss(layer, params):
        state = {}
        y, weights, returned = layer(CONFIG).apply(
            {"params": params}, x, encoded, layer_state=state, output_attentions=masked, **masks
        )
        assert returned is state
        assert list(state) == ["self", "encoder_decoder"]
        return (y**2).sum() + (state["self"]["key"] ** 2).sum(), weights

    step = jit(jax.value_and_grad(loss, 1, has_aux=True), static_argnums=0)
    found = step(checkpointed, params["decoder"]["layers_0"])
    assert_close(found, step(BartDecoderLayer, params["decoder"]["layers_0"]))
    (_, weights), _ = found
    if masked:
        allowed = np.tri(5, dtype=bool) & (TARGET != 1)[:, None, None, :]
        assert ((weights > 0) == allowed).all()
    else:
        assert weights is None


@pytest.mark.slow
def test_checkpointing_cuts_the_memory_of_bart_base_threefold():
    tokens = jax.ShapeDtypeStruct((1, 1024), np.int32), jax.ShapeDtypeStruct((1, 1025), np.int32)
    shapes = jax.eval_shape(Bart(BartConfig()).init, jax.random.key(0), SOURCE, TARGET)["params"]

    def memory(checkpoint):
        model = Bart(BartConfig(), checkpoint=checkpoint)
        step = jax.value_and_grad(lambda *args: loss_and_logits(model, *args)[0])
        return working_memory(jit(step).lower(shapes, *tokens).compile())

    assert 3 * memory(True) <= memory(False)


def test_bad_inputs(params):
    model = Bart(CONFIG).bind({"params": params})
    with pytest.raises(ValueError, match="max_position_embeddings=8"):
        jax.eval_shape(model.encode, np.zeros((1, 9), int))
    with pytest.raises(ValueError, match=r"mask of shape \(2, 5\). Pass one of shape \(2, 6\)"):
        jax.eval_shape(lambda: model.encode(SOURCE, attention_mask=TARGET))
    with pytest.raises(ValueError, match="cache has 1 layers, not 2"):
        model.decode(TARGET, np.zeros((2, 6, 8)), cache=[{}])


def test_loads_an_embedding_stored_under_a_tied_name(params, tmp_path):
    Bart(CONFIG).save_pretrained(params, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    model, loaded = Bart.from_pretrained(tmp_path)
    assert model.config == CONFIG
    jax.tree.map(np.testing.assert_array_equal, loaded, params)


@pytest.mark.torch
def test_absent_settings_are_those_of_transformers(tmp_path):
    import transformers

    (tmp_path / "config.json").write_text('{"model_type": "bart"}')
    ours, theirs = BartConfig.from_pretrained(tmp_path), transformers.BartConfig()
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


@pytest.mark.torch
def test_transformers_agrees_on_what_is_saved(params, tmp_path):
    Bart(CONFIG).save_pretrained(params, tmp_path)
    check_against_transformers(tmp_path, SOURCE, TARGET)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.hub
def test_bart_base_on_corrupted_text():
    import tokenizers
    from huggingface_hub import hf_hub_download

    name = "facebook/bart-base"
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_padding(pad_id=1)

    def encode(*texts):
        return np.array([encoding.ids for encoding in tokenizer.encode_batch(list(texts))])

    source = encode("Then it rained. The cat<mask> the mat.", "Memory is<mask>.")
    target = encode("</s>The cat sat on the mat. Then it rained.", "</s>Memory is scarce.")
    target[:, :2] = target[:, 1::-1]  # The decoder starts from </s><s>.
    model, params, logits = check_against_transformers(name, source, target)
    # A checkpoint on each layer and piece is slow to compile, and the small model has them.
    found = decoded_in_pieces(model.clone(checkpoint=False), params, source, target[:, :-1], [3])
    assert_close(found, logits, atol=2e-4)
