import datetime
import json
import re
from pathlib import Path

import pytest

from jaxckpt._cli.records import holds_records, read_records
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin
from tests.cli.chatting import TEMPLATE, decode, lines, save_tokenizer, turns

TODAY = datetime.date(2025, 3, 4)
CHAT = {"messages": turns("a", "b", "c", "d", "e")}


@pytest.fixture
def read(tmp_path):
    def read(text, template=TEMPLATE):
        save_tokenizer(tmp_path, template)
        return read_records(text, Path("data.jsonl"), Tokenizer(Origin(tmp_path), 50), TODAY)

    return read


def marked(records):
    """Each example of the first conversation, with its scored tokens in capitals."""
    return [
        "".join(decode([t]).upper() if s else decode([t]) for t, s in zip(*example, strict=True))
        for example in records.conversations[0][1]
    ]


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
    assert holds_records(lines(CHAT), Path("chat.jsonl.txt"))
    assert not holds_records("{a} is a set", Path("notes.txt"))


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
        ('{"text": "a"', "it is not JSON"),
        ("[1]", "it is a list, not an object"),
        ('{"prompt": "a"}', """it has neither "text" nor "messages", only ['prompt']"""),
        ('{"text": 3}', '"text" is 3'),
        ('{"text": " "}', """"text" is ' '"""),
        (r'{"text": "\ud83c"}', r"'\ud83c' is half of a character"),
        ('{"messages": "hi"}', '"messages" is a str'),
        ('{"messages": [{"from": "human"}]}', 'message 1 has "role" None'),
        (lines({"messages": turns("a", None)}), 'message 2 has "content" None'),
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


@pytest.mark.torch
@pytest.mark.hub
def test_smollm2s_conversations_have_the_tokens_of_transformers():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = turns("What is 2 + 2?", "It's 4.", "And a café?", "A place for coffee.")
    found = read_records(
        lines({"messages": messages}), Path(), Tokenizer(Origin(name), 49152), TODAY
    )
    ((tokens, scored),) = found.conversations[0][1]
    peer = transformers.AutoTokenizer.from_pretrained(name)
    assert tokens.tolist() == peer.apply_chat_template(messages, return_dict=False)
    assert peer.decode(tokens[scored]) == "It's 4.<|im_end|>\nA place for coffee.<|im_end|>\n"
