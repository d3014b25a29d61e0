"""From a conversation to tokens, through the tokenizer's own template, with its replies marked.

A reply is what the template adds to the prompt that the model would be given for it. Most templates
only ever append, and then a conversation is one example. Some rewrite earlier turns, as Qwen3's
drops their reasoning. A new example starts there, so each reply follows the prompt that it would
follow in use.
"""

import datetime
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._base.errors import import_extra
from jaxckpt._cli.tokens import Tokenizer

Message = dict[str, Any]
# transformers' own tag, which marks replies and renders its content.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class Example(NamedTuple):
    """Tokens, and for each whether predicting it counts in the loss."""

    tokens: np.ndarray
    scored: np.ndarray


class Chat:
    """A tokenizer's chat template. Those that print the date are told that it is `today`."""

    def __init__(self, tokenizer: Tokenizer, today: datetime.date) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "it has messages, but the model has no chat template. Use an instruction-tuned "
                'model, put a chat_template.jinja in its folder, or write records with "text"'
            )
        sandbox = import_extra("jinja2.sandbox", extra="hub", needed_by="A chat template")
        # A template is a stranger's code. These settings and names are those of transformers.
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= tokenizer.special_tokens
        environment.globals |= {"raise_exception": _refuse, "strftime_now": today.strftime}
        try:
            source = _GENERATION.sub(r"\1with\2", tokenizer.chat_template)
            self._template = environment.from_string(source)
        except Exception as error:
            raise ValueError(f"the model's chat template can't be read ({error})") from error
        self._encode = tokenizer.encode

    def examples(self, messages: list[Message], tools: Any = None) -> Iterator[Example]:
        """The conversation up to its last reply, as one example or several."""
        text, replies = "", []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            prompt = self._render(messages[:index], tools, prompt=True)
            reply = _reply(prompt, self._render(messages[: index + 1], tools), message)
            if not prompt.startswith(text):
                yield self._example(text, replies)
                replies = []
            text = prompt + reply
            replies.append((len(prompt), len(text)))
        yield self._example(text, replies)

    def _render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template refuses it ({error})") from error

    def _example(self, text: str, replies: list[tuple[int, int]]) -> Example:
        tokens = self._encode(text)

        def position(characters: int) -> int:
            """How many tokens lie wholly before this point. One may span it."""
            before = self._encode(text[:characters])[: len(tokens)]
            return int(np.append(before != tokens[: len(before)], True).argmax())

        scored = np.zeros(len(tokens), bool)
        for start, end in replies:
            scored[position(start) : position(end)] = True
        return Example(tokens, scored)


def _reply(prompt: str, whole: str, message: Message) -> str:
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    # The template words the prompt otherwise once it is answered, as Mistral's moves the system's
    # message. The reply is then the message and what closes it.
    content = (message.get("content") or "").strip()
    if not content or content not in whole:
        raise ValueError("a reply can't be found in what the model's chat template makes of it")
    before = whole[: whole.rindex(content)]
    return whole[len(before if prompt.endswith(" ") else before.rstrip(" ")) :]


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)
