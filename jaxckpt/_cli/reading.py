"""From the options of `jaxckpt train` to its data."""

import argparse
import datetime
import json
import re

from jaxckpt._cli.chat import Chat
from jaxckpt._cli.corpus import Corpus, tokenized
from jaxckpt._cli.data import Data, longest, of_corpus, of_text, padded
from jaxckpt._cli.notes import Notes
from jaxckpt._cli.records import Conversation, composed
from jaxckpt._cli.run_record import RunRecord
from jaxckpt._cli.sources import Source
from jaxckpt._cli.text import builtin_text
from jaxckpt._cli.tokens import Tokenizer

TEXT_HASH = "the hash of --text"
_USUAL_LENGTH, _LONGEST_CHAT = 512, 2048


def read_data(
    args: argparse.Namespace, tokenizer: Tokenizer, limit: int, record: RunRecord | None
) -> tuple[Data, list[str]]:
    """The data, and what to say about it.

    Args:
        args: The options.
        tokenizer: The model's.
        limit: The most tokens that the model reads.
        record: The run's. If it has format 1 and the file is the same, it takes today's reading.
    """
    if args.seq_len and args.seq_len > limit:
        raise ValueError(f"--seq-len {args.seq_len} is too long. This model reads {limit}.")
    today = record.date if record else datetime.date.today()
    try:
        data, notes = _read(args, tokenizer, limit, today, record and record.skips_bad_records)
    except ValueError:
        if not (record and _is_same_file(args, tokenizer, record)):
            raise
        # Mending the file would make it another, with which the run could not go on.
        record.skips_bad_records = True
        data, notes = _read(args, tokenizer, limit, today, skips_bad_records=True)
    if not record or record.format != 1 or record.options[TEXT_HASH] == data.digest():
        return data, notes
    if record.skips_bad_records or _is_same_file(args, tokenizer, record):
        # The records may need another length now.
        record.options |= {TEXT_HASH: data.digest(), "--seq-len": data.length}
        notes.append(
            f"An earlier jaxckpt began this run, and read {args.text} otherwise. The run goes on "
            "with the right reading, as above. To have that from the first step, start again with "
            "--overwrite and no --resume."
        )
    return data, notes


def _read(
    args: argparse.Namespace,
    tokenizer: Tokenizer,
    limit: int,
    today: datetime.date,
    skips_bad_records: bool | None,
) -> tuple[Data, list[str]]:
    notes, length = Notes(), args.seq_len or min(_USUAL_LENGTH, limit)
    options = {"held_out": args.held_out, "seed": args.seed}
    source = args.text and Source(args.text, args.encoding, args.format, args.output)
    found = source.read(notes) if source else builtin_text()
    if isinstance(found, str):
        in_epochs = args.epochs is not None
        return of_text(tokenizer.encode(found), length=length, in_epochs=in_epochs, **options), []
    most = args.seq_len or min(_LONGEST_CHAT, limit)
    corpus = tokenized(
        found,
        args.text,
        tokenizer,
        notes,
        today=today,
        most=most,
        skips_bad_records=bool(skips_bad_records),
    )
    if not args.seq_len and not corpus.texts:
        length = min(padded(max(longest(examples) for _, examples in corpus.conversations)), most)
    return of_corpus(corpus, notes, length=length, **options), notes.lines()


def _is_same_file(args: argparse.Namespace, tokenizer: Tokenizer, record: RunRecord) -> bool:
    """Whether a record of format 1 was made for this file.

    It has only the hash of the tokens, so the file is read as it was then: all as prose but JSON,
    and of a record only its text, or else its messages and tools, with every reply learned.
    """
    if record.format != 1 or not args.text or args.text.expanduser().is_dir():
        return False
    options = {"length": record.options["--seq-len"], "held_out": args.held_out, "seed": args.seed}
    try:
        text = Source(args.text, args.encoding, "text").read(Notes())
        assert isinstance(text, str)
        is_named = args.text.suffix.lower() in (".jsonl", ".ndjson", ".json")
        if is_named or re.match(r'\s*\{\s*"(text|messages)"\s*:', text):
            data = of_corpus(_corpus_of_format_1(text, tokenizer, record.date), Notes(), **options)
        else:
            data = of_text(tokenizer.encode(text), **options)
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError):
        return False  # It could not have been read then.
    return data.digest() == record.options[TEXT_HASH]


def _corpus_of_format_1(text: str, tokenizer: Tokenizer, today: datetime.date) -> Corpus:
    if text.lstrip().startswith("["):
        records = json.loads(text)
    else:
        records = [json.loads(line.strip()) for line in text.split("\n") if line.strip()]
    corpus, chat = Corpus([], []), None
    for record in map(composed, records):
        if record.get("messages") is None:
            corpus.texts.append(tokenizer.encode_document(record["text"]))
            continue
        chat = chat or Chat(tokenizer, today)
        messages = [m | {"role": m["role"].strip().lower()} for m in record["messages"]]
        learned = [i for i, m in enumerate(messages) if i and m["role"] == "assistant"]
        passages = chat.each_after_its_prompt(
            Conversation(messages, learned, record.get("tools")), None
        )
        corpus.conversations.append(("", [chat.example(passage) for passage in passages]))
    return corpus
