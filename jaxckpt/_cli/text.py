"""From a text file's bytes to its text, however it was saved."""

import re
import unicodedata

import charset_normalizer

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def builtin_text() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def decode(data: bytes, encoding: str | None) -> str:
    """The text, with Unix line ends, composed accents and no byte-order marks.

    Unicode encodings are recognized. Any other must be named, as a guess could be silently wrong.
    """
    allowed = [encoding] if encoding else _UNICODE
    found = charset_normalizer.from_bytes(data, cp_isolation=allowed).best()
    if found is None or "\0" in str(found):
        cause = "it is not text in UTF-8, UTF-16 or UTF-32, or has NUL characters"
        cure = "or give its encoding, as in --encoding cp1252"
        if encoding:
            cause = f"read as {encoding}, it has invalid bytes or more symbols than text has"
            cure = "and leave --encoding out"
        raise ValueError(
            f"{cause}. Save it as UTF-8, {cure}. Unpack an archive other than gzip, and export a "
            "document as text and a spreadsheet as CSV"
        )
    # Joining files leaves marks in the middle, converting twice leaves "\r\r\n", and DOS tools
    # end a file with Ctrl-Z.
    text = re.sub(r"\r{1,2}\n|\r", "\n", str(found).replace("\ufeff", "")).removesuffix("\x1a")
    return unicodedata.normalize("NFC", text)
