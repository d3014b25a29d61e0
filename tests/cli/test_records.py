import datetime
import json
import re

import numpy as np
import pytest

from jaxckpt._cli.chat import Chat, Passage
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin
from tests.cli.chatting import TEMPLATE, decode, lines, marked, read_corpus, save_tokenizer, turns

TODAY = datetime.date(2025, 3, 4)
CHAT = {"messages": turns("a", "b", "c", "d", "e")}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
CALLING = TEMPLATE.replace(
    "{{ eos_token }}",
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments.x }}]{% endfor %}"
    "{{ eos_token }}",
)


@pytest.fixture
def read(tmp_path):
    """Reads JSON Lines, and leaves what it had to say in `read.notes`."""

    def read(text, template=TEMPLATE, **options):
        save_tokenizer(tmp_path, template)
        (tmp_path / "data.jsonl").write_text(text)
        tokenizer = Tokenizer(Origin(tmp_path), 50)
        corpus, read.notes = read_corpus(tmp_path / "data.jsonl", tokenizer, TODAY, **options)
        return corpus

    return read


def test_only_replies_and_their_end_are_scored(read):
    expected = ["<s>user:a</s><s>assistant:B</S><s>user:c</s><s>assistant:D</S>"]
    assert marked(read(lines(CHAT))) == expected
    tagged = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{m.content}}{%- endgeneration %}"
    )
    assert marked(read(lines(CHAT), tagged)) == expected


def test_records_as_people_save_them(read):
    typed = lines(CHAT).replace('"user"', '"User "')
    assert marked(read(typed)) == marked(read(lines(CHAT)))
    assert marked(read(lines(CHAT))) == marked(read(json.dumps([CHAT])))
    with pytest.raises(ValueError, match=r'bad records:\n  line 5: "text" is 3'):
        read(json.dumps([{"text": "a"}, {"text": 3}], indent=1))


def test_a_template_file_may_have_a_byte_order_mark(read, tmp_path):
    expected = marked(read(lines(CHAT)))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "\n", "utf-8-sig", newline="\r\n")
    assert marked(read(lines(CHAT), None)) == expected


def test_a_template_that_rewrites_earlier_replies_gives_each_its_own_prompt(read):
    thinks = "{{ '[]' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    assert marked(read(lines(CHAT), TEMPLATE.replace("{{ m.content }}", thinks))) == [
        "<s>user:a</s><s>assistant:[]B</S>",
        "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:[]D</S>",
    ]


def test_a_template_that_words_an_open_question_otherwise(read):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ 'now ' if loop.last }}{{ m.content }}]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert marked(read(lines(CHAT), template)) == ["[now a] B</S>", "[a] b</s>[now c] D</S>"]


def test_a_template_is_given_the_runs_date(read):
    (found,) = marked(read(lines(CHAT), "{{ strftime_now('%Y %m') }}" + TEMPLATE))
    assert found.startswith("2025 03<s>")


