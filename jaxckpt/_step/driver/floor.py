"""What fills a step's memory when no plan keeps its limit, and what the user can change."""

import collections
from collections.abc import Collection, Iterator

from jaxckpt._base.sizes import format_size
from jaxckpt._planner.driver.budget import Request
from jaxckpt._planner.driver.faults import described, tolerating
from jaxckpt._planner.driver.refusal import Floor
from jaxckpt._planner.driver.search import Trial
from jaxckpt._step.driver.boundary import Boundary
from jaxckpt._step.driver.constants import closed_over, closed_over_bytes
from jaxckpt._step.driver.describe import Description, HeldArray
from jaxckpt._step.driver.variants import Variants

_MOST_NAMED = 5
# Less than this share of the memory is not worth a word.
_WORTH_SAYING = 0.01


def floor_of(variants: Variants, least: Trial, request: Request) -> Floor:
    """Why the `least` of a step's programs needs no less."""
    boundary, description = variants.boundary, Description(variants, least.choice)
    hosted = variants.program(least.choice).hosted
    held = list(_ends(boundary, hosted if boundary.target.quirks.separate_host_memory else ()))
    with tolerating("A plan can't be described in full"):
        held += description.temporaries()
    sizes = collections.Counter[str]()
    for label, _, size in held:
        sizes[label] += size
    worth = _WORTH_SAYING * least.memory
    named = [(label, size) for label, size in sizes.most_common(_MOST_NAMED) if size >= worth]
    largest = [f"{label} ({format_size(size)})" for label, size in named]
    # The estimates can't see all that the compiler stores, so they may add up to much less.
    if (rest := least.memory - sum(size for _, size in named)) > least.memory / 4:
        largest.append(f"other temporaries ({format_size(rest)})")
    of_the_model = _shapes_of_the_model(boundary)
    fixed = sum(size for _, shape, size in held if shape in of_the_model)
    fixes = list(_fixes(variants, request, worth))
    return Floor(largest, min(fixed, least.memory), fixes, described(description.obstacles))


def _ends(boundary: Boundary, hosted: Collection[int]) -> Iterator[HeldArray]:
    """What the card holds for the whole step: arguments, constants, and results with no donor."""
    for i in (i for i in boundary.arrays if i not in hosted):
        yield HeldArray(
            f"the argument {boundary.names[i]}", boundary.types[i].shape, boundary.size(i)
        )
    for aval, size in closed_over(boundary.closed):
        yield HeldArray(
            f"{aval.str_short(short_dtypes=True)} that the step closes over", aval.shape, size
        )
    offloaded = boundary.hosted_outputs(hosted)
    for o, aval in enumerate(boundary.closed.out_avals):
        if o not in boundary.reuses and o not in offloaded:
            name = f"the new {boundary.names[boundary.feeds[o]]}" if o in boundary.feeds else ""
            yield HeldArray(name or "the results", getattr(aval, "shape", ()), boundary.out_size(o))


def _shapes_of_the_model(boundary: Boundary) -> set[tuple[int, ...]]:
    """The shapes of the weights and the state, and so of their gradients too.

    The batch is taken to be the last argument whose arrays are all as long as each other and that
    no result replaces, with any others like it. Every other input is the model's.
    """
    state = {boundary.names[i] for i in boundary.feeds.values() if boundary.donated[i]}
    lengths = collections.defaultdict(set)
    for i in boundary.arrays:
        like = boundary.types[i]
        # A random key of the older kind is a pair of integers.
        if like.shape and (like.shape, str(like.dtype)) != ((2,), "uint32"):
            lengths[boundary.names[i]].add(like.shape[0])
    even = [name for name in lengths if name not in state and len(lengths[name]) == 1]
    batch = {name for name in even if lengths[name] == lengths[even[-1]]}
    own = {boundary.types[i].shape for i in boundary.arrays if boundary.names[i] not in batch}
    return own.union(aval.shape for aval, _ in closed_over(boundary.closed)) - {()}


def _fixes(variants: Variants, request: Request, worth: float) -> Iterator[str]:
    """Each change that would free `worth` bytes or more."""
    boundary = variants.boundary
    kept = [i for i in boundary.feeds.values() if not boundary.donated[i]]
    if (copied := sum(map(boundary.size, kept))) > worth:
        names = " and ".join(dict.fromkeys(boundary.names[i] for i in sorted(kept)))
        yield (
            f"Donate {names} with donate_argnums, which frees up to {format_size(copied)}: the "
            "step holds both the old and the new."
        )
    if not boundary.target.quirks.separate_host_memory:
        if request.offload is True:
            yield 'Use offload="auto": on a CPU, what offload=True offloads still counts.'
        return
    if not variants.can_offload:
        yield (
            "JAX keeps nothing on the host in a step with refs or ordered effects. Without those, "
            'offload="auto" lets weights and state wait there.'
        )
    elif request.offload is False:
        yield 'With offload="auto", weights and state can wait on the host.'
    if closed_over_bytes(boundary.closed) > worth:
        yield "Pass what the step closes over as an argument, so that it can wait on the host."
