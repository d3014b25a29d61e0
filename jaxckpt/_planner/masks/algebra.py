"""Masks as formulas, which the compiled step evaluates for each batch.

A mask marks some elements of a value. It is a set of factors that must all be true, and each factor
is a boolean array, its term, laid along some axes of the value. So for scores of shape (batch,
heads, queries, keys), "a scored query and a key that it sees" is `{scored: (0, 2), sees: (2, 3)}`.

A mask may mark too much, and never too little. So dropping a factor is always safe.
"""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Factor(NamedTuple):
    """A term by its number, and the axis of the value that each of the term's axes lies along."""

    term: int
    axes: tuple[int, ...]


Mask = frozenset[Factor]
EVERYWHERE: Mask = frozenset()
NOWHERE: Mask = frozenset({Factor(0, ())})


class Kind(enum.Enum):
    """What a term computes, and what its `detail` is."""

    FALSE = "Nothing is marked."
    TEST = "Compares a value of the graph with a number: (value, comparison, number)."
    ANY = "Whether any operand is true, anywhere along further axes: their extents."
    BAND = "Whether a key is at most so far before and after its query: (left, right)."
    NOT = "The opposite of its operand."
    RESHAPE = "Its operand in another shape: the shape that it had."
    MOVED = "Where a node moves the marked elements to, or from: a `Move`."
    CARRIED = "What a loop's carry has at any step: (its `Fixpoint`'s number, its place there)."


class Term(NamedTuple):
    """A boolean array with no axis of extent 1.

    Attributes:
        of_batch: Whether it can tell padding from data. A causal mask, for one, can't.
    """

    kind: Kind
    shape: tuple[int, ...]
    operands: tuple[Mask, ...] = ()
    detail: Any = None
    of_batch: bool = False


class Move(NamedTuple):
    """A node applied to masks, or its transpose is.

    Attributes:
        shapes: Those of its operands and results, with 1 for an axis that no mask varies along.
        wanted: The place among those of the mask that is computed.
    """

    node: int
    shapes: tuple[tuple[int, ...], ...]
    wanted: int


class Fixpoint(NamedTuple):
    """`CARRIED` terms, which start as their operands and gain `following`, `steps` times."""

    terms: tuple[int, ...]
    following: tuple[Mask, ...]
    steps: int


def renamed(mask: Mask, axes: Mapping[int, int] | Sequence[int]) -> Mask:
    """The same mask along other axes."""
    return frozenset(Factor(term, tuple(axes[d] for d in own)) for term, own in mask)


def both(*masks: Mask) -> Mask:
    """The elements that all of `masks` mark."""
    return NOWHERE if NOWHERE in masks else EVERYWHERE.union(*masks)


def axes_of(*masks: Mask) -> list[int]:
    """The axes that masks vary along, in an order that does not depend on their layout."""
    return list(dict.fromkeys(d for mask in masks for factor in sorted(mask) for d in factor.axes))


