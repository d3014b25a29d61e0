"""From `--text` to prose or records: a file or a folder of them, each perhaps compressed."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxckpt._cli import formats
from jaxckpt._cli.formats import RawRecord
from jaxckpt._cli.notes import Notes
from jaxckpt._cli.text import decode

_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".parquet": "parquet"}
_READ_IN_A_FOLDER = (*_FORMATS, ".txt", ".text", ".md", ".rst")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)


class Source(NamedTuple):
    """What `--text`, `--encoding` and `--format` name.

    Attributes:
        output: The run's own output, which may lie in the folder and is not read.
    """

    path: Path
    encoding: str | None = None
    format: str | None = None
    output: Path | None = None

    def read(self, notes: Notes) -> str | Iterator[RawRecord]:
        """The text of one file of prose, or else records. In a folder, such a file is a record."""
        path = self.path.expanduser()
        if path.is_dir():
            return self._folder(path, notes)
        found = self._file(path, "", notes)
        if isinstance(found, str) and not found.strip():
            raise ValueError(f"--text {path} is empty. Name a file with text in it.")
        return found

    def _folder(self, folder: Path, notes: Notes) -> Iterator[RawRecord]:
        output = self.output.resolve() if self.output else None
        for path in sorted(filter(Path.is_file, folder.rglob("*")), key=_as_people_count):
            inside = path.relative_to(folder)
            is_hidden = any(part.startswith(".") for part in inside.parts)
            if is_hidden or output in [folder.resolve() / part for part in inside.parents[:-1]]:
                continue
            name, known = inside.as_posix(), self.format or _suffix(path) in _READ_IN_A_FOLDER
            if not known or _ABOUT_THE_DATA.match(path.name):
                notes.add("Files that are not read", name)
                continue
            notes.add("Files read", name)
            found = self._file(path, f"{name}, ", notes)
            yield from [RawRecord(name, {"text": found})] if isinstance(found, str) else found

    def _file(self, path: Path, prefix: str, notes: Notes) -> str | Iterator[RawRecord]:
        skipped: list[str] = []
        with _blaming(path):
            data = _unpacked(path)
            kind = self.format or _FORMATS.get(_suffix(path))
            if kind == "parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
                records = formats.parquet_records(data)
            else:
                text = decode(data, self.encoding)
                kind = kind or _format_by_content(text, path)
                if kind == "text" or not text.strip():
                    return text
                if kind == "json":
                    records = formats.json_records(text)
                else:
                    usual = "\t" if ".tsv" in path.name.lower() else ","
                    records = formats.csv_records(text, skipped, usual)

        def placed() -> Iterator[RawRecord]:
            with _blaming(path):
                for place, value in records:
                    yield RawRecord(prefix + place, value)
            for place in skipped:
                notes.add("Lines above the header, which are not used", prefix + place)

        return placed()


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Puts the file's name in an error."""
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"--text {path} is cut short or damaged ({error}).") from error
    except OSError as error:
        message = f"--text {path} can't be read: {error.strerror}. Name a file or a folder."
        raise type(error)(message) from error
    except ValueError as error:
        raise ValueError(f"--text {path}: {error}.") from error


def _unpacked(path: Path) -> bytes:
    formats.check_size(path.stat().st_size)
    data = path.read_bytes()
    if not data.startswith(b"\x1f\x8b"):
        return data
    # Seeking unpacks it without keeping the result.
    formats.check_size(gzip.GzipFile(fileobj=io.BytesIO(data)).seek(formats.LARGEST_FILE + 1))
    return gzip.decompress(data)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _format_by_content(text: str, path: Path) -> str:
    """Editors add ".txt" to a name, and spreadsheets save their tables under it."""
    if formats.looks_like_json(text):
        return "json"
    named_csv = path.name.lower().endswith((".csv.txt", ".tsv.txt"))
    return "csv" if named_csv or formats.looks_like_csv(text) else "text"


def _as_people_count(path: Path) -> list[str]:
    """Sorts part-2 before part-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
