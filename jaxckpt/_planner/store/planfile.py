"""The saved form of a plan: versioned JSON with a checksum.

A file is one object: "kind", "format", the plan's own keys, and "checksum". That is the first 32
hex digits of the SHA-256 of all the rest, as `json.dumps` writes it with sorted keys. Format 2 adds
keys to format 1, and hashes a whole number as an integer, as JSON tools write 0.0 as 0.
"""

import json
import os
from pathlib import Path
from typing import Any

from jaxckpt._base.files import replacing
from jaxckpt._planner.ir.schedule import Barrier, Chunk, ScanPass, Segment
from jaxckpt._planner.store.hashes import digest_bytes

_KIND, FORMAT = "jaxckpt plan", 2
# A node is its number. Any other step is {tag: {key: value}}, and a tuple is a list. Here is each
# tag with its class, and each key with its field. Tags and keys never change, whatever the classes
# are called. A new key needs a default, for the files that lack it.
_STEPS: dict[str, tuple[type, dict[str, str]]] = {
    "fence": (Barrier, {"values": "values"}),
    "chunk": (
        Chunk,
        {
            "steps": "steps",
            "axes": "axes",
            "lanes": "shards",
            "units": "units",
            "size": "size",
            "assembled": "assembled",
            "terms": "partial_sums",
            "windows": "windows",
            "cyclic": "cyclic",
            "replicas": "replicas",
        },
    ),
    "span": (
        Segment,
        {"count": "count", "forward": "forward", "backward": "backward", "inner": "inner"},
    ),
    "sweep": (ScanPass, {"node": "node", "spans": "segments"}),
}
# Keys that came after format 1, and are left out when they are empty.
_OPTIONAL = ("windows", "cyclic", "replicas")
_TAGS = {cls: tag for tag, (cls, _) in _STEPS.items()}


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    """Writes a plan's fields, whole or not at all."""
    content = {"kind": _KIND, "format": FORMAT, **{k: _encode(v) for k, v in fields.items()}}
    content["checksum"] = _checksum(content)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    with replacing(path) as scratch:
        scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a saved plan."""
    again = "Make the plan again with jaxckpt.plan, and save it."
    try:
        content = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no plan at {path}. Write one with Plan.save.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a plan: {error}. {again}") from None
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError(f"{path} is not a jaxckpt plan. Name a file written by Plan.save.")
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{path} has plan format {version}, which is newer than this jaxckpt's {FORMAT}. "
            "Upgrade jaxckpt, or make the plan again."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError(f"{path} is damaged or was edited: its checksum is wrong. {again}")
    return {k: _decode(v) for k, v in content.items() if k not in ("kind", "format")}


def _checksum(content: dict[str, Any]) -> str:
    content = json.loads(json.dumps(content), parse_float=_number)
    if content.get("format") == 1 and isinstance(content.get("extra_flops"), int):
        content["extra_flops"] = float(content["extra_flops"])
    return digest_bytes(json.dumps(content, sort_keys=True).encode())


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _encode(value: Any) -> Any:
    if tag := _TAGS.get(type(value)):
        fields = {key: _encode(getattr(value, name)) for key, name in _STEPS[tag][1].items()}
        return {tag: {key: item for key, item in fields.items() if item or key not in _OPTIONAL}}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((tag, fields),) = value.items()
        cls, names = _STEPS[tag]
        return cls(**{names[key]: _decode(item) for key, item in fields.items()})
    return tuple(map(_decode, value)) if isinstance(value, list) else value
