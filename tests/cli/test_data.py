import numpy as np
import pytest

from jaxckpt._cli.chat import Example
from jaxckpt._cli.corpus import Corpus
from jaxckpt._cli.data import of_corpus, of_text
from jaxckpt._cli.notes import Notes


def conversation(line, prompt, reply):
    tokens = np.full(prompt + reply, line)
    return f"line {line}", [Example(tokens, np.arange(len(tokens)) >= prompt)]


def test_windows_cover_the_text_up_to_what_is_held_out():
    data = of_text(np.arange(10), length=3, held_out=1, seed=0)
    assert set(map(tuple, data.batch(1, 50).tokens)) == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}
    assert [example.tokens.tolist() for example in data.held_out] == [[6, 7, 8, 9]]


def test_an_epoch_has_each_conversation_once_and_none_that_is_held_out():
    corpus = Corpus([], [conversation(line, 2, 1 + line % 3) for line in range(1, 41)])
    data = of_corpus(corpus, Notes(), length=8, held_out=None, seed=0)
    held = [example.tokens[0] for example in data.held_out]
    first, second = np.concatenate([data.batch(n, 4).tokens[:, 0] for n in range(1, 20)]).reshape(
        2, -1
    )
    assert len(held) == 2 and first.tolist() != second.tolist()
    assert sorted([*first, *held]) == sorted([*second, *held]) == list(range(1, 41))


def test_every_held_out_reply_token_weighs_the_same():
    corpus = Corpus([], [conversation(line, 2, line) for line in range(1, 7)])
    data = of_corpus(corpus, Notes(), length=8, held_out=5, seed=0)
    weights = np.concatenate([share * batch.weights for batch, share in data.held_out_batches(2)])
    assert not weights[:, 0].any() and not weights[5].any()
    np.testing.assert_allclose(weights[weights > 0], 1 / np.count_nonzero(weights), rtol=1e-6)


def test_joined_texts_have_every_token_as_a_target_once():
    data = of_corpus(
        Corpus([np.arange(6), np.arange(6, 11)], []), Notes(), length=4, held_out=0, seed=0
    )
    tokens, weights, _ = data.batch(1, 3)
    assert sorted(tokens[:, 1:][weights > 0]) == list(range(1, 11))


def test_what_doesnt_fit_the_length_is_reported():
    corpus = Corpus([], [conversation(1, 2, 2), conversation(2, 2, 9), conversation(3, 9, 2)])
    notes = Notes()
    data = of_corpus(corpus, notes, length=4, held_out=0, seed=0)
    assert [len(example.tokens) for example in data.examples] == [4, 5]
    assert notes.lines() == [
        "Conversations cut at --seq-len 4: 1, the first at line 2",
        "Conversations left out, with no reply within --seq-len 4: 1, the first at line 3",
    ]
    with pytest.raises(ValueError, match="No reply starts within --seq-len 1"):
        of_corpus(corpus, Notes(), length=1, held_out=0, seed=0)
    with pytest.raises(ValueError, match="--held-out 2 leaves none"):
        of_corpus(corpus, Notes(), length=4, held_out=2, seed=0)


def test_an_epoch_of_prose_has_every_token_as_a_target():
    data = of_text(np.arange(23), length=4, held_out=0, seed=0, in_epochs=True)
    assert (data.steps_for(1, 2), data.steps_for(0.5, 2), data.steps_for(2.1, 2)) == (3, 2, 7)
    targets = [data.batch(step, 2).tokens[:, 1:] for step in (1, 2, 3)]
    assert set(np.ravel(targets)) == set(range(1, 23))
    assert data.coverage(3, 2).endswith("6 sequences: 1 epochs, which see 100% of the data")
    assert data.coverage(1, 3).endswith("0.5 epochs, which see 50% of the data")


def test_the_share_that_random_windows_see_is_the_one_that_is_said():
    data = of_text(np.arange(20_000), length=10, held_out=0, seed=0)
    seen = np.unique([data.batch(step, 100).tokens[:, 1:] for step in range(1, 21)])
    assert data.coverage(20, 100).endswith("1 epochs, which see about 63.2% of the data")
    assert len(seen) / 20_000 == pytest.approx(0.632, abs=0.02)


def test_one_long_conversation_lengthens_only_its_own_batch():
    short = [conversation(line, 10, 20) for line in range(1, 100)]
    options = {"length": 2048, "held_out": 0, "seed": 0}
    data = of_corpus(Corpus([], [*short, conversation(100, 1000, 1000)]), Notes(), **options)
    assert data.lengths(50, 2) == [64, 2048]
    assert sorted(data.batch(step, 2).lengths.sum() for step in range(1, 51))[-2:] == [58, 2028]
    even = [conversation(line, 1800, line) for line in range(1, 200)]
    assert of_corpus(Corpus([], even), Notes(), **options).lengths(50, 2) == [2048]
