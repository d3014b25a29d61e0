import numpy as np
import pytest

from jaxckpt._cli.chat import Example
from jaxckpt._cli.data import of_records, of_text
from jaxckpt._cli.records import Records


def conversation(line, prompt, reply):
    tokens = np.full(prompt + reply, line)
    return line, [Example(tokens, np.arange(len(tokens)) >= prompt)]


def test_windows_cover_the_text_up_to_what_is_held_out():
    data = of_text(np.arange(10), length=3, held_out=1, seed=0)
    assert set(map(tuple, data.batch(1, 50).tokens)) == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}
    assert [example.tokens.tolist() for example in data.held_out] == [[6, 7, 8, 9]]


def test_an_epoch_has_each_conversation_once_and_none_that_is_held_out():
    records = Records([], [conversation(line, 2, 1 + line % 3) for line in range(1, 41)])
    data = of_records(records, length=8, held_out=None, seed=0)
    held = [example.tokens[0] for example in data.held_out]
    first, second = np.concatenate([data.batch(n, 4).tokens[:, 0] for n in range(1, 20)]).reshape(
        2, -1
    )
    assert len(held) == 2 and first.tolist() != second.tolist()
    assert sorted([*first, *held]) == sorted([*second, *held]) == list(range(1, 41))


def test_every_held_out_reply_token_weighs_the_same():
    records = Records([], [conversation(line, 2, line) for line in range(1, 7)])
    data = of_records(records, length=8, held_out=5, seed=0)
    weights = np.concatenate([share * batch.weights for batch, share in data.held_out_batches(2)])
    assert not weights[:, 0].any() and not weights[5].any()
    np.testing.assert_allclose(weights[weights > 0], 1 / np.count_nonzero(weights), rtol=1e-6)


def test_joined_texts_have_every_token_as_a_target_once():
    data = of_records(Records([np.arange(6), np.arange(6, 11)], []), length=4, held_out=0, seed=0)
    tokens, weights = data.batch(1, 3)
    assert sorted(tokens[:, 1:][weights > 0]) == list(range(1, 11))


def test_what_doesnt_fit_the_length_is_reported():
    records = Records([], [conversation(1, 2, 2), conversation(2, 2, 9), conversation(3, 9, 2)])
    data = of_records(records, length=4, held_out=0, seed=0)
    assert [len(example.tokens) for example in data.examples] == [4, 5]
    assert data.notes == (
        "Conversations cut at --seq-len 4: 1, the first at line 2",
        "Conversations left out, with no reply within --seq-len 4: 1, the first at line 3",
    )
    with pytest.raises(ValueError, match="No reply starts within --seq-len 1"):
        of_records(records, length=1, held_out=0, seed=0)
    with pytest.raises(ValueError, match="--held-out 2 leaves none"):
        of_records(records, length=4, held_out=2, seed=0)
