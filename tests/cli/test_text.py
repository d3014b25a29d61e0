import bz2
import gzip
import unicodedata

import pytest

from jaxckpt._cli.notes import Notes
from jaxckpt._cli.sources import Source

CLEAN = "The café sold “crème brûlée”.\n\n\t汉字 and 🎨 too.\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "text").write_bytes(data)
        return Source(tmp_path / "text", format="text", **options).read(Notes())

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_encodings_and_line_ends(read, encoding, mark):
    records, chinese = '{"text": "a+b"}\n{"text": "(c)"}\n', "一二三，最后一行。\n一\n"  # noqa: RUF001
    for text in (CLEAN, "plain words\n", records, chinese):
        for end in ("\n", "\r\n", "\r", "\r\r\n"):
            assert read((mark + text.replace("\n", end)).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_with_no_space_or_line_end(read, encoding):
    text = "天地玄黄宇宙洪荒日月盈昃辰宿列张寒来暑往秋收冬藏"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("end", ["", " "])
def test_text_in_a_legacy_encoding_is_not_taken_for_utf_16(read, end):
    for text, encoding in (
        ("The café sold crème brûlée.\n", "cp1252"),
        ("Привет, мир.\n", "cp1251"),
    ):
        with pytest.raises(ValueError, match="is not text in UTF-8"):
            read((text * 20 + end).encode(encoding))


def test_invisible_differences(read):
    assert read(unicodedata.normalize("NFD", CLEAN).encode()) == CLEAN
    assert read(CLEAN.encode("utf-8-sig") * 2 + b"\x1a") == CLEAN * 2


def test_a_legacy_encoding_must_be_named(read):
    data = "one\ncafé\n".encode("cp1252")
    with pytest.raises(ValueError, match=r"is not text in UTF-8.*--encoding"):
        read(data)
    assert read(data, encoding="cp1252") == "one\ncafé\n"
    with pytest.raises(ValueError, match=r"read as ascii.*UTF-8, and leave --encoding out"):
        read(data, encoding="ascii")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(b"words")[:-3], "is cut short"),
        (bz2.compress(b"words"), "Unpack an archive"),
        (b"some words\0and more\n" * 20, "is not text"),
        (b"some words \0and more\n" * 20, "is not text"),
        (CLEAN.encode("utf-16")[:-1], "is not text"),
    ],
)
def test_files_without_text(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_a_path_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"--text .*absent can't be read"):
        Source(tmp_path / "absent").read(Notes())
