"""Llama-style decoders against those of transformers, on tiny configurations."""

import copy
import functools
from typing import Any

import jax
from flax import traverse_util
from numpy.random import Generator

from jaxckpt._parity_suite.case import Case, Pair, dtype_of, load
from jaxckpt.models import Llama, LlamaConfig

_SIZES: dict[str, Any] = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 8, "max_position_embeddings": 64, "pad_token_id": 3}


def _tensors(params: Any) -> dict[str, Any]:
    """Flax's parameters under transformers' names, as views through which gradients flow."""
    tensors = {}
    flat: Any = traverse_util.flatten_dict(params)
    for (first, *middle, leaf), tensor in flat.items():
        tensor = tensor.mT if leaf == "kernel" else tensor
        name = ".".join([*middle, "bias" if leaf == "bias" else "weight"])
        if first == "layers":
            tensors |= {f"model.layers.{i}.{name}": layer for i, layer in enumerate(tensor)}
        else:
            tensors[f"{'' if first == 'lm_head' else 'model.'}{first}.{name}"] = tensor
    return tensors


def _decoder(rng: Generator, *, model_type: str, options: dict[str, Any], **peer: Any) -> Pair:
    """From a decoder's parameters and tokens to its logits. `peer` is for transformers alone."""
    torch, transformers = load("torch"), load("transformers")
    config = LlamaConfig(model_type=model_type, **_SIZES, **options)
    # transformers writes into the rope_scaling that it is given.
    stored = transformers.AutoConfig.for_model(
        model_type, **_SIZES, **copy.deepcopy(options), **peer
    )
    module = transformers.AutoModelForCausalLM.from_config(stored, attn_implementation="eager")

    def ours(params: Any, tokens: Any) -> Any:
        return Llama(config, dtype_of(params)).apply({"params": params}, tokens)

    def theirs(params: Any, tokens: Any) -> Any:
        call = functools.partial(torch.func.functional_call, module.eval(), strict=True)
        return call(
            dict(module.named_buffers()) | _tensors(params), (tokens,), {"use_cache": False}
        ).logits

    def draw(path: Any, like: Any) -> Any:
        if path[-1].key == "kernel":
            return rng.normal(0, like.shape[-2] ** -0.5, like.shape)
        if path[-1].key == "scale":
            return rng.uniform(0.5, 1.5, like.shape)
        return rng.normal(0, 0.3, like.shape)

    params = jax.tree.map_with_path(draw, Llama(config).shapes()["params"])
    return Pair(ours, theirs, (params, rng.integers(config.vocab_size, size=(3, 14))))


def _case(model_type: str, options: dict[str, Any], **peer: Any) -> Case:
    build = functools.partial(_decoder, model_type=model_type, options=options, **peer)
    return Case(build, ("torch", "transformers"))


_STRETCH = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOWS = {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}
CASES = {
    "llama": _case(
        "llama",
        {"rope_scaling": _STRETCH | {"original_max_position_embeddings": 16}, "mlp_bias": True},
    ),
    "qwen3": _case(
        "qwen3",
        {**_WINDOWS, "attention_bias": True, "tie_word_embeddings": True},
        use_sliding_window=True,
    ),
}
