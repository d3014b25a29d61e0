"""The saved form of a plan: versioned JSON with a checksum.

A file is one object: "kind", "format", the plan's own keys, and "checksum". That is the first 32
hex digits of the SHA-256 of all the rest, as `json.dumps` writes it with sorted keys. From format
2 on, a whole number is hashed as an integer, as JSON tools write 0.0 as 0.

A tuple is a list, and an instance of one of our classes is {class: {field: value}}. The classes of
a schedule are free to change: a schedule that can't be read is left out, and is planned again.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxckpt._base.files import replacing
from jaxckpt._planner.ir import schedule
from jaxckpt._planner.ir.choice import Choice
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.store.hashes import digest_bytes
from jaxckpt._planner.store.identity import Identity
from jaxckpt._planner.store.migration import migrated

_KIND, FORMAT = "jaxckpt plan", 3
_DIRECTIVES = filter(dataclasses.is_dataclass, vars(schedule).values())
_CLASSES: dict[str, Any] = {
    getattr(cls, "__name__", ""): cls
    for cls in (Identity, Choice, Padded, schedule.Schedule, *_DIRECTIVES)
}
AGAIN = "Make the plan again, and save it."


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """Writes a plan's fields, whole or not at all."""
    content = {"kind": _KIND, "format": FORMAT, **{k: _encode(v) for k, v in fields.items()}}
    content["checksum"] = _checksum(content)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    with replacing(path) as scratch:
        scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a saved plan, as today's format has them."""
    try:
        content = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no plan at {path}. Write one with Plan.save.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a plan: {error}. {AGAIN}") from None
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError(f"{path} is not a jaxckpt plan. Name a file written by Plan.save.")
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{path} has plan format {version}, which is newer than this jaxckpt's {FORMAT}. "
            "Upgrade jaxckpt, or make the plan again."
        )
    if not _is_intact(content):
        raise ValueError(f"{path} is damaged or was edited: its checksum is wrong. {AGAIN}")
    fields = content if version == FORMAT else migrated(content)
    return {k: _decode_or_none(v) for k, v in fields.items() if k not in ("kind", "format")}


def _is_intact(content: dict[str, Any]) -> bool:
    try:
        return content.pop("checksum", None) == _checksum(content)
    except RecursionError:
        return False


def _checksum(content: dict[str, Any]) -> str:
    content = json.loads(json.dumps(content), parse_float=_number)
    if content.get("format") == 1 and isinstance(content.get("extra_flops"), int):
        content["extra_flops"] = float(content["extra_flops"])
    return digest_bytes(json.dumps(content, sort_keys=True).encode())


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _encode(value: Any) -> Any:
    if _CLASSES.get(name := type(value).__name__) is type(value):
        return {name: {key: _encode(getattr(value, key)) for key in type(value).__match_args__}}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode_or_none(value: Any) -> Any:
    try:
        return _decode(value)
    except (KeyError, TypeError):
        return None  # Another version's class, or a field that ours lacks.


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return _CLASSES[name](**{key: _decode(item) for key, item in fields.items()})
    return tuple(map(_decode, value)) if isinstance(value, list) else value
