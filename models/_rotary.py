"""Rotary position embeddings (Su et al., 2021), and the ways to stretch them to longer contexts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt.models._settings import is_positive

_Scaling = Mapping[str, Any]
_ORIGINAL = "original_max_position_embeddings"


class Rotary(NamedTuple):
    """The rotation of one model's heads.

    Attributes:
        size: The features of a head.
        theta: The base of the wavelengths.
        scaling: transformers' `rope_scaling`, if any.
        limit: The model's `max_position_embeddings`.
    """

    size: int
    theta: float
    scaling: _Scaling
    limit: int

    def tables(self, length: int) -> tuple[jax.Array, jax.Array]:
        """The cosines and sines of `length` positions, in float32, of shape (length, size / 2)."""
        rates, gain = _KINDS[self.scaling.get("rope_type", "default")].rates(self, length)
        angles = jnp.arange(length, dtype=jnp.float32)[:, None] * rates.astype(np.float32)[None]
        return gain * jnp.cos(angles), gain * jnp.sin(angles)

    @property
    def rates(self) -> np.ndarray:
        """Radians a position, before any stretching.

        They are rounded to float32 where transformers rounds them: a position in the thousands
        multiplies the last bit into the logits.
        """
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / self.size
        return 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)

    @property
    def original(self) -> int:
        """The context that the model was trained on before it was stretched."""
        return self.scaling.get(_ORIGINAL) or self.limit

    @property
    def factor(self) -> float:
        """How far it was stretched."""
        return self.scaling.get("factor") or self.limit / self.original


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns (..., length, heads, size). Feature i is paired with feature i + size / 2."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = (jnp.broadcast_to(table[:, None], first.shape) for table in (cos, sin))
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([half.astype(x.dtype) for half in turned], axis=-1)


def _dynamic(rotary: Rotary, length: int) -> tuple[np.ndarray, float]:
    stretch = 1 + rotary.factor * max(length / rotary.limit - 1, 0)
    theta = rotary.theta * stretch ** (rotary.size / (rotary.size - 2))
    return rotary._replace(theta=theta).rates, 1.0


def _blend(rotary: Rotary, slowed: np.ndarray) -> np.ndarray:
    """Slows each rate by the factor where `slowed` is 1 or more, and not where it is 0 or less."""
    share = np.clip(slowed, 0, 1)
    return rotary.rates * (1 - share) + rotary.rates / rotary.factor * share


def _llama3(rotary: Rotary, length: int) -> tuple[np.ndarray, float]:
    low, high = rotary.scaling["low_freq_factor"], rotary.scaling["high_freq_factor"]
    turns = rotary.original * rotary.rates / (2 * math.pi)
    return _blend(rotary, (high - turns) / (high - low or 1e-9)), 1.0


def _yarn(rotary: Rotary, length: int) -> tuple[np.ndarray, float]:
    """Peng et al., 2023."""
    get = rotary.scaling.get

    def pair_that_makes(turns: float) -> float:
        return rotary.size / 2 * math.log(rotary.original / (2 * math.pi * turns), rotary.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rotary.factor, 1))

    first, last = pair_that_makes(get("beta_fast", 32)), pair_that_makes(get("beta_slow", 1))
    if get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.size - 1)
    slowed = (np.arange(rotary.size // 2) - first) / (last - first or 1e-3)
    weighted = get("mscale") and get("mscale_all_dim")
    usual = gain(get("mscale", 1)) / gain(get("mscale_all_dim", 0)) if weighted else gain(1)
    return _blend(rotary, slowed), get("attention_factor", usual)


class _Kind(NamedTuple):
    rates: Callable[[Rotary, int], tuple[np.ndarray, float]]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
_KINDS = {
    "default": _Kind(lambda rotary, _: (rotary.rates, 1.0)),
    "linear": _Kind(lambda rotary, _: (rotary.rates / rotary.factor, 1.0), ("factor",)),
    "dynamic": _Kind(_dynamic, ("factor",)),
    "llama3": _Kind(_llama3, ("factor", "low_freq_factor", "high_freq_factor"), (_ORIGINAL,)),
    "yarn": _Kind(_yarn, (), ("factor", _ORIGINAL, *_YARN)),
}


def check_scaling(scaling: Any) -> dict[str, Any]:
    """`rope_scaling` in one spelling: with `rope_type`, and empty if it changes nothing."""
    if not isinstance(scaling, Mapping):
        raise ValueError(f"rope_scaling={scaling!r} must be a mapping with a rope_type, or None.")
    options = {key: value for key, value in scaling.items() if value is not None}
    name = options.pop("rope_type", options.pop("type", "default"))
    if not isinstance(name, str) or name not in _KINDS:
        known = ", ".join(_KINDS)
        raise ValueError(
            f"rope_scaling has rope_type={name!r}. Only these are implemented: {known}."
        )
    kind = _KINDS[name]
    for key in kind.required:
        if key not in options:
            raise ValueError(f"rope_scaling of rope_type={name!r} has no {key}. Give it one.")
    for key, value in options.items():
        if key not in kind.required + kind.optional:
            raise ValueError(f"rope_scaling has {key}={value!r}, not implemented for {name!r}.")
        if key != "truncate" and not is_positive(value) and not (value == 0 and "mscale" in key):
            raise ValueError(f"rope_scaling has {key}={value!r}, which must be a positive number.")
    return {} if name == "default" else {"rope_type": name, **options}
