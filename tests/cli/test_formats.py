"""Data as people bring it gives the tokens of clean JSON Lines, or one error with its line."""

import csv
import gzip
import io
import json

import pytest

from jaxckpt._cli import formats
from jaxckpt._cli.notes import Notes
from jaxckpt._cli.sources import Source
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin
from tests.cli.chatting import decode, lines, marked, read_corpus, save_tokenizer, turns

PAIRS = [("1+1", 'two, or "2"; yes'), ("café", "one\n\nof them"), ("a", " b")]
CLEAN = [{"messages": turns(*pair)} for pair in PAIRS]


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    save_tokenizer(tmp_path)

    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        tokenizer = Tokenizer(Origin(tmp_path), 50)
        corpus, read.notes = read_corpus(tmp_path / name, tokenizer, **options)
        chats = [marked(corpus, i) for i in range(len(corpus.conversations))]
        return chats + [decode(text) for text in corpus.texts]

    return read


ROWS = [("prompt", "completion"), *PAIRS]
SAVED = {
    "array.json": json.dumps(CLEAN, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in CLEAN),
    "array.txt": json.dumps([{"id": None} | record for record in CLEAN]),
    "packed.jsonl.gz": gzip.compress(lines(*CLEAN).encode(), mtime=0),
    "plain.csv": table(ROWS),
    "packed.CSV.gz": gzip.compress(table(ROWS).encode("utf-8-sig"), mtime=0),
    "semicolons.csv": table([*ROWS, ("", "")], delimiter=";", quoting=csv.QUOTE_ALL),
    "excel.txt": table([("Question", "Answer"), *PAIRS], delimiter="\t").encode("utf-16"),
    "joined.tsv": table([*ROWS[:2], ROWS[0], *ROWS[2:]], delimiter="\t"),
    "typed.csv": 'prompt, completion\n1+1, "two, or ""2""; yes"\ncafé, "one\n\nof them"\na, " b"',
    "messages.csv": table([["messages"], *([json.dumps(r["messages"])] for r in CLEAN)]),
    "alpaca.csv": table([("instruction", "input", "output"), *((q, "", a) for q, a in PAIRS)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_records_gives_the_same_tokens(read, name):
    assert read(name, SAVED[name]) == read("clean.jsonl", lines(*CLEAN))
    read(name)
    assert read.notes == []


def test_a_table_of_one_column_has_the_delimiter_of_its_suffix(read):
    assert read("a.tsv", "text\n a, b\n") == read("a.csv", 'text\n" a, b"\n') == [" a b</s>"]


def test_a_title_and_other_columns_are_named(read):
    found = read("a.csv", "My data\n\n" + table((n or "", *row) for n, row in enumerate(ROWS)))
    assert read.notes == [
        'Unused field "column 1": 3, the first at line 4',
        "Lines above the header, which are not used: 1, the first at line 1",
    ]
    assert found == read("clean.jsonl", lines(*CLEAN))


def test_parquet(read, tmp_path, monkeypatch):
    import pyarrow.parquet

    records = [*CLEAN[:2], {"messages": [m | {"weight": 1} for m in CLEAN[2]["messages"]]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "data")
    assert read("data") == read("clean.jsonl", lines(*CLEAN))
    with pytest.raises(ValueError, match=r"cut\.parquet: it is cut short"):
        read("cut.parquet", (tmp_path / "data").read_bytes()[:-20])
    monkeypatch.setattr(formats, "LARGEST_FILE", 50_000)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 60_000]}), tmp_path / "data")
    assert (tmp_path / "data").stat().st_size < 50_000
    with pytest.raises(ValueError, match="that a file may"):
        read("data")


def test_a_folder_is_its_files_in_order(read, tmp_path):
    files = {
        "part-2.jsonl.gz": gzip.compress(lines(CLEAN[0]).encode()),
        "part-10.csv": table(ROWS[::2]).encode(),
        "sub/last.json": lines(CLEAN[2] | {"id": 1}).encode(),
        "sub/story.txt": b"once",
        "sub/empty.jsonl": b"",
        "README.md": b"about",
        "logo.png": b"\x89PNG\0",
        ".cache/x.json": b"{",
        "tuned/checkpoints/run.json": b"{}",
    }
    for name, content in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    expected = read("clean.jsonl", lines(*CLEAN, {"text": "once"}))
    assert read("data", output=tmp_path / "data/tuned") == expected
    assert "Files that are not read: 2, the first at README.md" in read.notes
    assert 'Unused field "id": 1, the first at sub/last.json, line 1' in read.notes


@pytest.mark.parametrize(
    "text",
    [
        "{a} is a set\n",
        "[1] A footnote, at the top.\n",
        "text, images and sound\nare, all\nof, them\n",
        "Text\n\nA title stands above.\n",
        "Hello, world\nThis line has, two, commas.\nThis has none.\n",
    ],
)
def test_prose_is_not_taken_for_records(tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    assert Source(tmp_path / "notes.txt").read(Notes()) == text


MANY = json.dumps(CLEAN * 100, indent=1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.json",
            MANY[:-2] + ",\n]",
            f"line {MANY.count(chr(10))}: JSON allows no trailing comma",
        ),
        ("a.jsonl", lines(*CLEAN).replace("\n", ",\n"), "line 1: JSON allows no trailing comma"),
        ("a.json", '[\n{"text": "a",},\n{"text": "b"}]', "line 2: it is not JSON"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 2: a comma or a closing"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: it is not JSON"),
        ("a.txt", '{"text": "a"}\n\n{"text": "a"', "line 3: it is not JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'line 1: it has two values for "text"'),
        ("a.jsonl", '\n{"text": "a", "b": ' + "[" * 600 + "]" * 600 + "}", "line 2: it is nested"),
        ("a.jsonl", '\n{"text": "a", "b": ' + "[" * 200_000, "line 2: it is nested deeper"),
        ("a.csv", "text\na\nb, c\n", "line 3: it has 2 cells, and the header has 1"),
        ("a.csv", 'text\n"a\nb"\n"c\nd\n', "line 4: its quotes don't match"),
        ("a.txt", "name,age\nann,3\nbob,4\n", "line 1: it is a table.*--format text"),
        ("a.csv", "prompt,completion\n", "has nothing to learn from"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_is_one_error_with_its_line(read, name, content, message):
    with pytest.raises(ValueError, match=message) as raised:
        read(name, content)
    assert str(raised.value).count("\n") <= 2


def test_what_is_past_a_limit_is_refused_before_it_is_tokenized(read, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode_document", None)
    long = "a" * 16_000_001
    for name, content in (("a.jsonl", "\n" + lines({"text": long})), ("a.csv", f"text\n{long}")):
        with pytest.raises(ValueError, match="line 2: it is longer than the 16,000,000"):
            read(name, content)
    with pytest.raises(ValueError, match="line 1: it has more than the 10,000 messages"):
        read("a.jsonl", lines({"messages": turns(*"a" * 10_001)}))
    monkeypatch.setattr(formats, "LARGEST_FILE", 1024)
    for content in (bytes(2000), gzip.compress(bytes(2000))):
        with pytest.raises(ValueError, match=r"more than the 1\.0 KiB that a file may"):
            read("a", content)
