"""One mask for each carry of a scan, that holds at all of its steps.

If the last layer is needed at the scored tokens, the one before is needed at all that those see,
and so on. No formula is known for where that ends, so the step itself repeats the layer's rule on
the booleans until they stop changing.
"""

from collections.abc import Callable, Sequence

from jaxckpt._planner.masks.algebra import (
    EVERYWHERE,
    Algebra,
    Fixpoint,
    Kind,
    Mask,
    Term,
    renamed,
)


def settled(
    algebra: Algebra,
    initial: Sequence[Mask],
    steps: int,
    step: Callable[[Sequence[Mask]], Sequence[Mask]],
) -> list[Mask]:
    """Masks that take in `initial`, and all that up to `steps` calls of `step` make of them.

    The last call of `step` is on the masks that are returned.
    """
    # The extent of each axis, for the carries whose masks have been seen to change.
    growing: dict[int, dict[int, int]] = {}
    masks = list(initial)
    while True:
        number = len(algebra.fixpoints)
        algebra.fixpoints.append(Fixpoint((), (), steps))
        places = {i: {d: k for k, d in enumerate(sorted(axes))} for i, axes in growing.items()}
        for k, (i, axes) in enumerate(growing.items()):
            shape = tuple(axes[d] for d in places[i])
            term = Term(Kind.CARRIED, shape, (renamed(initial[i], places[i]),), (number, k), True)
            masks[i] = algebra.mask(term, places[i])
        following, done = step(masks), True
        for i, mask in enumerate(following):
            joined = algebra.either(masks[i], mask)
            if joined == masks[i]:
                continue
            axes = algebra.extents(masks[i], mask)
            if not algebra.of_batch(joined):
                masks[i], done = EVERYWHERE, False
                growing.pop(i, None)
            elif growing.get(i) != axes:
                growing[i], done = axes, False
        if done:
            terms = tuple(min(masks[i]).term for i in growing)
            gains = tuple(renamed(following[i], places[i]) for i in growing)
            algebra.fixpoints[number] = Fixpoint(terms, gains, steps)
            return masks


def of_one_step(algebra: Algebra, mask: Mask, rank: int) -> Mask:
    """What the mask of a stack of `rank` axes marks in any of its rows."""
    return algebra.projected(mask, {d: d - 1 for d in range(1, rank)})


def of_stack(mask: Mask, rank: int) -> Mask:
    """The mask of one step's value, for each row of a stack of `rank` axes."""
    return renamed(mask, range(1, rank))
