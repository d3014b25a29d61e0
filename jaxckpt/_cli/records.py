"""What a record means: a text, or a conversation in any of the usual shapes.

    {"instruction": "Add.", "input": "2, 2", "output": "4", "id": 7}

is the conversation of a user's "Add.\\n\\n2, 2" and the assistant's "4", and "id" is unused. Each
field is taken out of its record as it is used, so those that are left can be named.
"""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

Message = dict[str, Any]

LONGEST_RECORD, _DEEPEST, _MOST_MESSAGES = 16_000_000, 100, 10_000
TOO_LONG = f"it is longer than the {LONGEST_RECORD:,} characters that a record may have. Split it"
TOO_DEEP = f"it is nested deeper than the {_DEEPEST} levels that a record may have"
SHAPES = (
    '{"text": ...}, {"messages": [{"role": ..., "content": ...}, ...]}, {"prompt": ..., '
    '"completion": ...}, or a record of Alpaca or ShareGPT'
)

# The first of these that a record has is used, and "text" only if it has none.
_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "input")
_ANSWERS = ("completion", "output", "response", "answer")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_NAMES: dict[str, str] = {"human": "user", "observation": "tool", "function": "tool"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")


class Conversation(NamedTuple):
    """Messages as chat templates take them, and the positions of the replies to learn."""

    messages: list[Message]
    learned: list[int]
    tools: Any = None


def has_content(names: Iterable[str]) -> bool:
    """Whether a record with these fields has something to train on."""
    given = {name.strip().lower() for name in names}
    is_pair = given.intersection(_QUESTIONS) and given.intersection(_ANSWERS)
    return bool(is_pair or given.intersection((*_LISTS, "text")))


def spelled(name: Any) -> str:
    """A field's name, quoted and short enough for a message."""
    return json.dumps(str(name)[:40], ensure_ascii=False)


def interpret(value: Any, remarks: list[str], *, can_chat: bool) -> str | Conversation:
    """A record's text or conversation. What is not used of it is added to `remarks`.

    Args:
        value: The record.
        remarks: What to tell the user.
        can_chat: Whether the model has a chat template. If not, a "text" is preferred.
    """
    if not isinstance(value, dict):
        raise ValueError(f"it is a {type(value).__name__}, not an object")
    fields = _by_plain_names(composed(value))
    if not has_content(fields):
        raise ValueError(
            'it has neither "text", "messages", nor a prompt and its completion, only '
            f"{list(value)!s:.200}"
        )
    # A table with both kinds of record has empty cells for the other kind.
    is_chat = has_content(name for name in fields if name != "text" and _is_given(fields[name]))
    if "text" in fields and not (is_chat and can_chat):
        found = fields.pop("text")
        if not isinstance(found, str):
            raise ValueError(f'"text" is {found!r:.40}, not a string')
    else:
        found = _conversation(fields, remarks)
    remarks += (f"Unused field {spelled(name)}" for name in fields if _is_given(fields[name]))
    return found


def composed(record: Any) -> Any:
    """A copy with composed accents, which escapes hide from the reading of the file.

    Raises:
        ValueError: It is past the limits, or holds half of a character.
    """
    size = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal size
        if depth > _DEEPEST:
            raise ValueError(TOO_DEEP)
        if isinstance(value, dict):
            return {copy(key, depth): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, depth + 1) for item in value]
        if not isinstance(value, str):
            return value
        if (size := size + len(value)) > LONGEST_RECORD:
            raise ValueError(TOO_LONG)
        value.encode()
        return unicodedata.normalize("NFC", value)

    try:
        return copy(record, 0)
    except UnicodeEncodeError as error:
        raise ValueError(f"{error.object[error.start]!a} is half of a character") from None


def _by_plain_names(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not null, with their names in lower case."""
    found: dict[str, Any] = {}
    for name, value in fields.items():
        if value is not None and found.setdefault(name.strip().lower(), value) != value:
            raise ValueError(f"it has two values for {spelled(name.strip().lower())}")
    return found


def _is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _take(fields: dict[str, Any], names: Iterable[str]) -> tuple[str, Any]:
    """Takes out the first of these fields that is filled in, or else that is there at all."""
    present = [name for name in names if name in fields]
    name = next((name for name in present if _is_given(fields[name])), present[0])
    return name, fields.pop(name)


def _parsed(value: Any, name: str) -> Any:
    """A list or an object, which tables and some data sets keep as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return composed(json.loads(value)) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f'"{name}" is a string that is not JSON ({error.msg})') from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _conversation(fields: dict[str, Any], remarks: list[str]) -> Conversation:
    pair = has_content(fields.keys() - {*_LISTS, "text"})
    if pair and not any(_is_given(fields.get(name)) for name in _LISTS):
        given = _exchange(fields)
    else:
        name, given = _take(fields, _LISTS)
        if not isinstance(given := _parsed(given, name), list):
            raise ValueError(f'"{name}" is {given!r:.40}, not a list')
    if len(given) > _MOST_MESSAGES:
        raise ValueError(f"it has more than the {_MOST_MESSAGES:,} messages that a record may")
    messages = []
    for number, message in enumerate(given, 1):
        try:
            messages.append(_message(message, remarks))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    if _is_given(fields.get("system")):
        system = {"role": "system", "content": _content(fields["system"], remarks)}
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, system)
        # A system message of the conversation's own outranks it, and then it is named as unused.
        if messages[0]["content"] == system["content"]:
            del fields["system"]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("it has no reply from the assistant to learn from")
    learned = _learned(messages, remarks)
    return Conversation(messages, learned, _parsed(fields.pop("tools", None), "tools") or None)