def long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of a shape that a mask can vary along."""
    return tuple(d for d, extent in enumerate(shape) if extent != 1)


class Algebra:
    """The terms of one step. Equal terms are one, and a term's operands come before it."""

    def __init__(self) -> None:
        self.terms = [Term(Kind.FALSE, ())]
        self.fixpoints: list[Fixpoint] = []
        self._numbers: dict[Term, int] = {}
        self._complements: set[frozenset[int]] = set()

    def mask(self, term: Term, axes: Iterable[int]) -> Mask:
        """The mask of one factor."""
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return frozenset({Factor(self._numbers[term], tuple(axes))})

    def of_batch(self, *masks: Iterable[Factor]) -> bool:
        return any(self.terms[factor.term].of_batch for mask in masks for factor in mask)

    def reached(self, masks: Iterable[Mask]) -> list[Term]:
        """The terms that some masks are computed from."""
        found, queue = set[int](), list(masks)
        for mask in queue:
            for number in {factor.term for factor in mask} - found:
                found.add(number)
                queue += (term := self.terms[number]).operands
                if term.kind is Kind.CARRIED:
                    queue += self.fixpoints[term.detail[0]].following
        return [self.terms[number] for number in found]

    def extents(self, *masks: Mask) -> dict[int, int]:
        """The extent of each axis that masks vary along."""
        factors = (factor for mask in masks for factor in mask)
        pairs = (zip(axes, self.terms[term].shape, strict=True) for term, axes in factors)
        return {axis: extent for pair in pairs for axis, extent in pair}

    def note_complements(self, a: Mask, b: Mask) -> None:
        """Records that each element is marked by at least one of two masks."""
        if len(a) == len(b) == 1 and axes_of(a) == axes_of(b):
            self._complements.add(frozenset(factor.term for factor in a | b))

    def either(self, *masks: Mask) -> Mask:
        """The elements that any of `masks` marks."""
        found = NOWHERE
        for mask in masks:
            found = self._union(found, mask)
        return found

    def _union(self, a: Mask, b: Mask) -> Mask:
        if self._is_within(a, b):
            return b
        if self._is_within(b, a):
            return a
        common, a, b = a & b, a - b, b - a
        terms = frozenset(factor.term for factor in a | b)
        if terms in self._complements and axes_of(a) == axes_of(b):
            return common
        return common | self.any((a, b), ())

    def _is_within(self, a: Mask, b: Mask, depth: int = 3) -> bool:
        """Whether `b` plainly marks all that `a` does. A miss costs only one more term."""
        if a == NOWHERE:
            return True
        for factor in b - a:
            term = self.terms[factor.term]
            is_union = term.kind is Kind.CARRIED or (term.kind is Kind.ANY and not term.detail)
            parts = (renamed(part, factor.axes) for part in term.operands)
            if not (depth and is_union and any(self._is_within(a, p, depth - 1) for p in parts)):
                return False
        return True

    def any(self, masks: Sequence[Mask], hidden: Collection[int]) -> Mask:
        """Exactly where one of `masks` is true, at some place along the `hidden` axes."""
        masks, extents = sorted(masks, key=sorted), self.extents(*masks)
        kept = [d for d in axes_of(*masks) if d not in hidden]
        gone = [d for d in axes_of(*masks) if d in hidden]
        places = {d: i for i, d in enumerate((*kept, *gone))}
        term = Term(
            Kind.ANY,
            tuple(extents[d] for d in kept),
            tuple(renamed(mask, places) for mask in masks),
            tuple(extents[d] for d in gone),
            self.of_batch(*masks),
        )
        return self.mask(term, kept)

    def opposite(self, mask: Mask) -> Mask:
        """Exactly the elements that a mask of one factor leaves out."""
        ((number, axes),) = mask
        term = self.terms[number]
        own = frozenset({Factor(number, tuple(range(len(axes))))})
        return self.mask(Term(Kind.NOT, term.shape, (own,), None, term.of_batch), axes)

    def projected(self, mask: Mask, axes: Mapping[int, int]) -> Mask:
        """A mask on fewer axes, under new numbers. A place is marked if any element there is."""
        if mask == NOWHERE:
            return mask
        found = {factor for factor in mask if all(d in axes for d in factor.axes)}
        # Factors that share an axis which goes must be true at the same place along it.
        groups: list[Mask] = []
        for factor in sorted(mask - found):
            own = set(factor.axes).difference(axes)
            linked = [group for group in groups if not own.isdisjoint(axes_of(group))]
            groups = [*(g for g in groups if g not in linked), both(frozenset({factor}), *linked)]
        for group in groups:
            hidden = set(axes_of(group)).difference(axes)
            # A single boolean skips no rows, and nor does one that is the same for every batch.
            if self.of_batch(group) and len(hidden) < len(axes_of(group)):
                found |= self.any((group,), hidden)
        return renamed(frozenset(found), axes)

    def reshaped(self, factor: Factor, old: Mapping[int, int], new: Mapping[int, int]) -> Mask:
        """A factor that lies within the `old` axes, once those have become the `new` ones.

        Both give each axis its extent, in order.
        """
        term, shape = self.terms[factor.term], tuple(new.values())
        if term.kind is Kind.RESHAPE and factor.axes == tuple(old) and term.detail == shape:
            return renamed(term.operands[0], tuple(new))
        own = renamed(frozenset({factor}), {d: i for i, d in enumerate(old)})
        return self.mask(Term(Kind.RESHAPE, shape, (own,), tuple(old.values()), term.of_batch), new)
