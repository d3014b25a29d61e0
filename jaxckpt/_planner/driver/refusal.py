"""Saying why no plan keeps a limit, and what would."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.pinned import HostLimit
from jaxckpt._planner.driver.budget import Budget, Request


class Floor(NamedTuple):
    """Why the least plan needs no less.

    Attributes:
        largest: What fills the memory, a phrase each, from the largest.
        fixed: The bytes of it that are the same for any batch, such as weights and gradients.
        fixes: What else the user can change, a sentence each.
        obstacles: What blocks slicing, a line each.
    """

    largest: Sequence[str] = ()
    fixed: int = 0
    fixes: Sequence[str] = ()
    obstacles: Sequence[str] = ()


def refusal(budget: Budget, limit: int, least: int, floor: Floor, dropped: int) -> BudgetError:
    """The error for a `budget` of `limit` bytes, if `dropped` plans failed inside jaxckpt.

    Examples:
        >>> floor = Floor(["f32[512,512] from model.py:7 (1.0 MiB)"])
        >>> print(refusal(Budget(1000), 1000, 1 << 20, floor, 0))  # doctest: +NORMALIZE_WHITESPACE
        budget=1000 can't be kept: the least possible is 1.0 MiB (1048576 bytes), mostly
        f32[512,512] from model.py:7 (1.0 MiB). Raise budget to that, or use a smaller batch.
    """
    mostly = f", mostly {'; '.join(floor.largest)}" if floor.largest else ""
    advice = f"Raise {budget.argument} to that, or use a smaller batch."
    if floor.fixed >= limit and floor.fixed:
        advice = (
            f"Raise {budget.argument} to that: {format_size(floor.fixed)} of it is the model's "
            "weights, gradients and state, which are the same for any input."
        )
    sentences = [
        f"{budget} can't be kept: the least possible is {format_size(least)} ({least} bytes)"
        f"{mostly}.",
        advice,
        *floor.fixes,
    ]
    if dropped:
        sentences.append(
            f"Of the plans that might need less, {dropped} failed inside jaxckpt. That is a fault "
            "in jaxckpt: please report it, with the warnings that were logged."
        )
    listed = "".join(f"\n- {line}" for line in floor.obstacles)
    return BudgetError(
        " ".join(sentences) + (listed and f"\nIn the way of slicing:{listed}"), least
    )


def refusal_of_the_host(
    request: Request, host: HostLimit, least: int, held: Sequence[str]
) -> BudgetError:
    """The error for a step that needs `least` bytes of each host, for what is `held` there."""
    given = "host_memory" if request.host is not None else 'host_memory="auto"'
    fix = 'use offload="auto"' if request.offload is True else "raise memory"
    listed = "".join(f"\n  {line}" for line in held)
    return BudgetError(
        f"{given} of {format_size(host.size)} can't be kept with {request.memory}: the least "
        f"possible is {format_size(least)} ({least} bytes) on each host, which holds:{listed}\n"
        f"Raise host_memory, or {fix}. {host.advice}".strip(),
        least,
    )
