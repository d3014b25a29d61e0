"""From a conversation to tokens, through the tokenizer's own template, with its replies marked.

A reply is what the template adds to the prompt that the model would be given for it. If it makes
"<user>2+2<bot>" of a question, and "<user>2+2<bot>4<end>" once that is answered, the reply is
"4<end>". Most templates only ever append, and then a conversation is one example. Some rewrite
earlier turns, as Qwen3's drops their reasoning. A new example starts there, so each reply follows
the prompt that it would follow in use.
"""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._base.errors import import_extra
from jaxckpt._cli.records import Conversation, Message, spelled
from jaxckpt._cli.tokens import Tokenizer

# transformers' own tag, which marks replies and renders its content.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# The characters before a point whose tokens may change with what follows it.
_CONTEXT = 64


class Example(NamedTuple):
    """Tokens, and for each whether predicting it counts in the loss."""

    tokens: np.ndarray
    scored: np.ndarray


class Passage(NamedTuple):
    """The text of one example. For each reply to learn, by its message's position, its span."""

    text: str
    replies: dict[int, tuple[int, int]]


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

    def examples(self, conversation: Conversation, most: int, remarks: list[str]) -> list[Example]:
        """The conversation up to its last reply to learn, as one example or several.

        Args:
            conversation: It has a reply to learn.
            most: The most tokens that will be kept of an example.
            remarks: What the template leaves out is added to these.
        """
        try:
            passages = self._passages(conversation, most)
        except ValueError:
            # DeepSeek's templates take a call's arguments only as a string of JSON.
            conversation = _with_functions(conversation, _spell_arguments)
            passages = self._passages(conversation, most)
        last = max(passages[-1].replies)
        messages, learned, tools = conversation
        read = Conversation(messages[: last + 1], [i for i in learned if i <= last], tools)
        self._check_tool_calls(read)
        remarks += (f"Unused by the chat template, {what}" for what in self._unused(read, passages))
        return [self.example(passage) for passage in passages]

    def example(self, passage: Passage, context: int = _CONTEXT) -> Example:
        """A passage's tokens. One that spans the start of a reply is scored."""
        tokens = self._encode(passage.text)
        points = [point for span in passage.replies.values() for point in span]
        positions = self._positions(passage.text, tokens, points, context)
        if positions is None:
            return self.example(passage, len(passage.text))
        scored = np.zeros(len(tokens), bool)
        for start, end in zip(positions[::2], positions[1::2], strict=True):
            scored[start:end] = True
        return Example(tokens, scored)

    def each_after_its_prompt(self, conversation: Conversation, most: int | None) -> list[Passage]:
        """Renders each reply's whole prompt, until one has more than `most` tokens."""
        (messages, learned, tools), passages = conversation, []
        for index in learned:
            prompt = self._render(messages[:index], tools, prompt=True)
            text = prompt + _reply(
                prompt, self._render(messages[: index + 1], tools), messages[index]
            )
            continues = passages and prompt.startswith(passages[-1].text)
            earlier = passages.pop().replies if continues else {}
            passages.append(Passage(text, earlier | {index: (len(prompt), len(text))}))
            if most is not None and len(prompt) > most and len(self._encode(prompt)) > most:
                break
        return passages

    def _passages(self, conversation: Conversation, most: int | None = None) -> list[Passage]:
        try:
            appended = self._appended(conversation)
        except ValueError:  # The template may refuse an exchange that is out of its place.
            appended = None
        return [appended] if appended else self.each_after_its_prompt(conversation, most)

    def _appended(self, conversation: Conversation) -> Passage | None:
        """The one passage of a template that only appends, in time linear in its length.

        Each exchange is rendered after the first alone, which shows what it adds. If those pieces
        don't make up the whole conversation's text, the template is of another kind.
        """
        messages, tools = conversation.messages[: conversation.learned[-1] + 1], conversation.tools
        ends = [i + 1 for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        opening, opened = [], ""
        pieces, spans, size = [], {}, 0
        for start, end in itertools.pairwise([0, *ends]):
            prompt = self._render(opening + messages[start : end - 1], tools, prompt=True)
            answered = self._render(opening + messages[start:end], tools)
            if not (prompt.startswith(opened) and answered.startswith(prompt)):
                return None
            pieces.append(answered[len(opened) :])
            size += len(pieces[-1])
            spans[end - 1] = size - (len(answered) - len(prompt)), size
            if start == 0:
                opening, opened = messages[:end], answered
        text = "".join(pieces)
        if len(pieces) > 2 and text != self._render(messages, tools):
            return None
        return Passage(text, {index: spans[index] for index in conversation.learned})

    def _check_tool_calls(self, conversation: Conversation) -> None:
        """Gives each call a name of its own, and looks for those in what the template makes."""
        marks: dict[str, str] = {}

        def rename(function: dict[str, Any]) -> dict[str, Any]:
            mark = f"jaxckpt_call_{len(marks)}_"
            marks[mark] = function["name"]
            return {"name": mark}

        marked = _with_functions(conversation, rename)
        text = "".join(passage.text for passage in self._passages(marked)) if marks else ""
        for mark in re.findall(r"jaxckpt_call_\d+_", text):
            marks.pop(mark, None)
        if marks:
            raise ValueError(
                f"the model's chat template leaves out the call of {min(marks.values())!r:.40} in "
                '"tool_calls". Use a model that calls tools, or write the calls in '
                'the "content"'
            )

    def _unused(self, conversation: Conversation, passages: list[Passage]) -> Iterator[str]:
        """The fields without which the template makes the same text."""
        messages = conversation.messages
        without: dict[str, Conversation] = {}

        def try_without(what: str, change: Callable[[Message], Message]) -> None:
            if (changed := list(map(change, messages))) != messages:
                without[what] = conversation._replace(messages=changed)

        if conversation.tools:
            without['"tools"'] = conversation._replace(tools=None)
        names = {name for message in messages for name in message}
        for name in sorted(names - {"role", "content", "tool_calls"}):
            try_without(
                f"{spelled(name)} of a message",
                lambda m, name=name: {key: m[key] for key in m if key != name},
            )
        for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
            try_without(
                f"{role} messages",
                lambda m, role=role: m | {"content": ""} if m["role"] == role else m,
            )
        try_without(
            '"content" beside "tool_calls"',
            lambda m: m | {"content": ""} if "tool_calls" in m else m,
        )
        for what, other in without.items():
            try:
                if self._passages(other) == passages:
                    yield what
            except ValueError:
                pass  # The template needs it.

    def _render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template refuses it ({error})") from error

    def _positions(
        self, text: str, tokens: np.ndarray, points: list[int], context: int
    ) -> list[int] | None:
        """For each of some rising points, how many tokens it has in common with the text before.

        The tokens of the text before a point are those for the point before, with the last
        `context` characters and the new ones encoded again. The last point is the text's end, so
        it shows whether that context was enough. If not, the result is None.
        """
        whole, before, positions = tokens.tolist(), [], [0]
        for previous, point in itertools.pairwise([0, *points]):
            start = max(previous - context, 0)
            old, new = (self._encode(text[start:end]).tolist() for end in (previous, point))
            same = _in_common(old, new, 0)
            kept = max(len(before) - (len(old) - same), 0)
            before[kept:] = new[same:]
            positions.append(_in_common(before, whole, min(kept, positions[-1])))
        return positions[1:] if before == whole else None


def _with_functions(
    conversation: Conversation, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> Conversation:
    """The conversation, with the fields that `change` gives for each call's function."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        fields = change(call["function"])
        beside = {name: value for name, value in fields.items() if name in call}
        return call | beside | {"function": call["function"] | fields}

    messages = [
        m | {"tool_calls": list(map(changed, m["tool_calls"]))} if "tool_calls" in m else m
        for m in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _spell_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return {"arguments": _to_json(function["arguments"])}


def _in_common(a: list[int], b: list[int], known: int) -> int:
    """The length of the common start of two lists, which is at least `known`."""
    end = min(len(a), len(b))
    return next((at for at in range(known, end) if a[at] != b[at]), end)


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
