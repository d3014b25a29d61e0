"""GPT-2 (Radford et al., 2019), with no checkpoints in it: a budget does the saving."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from flax import linen as nn
from jax import numpy as jnp
from jax.typing import DTypeLike

from jaxckpt.models._biases import biased
from jaxckpt.models._files import Origin, Source
from jaxckpt.models._pretrained import Format, Params
from jaxckpt.models._settings import check_config, read_config

__all__ = ["GPT2", "GPT2Config"]

_FIXED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "is_causal": True,
}
_FORMAT = Format(
    prefix="transformer.",
    transposed=False,
    tied=("wte.weight", "lm_head.weight"),
    constants=r"h\.\d+\.attn\.(masked_)?bias",
)
_STD = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The settings of a GPT-2, named as in transformers. The defaults are GPT-2 small."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        check_config(self, divides={"n_head": "n_embd"})

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """Reads config.json, and no weights, from a folder or a hub name."""
        return read_config(Origin(source, revision), cls, model_type="gpt2", fixed=_FIXED)


class _Part(nn.Module):
    config: GPT2Config
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def _dense(self, features: int, name: str) -> Callable[[jax.Array], jax.Array]:
        # Projections into the residual stream start smaller, so that its variance stays level.
        std = _STD / (2 * self.config.n_layer) ** 0.5 if name == "c_proj" else _STD
        init = nn.initializers.normal(std)
        return biased(nn.Dense, features, kernel_init=init, dtype=self.dtype, name=name)

    @nn.nowrap
    def _norm(self, name: str) -> nn.LayerNorm:
        return nn.LayerNorm(self.config.layer_norm_epsilon, dtype=self.dtype, name=name)


class _Attention(_Part):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        config, length = self.config, x.shape[-2]
        heads = (*x.shape[:-1], config.n_head, config.n_embd // config.n_head)
        qkv = self._dense(3 * config.n_embd, "c_attn")(x)
        q, k, v = (part.reshape(heads) for part in jnp.split(qkv, 3, axis=-1))
        scores = jnp.einsum("...qhd,...khd->...hqk", q / heads[-1] ** 0.5, k)
        scores = jnp.where(jnp.tri(length, dtype=bool), scores.astype(jnp.float32), -jnp.inf)
        weights = jax.nn.softmax(scores).astype(self.dtype)
        weights = nn.Dropout(config.attn_pdrop)(weights, deterministic=not train)
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape)
        out = self._dense(config.n_embd, "c_proj")(mixed)
        return nn.Dropout(config.resid_pdrop)(out, deterministic=not train)


class _MLP(_Part):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        config = self.config
        hidden = nn.gelu(self._dense(config.n_inner or 4 * config.n_embd, "c_fc")(x))
        out = self._dense(config.n_embd, "c_proj")(hidden)
        return nn.Dropout(config.resid_pdrop)(out, deterministic=not train)


class GPT2Block(_Part):
    """Causal self-attention and an MLP, each after a layer norm and around a residual."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x + _Attention(self.config, self.dtype, name="attn")(self._norm("ln_1")(x), train)
        return x + _MLP(self.config, self.dtype, name="mlp")(self._norm("ln_2")(x), train)


class GPT2(_Part):
    """A GPT-2 language model whose output layer is tied to its embedding.

    Attributes:
        config: The sizes and dropout rates.
        dtype: The dtype of the computation. Parameters and logits are float32.

    Examples:
        >>> model = GPT2(GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2))
        >>> tokens = jnp.zeros((2, 8), int)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
        >>> jax.eval_shape(model.apply, variables, tokens).shape
        (2, 8, 256)
    """

    @nn.compact
    def __call__(self, tokens: jax.Array, *, train: bool = False) -> jax.Array:
        """Returns the logits of each next token, of shape `(*tokens.shape, vocab_size)`.

        Args:
            tokens: Integers of shape `(..., length)`.
            train: Whether to apply dropout, which needs a "dropout" key in `rngs`.
        """
        config = self.config
        if tokens.ndim == 0 or not 0 < tokens.shape[-1] <= config.n_positions:
            raise ValueError(
                f"tokens has shape {tokens.shape}, but its last axis must hold 1 to "
                f"n_positions={config.n_positions} tokens."
            )
        init = nn.initializers.normal(_STD)
        wte = nn.Embed(
            config.vocab_size, config.n_embd, self.dtype, embedding_init=init, name="wte"
        )
        wpe = nn.Embed(
            config.n_positions, config.n_embd, self.dtype, embedding_init=init, name="wpe"
        )
        x = wte(tokens) + wpe(jnp.arange(tokens.shape[-1]))
        x = nn.Dropout(config.embd_pdrop)(x, deterministic=not train)
        for i in range(config.n_layer):
            x = GPT2Block(config, self.dtype, name=f"h_{i}")(x, train)
        return wte.attend(self._norm("ln_f")(x)).astype(jnp.float32)

    @classmethod
    def from_pretrained(
        cls, source: Source, *, revision: str | None = None, dtype: DTypeLike = jnp.float32
    ) -> tuple[Self, Params]:
        """Loads a model and its parameters.

        Args:
            source: A hub name such as "distilbert/distilgpt2", or a folder that holds
                config.json and safetensors files.
            revision: A branch, tag or commit on the hub.
            dtype: The dtype of the computation.

        Raises:
            FileNotFoundError: There is no such model, or it lacks one of the files.
            ValueError: A file is damaged, or the weights don't fit the config.
        """
        model = cls(GPT2Config.from_pretrained(source, revision=revision), dtype)
        return model, _FORMAT.read(Origin(source, revision).weights(), model._shapes())

    @nn.nowrap
    def save_pretrained(self, params: Params, folder: Source) -> None:
        """Writes config.json and the weights, in float32, which transformers can load too."""
        stored = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **_FIXED}
        _FORMAT.write(folder, stored | dataclasses.asdict(self.config), params, self._shapes())

    @nn.nowrap
    def _shapes(self) -> Params:
        return jax.eval_shape(self.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]