def _exchange(fields: dict[str, Any]) -> list[Any]:
    """The messages of a record with a question and an answer, either of which may be messages."""
    (name, question), (_, answer) = _take(fields, _QUESTIONS), _take(fields, _ANSWERS)
    history = _parsed(fields.pop("history", None), "history") or []
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise ValueError('"history" is not a list of pairs of a question and its answer')
    messages: list[Any] = []
    for asked, answered in history:
        messages += {"role": "user", "content": asked}, {"role": "assistant", "content": answered}
    if _is_messages(question):
        # Replies in a prompt are there to be read.
        return [*messages, *({"weight": 0} | m for m in question), *_as_messages(answer)]
    if name != "input" and isinstance(question, str):
        for more in ("input", "context"):
            if isinstance(fields.get(more), str) and _is_given(fields[more]):
                question += f"\n\n{fields.pop(more)}"
    return [*messages, {"role": "user", "content": question}, *_as_messages(answer)]


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value)


def _as_messages(answer: Any) -> list[Any]:
    return answer if _is_messages(answer) else [{"role": "assistant", "content": answer}]


def _message(given: Any, remarks: list[str]) -> Message:
    """A message with a known role and a string for its content. Its other fields are kept."""
    if not isinstance(given, dict):
        raise ValueError(f"it is a {type(given).__name__}, not an object")
    message = _by_plain_names(given)
    for name, other in (("role", "from"), ("content", "value")):
        if name not in message and other in message:
            message[name] = message.pop(other)
    role = str(message.get("role")).strip().lower()
    # ShareGPT makes a call a message of its own, and OpenAI's first format had one call at most.
    if role == "function_call":
        role, message["tool_calls"] = "assistant", _parsed(message.pop("content", ""), "value")
    elif "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = message.pop("function_call")
    if _OTHER_NAMES.get(role, role) not in _ROLES:
        raise ValueError(f'"role" is {message.get("role")!r:.40}, not one of {", ".join(_ROLES)}')
    message["role"] = _OTHER_NAMES.get(role, role)
    if calls := _parsed(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    message["content"] = _content(message.get("content", "" if calls else None), remarks)
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" is {message["weight"]!r:.40}, not 0 or 1')
    return message


def _content(given: Any, remarks: list[str]) -> str:
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise ValueError(f'"content" is {given!r:.40}, not a string or a list of parts')
    texts = []
    for part in given:
        part = dict(part) if isinstance(part, dict) else {"text": part}
        kind, text = part.pop("type", "text"), part.pop("text", None)
        if kind not in ("text", "input_text", "output_text") or not isinstance(text, str):
            raise ValueError(f'"content" has a part of type {kind!r:.40} that is not text')
        texts.append(text)
        remarks += (f"Unused field {spelled(n)} of a part" for n in part if _is_given(part[n]))
    return "".join(texts)


def _call(given: Any) -> dict[str, Any]:
    """A tool call as templates take it: under "function", with its arguments as an object."""
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call has no "name"')
    function = function | {"arguments": _parsed(function.get("arguments"), "arguments") or {}}
    # Some templates look for the name beside "function", where it was if there was no such key.
    outer = given if "function" in given else function
    return {"type": "function"} | outer | {"function": function}


def _learned(messages: list[Message], remarks: list[str]) -> list[int]:
    """The positions of the replies that count in the loss. It takes out the weights."""
    learned = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", None)
        if message["role"] == "user" and not message["content"].strip():
            remarks.append("Conversations with an empty message from the user")
        if message["role"] != "assistant":
            if weight:
                remarks.append('Unused field "weight" of a message that is no reply')
        elif weight == 0:
            continue
        elif index == 0:
            remarks.append("Replies to nothing, which are read but not learned")
        elif not message["content"].strip() and "tool_calls" not in message:
            remarks.append("Empty replies, which are not learned")
        else:
            learned.append(index)
    if messages[-1]["role"] != "assistant":
        remarks.append("Conversations with unused messages after the last reply")
    return learned
