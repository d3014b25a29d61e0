"""Records with a text or a conversation: one a line, or in a JSON array."""

import contextlib
import datetime
import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._cli.chat import Chat, Example
from jaxckpt._cli.tokens import Tokenizer

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHOWN = 5
_RECORD = re.compile(r'\s*\{\s*"(text|messages)"\s*:')
_GAP = re.compile(r"[\s,]*")
_SHAPE = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'


class Records(NamedTuple):
    """The tokens of each text, and each conversation's examples with its line."""

    texts: list[np.ndarray]
    conversations: list[tuple[int, list[Example]]]


def holds_records(text: str, path: Path) -> bool:
    """By its suffix or, as editors add ".txt" to a name, by how it begins."""
    return path.suffix.lower() in _SUFFIXES or bool(_RECORD.match(text))


def read_records(text: str, path: Path, tokenizer: Tokenizer, today: datetime.date) -> Records:
    """Tokenizes every record, or fails with the lines of the bad ones."""
    records, faults = Records([], []), []
    chat = functools.cache(lambda: Chat(tokenizer, today))
    tokenizer.encode("a")  # A damaged tokenizer is no record's fault.
    for number, line in _numbered(text):
        try:
            record = _parse(line)
            if record.get("messages") is None:
                records.texts.append(tokenizer.encode_document(record["text"]))
            else:
                examples = chat().examples(record["messages"], record.get("tools"))
                records.conversations.append((number, list(examples)))
        except ValueError as error:
            faults.append(f"\n  line {number}: {error}")
    if faults:
        more = f"\n  and {len(faults) - _SHOWN} more" * (len(faults) > _SHOWN)
        raise ValueError(
            f"--text {path} has bad records:{''.join(faults[:_SHOWN])}{more}\n"
            f"Mend or remove them. Each line must be {_SHAPE}."
        )
    return records


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    """Each record's text, with the line that it begins on."""
    items = []
    if text.lstrip().startswith("["):
        with contextlib.suppress(json.JSONDecodeError):
            items = json.loads(text)
    if not items:
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        yield from ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    number, start, end = 1, 0, text.index("[") + 1
    for _ in items:
        before, start = start, _GAP.match(text, end).end()  # pyright: ignore[reportOptionalMemberAccess]
        number += text.count("\n", before, start)
        _, end = json.JSONDecoder().raw_decode(text, start)
        yield number, text[start:end]


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line.strip())
        # Escapes hide decomposed accents, and halves of characters, from the reading of the file.
        spelled = json.dumps(record, ensure_ascii=False)
        spelled.encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno})") from None
    except UnicodeEncodeError as error:
        raise ValueError(f"{error.object[error.start]!a} is half of a character") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is a {type(record).__name__}, not an object")
    record = _composed(record)
    if record.get("messages") is not None:
        _check_messages(record["messages"])
    elif "text" not in record:
        raise ValueError(f'it has neither "text" nor "messages", only {list(record)}')
    elif not isinstance(record["text"], str) or not record["text"].strip():
        raise ValueError(f'"text" is {record["text"]!r:.40}, not a string with something in it')
    return record


def _composed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _composed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_composed(item) for item in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list):
        raise ValueError(f'"messages" is a {type(messages).__name__}, not a list')
    for number, message in enumerate(messages, 1):
        role = message.get("role") if isinstance(message, dict) else None
        if isinstance(role, str):
            role = message["role"] = role.strip().lower()
        if role not in _ROLES:
            raise ValueError(
                f'message {number} has "role" {role!r}, not one of {", ".join(_ROLES)}'
            )
        content = message.get("content")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise ValueError(f'message {number} has "content" {content!r:.40}, not a string')
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("it has no reply from the assistant to learn from")
