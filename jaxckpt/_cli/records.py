"""JSON Lines: one record a line, with a text or a conversation."""

import datetime
import functools
import json
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._cli.chat import Chat, Example
from jaxckpt._cli.tokens import Tokenizer

SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHOWN = 5
_SHAPE = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'


class Records(NamedTuple):
    """The tokens of each text, and each conversation's examples with its line."""

    texts: list[np.ndarray]
    conversations: list[tuple[int, list[Example]]]


def read_records(text: str, path: Path, tokenizer: Tokenizer, today: datetime.date) -> Records:
    """Tokenizes every record, or fails with the lines of the bad ones."""
    records, faults = Records([], []), []
    chat = functools.cache(lambda: Chat(tokenizer, today))
    tokenizer.encode("a")  # A damaged tokenizer is no record's fault.
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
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
        if role not in _ROLES:
            raise ValueError(
                f'message {number} has "role" {role!r}, not one of {", ".join(_ROLES)}'
            )
        content = message.get("content")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise ValueError(f'message {number} has "content" {content!r:.40}, not a string')
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("it has no reply from the assistant to learn from")