def test_a_text_ends_with_the_end_token_however_its_accents_are_escaped(read):
    found = read(lines({"text": "cafe\u0301", "id": 1}) + "\n  \n" + lines({"text": "caf\xe9</s>"}))
    assert [decode(tokens) for tokens in found.texts] == ["caf\xe9</s>"] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"a"', "it is a str, not an object"),
        ('{"prompt": "a"}', """it has neither "text", "messages", nor a prompt"""),
        ('{"text": 3}', '"text" is 3'),
        (r'{"text": "\ud83c"}', r"'\ud83c' is half of a character"),
        ('{"messages": "hi"}', '"messages" is a string that is not JSON'),
        ('{"messages": [{"content": "a"}]}', 'message 1: "role" is None'),
        ('{"prompt": "a", "completion": [{"type": "image"}]}', 'message 2: "content" has a part'),
        (
            lines({"messages": [{"role": "user", "content": "a", "weight": 0.5}]}),
            'message 1: "weight" is 0.5',
        ),
        (lines({"messages": turns("a", None)}), 'message 2: "content" is None'),
        (lines({"messages": turns("a")}), "it has no reply"),
        (lines({"messages": turns("no", "b")}), "the model's chat template refuses it (never)"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(read, line, message):
    strict = "{{ raise_exception('never') if messages[0].content == 'no' }}" + TEMPLATE
    with pytest.raises(ValueError, match=re.escape(f"bad records:\n  line 3: {message}")):
        read(lines(CHAT) + "\n" + line, strict)


def test_messages_need_a_template_and_a_template_stays_in_its_sandbox(read):
    with pytest.raises(ValueError, match=r"line 5: .*no chat template.*\n  and 2 more"):
        read(lines(CHAT) * 7, None)
    with pytest.raises(ValueError, match="is unsafe"):
        read(lines(CHAT), "{{ messages.clear() }}")


SYSTEM = {"role": "system", "content": "s"}
PARTS = [{"type": "text", "text": "c\n"}, {"type": "text", "text": "\ne"}]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "s", "messages": turns("a", "b", "c\n\ne", "d"), "id": None},
        {"messages": [SYSTEM, *turns("a", "b", PARTS, "d")], "system": "s"},
        {"messages": json.dumps([SYSTEM, *turns("a", "b", "c\n\ne", "d")])},
        {"System": "s", "history": [["a", "b"]], "instruction": "c", "input": "e", "output": "d"},
        {"system": "s", "history": [["a", "b"]], "prompt": "c\n\ne", "completion": "d"},
        {"prompt": [SYSTEM, *turns("a")], "completion": turns("a", "b", "c\n\ne", "d")[1:]},
        {
            "conversations": [
                {"from": role, "value": value}
                for role, value in zip(
                    ("system", "human", "gpt", "human", "gpt"),
                    ("s", "a", "b", "c\n\ne", "d"),
                    strict=True,
                )
            ]
        },
    ],
)
def test_every_shape_of_conversation_gives_the_same_tokens(read, record):
    assert marked(read(lines(record))) == [
        "<s>system:s</s><s>user:a</s><s>assistant:B</S><s>user:c\n\ne</s><s>assistant:D</S>"
    ]
    assert read.notes == []


@pytest.mark.parametrize("template", [TEMPLATE, "{{ messages | length }}" + TEMPLATE])
def test_a_reply_of_weight_0_or_in_the_prompt_is_read_but_not_learned(read, template):
    messages = turns("a", "b", "c", "d", "e", "f")
    in_prompt = {"prompt": messages[:3], "completion": [messages[3]]}
    expected = marked(read(lines(in_prompt), template))
    assert len(expected) == 1 and re.findall("[A-R]", expected[0]) == ["D"]
    for index, weight in ((1, 0), (3, 1), (5, "0")):
        messages[index]["weight"] = weight
    assert marked(read(lines({"messages": messages}), template)) == expected


def test_every_field_that_is_not_used_is_named(read):
    named = turns("a", "b")
    named[0]["name"] = "ann"
    records = [
        {"text": "a", "summary": "b"},
        {"text": "c", "summary": "d", "empty": ""},
        {"messages": named, "tools": [{"name": "add"}]},
        {"messages": [SYSTEM, *turns("a", "b")], "system": "other"},
        {"instruction": "a", "output": "b", "text": "a b"},
        {"prompt": "a", "completion": " "},
        CHAT,
        {"prompt": "", "completion": "a"},
    ]
    deaf = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    read(lines(*records), deaf)
    assert [note.replace(", the first at line", " @") for note in read.notes] == [
        'Unused field "summary": 2 @ 1',
        'Unused by the chat template, "tools": 1 @ 3',
        'Unused by the chat template, "name" of a message: 1 @ 3',
        'Unused field "system": 1 @ 4',
        "Unused by the chat template, system messages: 1 @ 4",
        'Unused field "text": 1 @ 5',
        "Empty replies, which are not learned: 1 @ 6",
        "Records left out, with nothing to learn: 1 @ 6",
        "Conversations with unused messages after the last reply: 1 @ 7",
        "Conversations with an empty message from the user: 1 @ 8",
    ]
    read(lines(records[2]), "{{ tools[0].name }}{{ messages[0].name }}" + TEMPLATE)
    assert read.notes == []


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "function_call": CALL["function"]},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
    ],
)
def test_a_tool_call_is_learned_or_refused(read, reply):
    text = lines(CHAT, {"messages": [*turns("a"), reply]})
    assert marked(read(text, CALLING), 1) == ["<s>user:a</s><s>assistant:[ADD 1]</S>"]
    with pytest.raises(ValueError, match=r"line 2: .* leaves out the call of 'add'"):
        read(text)


