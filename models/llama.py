"""Llama-style decoders (Touvron et al., 2023), with no checkpoints: a budget does the saving."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from flax import linen as nn
from jax import numpy as jnp

from jaxckpt.models import _lora
from jaxckpt.models._files import SHARD_SIZE, Origin, Source
from jaxckpt.models._llama_config import LlamaConfig, to_stored
from jaxckpt.models._llama_layers import Kind, Layer, Part, Projection
from jaxckpt.models._lora import LoRA
from jaxckpt.models._pretrained import Format, Params

__all__ = ["Llama", "LlamaConfig", "LoRA"]

_UNTIED = Format(
    prefix="model.",
    transposed=True,
    constants=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
    head=("lm_head.weight",),
    stacked="layers",
)
_TIED = dataclasses.replace(_UNTIED, tied=("embed_tokens.weight", "lm_head.weight"))


class _Embedding(Part):
    def setup(self) -> None:
        shape = (self.config.vocab_size, self.config.hidden_size)
        self.embedding = self.param("embedding", self._matrix, shape)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, padding = jnp.take(self.embedding, tokens, axis=0), self.config.pad_token_id
        if padding is not None:
            # As in transformers, looking up the padding token doesn't train its embedding.
            is_padding = tokens == (padding if padding >= 0 else padding + len(self.embedding))
            x = jnp.where(is_padding[..., None], jax.lax.stop_gradient(x), x)
        return x.astype(self.dtype)

    def attend(self, x: jax.Array) -> jax.Array:
        return jnp.einsum("...d,vd->...v", x, self.embedding.astype(self.dtype))


class Llama(Part):
    """A decoder of the Llama, Mistral, Qwen2, Qwen3 or SmolLM families.

    The layers run under a scan, so each parameter under "layers" has a leading axis of layers.

    Attributes:
        config: The family and its sizes.
        dtype: The dtype of the computation. Logits are float32.
        param_dtype: The dtype of the parameters.
        bits: 8 or 4 to keep the layers' kernels in so many bits, which freezes them.
        lora: Adds an adapter, whose float32 matrices are the collection "lora".
        attention_fn: Takes the place of `jax.nn.dot_product_attention`.

    Examples:
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=96, num_attention_heads=4)
        >>> model, tokens = Llama(config), jnp.zeros((2, 8), int)
        >>> jax.eval_shape(model.apply, model.shapes(), tokens).shape
        (2, 8, 32000)
    """

    def __post_init__(self) -> None:
        if self.bits not in (None, 8, 4):
            raise ValueError(f"bits={self.bits!r} must be 8, 4 or None.")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns the logits of each next token, of shape `(*tokens.shape, vocab_size)`.

        Args:
            tokens: Integers of shape `(..., length)`.
        """
        config = self.config
        if tokens.ndim == 0 or tokens.shape[-1] == 0:
            raise ValueError(f"tokens has shape {tokens.shape}. Its last axis must hold a token.")
        length, embed = tokens.shape[-1], self._part(_Embedding, "embed_tokens")
        layers = nn.scan(
            Layer,
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(nn.broadcast, 0),  # pyright: ignore[reportArgumentType]
            length=config.num_hidden_layers,
        )
        x = embed(tokens.reshape(-1, length))
        x, _ = self._part(layers, "layers")(x, config.rotary.tables(length), self._kinds(length))
        x = self._norm("norm")(x).reshape(*tokens.shape, -1)
        if config.tie_word_embeddings:
            return embed.attend(x).astype(jnp.float32)
        head = self._part(Projection, "lm_head", features=config.vocab_size, bits=None)
        return head(x).astype(jnp.float32)

    @nn.nowrap
    def _kinds(self, length: int) -> Kind:
        windows = np.array([min(window or length, length) for window in self.config.windows])
        rotates = np.array(self.config.no_rope_layers or [1], bool)
        return Kind(windows if np.ptp(windows) else None, None if rotates.all() else rotates)

    @nn.nowrap
    def shapes(self) -> dict[str, Params]:
        """What `init` would return, as `jax.ShapeDtypeStruct`s. Nothing is allocated."""
        init = self.clone(attention_fn=None).init
        return dict(jax.eval_shape(lambda: init(jax.random.key(0), np.zeros((1, 1), np.int32))))

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        *,
        revision: str | None = None,
        shardings: Any = None,
        **attributes: Any,
    ) -> tuple[Self, Params]:
        """Loads a model and its parameters, each of which is in place before the next is read.

        Args:
            source: A hub name such as "HuggingFaceTB/SmolLM2-135M-Instruct", or a folder with
                config.json and safetensors files.
            revision: A branch, tag or commit on the hub.
            shardings: Where the parameters will live: one sharding, a tree of them such as a
                plan's `in_shardings` has, or a function from a parameter's shape to one. By
                default, the default device.
            **attributes: Any but `config`, such as `dtype`, `param_dtype`, `bits` and `lora`.

        Raises:
            FileNotFoundError: There is no such model, or it lacks one of the files.
            ValueError: A file is damaged, or has a setting or a tensor that is not implemented.
        """
        model = cls(LlamaConfig.from_pretrained(source, revision=revision), **attributes)
        tensors = Origin(source, revision).weights()
        return model, model._format().read(tensors, model.shapes()["params"], shardings)

    @nn.nowrap
    def save_pretrained(
        self, params: Params, folder: Source, *, max_shard_size: int = SHARD_SIZE
    ) -> None:
        """Writes config.json and the weights, in `param_dtype`, for transformers too.

        Args:
            params: The collection "params".
            folder: It is created if need be.
            max_shard_size: The most bytes in one file, unless a single tensor has more.
        """
        if self.bits:
            raise ValueError(
                f"Weights in bits={self.bits} can't be saved for transformers. They are frozen, "
                "so keep their source, and save what was trained with save_adapter."
            )
        stored = to_stored(self.config) | {"dtype": jnp.dtype(self.param_dtype).name}
        self._format().write(folder, stored, params, self.shapes()["params"], max_shard_size)

    @nn.nowrap
    def init_adapter(self, key: jax.Array) -> Params:
        """A new collection "lora", which changes no logit yet. No other weight is created."""
        self._adapter()
        init = self.clone(attention_fn=None).init
        return jax.jit(lambda key: init(key, np.zeros((1, 1), np.int32))["lora"])(key)

    @nn.nowrap
    def save_adapter(
        self,
        adapter: Params,
        folder: Source,
        *,
        base: Source | None = None,
        revision: str | None = None,
    ) -> None:
        """Writes adapter_config.json and adapter_model.safetensors, which PEFT loads.

        Args:
            adapter: The collection "lora".
            folder: It is created if need be.
            base: The hub name or folder of the frozen model, by which PEFT can find it.
            revision: Its revision on the hub.
        """
        origin = None if base is None else Origin(base, revision)
        _lora.write_adapter(folder, self._adapter(), adapter, self.shapes()["lora"], origin)

    @nn.nowrap
    def load_adapter(self, source: Source, *, revision: str | None = None) -> tuple[Self, Params]:
        """Reads an adapter in PEFT's format: this model with its `lora`, and the collection."""
        origin = Origin(source, revision)
        model = self.clone(lora=_lora.read_settings(origin))
        return model, _lora.read_adapter(origin, model.shapes()["lora"])

    @nn.nowrap
    def _adapter(self) -> LoRA:
        if self.lora is None:
            raise ValueError("This model has no adapter. Make it with lora=LoRA(rank=8).")
        return self.lora

    @nn.nowrap
    def _format(self) -> Format:
        return _TIED if self.config.tie_word_embeddings else _UNTIED
