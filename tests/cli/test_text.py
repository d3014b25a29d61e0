import gzip
import unicodedata

import pytest

from jaxckpt._cli.text import read_text

CLEAN = "The café sold “crème brûlée”.\n\n\t汉字 and 🎨 too.\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "text").write_bytes(data)
        return read_text(tmp_path / "text", **options)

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


def test_a_mark_outranks_a_named_encoding(read):
    assert read(CLEAN.encode("utf-8-sig"), encoding="cp1252") == CLEAN


@pytest.mark.parametrize("end", ["", " "])
def test_text_in_a_legacy_encoding_is_not_taken_for_utf_16(read, end):
    for text, encoding in (
        ("The café sold crème brûlée.\n", "cp1252"),
        ("Привет, мир.\n", "cp1251"),
    ):
        with pytest.raises(ValueError, match="is not utf-8"):
            read((text * 20 + end).encode(encoding))


def test_invisible_differences(read):
    assert read(unicodedata.normalize("NFD", CLEAN).encode()) == CLEAN
    assert read(CLEAN.encode("utf-8-sig") * 2 + b"\x1a") == CLEAN * 2


def test_a_legacy_encoding_must_be_named(read):
    data = "one\ncafé\n".encode("cp1252")
    with pytest.raises(ValueError, match=r"line 2 has the byte 0xe9.*--encoding"):
        read(data)
    assert read(data, encoding="cp1252") == "one\ncafé\n"
    with pytest.raises(ValueError, match="--encoding klingon is unknown"):
        read(data, encoding="klingon")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(b"words", mtime=0), "not an archive"),
        (b"some words\0and more\n" * 20, "NUL characters"),
        (b"some words \0and more\n" * 20, "NUL characters"),
        (CLEAN.encode("utf-16")[:-1], "is not utf-8: line 1"),
    ],
)
def test_files_without_text(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"--text .*absent can't be read"):
        read_text(tmp_path / "absent")
    with pytest.raises(IsADirectoryError, match="Name a text file"):
        read_text(tmp_path)