def test_a_template_that_takes_arguments_only_as_a_string_gets_one(read):
    joining = CALLING.replace("c.function.arguments.x", "('=' + c.function.arguments)[::6]")
    text = lines({"messages": [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]})
    assert marked(read(text, joining)) == ["<s>user:a</s><s>assistant:[ADD = ]</S>"]


def test_a_template_that_keeps_only_the_first_call_is_found_out(read):
    reply = {"role": "assistant", "content": "add add", "tool_calls": [CALL, CALL]}
    with pytest.raises(ValueError, match="leaves out the call"):
        read(
            lines({"messages": [*turns("a"), reply]}),
            CALLING.replace("%}[", "%}{% if not loop.first %}{% break %}{% endif %}["),
        )


@pytest.mark.parametrize("ending", ["", "{{ ' ' if loop.last }}"])
def test_the_work_on_a_conversation_grows_with_its_length(read, monkeypatch, ending):
    """A template that rewrites needs an example for each reply, but only of those that fit."""
    work, render, encode = [], Chat._render, Tokenizer.encode

    def counted(method):
        return lambda self, given, *args, **kw: (
            work.append(len(given)) or method(self, given, *args, **kw)
        )

    monkeypatch.setattr(Chat, "_render", counted(render))
    monkeypatch.setattr(Tokenizer, "encode", counted(encode))
    template, totals = TEMPLATE.replace("{% endfor", ending + "{% endfor"), []
    for count in (20, 200):
        read(
            lines({"messages": turns(*["some words"] * count)}),
            template,
            most=400 if ending else 10**6,
        )
        totals.append(sum(work))
        work.clear()
    assert totals[1] < 12 * totals[0]


def test_a_template_that_counts_turns_is_not_taken_for_one_that_repeats(read):
    counting = TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}")
    (found,) = marked(read(lines({"messages": turns(*"abcdef")}), counting))
    assert re.findall(r"\d\w", found) == ["1a", "2B", "3c", "4D", "5e", "6F"]


@pytest.mark.parametrize("context", [1, 64])
def test_replies_begin_where_encoding_all_before_them_says(tmp_path, context):
    save_tokenizer(tmp_path)
    merges = [["a", "a"], ["aa", "aa"], ["a", "b"], ["b", "aa"]]
    vocab = {token: i for i, token in enumerate(["a", "b", *map("".join, merges)])}
    stored = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer, rng = Tokenizer(Origin(tmp_path), 50), np.random.default_rng(0)
    for _ in range(30):
        text = "".join(rng.choice(["a", "b", "a" * 70], 40, p=[0.6, 0.35, 0.05]))
        points = [*sorted(rng.choice(len(text), 5, replace=False).tolist()), len(text)]
        spans = list(zip(points[::2], points[1::2], strict=True))
        tokens, scored = Chat(tokenizer, TODAY).example(
            Passage(text, dict(enumerate(spans))), context
        )
        expected = np.zeros(len(tokens), bool)
        for span in spans:
            heads = (tokenizer.encode(text[:point])[: len(tokens)] for point in span)
            start, end = (np.append(h != tokens[: len(h)], True).argmax() for h in heads)
            expected[start:end] = True
        assert scored.tolist() == expected.tolist()


@pytest.mark.torch
@pytest.mark.hub
def test_smollm2s_conversations_have_the_tokens_of_transformers(tmp_path):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = turns("What is 2 + 2?", "It's 4.", "And a café?", "A place for coffee.")
    (tmp_path / "data.jsonl").write_text(lines({"messages": messages}))
    found, _ = read_corpus(tmp_path / "data.jsonl", Tokenizer(Origin(name), 49152), TODAY)
    ((tokens, scored),) = found.conversations[0][1]
    peer = transformers.AutoTokenizer.from_pretrained(name)
    assert tokens.tolist() == peer.apply_chat_template(messages, return_dict=False)
    assert peer.decode(tokens[scored]) == "It's 4.<|im_end|>\nA place for coffee.<|im_end|>\n"
