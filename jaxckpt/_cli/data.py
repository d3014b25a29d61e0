"""What a run learns from, and what it holds out.

A step's batch depends only on the seed and the step's number, so a resumed run needs no position.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._cli.chat import Example
from jaxckpt._cli.corpus import Corpus
from jaxckpt._cli.notes import Notes

_MOST_HELD_OUT = 32
# Each length costs a plan and a compile, so it must spare a good share of the tokens.
_MOST_LENGTHS, _WORTH_A_LENGTH = 3, 0.25
_STEPS_SAMPLED = 1000


class Batch(NamedTuple):
    """Sequences of inputs and one last target, each target's weight, and each row's real inputs."""

    tokens: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, examples: Sequence[Example], size: int, length: int) -> "Batch":
        """Pads on the right, which no earlier token sees. The weights add up to 1."""
        tokens, scored = np.zeros((2, size, length + 1), np.int32)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)], scored[row, : len(example.tokens)] = example
        weights = (scored[:, 1:] / scored[:, 1:].sum()).astype(np.float32)
        return cls(tokens, weights, np.array([len(example.tokens) - 1 for example in examples]))

    def at(self, length: int) -> "Batch":
        """The same with less padding."""
        return Batch(self.tokens[:, : length + 1], self.weights[:, :length], self.lengths)


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """Either a text, of which each step takes random windows, or examples, taken in epochs.

    Attributes:
        length: The most inputs in a sequence.
        held_out: Examples that are never trained on.
        is_prose: Whether every sequence is full, and all of its tokens are scored.
    """

    length: int
    seed: int
    held_out: list[Example]
    text: np.ndarray | None = None
    examples: Sequence[Example] = ()
    is_prose: bool = False

    def __str__(self) -> str:
        if self.text is not None:
            return f"{len(self.text):,} tokens"
        scored = sum(int(example.scored[1:].sum()) for example in self.examples)
        return f"{len(self.examples):,} sequences with {scored:,} tokens to learn"

    def batch(self, step: int, size: int) -> Batch:
        """The batch of a step, counted from 1."""
        return Batch.of(self._chosen(step, size), size, self.length)

    def first_batches(self, count: int, size: int) -> Iterator[Batch]:
        """The batches of the first steps."""
        for step in range(1, count + 1):
            yield Batch.of(self._chosen(step, size), size, self.length)

    def held_out_batches(self, size: int) -> Iterator[tuple[Batch, float]]:
        """The held-out examples, each batch with its share of their scored tokens."""
        counts = [example.scored[1:].sum() for example in self.held_out]
        for at in range(0, len(counts), size):
            share = sum(counts[at : at + size]) / sum(counts)
            yield Batch.of(self.held_out[at : at + size], size, self.length), float(share)

    def steps_for(self, epochs: float, size: int) -> int:
        """The fewest steps that go through the examples so many times."""
        return max(math.ceil(round(epochs * len(self.examples) / size, 6)), 1)

    def coverage(self, steps: int, size: int) -> str:
        """A sentence on how much of the data a run will see."""
        drawn = f"The run's {steps:,} steps take {steps * size:,} sequences"
        if self.text is not None:
            places = len(self.text) - self.length
            seen = 1 - (1 - min(self.length / places, 1)) ** (steps * size)
            epochs = steps * size * self.length / len(self.text)
            drawn += f" at random: {epochs:.3g} epochs"
            return f"{drawn}, which see about {_percent(seen)} of the data"
        epochs = steps * size / len(self.examples)
        return f"{drawn}: {epochs:.3g} epochs, which see {_percent(min(epochs, 1))} of the data"

    def lengths(self, steps: int, size: int) -> list[int]:
        """A few rising lengths to pad batches to, so that a long example slows only its own step.

        If one batch in 50 needs 2,048 tokens and the rest need up to 128, they are [128, 2048].
        Starting from the full length, it adds whichever spares the most tokens.
        """
        if self.is_prose:
            return [self.length]
        sampled = range(1, min(steps, _STEPS_SAMPLED) + 1)
        needs = [min(padded(longest(self._chosen(step, size))), self.length) for step in sampled]

        def tokens(lengths: list[int]) -> int:
            return int(np.take(lengths, np.searchsorted(lengths, needs)).sum())

        lengths = [self.length]
        while len(lengths) < _MOST_LENGTHS:
            more = min((sorted({*lengths, need}) for need in sorted(set(needs))), key=tokens)
            if tokens(more) > (1 - _WORTH_A_LENGTH) * tokens(lengths):
                break
            lengths = more
        return lengths

    def digest(self) -> str:
        """A hash of all the tokens, and of which are scored."""
        total = hashlib.sha256(b"" if self.text is None else np.ascontiguousarray(self.text).data)
        for example in (*self.examples, *self.held_out):
            total.update(example.tokens.astype("<i4").tobytes() + example.scored.tobytes())
        return total.hexdigest()[:16]

    def _chosen(self, step: int, size: int) -> list[Example]:
        if self.text is not None:
            rng = np.random.default_rng([self.seed, step])
            starts = rng.integers(len(self.text) - self.length, size=size)
            return [_all_scored(self.text[at : at + self.length + 1]) for at in starts]
        count = len(self.examples)
        places = (divmod(at, count) for at in range((step - 1) * size, step * size))
        return [self.examples[_order(self.seed, epoch, count)[at]] for epoch, at in places]


def longest(examples: Iterable[Example]) -> int:
    """The most inputs that one of them has."""
    return max((len(example.tokens) - 1 for example in examples), default=0)


def padded(length: int) -> int:
    """Kernels are fastest at multiples of 64."""
    return math.ceil(length / 64) * 64


def of_text(
    tokens: np.ndarray, *, length: int, held_out: int | None, seed: int, in_epochs: bool = False
) -> Data:
    """A text, with its last `held_out` sequences set apart.

    Random windows would miss a third of it in an epoch, so for epochs it is cut into sequences.
    The last of those overlaps the one before.
    """
    count = _count_held_out(held_out, len(tokens) // (length + 1))
    end = len(tokens) - count * (length + 1)
    if end <= length:
        also = f" with --held-out {count}" if count else ""
        raise ValueError(
            f"The text is too short: it has {len(tokens)} tokens, and --seq-len {length}{also} "
            f"needs {(count + 1) * (length + 1)}. Use a longer --text or a smaller --seq-len."
        )
    apart = [_all_scored(row) for row in tokens[end:].reshape(count, length + 1)]
    if not in_epochs:
        return Data(length, seed, apart, text=tokens[:end], is_prose=True)
    starts = (min(at, end - length - 1) for at in range(0, end - 1, length))
    examples = [_all_scored(tokens[at : at + length + 1]) for at in starts]
    return Data(length, seed, apart, examples=examples, is_prose=True)


def of_corpus(
    corpus: Corpus, notes: Notes, *, length: int, held_out: int | None, seed: int
) -> Data:
    """Texts are joined and cut into full sequences. A conversation has a sequence to itself."""
    joined = np.concatenate(corpus.texts or [np.zeros(0, np.int32)])
    starts = range(0, len(joined) - 1, length)
    groups = [[_all_scored(joined[at : at + length + 1])] for at in starts]
    for place, examples in corpus.conversations:
        cut = [Example(*(part[: length + 1] for part in example)) for example in examples]
        if not (kept := [example for example in cut if example.scored[1:].any()]):
            notes.add(f"Conversations left out, with no reply within --seq-len {length}", place)
            continue
        groups.append(kept)
        if longest(examples) > length:
            notes.add(f"Conversations cut at --seq-len {length}", place)
    if not groups:
        raise ValueError(f"No reply starts within --seq-len {length} tokens. Raise it.")
    count = _count_held_out(held_out, len(groups))
    if count >= len(groups):
        raise ValueError(f"--held-out {count} leaves none of {len(groups)} sequences. Lower it.")
    # Files are often sorted, so their end is no fair sample. Every seed holds out the same ones.
    apart = set(np.random.default_rng(0).permutation(len(groups))[:count].tolist())
    return Data(
        length,
        seed,
        [example for i in sorted(apart) for example in groups[i]],
        examples=[example for i, group in enumerate(groups) if i not in apart for example in group],
    )


def _count_held_out(given: int | None, sequences: int) -> int:
    """By default a twentieth, and one as soon as that is no more than a fifth."""
    if given is not None:
        return given
    return 0 if sequences < 5 else min(max(sequences // 20, 1), _MOST_HELD_OUT)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _all_scored(tokens: np.ndarray) -> Example:
    return Example(tokens, np.ones(len(tokens), bool))


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
