"""Saying why no plan keeps a step's limits."""

import math
from collections.abc import Iterable

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.sizes import format_size
from jaxckpt._step.driver.describe import Description
from jaxckpt._step.driver.request import Request
from jaxckpt._step.driver.search import Search, Trial


def refusal(search: Search, request: Request, limit: int | None, host: float) -> BudgetError:
    """The error for the host, if more of it would do, and else for the card."""
    if host < math.inf and (lean := search.least(host) if limit is None else search.leanest(limit)):
        return _of_the_host(search, request, lean, host)
    return _of_the_card(search, request, search.least(host))


def _of_the_host(search: Search, request: Request, lean: Trial, host: float) -> BudgetError:
    given = "host_memory" if request.host is not None else 'host_memory="auto"'
    places = Description(search.variants, lean.choice).places()
    lines = (f"{format_size(size * search.per_host)}: {name}" for name, _, size in places if size)
    fix = 'use offload="auto"' if request.offload is True else "give the card more"
    return BudgetError(
        f"{given} of {format_size(host)} can't be kept with {request}: the least possible is "
        f"{format_size(lean.host)} ({lean.host} bytes) on each host, which holds:{_listed(lines)}\n"
        f"Raise host_memory, or {fix}.",
        lean.host,
    )


def _of_the_card(search: Search, request: Request, least: Trial) -> BudgetError:
    boundary, described = search.variants.boundary, Description(search.variants, least.choice)
    fixes = ["Raise memory, or use a smaller batch."]
    copied = sum(boundary.size(i) for i in boundary.feeds.values() if not boundary.donated[i])
    if copied > least.memory / 100:
        fixes.append("Donate the state that the step replaces, with donate_argnums.")
    if request.offload is False and boundary.target.quirks.separate_host_memory:
        fixes.append('With offload="auto", state can wait on the host.')
    if request.offload is True and not boundary.target.quirks.separate_host_memory:
        fixes.append("On a CPU, what offload=True parks still counts.")
    if search.variants.parts.stock:
        fixes.append(
            "The step takes a gradient with jax.grad or jax.value_and_grad: change that one name "
            "to jaxckpt.grad or jaxckpt.value_and_grad, which get every technique."
        )
    if blocked := described.obstacles():
        fixes.append(f"In the way of slicing:{_listed(blocked)}")
    return BudgetError(
        f"{request} can't be kept: the least possible is {format_size(least.memory)} "
        f"({least.memory} bytes), mostly:{_listed(described.fills())}\n{' '.join(fixes)}",
        least.memory,
    )


def _listed(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
