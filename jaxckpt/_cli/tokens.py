"""Turning text into tokens, and tokens into batches."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxckpt._base.errors import import_extra
from jaxckpt.models._files import Origin

BYTE_VOCABULARY = 256
# Tokenizers need about a hundred times the text's size, so they get it in pieces. No GPT-2 token
# spans the end of a word.
_PIECE = re.compile(r".{65536}.*?\S(?=[ \n])|.+", re.DOTALL)


def tokenizer_files(source: str | None, vocab_size: int) -> dict[str, Path]:
    """The files of a model's tokenizer, by name. A byte-level model has none."""
    if source is None:
        return {}
    try:
        files = {"tokenizer.json": Origin(source).locate("tokenizer.json")}
    except FileNotFoundError:
        if vocab_size == BYTE_VOCABULARY:
            return {}
        raise
    with contextlib.suppress(FileNotFoundError):
        files["tokenizer_config.json"] = Origin(source).locate("tokenizer_config.json")
    return files


def tokenize(text: str, tokenizer: Path | None, vocab_size: int) -> np.ndarray:
    """The tokens of `text` under a tokenizer.json, or its UTF-8 bytes if there is none."""
    if tokenizer is None:
        return np.frombuffer(text.encode(), np.uint8)
    library = import_extra("tokenizers", extra="hub", needed_by="--pretrained")
    try:
        encoder = library.Tokenizer.from_file(str(tokenizer))
        if hasattr(encoder, "compile"):  # From tokenizers 1.0 on.
            encoder.truncation = encoder.padding = None
            encoder = encoder.compile()
        else:
            encoder.no_truncation()
            encoder.no_padding()
    except Exception as error:  # Before 1.0, it raises nothing more specific.
        raise ValueError(f"{tokenizer} is not a tokenizer ({error}). Save it again.") from error
    pieces = (encoder.encode(m[0], add_special_tokens=False).ids for m in _PIECE.finditer(text))
    tokens = np.concatenate([np.asarray(piece, np.int32) for piece in pieces])
    if tokens.max(initial=0) >= vocab_size:
        raise ValueError(
            f"{tokenizer} gives token {tokens.max()}, but the model has vocab_size={vocab_size}. "
            "Take the tokenizer and the weights from the same model."
        )
    return tokens


def batches(tokens: np.ndarray, *, size: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Endless batches of random windows of `length + 1` tokens: inputs and their targets."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
    rng = np.random.default_rng(seed)
    while True:
        yield windows[rng.integers(len(windows), size=size)].astype(np.int32)
