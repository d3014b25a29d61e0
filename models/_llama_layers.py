"""One layer of a Llama-style decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from jax import numpy as jnp
from jax.typing import DTypeLike

from jaxckpt.models._llama_config import LlamaConfig
from jaxckpt.models._lora import LoRA
from jaxckpt.models._quantized import quantize
from jaxckpt.models._rotary import rotate


class Part(nn.Module):
    """The attributes that a model shares with its parts. `Llama` describes them."""

    config: LlamaConfig
    dtype: DTypeLike = jnp.float32
    param_dtype: DTypeLike = jnp.float32
    bits: int | None = None
    lora: LoRA | None = None
    attention_fn: Callable[..., jax.Array] | None = None

    @nn.nowrap
    def _part(self, cls: Any, name: str, **own: Any) -> Any:
        shared = ("config", "dtype", "param_dtype", "bits", "lora", "attention_fn")
        return cls(**{key: getattr(self, key) for key in shared} | own, name=name)

    @nn.nowrap
    def _norm(self, name: str) -> nn.RMSNorm:
        return nn.RMSNorm(self.config.rms_norm_eps, self.dtype, self.param_dtype, name=name)

    @nn.nowrap
    def _matrix(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return nn.initializers.normal(self.config.initializer_range)(key, shape, self.param_dtype)


class Projection(Part):
    """A dense layer, whose kernel may be quantized and may have an adapter beside it."""

    features: int = 0
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def initial(key: jax.Array) -> Any:
            kernel = self._matrix(key, (x.shape[-1], self.features))
            return quantize(kernel, self.bits) if self.bits else kernel

        y = x @ self.param("kernel", initial).astype(self.dtype)
        if self.lora and self.name in self.lora.targets:
            # As PEFT starts them: B is zero, so that the adapter changes nothing at first.
            uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
            a = _Factor(self.lora.rank, uniform, name="lora_A")
            b = _Factor(self.features, nn.initializers.zeros, name="lora_B")
            y += b(self.lora.scale * a(x))
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), self.param_dtype)
            # Its gradient is a sum over every token, made in the dtype of this addition.
            wide = jnp.promote_types(self.dtype, jnp.float32)
            y = (y.astype(wide) + jnp.broadcast_to(bias.astype(wide), y.shape)).astype(self.dtype)
        return y


class _Factor(nn.Module):
    """One of an adapter's two matrices, in float32, in the collection "lora"."""

    features: int
    initializer: Callable[..., jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def initial() -> jax.Array:
            shape = (x.shape[-1], self.features)
            return self.initializer(self.make_rng("params"), shape, jnp.float32)

        return x @ self.variable("lora", "kernel", initial).value.astype(x.dtype)


class Kind(NamedTuple):
    """What sets a layer apart from the others. A field is None if all layers agree."""

    window: Any
    rotates: Any


def _visible(length: int, window: Any) -> jax.Array:
    distance = jnp.arange(length)[:, None] - jnp.arange(length)[None]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def _written_out(q: jax.Array, k: jax.Array, v: jax.Array, window: Any) -> jax.Array:
    """For float16, in which JAX's attention asks for a precision that only GPUs compile."""
    grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    visible = _visible(q.shape[1], window)
    weights = jax.nn.softmax(jnp.where(visible, scores * q.shape[-1] ** -0.5, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)


class _Attention(Part):
    @nn.compact
    def __call__(self, x: jax.Array, tables: tuple[jax.Array, jax.Array], kind: Kind) -> jax.Array:
        config, size, length = self.config, self.config.rotary.size, x.shape[1]
        shared = config.num_key_value_heads or config.num_attention_heads
        bias = config.attention_bias or config.model_type == "qwen2"

        def heads(count: int, name: str) -> jax.Array:
            y = self._part(Projection, name, features=count * size, use_bias=bias)(x)
            return y.reshape(*x.shape[:2], count, size)

        q = heads(config.num_attention_heads, "q_proj")
        k, v = heads(shared, "k_proj"), heads(shared, "v_proj")
        if config.model_type == "qwen3":
            q, k = self._norm("q_norm")(q), self._norm("k_norm")(k)
        cos, sin = tables
        if kind.rotates is not None:
            cos, sin = jnp.where(kind.rotates, cos, 1), jnp.where(kind.rotates, sin, 0)

        limits: dict[str, Any] = {}
        if kind.window is not None:
            limits["mask"] = _visible(length, kind.window)[None, None]
        elif (window := config.windows[0]) and window < length:
            limits["local_window_size"] = (window - 1, 0)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if self.attention_fn is None and q.dtype == jnp.float16:
            mixed = _written_out(q, k, v, config.windows[0] if kind.window is None else kind.window)
        else:
            attend = self.attention_fn or jax.nn.dot_product_attention
            mixed = attend(q, k, v, is_causal=True, **limits)
        mixed = mixed.reshape(*x.shape[:2], -1)
        width = config.hidden_size
        return self._part(Projection, "o_proj", features=width, use_bias=config.attention_bias)(
            mixed
        )


class _MLP(Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def project(y: jax.Array, features: int, name: str) -> jax.Array:
            return self._part(Projection, name, features=features, use_bias=self.config.mlp_bias)(y)

        inner = self.config.intermediate_size
        hidden = nn.silu(project(x, inner, "gate_proj")) * project(x, inner, "up_proj")
        return project(hidden, self.config.hidden_size, "down_proj")


class Layer(Part):
    """Causal self-attention and a gated MLP, each after a norm and around a residual."""

    @nn.compact
    def __call__(
        self, x: jax.Array, tables: tuple[jax.Array, jax.Array], kind: Kind
    ) -> tuple[jax.Array, None]:
        x += self._part(_Attention, "self_attn")(self._norm("input_layernorm")(x), tables, kind)
        return x + self._part(_MLP, "mlp")(self._norm("post_attention_layernorm")(x)), None
