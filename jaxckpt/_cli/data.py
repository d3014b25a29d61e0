"""What a run learns from, and what it holds out.

A step's batch depends only on the seed and the step's number, so a resumed run needs no position.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt._cli.chat import Example
from jaxckpt._cli.records import Records

_MOST_HELD_OUT = 32


class Batch(NamedTuple):
    """Sequences of inputs and one last target, and each target's weight in the loss."""

    tokens: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, examples: Sequence[Example], size: int, length: int) -> "Batch":
        """Pads on the right, which no earlier token sees. The weights add up to 1."""
        tokens, scored = np.zeros((2, size, length + 1), np.int32)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)], scored[row, : len(example.tokens)] = example
        return cls(tokens, (scored[:, 1:] / scored[:, 1:].sum()).astype(np.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """Either a text, of which each step takes random windows, or examples, taken in epochs.

    Attributes:
        length: The inputs in a sequence.
        held_out: Examples that are never trained on.
        notes: What was cut or left out, in words.
    """

    length: int
    seed: int
    held_out: list[Example]
    text: np.ndarray | None = None
    examples: Sequence[Example] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.text is not None:
            return f"{len(self.text):,} tokens"
        scored = sum(int(example.scored[1:].sum()) for example in self.examples)
        return f"{len(self.examples):,} sequences with {scored:,} tokens to learn"

    def batch(self, step: int, size: int) -> Batch:
        """The batch of a step, counted from 1."""
        if self.text is not None:
            rng = np.random.default_rng([self.seed, step])
            starts = rng.integers(len(self.text) - self.length, size=size)
            chosen = [_all_scored(self.text[at : at + self.length + 1]) for at in starts]
        else:
            count = len(self.examples)
            places = (divmod(at, count) for at in range((step - 1) * size, step * size))
            chosen = [self.examples[_order(self.seed, epoch, count)[at]] for epoch, at in places]
        return Batch.of(chosen, size, self.length)

    def held_out_batches(self, size: int) -> Iterator[tuple[Batch, float]]:
        """The held-out examples, each batch with its share of their scored tokens."""
        counts = [example.scored[1:].sum() for example in self.held_out]
        for at in range(0, len(counts), size):
            share = sum(counts[at : at + size]) / sum(counts)
            yield Batch.of(self.held_out[at : at + size], size, self.length), float(share)

    def digest(self) -> str:
        """A hash of all the tokens, and of which are scored."""
        total = hashlib.sha256(b"" if self.text is None else np.ascontiguousarray(self.text).data)
        for example in (*self.examples, *self.held_out):
            total.update(example.tokens.astype("<i4").tobytes() + example.scored.tobytes())
        return total.hexdigest()[:16]


def of_text(tokens: np.ndarray, *, length: int, held_out: int | None, seed: int) -> Data:
    """A text, with its last `held_out` sequences set apart."""
    count = _count_held_out(held_out, len(tokens) // (length + 1))
    end = len(tokens) - count * (length + 1)
    if end <= length:
        also = f" with --held-out {count}" * bool(count)
        raise ValueError(
            f"The text is too short: it has {len(tokens)} tokens, and --seq-len {length}{also} "
            f"needs {(count + 1) * (length + 1)}. Use a longer --text or a smaller --seq-len."
        )
    apart = [_all_scored(row) for row in tokens[end:].reshape(count, length + 1)]
    return Data(length, seed, apart, text=tokens[:end])


def of_records(records: Records, *, length: int, held_out: int | None, seed: int) -> Data:
    """Texts are joined and cut into full sequences. A conversation has a sequence to itself."""
    joined = np.concatenate(records.texts or [np.zeros(0, np.int32)])
    starts = range(0, len(joined) - 1, length)
    groups = [[_all_scored(joined[at : at + length + 1])] for at in starts]
    shortened, lost = [], []
    for line, examples in records.conversations:
        cut = [Example(*(part[: length + 1] for part in example)) for example in examples]
        if kept := [example for example in cut if example.scored[1:].any()]:
            groups.append(kept)
        if any(len(example.tokens) > length + 1 for example in examples) or not kept:
            (shortened if kept else lost).append(line)
    if not groups:
        raise ValueError(f"No reply starts within --seq-len {length} tokens. Raise it.")
    count = _count_held_out(held_out, len(groups))
    if count >= len(groups):
        raise ValueError(f"--held-out {count} leaves none of {len(groups)} sequences. Lower it.")
    # Files are often sorted, so their end is no fair sample. Every seed holds out the same ones.
    apart = set(np.random.default_rng(0).permutation(len(groups))[:count].tolist())
    notes = tuple(
        f"Conversations {fate} --seq-len {length}: {len(lines):,}, the first at line {lines[0]}"
        for lines, fate in ((shortened, "cut at"), (lost, "left out, with no reply within"))
        if lines
    )
    return Data(
        length,
        seed,
        [example for i in sorted(apart) for example in groups[i]],
        examples=[example for i, group in enumerate(groups) if i not in apart for example in group],
        notes=notes,
    )


def _count_held_out(given: int | None, sequences: int) -> int:
    """By default a twentieth, and one as soon as that is no more than a fifth."""
    usual = min(max(sequences // 20, int(sequences >= 5)), _MOST_HELD_OUT)
    return usual if given is None else given


def _all_scored(tokens: np.ndarray) -> Example:
    return Example(tokens, np.ones(len(tokens), bool))


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
