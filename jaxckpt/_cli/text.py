"""Reading a text file, however it was saved."""

import re
import unicodedata
from pathlib import Path

import charset_normalizer

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# The library's 0.2 takes short JSON in UTF-16 for noise. From 0.5, it takes some cp1252 for UTF-16.
_MOST_NOISE = 0.35


def builtin_text() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path, *, encoding: str | None = None) -> str:
    """The text of a file, with Unix line ends, composed accents and no byte-order marks.

    Unicode encodings are recognized. Any other must be named, as a guess could be silently wrong.
    """
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        message = f"--text {path} can't be read: {error.strerror}. Name a text file."
        raise type(error)(message) from error
    found = charset_normalizer.from_bytes(data, cp_isolation=_UNICODE, threshold=_MOST_NOISE).best()
    encoding = found.encoding if found and (found.bom or not encoding) else encoding or "utf_8"
    fix = "Name a plain text file, not an archive or a document, and save it as UTF-8 or give its "
    fix += "encoding, as in --encoding cp1252."
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"--text {path} is not {error.encoding}: line {line} has the byte "
            f"{data[error.start]:#04x}. {fix}"
        ) from error
    if "\0" in text:
        raise ValueError(f"--text {path} has NUL characters when read as {encoding}. {fix}")
    # Joining files leaves marks in the middle, converting twice leaves "\r\r\n", and DOS tools
    # end a file with Ctrl-Z.
    text = re.sub(r"\r{1,2}\n|\r", "\n", text.replace("\ufeff", "")).removesuffix("\x1a")
    if not text or text.isspace():
        raise ValueError(f"--text {path} is empty. Name a file with text in it.")
    return unicodedata.normalize("NFC", text)
