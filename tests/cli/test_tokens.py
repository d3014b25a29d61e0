import json

import numpy as np
import pytest

from jaxckpt._cli.text import builtin_text
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin
from tests.cli.chatting import save_tokenizer


@pytest.fixture
def words(tmp_path):
    """A tokenizer of two letters, saved with truncation on."""
    stored = {
        "version": "1.0",
        "truncation": {
            "max_length": 2,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    }
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(stored))
    return Origin(tmp_path)


def test_a_saved_truncation_is_ignored(words):
    assert Tokenizer(words, 3).encode("abbaab").tolist() == [2, 1, 0, 2]


def test_a_tokenizer_that_doesnt_fit(words):
    with pytest.raises(ValueError, match="gives token 2, but the model has vocab_size=2"):
        Tokenizer(words, 2).encode("ab")
    words.locate("tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="is not a tokenizer"):
        Tokenizer(words, 3).encode("ab")


def test_only_a_byte_level_model_can_lack_a_tokenizer(tmp_path):
    assert Tokenizer(Origin(tmp_path), 256).files == {}
    assert Tokenizer(None, 256).encode("é").tolist() == [0xC3, 0xA9]
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        Tokenizer(Origin(tmp_path), 50257)


@pytest.mark.torch
@pytest.mark.hub
def test_tokenizing_in_pieces_gives_the_tokens_of_transformers():
    import transformers

    name, text = "distilbert/distilgpt2", builtin_text()
    found = Tokenizer(Origin(name), 50257).encode(text)
    assert found.tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids


def test_a_long_document_reaches_the_tokenizer_in_pieces(tmp_path, monkeypatch):
    save_tokenizer(tmp_path)
    tokenizer, sizes = Tokenizer(Origin(tmp_path), 50), []

    def ids(text, *, special):
        sizes.append(len(text))
        return np.ones(1, int) if text == "</s>" else np.frombuffer(text.encode(), np.uint8)

    monkeypatch.setattr(tokenizer, "_ids", ids)
    text = "two words\n" * 20_000 + "x" * 2_500_000
    assert tokenizer.encode_document(text).astype(np.uint8).tobytes() == text.encode() + b"\1"
    assert max(sizes) <= 1_000_000
