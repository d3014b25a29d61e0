"""A model's tokenizer: its files, its special tokens and its chat template."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxckpt._base.errors import import_extra
from jaxckpt.models._files import Origin, read_json

BYTE_VOCABULARY = 256
# What is copied beside a trained model, so that it reads and stops as the original did.
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
# Tokenizers need about a hundred times the text's size, so they get it in pieces. No token spans
# the end of a word. A million characters with no such place are cut all the same.
_PIECE = re.compile(r".{65536}.{0,1000000}?\S(?=[ \n])|.{1,1000000}", re.DOTALL)
# Some tokenizers put a space before each piece, so a document is cut only if it is longer.
_LONGEST_WHOLE = 1_000_000


class Tokenizer:
    """The tokenizer of a pretrained model, or UTF-8 bytes for a byte-level one.

    Attributes:
        files: Its files, by name. A byte-level model has none.
    """

    def __init__(self, origin: Origin | None, vocab_size: int) -> None:
        self.files: dict[str, Path] = {}
        self._vocab_size = vocab_size
        if origin is None:
            return
        try:
            origin.locate(FILES[0])
        except FileNotFoundError:
            if vocab_size == BYTE_VOCABULARY:
                return
            raise
        for name in FILES:
            with contextlib.suppress(FileNotFoundError):
                self.files[name] = origin.locate(name)

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text`, and no others."""
        if not self.files:
            return np.frombuffer(text.encode(), np.uint8)
        pieces = [self._ids(piece[0], special=False) for piece in _PIECE.finditer(text)]
        return np.concatenate(pieces or [np.zeros(0, np.int32)])

    def encode_document(self, text: str) -> np.ndarray:
        """The same between the tokens that begin and end a text, or else before a line end."""
        end = self.special_tokens.get("eos_token", "\n")
        if not self.files:
            return self.encode(text + end)
        ending = self.encode(end)

        def unclosed(tokens: np.ndarray) -> np.ndarray:
            body = len(tokens) - len(ending)
            return tokens[:body] if np.array_equal(tokens[body:], ending) else tokens

        first = _PIECE.match(text) if len(text) > _LONGEST_WHOLE else None
        cut = first.end() if first else len(text)
        pieces = unclosed(self._ids(text[:cut], special=True)), unclosed(self.encode(text[cut:]))
        return np.concatenate([*pieces, ending])

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """Such as "eos_token", as text."""
        stored = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        named = {k: v.get("content") if isinstance(v, dict) else v for k, v in stored.items()}
        return {k: v for k, v in named.items() if k.endswith("_token") and isinstance(v, str)}

    @functools.cached_property
    def chat_template(self) -> str | None:
        """The Jinja source that turns a conversation into text."""
        if path := self.files.get("chat_template.jinja"):
            return path.read_text("utf-8-sig")
        stored = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}.get("default")
        return stored

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.files[name]) if name in self.files else {}

    def _ids(self, text: str, *, special: bool) -> np.ndarray:
        tokens = np.asarray(self._encoder.encode(text, add_special_tokens=special).ids, np.int32)
        if tokens.max(initial=0) >= self._vocab_size:
            raise ValueError(
                f"{self.files[FILES[0]]} gives token {tokens.max()}, but the model has "
                f"vocab_size={self._vocab_size}. Take the tokenizer and the weights from the same "
                "model."
            )
        return tokens

    @functools.cached_property
    def _encoder(self) -> Any:
        library = import_extra("tokenizers", extra="hub", needed_by="--pretrained")
        path = self.files[FILES[0]]
        try:
            encoder = library.Tokenizer.from_file(str(path))
            if hasattr(encoder, "compile"):  # From tokenizers 1.0 on.
                encoder.truncation = encoder.padding = None
                return encoder.compile()
            encoder.no_truncation()
            encoder.no_padding()
        except Exception as error:  # Before 1.0, it raises nothing more specific.
            raise ValueError(f"{path} is not a tokenizer ({error}). Save it again.") from error
        return encoder
