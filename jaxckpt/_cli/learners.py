"""The language models that `jaxckpt train` trains: what of each is trained, and how it is saved."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import optax
from jax import numpy as jnp

from jaxckpt import layers
from jaxckpt._cli.layout import place
from jaxckpt._cli.tokens import BYTE_VOCABULARY
from jaxckpt.models import GPT2, GPT2Config, Llama, LlamaConfig, LoRA
from jaxckpt.models._files import Origin, read_json
from jaxckpt.models._quantized import Quantized

Weights = tuple[Any, tuple[Any, ...]]
"""The trained parameters, and the frozen ones in a tuple that is empty if there are none."""


class Learner(Protocol):
    """A model, and where its first weights come from."""

    @property
    def model(self) -> GPT2 | Llama: ...

    @property
    def limit(self) -> int:
        """The most tokens that it reads."""
        ...

    def shapes(self) -> Weights: ...

    def load_trained(self, places: Any, seed: int) -> Any:
        """The first values of the trained weights, with the shardings `places`."""
        ...

    def load_frozen(self, places: tuple[Any, ...]) -> tuple[Any, ...]:
        """The frozen weights, which are all that a resumed run reads of the model."""
        ...

    def logits(self, params: Any, tokens: Any, key: Any, *frozen: Any) -> Any:
        """With dropout, if it has any, unless `key` is None."""
        ...

    def save(self, params: Any, folder: Path) -> None: ...


@dataclasses.dataclass(frozen=True)
class GPT2Learner:
    """All the weights of a GPT-2, which is new if it has no origin."""

    model: GPT2
    origin: Origin | None = None

    @property
    def limit(self) -> int:
        return self.model.config.n_positions

    def shapes(self) -> Weights:
        return jax.eval_shape(self._new, 0), ()

    def load_trained(self, places: Any, seed: int) -> Any:
        if self.origin is None:
            params = jax.jit(self._new)(seed)
        else:
            params = GPT2.from_pretrained(self.origin.source, revision=self.origin.revision)[1]
        return place(params, places)

    def load_frozen(self, places: tuple[Any, ...]) -> tuple[Any, ...]:
        return ()

    def logits(self, params: Any, tokens: Any, key: Any, *frozen: Any) -> Any:
        return self.model.apply({"params": params}, tokens, train=key is not None, rngs=key)

    def save(self, params: Any, folder: Path) -> None:
        self.model.save_pretrained(params, folder)

    def _new(self, seed: Any) -> Any:
        return self.model.init(jax.random.key(seed), np.zeros((1, 1), np.int32))["params"]


@dataclasses.dataclass(frozen=True)
class LlamaLearner:
    """All the weights of a Llama, or an adapter beside them."""

    model: Llama
    origin: Origin

    @property
    def limit(self) -> int:
        config = self.model.config
        # Qwen's configs leave the limit at the context that YaRN stretches.
        return max(config.max_position_embeddings, int(config.rotary.original * self._stretch))

    @property
    def _stretch(self) -> float:
        rotary = self.model.config.rotary
        return 1 if rotary.scaling.get("rope_type") == "llama3" else rotary.factor

    def shapes(self) -> Weights:
        shapes = self.model.shapes()
        return (shapes["lora"], (shapes["params"],)) if self.model.lora else (shapes["params"], ())

    def load_trained(self, places: Any, seed: int) -> Any:
        if self.model.lora:
            return place(self.model.init_adapter(jax.random.key(seed)), places)
        return self._pretrained(places)

    def load_frozen(self, places: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self._pretrained, places))

    def _pretrained(self, places: Any) -> Any:
        return Llama.from_pretrained(
            self.origin.source,
            revision=self.origin.revision,
            shardings=places,
            param_dtype=self.model.param_dtype,
            bits=self.model.bits,
        )[1]

    def logits(self, params: Any, tokens: Any, key: Any, *frozen: Any) -> Any:
        variables = {"params": frozen[0], "lora": params} if frozen else {"params": params}
        return self.model.apply(variables, tokens)

    def save(self, params: Any, folder: Path) -> None:
        if not self.model.lora:
            self.model.save_pretrained(params, folder)
            return
        local = Path(self.origin.source).expanduser()
        base = local.resolve() if local.is_dir() else self.origin.source
        self.model.save_adapter(params, folder, base=base, revision=self.origin.revision)


def loss_of(learner: Learner, *, train: bool = True) -> Callable[..., Any]:
    """What `jaxckpt train` differentiates. It returns the loss times `scale`, and the loss.

    Its batch is a pair of tokens and weights, or the tokens alone if all targets weigh the same.
    """

    def loss(params: Any, batch: Any, key: Any, scale: Any, *frozen: Any) -> tuple[Any, Any]:
        tokens, weights = batch if isinstance(batch, tuple) else (batch, None)
        logits = learner.logits(params, tokens[:, :-1], key if train else None, *frozen)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        mean = losses.mean() if weights is None else (losses * weights).sum()
        return scale * mean, mean

    vars(loss)["input_names"] = ("batch", "key", "loss_scale", "frozen")
    return loss


def learner_of(args: argparse.Namespace, dtype: Any) -> Learner:
    """The learner that the options of `jaxckpt train` describe. No weights are read."""
    if args.pretrained is None:
        check_whole(args, "a new model")
        return GPT2Learner(GPT2(_new_config(args), dtype))
    origin = Origin(args.pretrained, args.revision)
    config = read_config(origin)
    if isinstance(config, GPT2Config):
        check_whole(args, "a GPT-2")
        return GPT2Learner(GPT2(config, dtype), origin)
    stored = set(origin.weights().dtypes.values())
    narrow = {"BF16": "bfloat16", "F16": "float16"}.get(stored.pop() if len(stored) == 1 else "")
    return LlamaLearner(llama_of(config, args, dtype, stored_dtype=narrow), origin)


def read_config(origin: Origin) -> GPT2Config | LlamaConfig:
    """The config of either kind of model."""
    is_gpt2 = read_json(origin.locate("config.json")).get("model_type") == "gpt2"
    cls = GPT2Config if is_gpt2 else LlamaConfig
    return cls.from_pretrained(origin.source, revision=origin.revision)


def llama_of(
    config: LlamaConfig, args: argparse.Namespace, dtype: Any, *, stored_dtype: str | None
) -> Llama:
    """The model for `--lora-rank` and `--bits`.

    Trained weights are float32. Frozen ones are kept in the narrower of the dtype that they are
    stored in and the one that they are used in, which changes no result.
    """
    # A CPU has no fused kernel for the planner to choose, and tiles are four times as fast there.
    on_cpu = not getattr(args, "device", None) and jax.default_backend() == "cpu"
    attention = layers.attention if on_cpu else None
    if not args.lora_rank:
        return Llama(config, dtype, attention_fn=attention)
    narrow = stored_dtype in ("bfloat16", "float16") and jnp.dtype(dtype).itemsize > 2
    frozen = jnp.dtype(stored_dtype if narrow else dtype)
    lora = LoRA(rank=args.lora_rank, alpha=getattr(args, "lora_alpha", None))
    return Llama(config, dtype, frozen, bits=args.bits, lora=lora, attention_fn=attention)


def check_whole(args: argparse.Namespace, name: str) -> None:
    """Refuses an adapter for a model that can't have one."""
    if args.lora_rank:
        raise ValueError(
            f"--lora-rank is for pretrained Llama, Mistral, Qwen and SmolLM models, not {name}. "
            "Drop it to train all the weights."
        )


def count_parameters(tree: Any) -> int:
    """The numbers that a tree of weights stands for, however they are packed."""
    arrays = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Quantized))
    return sum(math.prod(x.shape) for x in arrays if hasattr(x, "shape"))


def _new_config(args: argparse.Namespace) -> GPT2Config:
    return GPT2Config(
        vocab_size=BYTE_VOCABULARY,
        n_positions=args.seq_len or 128,
        n_embd=args.width,
        n_layer=args.layers,
        n_head=args.width // 32,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
