"""The settings of a Llama-style decoder, and how each family spells them in config.json."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from flax.core import FrozenDict

from jaxckpt.models._files import Origin, Source, read_json
from jaxckpt.models._rotary import Rotary, check_scaling
from jaxckpt.models._settings import check_config, check_fixed, is_integer, is_positive

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Family(NamedTuple):
    """One `model_type` of transformers.

    Attributes:
        name: What its classes' names begin with.
        options: The settings that it obeys, of those that only some families do.
        defaults: What it takes for an absent key, where Llama takes something else.
    """

    name: str
    options: tuple[str, ...]
    defaults: Mapping[str, Any]


_OPTIONS = ("attention_bias", "mlp_bias", "sliding_window", "layer_types", "no_rope_layers")
_WINDOWS = ("sliding_window", "layer_types")
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
_MISTRAL |= {"max_position_embeddings": 131072}
_QWEN: dict[str, Any] = {"vocab_size": 151936, "intermediate_size": 22016, "sliding_window": 4096}
_QWEN |= {"num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": False}
_QWEN |= {"bos_token_id": None, "eos_token_id": None, "max_window_layers": 28}
_SMOL: dict[str, Any] = {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36}
_SMOL |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768}
_SMOL |= {"rope_theta": 2e6, "tie_word_embeddings": True, "use_sliding_window": False}
_SMOL |= {"bos_token_id": 128000, "eos_token_id": 128001, "pad_token_id": 128004}
FAMILIES = {
    "llama": _Family("Llama", ("attention_bias", "mlp_bias"), {}),
    "mistral": _Family("Mistral", ("sliding_window",), _MISTRAL),
    "ministral": _Family("Ministral", _WINDOWS, _MISTRAL),
    "qwen2": _Family("Qwen2", _WINDOWS, _QWEN),
    "qwen3": _Family("Qwen3", ("attention_bias", *_WINDOWS), _QWEN | {"head_dim": 128}),
    "smollm3": _Family("SmolLM3", _OPTIONS, _SMOL | {"no_rope_layer_interval": 4}),
}

_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
}
# Keys that say where a model came from, how to run it or how to sample, not what it computes.
_INERT = re.compile(
    r"_.*|architectures|auto_map|(torch_)?dtype|.*_version|transformers\..*|unsloth_.*"
    r"|is_llama_config|pretraining_tp|use_cache|cache_implementation|gradient_checkpointing"
    r"|attn_implementation|use_flash_attn|chunk_size_feed_forward|output_\w+|return_dict\w*"
    r"|id2label|label2id|is_decoder|tokenizer_class|\w+_token_id|torchscript|use_bfloat16"
    r"|tf_legacy_loss|tie_encoder_decoder|do_sample|temperature|top_[kp]|typical_p|\w+_penalty"
    r"|(min|max)_length|num_beam\w+|num_return_sequences|early_stopping|\w*no_repeat_ngram_size"
    r"|remove_invalid_values|max_window_layers"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The settings of a Llama-style decoder, named as in transformers and with its defaults.

    Attributes:
        model_type: The family: "llama" (also SmolLM and SmolLM2), "mistral", "ministral",
            "qwen2" (biases on queries, keys and values), "qwen3" (norms on queries and keys) or
            "smollm3". A setting that the family lacks in transformers is an error.
        num_key_value_heads: By default, as many as there are attention heads.
        head_dim: By default, the attention heads' share of `hidden_size`.
        rope_scaling: A mapping whose "rope_type" is "linear", "dynamic", "llama3" or "yarn".
        sliding_window: How many tokens a token sees, itself included.
        layer_types: "full_attention" or "sliding_attention" for each layer. By default, all
            layers slide if there is a window.
        no_rope_layers: For each layer, 1 if it rotates its queries and keys, and 0 if not.
    """

    model_type: str = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None
    no_rope_layers: tuple[int, ...] | None = None
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        family = _family(self.model_type)
        # A config is hashed when its model is a static argument.
        for name in ("layer_types", "no_rope_layers", "eos_token_id"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        scaling = {} if self.rope_scaling is None else check_scaling(self.rope_scaling)
        object.__setattr__(self, "rope_scaling", FrozenDict(scaling) if scaling else None)

        divides = {"num_key_value_heads": "num_attention_heads"}
        if self.head_dim is None:
            divides["num_attention_heads"] = "hidden_size"
        own = ("model_type", "rope_theta", "rope_scaling", "layer_types", "no_rope_layers")
        check_config(self, divides=divides, unchecked=(*own, "eos_token_id", "pad_token_id"))
        self._check_tokens()
        self._check_layers()
        if not is_positive(self.rope_theta):
            raise ValueError(f"rope_theta={self.rope_theta!r} must be a positive number.")
        if self.rotary.size % 2:
            raise ValueError(f"head_dim={self.rotary.size} must be even, to rotate in pairs.")
        for name in _OPTIONS:
            if getattr(self, name) and name not in family.options:
                others = " or ".join(repr(k) for k, f in FAMILIES.items() if name in f.options)
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is not implemented for "
                    f"model_type={self.model_type!r}. Drop it, or use {others}."
                )

    def _check_tokens(self) -> None:
        ends = self.eos_token_id if isinstance(self.eos_token_id, tuple) else (self.eos_token_id,)
        if not all(end is None or is_integer(end, 0) for end in ends):
            raise ValueError(f"eos_token_id={self.eos_token_id!r} must be one or more token ids.")
        # Some published configs count it from the end of the vocabulary.
        if self.pad_token_id is not None and not is_integer(self.pad_token_id, -self.vocab_size):
            raise ValueError(f"pad_token_id={self.pad_token_id!r} must be a token id.")

    def _check_layers(self) -> None:
        for name, allowed in (("layer_types", (_FULL, _SLIDING)), ("no_rope_layers", (0, 1))):
            given, count = getattr(self, name), self.num_hidden_layers
            valid = isinstance(given, tuple) and all(kind in allowed for kind in given)
            if given is not None and not (valid and len(given) == count):
                raise ValueError(
                    f"{name}={given!r} must hold {allowed[0]!r} or {allowed[1]!r} for each of "
                    f"num_hidden_layers={count} layers."
                )
        if _SLIDING in (self.layer_types or ()) and self.sliding_window is None:
            raise ValueError(f"layer_types has {_SLIDING!r}, which needs a sliding_window.")

    @property
    def rotary(self) -> Rotary:
        """The rotation of queries and keys, and the size of a head."""
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        return Rotary(size, self.rope_theta, self.rope_scaling or {}, self.max_position_embeddings)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window, or None if it sees every earlier token."""
        kinds = self.layer_types or (_SLIDING,) * self.num_hidden_layers
        return tuple(self.sliding_window if kind == _SLIDING else None for kind in kinds)

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """Reads config.json, and no weights, from a folder or a hub name.

        Raises:
            ValueError: It has a setting that is not implemented.
        """
        path = Origin(source, revision).locate("config.json")
        stored = read_json(path)
        try:
            return cls(**_settings(stored))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


def to_stored(config: LlamaConfig) -> dict[str, Any]:
    """The config.json of a config, with nothing left to the family's defaults."""
    family = FAMILIES[config.model_type]
    stored = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    stored |= {
        "architectures": [f"{family.name}ForCausalLM"],
        "hidden_act": _FIXED["hidden_act"],
        "head_dim": config.rotary.size,
        "rope_scaling": dict(config.rope_scaling) if config.rope_scaling else None,
        "layer_types": [_SLIDING if window else _FULL for window in config.windows],
        "no_rope_layers": config.no_rope_layers or [1] * config.num_hidden_layers,
    }
    if "use_sliding_window" in family.defaults:
        stored["use_sliding_window"] = config.sliding_window is not None
    return {k: v for k, v in stored.items() if k not in _OPTIONS or k in family.options}


