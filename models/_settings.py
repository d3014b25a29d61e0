"""Checking a model's config, and reading one from config.json."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from jaxckpt.models._files import Origin, read_json

_Config = TypeVar("_Config")


def is_integer(value: Any, least: int) -> bool:
    """Whether `value` is an integer, and no bool, of at least `least`."""
    return (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= least
    )


def is_positive(value: Any) -> bool:
    """Whether `value` is a finite number above zero."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def check_config(
    config: Any, *, divides: Mapping[str, str], unchecked: tuple[str, ...] = ()
) -> None:
    """Checks a config's fields by their types: counts, token ids, rates and flags.

    Args:
        config: A dataclass.
        divides: From a count of heads to the field that it must divide.
        unchecked: The fields of other kinds.
    """
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name in unchecked or (value is None and field.type == int | None):
            continue
        if field.type is bool:
            valid, wanted = isinstance(value, bool), "true or false"
        elif field.type is float:
            valid = isinstance(value, int | float) and value is not False and 0 <= value < 1
            wanted = "a number in [0, 1)"
        else:
            least = 0 if field.name.endswith("_id") else 1
            valid, wanted = is_integer(value, least), f"an integer of at least {least}"
        if not valid:
            raise ValueError(f"{field.name}={value!r} must be {wanted}.")
    for count, width in divides.items():
        if getattr(config, width) % (getattr(config, count) or 1):
            raise ValueError(
                f"{count}={getattr(config, count)} must divide {width}={getattr(config, width)}."
            )


def check_fixed(stored: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Refuses other values of the settings for which only the one in `fixed` is implemented."""
    for key, value in fixed.items():
        if stored.get(key, value) != value:
            raise ValueError(f"{key}={stored[key]!r} is not implemented; only {value!r} is.")


def read_config(
    origin: Origin,
    cls: type[_Config],
    *,
    model_type: str,
    fixed: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> _Config:
    """Builds the dataclass `cls` from the keys of config.json that it names.

    Args:
        origin: Where the model is.
        cls: The config's class.
        model_type: The value that this key must have.
        fixed: The settings for which only one value is implemented.
        defaults: What transformers takes for an absent key, where `cls` has another default.
    """
    path = origin.locate("config.json")
    stored = {**(defaults or {}), **read_json(path)}
    if (found := stored.get("model_type")) != model_type:
        raise ValueError(f"{path} has model_type={found!r}. Name a model of type {model_type!r}.")
    names = {field.name for field in dataclasses.fields(cls)}  # pyright: ignore[reportArgumentType]
    try:
        check_fixed(stored, fixed)
        return cls(**{key: stored[key] for key in names & stored.keys()})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
