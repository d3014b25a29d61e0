"""BART (Lewis et al., 2019), whose layers take masks, flags and a cache through a checkpoint."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from flax import linen as nn
from jax import numpy as jnp
from jax.typing import DTypeLike

import jaxckpt.linen
from jaxckpt.models._biases import biased
from jaxckpt.models._files import Origin, Source
from jaxckpt.models._pretrained import Format, Params
from jaxckpt.models._settings import check_config, read_config

__all__ = ["Bart", "BartConfig", "BartDecoderLayer"]

LayerState = dict[str, dict[str, jax.Array]]

_FIXED = {
    "activation_function": "gelu",
    "scale_embedding": False,
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
    "tie_word_embeddings": True,
}
# What transformers takes for an absent key, where bart-base has something else.
_ABSENT = {
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "d_model": 1024,
    **{f"{side}coder_layers": 12 for side in ("en", "de")},
    **{f"{side}coder_attention_heads": 16 for side in ("en", "de")},
    **{f"{side}coder_ffn_dim": 4096 for side in ("en", "de")},
}
_FORMAT = Format(
    prefix="model.",
    transposed=True,
    tied=(
        "shared.weight",
        "encoder.embed_tokens.weight",
        "decoder.embed_tokens.weight",
        "lm_head.weight",
    ),
    constants=r"(en|de)coder\.version",
    head=("final_logits_bias",),
    optional=("final_logits_bias",),
)
_INIT = nn.initializers.normal(0.02)
# The published tables of positions begin with two unused rows.
_FIRST_POSITION = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartConfig:
    """The settings of a BART, named as in transformers. The defaults are bart-base."""

    vocab_size: int = 50265
    max_position_embeddings: int = 1024
    d_model: int = 768
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 12
    decoder_attention_heads: int = 12
    encoder_ffn_dim: int = 3072
    decoder_ffn_dim: int = 3072
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    bos_token_id: int = 0
    pad_token_id: int = 1
    eos_token_id: int = 2
    decoder_start_token_id: int = 2

    def __post_init__(self) -> None:
        heads = {"encoder_attention_heads": "d_model", "decoder_attention_heads": "d_model"}
        check_config(self, divides=heads)

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """Reads config.json, and no weights, from a folder or a hub name."""
        origin, fixed = Origin(source, revision), _FIXED | {"is_causal": None}
        return read_config(origin, cls, model_type="bart", fixed=fixed, defaults=_ABSENT)


class _Part(nn.Module):
    config: BartConfig
    dtype: DTypeLike = jnp.float32
    train: bool = False

    @nn.nowrap
    def _dense(self, features: int, name: str) -> Callable[[jax.Array], jax.Array]:
        return biased(nn.Dense, features, kernel_init=_INIT, dtype=self.dtype, name=name)

    @nn.nowrap
    def _norm(self, x: jax.Array, name: str) -> jax.Array:
        return nn.LayerNorm(1e-5, dtype=self.dtype, name=name)(x)

    @nn.nowrap
    def _drop(self, x: jax.Array, rate: float) -> jax.Array:
        return nn.Dropout(rate)(x, deterministic=not self.train)

    @nn.nowrap
    def _add(self, x: jax.Array, update: jax.Array, name: str) -> jax.Array:
        return self._norm(x + self._drop(update, self.config.dropout), f"{name}_layer_norm")

    @nn.nowrap
    def _feed_forward(self, x: jax.Array, width: int) -> jax.Array:
        hidden = nn.gelu(self._dense(width, "fc1")(x), approximate=False)
        hidden = self._drop(hidden, self.config.activation_dropout)
        return self._add(x, self._dense(self.config.d_model, "fc2")(hidden), "final")

    @nn.nowrap
    def _add_positions(self, x: jax.Array, start: int) -> jax.Array:
        limit, end = self.config.max_position_embeddings, start + x.shape[1]
        if x.ndim != 3 or not start < end <= limit:
            raise ValueError(
                f"The {self.name} got tokens of shape {x.shape[:-1]} after {start} cached ones. "
                f"Pass (batch, length), with 1 to max_position_embeddings={limit} tokens in all."
            )
        rows, name = limit + _FIRST_POSITION, "embed_positions"
        table = nn.Embed(rows, x.shape[-1], self.dtype, embedding_init=_INIT, name=name)
        x = self._norm(x + table(jnp.arange(start, end) + _FIRST_POSITION), "layernorm_embedding")
        return self._drop(x, self.config.dropout)


class _Attention(_Part):
    heads: int = 1

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        source: jax.Array | None,
        cache: dict[str, jax.Array],
        padding_mask: jax.Array | None,
        causal_mask: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Adds the keys and values of `source`, if any, to `cache`, and attends to all of them."""
        width = self.config.d_model

        def project(y: jax.Array, name: str) -> jax.Array:
            return self._dense(width, name)(y).reshape(*y.shape[:2], self.heads, -1)

        if source is not None:
            for entry, name in (("key", "k_proj"), ("value", "v_proj")):
                new = project(source, name)
                cache[entry] = jnp.concatenate([cache[entry], new], 1) if entry in cache else new
        query = project(x, "q_proj") / (width // self.heads) ** 0.5
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, cache["key"]).astype(jnp.float32)
        # Not -inf, which would turn a row that is all padding into NaN.
        least = jnp.finfo(scores.dtype).min
        if padding_mask is not None:
            if padding_mask.shape != cache["key"].shape[:2]:
                raise ValueError(
                    f"{'/'.join(self.path)} got a mask of shape {padding_mask.shape}. Pass one of "
                    f"shape {cache['key'].shape[:2]}, which covers any cached tokens too."
                )
            scores = jnp.where(padding_mask[:, None, None, :], least, scores)
        if causal_mask is not None:
            scores = jnp.where(causal_mask, least, scores)
        weights = jax.nn.softmax(scores).astype(self.dtype)
        dropped = self._drop(weights, self.config.attention_dropout)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", dropped, cache["value"])
        return self._dense(width, "out_proj")(mixed.reshape(x.shape)), weights