def _family(model_type: Any) -> _Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"model_type={model_type!r} is not implemented. Use one of: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `LlamaConfig` that compute what transformers makes of a config.json."""
    if stored.get("model_type") == "mistral" and "layer_types" in stored:
        stored = stored | {"model_type": "ministral"}
    stored = {**_family(stored.get("model_type")).defaults, **stored}
    _open_rope_parameters(stored)
    check_fixed({key: value for key, value in stored.items() if value is not None}, _FIXED)
    _spell_out_layers(stored)
    if stored["model_type"] == "qwen2" and stored.get("attention_bias"):
        del stored["attention_bias"]  # It always has them.
    names = {field.name for field in dataclasses.fields(LlamaConfig)}
    for key, value in stored.items():
        if not (key in names or key in _FIXED or value is None or _INERT.fullmatch(key)):
            raise ValueError(
                f"{key}={value!r} is not implemented. If it doesn't change what the model "
                "computes, remove it from the file."
            )
    return {key: stored[key] for key in names & stored.keys()}


def _open_rope_parameters(stored: dict[str, Any]) -> None:
    """transformers 5 keeps in `rope_parameters` what earlier versions spread over several keys."""
    newer = stored.pop("rope_parameters", None)
    stored["rope_scaling"] = scaling = stored.get("rope_scaling") or newer
    if isinstance(scaling, dict):
        for key in ("rope_theta", "partial_rotary_factor"):
            if scaling.get(key) is not None:
                stored[key] = scaling.pop(key)


def _spell_out_layers(stored: dict[str, Any]) -> None:
    """Replaces the rules from which some families derive their layers' kinds by those kinds."""
    family, count = FAMILIES[stored["model_type"]], stored.get("num_hidden_layers", 32)

    def rule(key: str, least: int) -> int:
        if not is_integer(value := stored.pop(key, None), least):
            raise ValueError(f"{key}={value!r} must be an integer of at least {least}.")
        return value

    layers = range(count if is_integer(count, 1) else 0)
    if "no_rope_layers" in family.options:
        every = rule("no_rope_layer_interval", 1)
        usual = [int((i + 1) % every > 0) for i in layers]
        stored["no_rope_layers"] = stored.get("no_rope_layers") or usual
    switched = "use_sliding_window" in family.defaults
    if switched and not stored.pop("use_sliding_window"):
        stored["sliding_window"] = None
    if not stored.get("sliding_window"):
        stored.pop("use_sliding_window", None)
    if switched and stored.get("sliding_window") and not stored.get("layer_types"):
        if "no_rope_layers" in family.options:
            sliding = [not rotates for rotates in stored["no_rope_layers"]]
        else:
            first = rule("max_window_layers", 0)
            sliding = [i >= first for i in layers]
        stored["layer_types"] = [_SLIDING if slides else _FULL for slides in sliding]
    if not stored.get("sliding_window") and stored.get("layer_types") == [_FULL] * len(layers):
        stored["layer_types"] = None
