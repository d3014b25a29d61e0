"""From records to tokens, with every fault and every unused field reported."""

import datetime
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxckpt._cli.chat import Chat, Example
from jaxckpt._cli.formats import RawRecord
from jaxckpt._cli.notes import Notes
from jaxckpt._cli.records import SHAPES, interpret
from jaxckpt._cli.tokens import Tokenizer

_SHOWN = 5


class Corpus(NamedTuple):
    """The tokens of each text, and each conversation's examples with its place."""

    texts: list[np.ndarray]
    conversations: list[tuple[str, list[Example]]]


def tokenized(
    records: Iterable[RawRecord],
    path: Path,
    tokenizer: Tokenizer,
    notes: Notes,
    *,
    today: datetime.date,
    most: int,
    skips_bad_records: bool = False,
) -> Corpus:
    """Tokenizes every record, or fails with the places of the bad ones.

    Args:
        records: The records.
        path: What `--text` named.
        tokenizer: The model's.
        notes: What is not used is added to these.
        today: The date for the chat template.
        most: The most tokens that will be kept of a conversation.
        skips_bad_records: Whether bad records are only noted, provided that others are left.
    """
    corpus, faults = Corpus([], []), []
    chat = functools.cache(lambda: Chat(tokenizer, today))
    tokenizer.encode("a")  # A damaged tokenizer is no record's fault.
    for place, value in records:
        remarks: list[str] = []
        try:
            found = interpret(value, remarks, can_chat=bool(tokenizer.chat_template))
            if isinstance(found, str) and found.strip():
                corpus.texts.append(tokenizer.encode_document(found))
            elif not isinstance(found, str) and found.learned:
                corpus.conversations.append((place, chat().examples(found, most, remarks)))
            else:
                remarks.append("Records left out, with nothing to learn")
        except ValueError as error:
            faults.append(f"\n  {place}: {error}")
            remarks = [f"Records left out, as {error}"]
        for remark in dict.fromkeys(remarks):
            notes.add(remark, place)
    is_empty = not corpus.texts and not corpus.conversations
    if faults and (is_empty or not skips_bad_records):
        more = f"\n  and {len(faults) - _SHOWN:,} more" if len(faults) > _SHOWN else ""
        raise ValueError(
            f"--text {path} has bad records:{''.join(faults[:_SHOWN])}{more}\n"
            f"Mend or remove them. Each must be {SHAPES}. To train on a file as it stands, pass "
            "--format text."
        )
    if is_empty:
        said = "".join(f" {line}." for line in notes.lines())
        raise ValueError(f"--text {path} has nothing to learn from.{said}")
    return corpus