class _EncoderLayer(_Part):
    @nn.compact
    def __call__(self, x: jax.Array, padding_mask: jax.Array | None) -> jax.Array:
        config, heads = self.config, self.config.encoder_attention_heads
        attend = _Attention(config, self.dtype, self.train, heads, name="self_attn")
        x = self._add(x, attend(x, x, {}, padding_mask)[0], "self_attn")
        return self._feed_forward(x, config.encoder_ffn_dim)


class BartDecoderLayer(_Part):
    """Self-attention, attention to the encoder's output, and an MLP.

    Attributes:
        config: The sizes and dropout rates.
        dtype: The dtype of the computation.
        train: Whether to apply dropout.
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        encoder_hidden_states: jax.Array,
        encoder_attn_mask: jax.Array | None = None,
        decoder_padding_mask: jax.Array | None = None,
        layer_state: LayerState | None = None,
        causal_mask: jax.Array | None = None,
        output_attentions: bool = False,
    ) -> tuple[jax.Array, jax.Array | None, LayerState]:
        """Decodes new positions. A mask is nonzero where attention is forbidden.

        Args:
            x: The new positions, `(batch, new, d_model)`.
            encoder_hidden_states: `(batch, source, d_model)`.
            encoder_attn_mask: The source's padding, `(batch, source)`.
            decoder_padding_mask: The target's padding, `(batch, cached + new)`.
            layer_state: The cache, empty at first. It is updated in place.
            causal_mask: `(new, cached + new)`.
            output_attentions: Whether to return the self-attention weights.

        Returns:
            The new `x`, the weights or None, and the cache.
        """
        config = self.config
        state = {} if layer_state is None else layer_state
        settings = (config, self.dtype, self.train, config.decoder_attention_heads)

        attend = _Attention(*settings, name="self_attn")
        own = state.setdefault("self", {})
        update, weights = attend(x, x, own, decoder_padding_mask, causal_mask)
        x = self._add(x, update, "self_attn")

        attend = _Attention(*settings, name="encoder_attn")
        cross = state.setdefault("encoder_decoder", {})
        update, _ = attend(x, None if cross else encoder_hidden_states, cross, encoder_attn_mask)
        x = self._add(x, update, "encoder_attn")

        x = self._feed_forward(x, config.decoder_ffn_dim)
        return x, weights if output_attentions else None, state


class _Encoder(_Part):
    checkpoint: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, padding: jax.Array | None) -> jax.Array:
        layer = jaxckpt.linen.checkpoint(_EncoderLayer) if self.checkpoint else _EncoderLayer
        x = self._add_positions(x, 0)
        for i in range(self.config.encoder_layers):
            x = layer(self.config, self.dtype, self.train, name=f"layers_{i}")(x, padding)
        return x


class _Decoder(_Part):
    checkpoint: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, encoded: jax.Array, cache: list[LayerState], **options: Any
    ) -> tuple[jax.Array, list[jax.Array | None]]:
        layer = jaxckpt.linen.checkpoint(BartDecoderLayer) if self.checkpoint else BartDecoderLayer
        cached = cache[0]["self"]["key"].shape[1] if cache[0] else 0
        x = self._add_positions(x, cached)
        future = ~jnp.tri(x.shape[1], cached + x.shape[1], cached, dtype=bool)
        attentions = []
        for i, state in enumerate(cache):
            decode = layer(self.config, self.dtype, self.train, name=f"layers_{i}")
            x, weights, _ = decode(x, encoded, layer_state=state, causal_mask=future, **options)
            attentions.append(weights)
        return x, attentions


class Bart(nn.Module):
    """BART with its language-model head, for denoising and other text-to-text tasks.

    As in transformers, the `attention_mask`s here are nonzero for tokens and zero for padding.

    Attributes:
        config: The sizes and dropout rates.
        dtype: The dtype of the computation. Parameters and logits are float32.
        train: Whether to apply dropout, which needs a "dropout" key in `rngs`.
        checkpoint: Whether the backward pass recomputes each layer. Nothing else changes.
    """

    config: BartConfig
    dtype: DTypeLike = jnp.float32
    train: bool = False
    checkpoint: bool = False

    def setup(self) -> None:
        config = self.config
        self.shared = nn.Embed(config.vocab_size, config.d_model, self.dtype, embedding_init=_INIT)
        self.encoder = _Encoder(config, self.dtype, self.train, self.checkpoint)
        self.decoder = _Decoder(config, self.dtype, self.train, self.checkpoint)
        shape = (1, config.vocab_size)
        self.final_logits_bias = self.param("final_logits_bias", nn.initializers.zeros, shape)

    def __call__(
        self,
        input_ids: jax.Array,
        decoder_input_ids: jax.Array,
        *,
        attention_mask: jax.Array | None = None,
        decoder_attention_mask: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the logits that follow each decoder input, `(batch, length, vocab_size)`."""
        return self.decode(
            decoder_input_ids,
            self.encode(input_ids, attention_mask=attention_mask),
            attention_mask=attention_mask,
            decoder_attention_mask=decoder_attention_mask,
        )[0]

    def encode(self, input_ids: jax.Array, *, attention_mask: jax.Array | None = None) -> jax.Array:
        """Returns the encoder's output for `(batch, length)` tokens."""
        return self.encoder(self._embed(input_ids), _padding(attention_mask))

    def decode(
        self,
        decoder_input_ids: jax.Array,
        encoder_hidden_states: jax.Array,
        *,
        attention_mask: jax.Array | None = None,
        decoder_attention_mask: jax.Array | None = None,
        cache: list[LayerState] | None = None,
        output_attentions: bool = False,
    ) -> tuple[jax.Array, list[jax.Array | None], list[LayerState]]:
        """Decodes the tokens that follow those in `cache`.

        Args:
            decoder_input_ids: The new tokens, `(batch, new)`.
            encoder_hidden_states: The result of `encode`.
            attention_mask: The mask that `encode` was given.
            decoder_attention_mask: `(batch, cached + new)`.
            cache: The cache from the call before, which is left as it is, or None at the start.
            output_attentions: Whether to return the self-attention weights.

        Returns:
            The logits, each layer's weights or None, and the longer cache.
        """
        count = self.config.decoder_layers
        if cache is not None and len(cache) != count:
            raise ValueError(
                f"cache has {len(cache)} layers, not {count}. Pass None, or what decode returned."
            )
        # The layers update their caches in place, so they get copies.
        cache = [
            {name: dict(part) for name, part in state.items()} for state in cache or [{}] * count
        ]
        x, attentions = self.decoder(
            self._embed(decoder_input_ids),
            encoder_hidden_states,
            cache,
            encoder_attn_mask=_padding(attention_mask),
            decoder_padding_mask=_padding(decoder_attention_mask),
            output_attentions=output_attentions,
        )
        return self.shared.attend(x) + self.final_logits_bias, attentions, cache

    @classmethod
    def from_pretrained(
        cls, source: Source, *, revision: str | None = None, **attributes: Any
    ) -> tuple[Self, Params]:
        """Loads a model and its parameters from a hub name or a folder, as `GPT2` does.

        Args:
            source: Such as "facebook/bart-base".
            revision: A branch, tag or commit on the hub.
            **attributes: `dtype`, `train` and `checkpoint`.
        """
        model = cls(BartConfig.from_pretrained(source, revision=revision), **attributes)
        return model, _FORMAT.read(Origin(source, revision).weights(), model._shapes())

    @nn.nowrap
    def save_pretrained(self, params: Params, folder: Source) -> None:
        """Writes config.json and the weights, in float32, which transformers can load too."""
        stored = {"model_type": "bart", "architectures": ["BartForConditionalGeneration"], **_FIXED}
        _FORMAT.write(folder, stored | dataclasses.asdict(self.config), params, self._shapes())

    def _embed(self, tokens: jax.Array) -> jax.Array:
        # As in transformers, looking up the padding token doesn't train its embedding.
        x = self.shared(tokens)
        is_padding = (tokens == self.config.pad_token_id)[..., None]
        return jnp.where(is_padding, jax.lax.stop_gradient(x), x)

    @nn.nowrap
    def _shapes(self) -> Params:
        tokens = jnp.zeros((1, 1), int)
        return jax.eval_shape(self.init, jax.random.key(0), tokens, tokens)["params"]


def _padding(attention_mask: jax.Array | None) -> jax.Array | None:
    return None if attention_mask is None else attention_mask == 0
