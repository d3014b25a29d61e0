"""Low-rank adapters (Hu et al., 2021), and their files in PEFT's format."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxckpt.models._files import (
    Origin,
    Source,
    Tensors,
    read_json,
    staged,
    write_json,
    write_tensors,
)
from jaxckpt.models._pretrained import Format, Params
from jaxckpt.models._settings import check_fixed, is_integer, is_positive

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_WEIGHTS = "adapter_model.safetensors"
_FORMAT = Format(
    prefix="base_model.model.model.",
    transposed=True,
    stacked="layers",
    config_file="adapter_config.json",
)
_FIXED = {"peft_type": "LORA", "bias": "none"}
# Keys that say where an adapter came from, or how it was trained. The last two are always saved,
# and count only under settings that are refused.
_INERT = re.compile(
    r"base_model_name_or_path|revision|task_type|auto_mapping|peft_version|inference_mode"
    r"|lora_dropout|megatron_core|qalora_group_size"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRA:
    """Adds `x @ A @ B * alpha / rank` to some projections of each layer.

    Attributes:
        rank: The inner size of A and B.
        alpha: By default the rank, which makes the scale 1.
        targets: The projections, by their names in transformers. By default, all seven.
    """

    rank: int
    alpha: float | None = None
    targets: tuple[str, ...] = TARGETS

    def __post_init__(self) -> None:
        if not is_integer(self.rank, 1):
            raise ValueError(f"rank={self.rank!r} must be an integer of at least 1.")
        if self.alpha is not None and not is_positive(self.alpha):
            raise ValueError(f"alpha={self.alpha!r} must be a positive number.")
        if not self.targets or not all(name in TARGETS for name in self.targets):
            raise ValueError(f"targets={self.targets!r} must be some of {', '.join(TARGETS)}.")
        object.__setattr__(self, "targets", tuple(t for t in TARGETS if t in self.targets))

    @property
    def scale(self) -> float:
        """What the update is multiplied by."""
        return (self.alpha or self.rank) / self.rank


def read_settings(origin: Origin) -> LoRA:
    """The settings in adapter_config.json."""
    path = origin.locate(_FORMAT.config_file)
    stored = read_json(path)
    try:
        check_fixed(stored, _FIXED)
        # Other ways to start an adapter, such as PiSSA, change the frozen weights too.
        if stored.get("init_lora_weights") in (True, "gaussian"):
            del stored["init_lora_weights"]
        rank, alpha = stored.pop("r", 8), stored.pop("lora_alpha", 8)
        lora = LoRA(rank=rank, alpha=alpha, targets=stored.pop("target_modules", None) or ())
        for key, value in stored.items():
            if value and key not in _FIXED and not _INERT.fullmatch(key):
                raise ValueError(f"{key}={value!r} is not implemented.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return lora


def read_adapter(origin: Origin, shapes: Params) -> Params:
    """The matrices in adapter_model.safetensors."""
    return _FORMAT.read(Tensors([origin.locate(_WEIGHTS)]), shapes)


def write_adapter(
    folder: Source, lora: LoRA, adapter: Params, shapes: Params, base: Origin | None
) -> None:
    """Writes adapter_config.json and adapter_model.safetensors, whole or not at all."""
    tensors = {name: np.ascontiguousarray(x) for name, x in _FORMAT.named(adapter, shapes)}
    settings: dict[str, Any] = {
        **_FIXED,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base and str(base.source),
        "revision": base and base.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": 0.0,
        "target_modules": lora.targets,
    }
    with staged(folder) as scratch:
        write_tensors(scratch / _WEIGHTS, tensors)
        write_json(scratch / _FORMAT.config_file, settings)
