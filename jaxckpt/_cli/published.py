"""The sizes of some published decoders, to plan for without a download or a licence to sign."""

from typing import Any


def _sizes(layers: int, width: int, inner: int, heads: int, shared: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
    }


_TIED = {"tie_word_embeddings": True}
_LLAMA = {"vocab_size": 128256, "max_position_embeddings": 131072}
_MISTRAL = {"model_type": "mistral", "vocab_size": 32768, "max_position_embeddings": 32768}
_QWEN2 = {"model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768}
_QWEN3: dict[str, Any] = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128}
_QWEN3 |= {"max_position_embeddings": 40960}
_SMOL = {"vocab_size": 49152, "max_position_embeddings": 8192}

# Arguments of `LlamaConfig`. Those that change no shape and no cost are left out.
DECODERS: dict[str, dict[str, Any]] = {
    "smollm2-135m": _sizes(30, 576, 1536, 9, 3) | _SMOL | _TIED,
    "llama-3.2-1b": _sizes(16, 2048, 8192, 32, 8) | _LLAMA | _TIED,
    "llama-3.2-3b": _sizes(28, 3072, 8192, 24, 8) | _LLAMA | _TIED,
    "llama-3.1-8b": _sizes(32, 4096, 14336, 32, 8) | _LLAMA,
    "llama-3.1-70b": _sizes(80, 8192, 28672, 64, 8) | _LLAMA,
    "mistral-7b": _sizes(32, 4096, 14336, 32, 8) | _MISTRAL,
    "qwen2.5-7b": _sizes(28, 3584, 18944, 28, 4) | _QWEN2,
    "qwen3-0.6b": _sizes(28, 1024, 3072, 16, 8) | _QWEN3 | _TIED,
    "qwen3-8b": _sizes(36, 4096, 12288, 32, 8) | _QWEN3,
}
