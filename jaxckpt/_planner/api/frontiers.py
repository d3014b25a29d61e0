"""`frontier`: the trade between memory and time."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import jax
import numpy as np

from jaxckpt._base.costs import flops
from jaxckpt._base.plots import plot_frontier
from jaxckpt._base.sizes import format_seconds, format_size
from jaxckpt._base.tables import Printable, Table
from jaxckpt._planner.api.plans import Plan, as_plan, prepare
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Options, parse_budget
from jaxckpt._planner.driver.planning import GradientPlanner
from jaxckpt._planner.driver.progress import progress
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.selection import select

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STOCK = ("nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable")


class Alternative(NamedTuple):
    """Another way to save memory, with the compiler's figure and the share of FLOPs it adds."""

    label: str
    memory: int
    extra_flops: float


@dataclasses.dataclass(frozen=True, repr=False)
class Frontier(Printable, Sequence[Plan]):
    """A sequence of plans by rising memory, from the least possible to the plain step.

    Attributes:
        plans: The plans.
        alternatives: The (label, memory, extra_flops) of what they are compared with.
        alternative_seconds: The modelled time of each of those.
    """

    plans: tuple[Plan, ...]
    alternatives: tuple[Alternative, ...] = ()
    alternative_seconds: tuple[float, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Plan: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Plan]: ...
    def __getitem__(self, index: int | slice) -> Plan | Sequence[Plan]:
        return self.plans[index]

    def __len__(self) -> int:
        return len(self.plans)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draws the objective against memory, with the alternatives. Needs the `plot` extra.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        timed = self[0].objective == "time"
        plans = [(p.memory, (p.seconds or 0.0) if timed else p.extra_flops) for p in self]
        others = {
            label: (memory, seconds if timed else extra)
            for (label, memory, extra), seconds in self._others()
        }
        return plot_frontier(plans, others, timed=timed, ax=ax)

    def _others(self) -> list[tuple[Alternative, float]]:
        seconds = itertools.chain(self.alternative_seconds, itertools.repeat(0.0))
        return list(zip(self.alternatives, seconds, strict=False))

    def _tables(self) -> list[Table]:
        def figures(point: Plan | Alternative, seconds: float | None) -> tuple[Any, ...]:
            share = point.memory / max(self[-1].baseline_memory, 1)
            time = format_seconds(seconds) if seconds else ""
            return format_size(point.memory), share, time, f"{point.extra_flops:.1%}"

        kinds = "number", "share", "number", "number", "text"
        header = "memory", "of plain", "modelled time", "extra FLOPs"
        rows = [
            (*(("",) * 5 if j else (str(i), *figures(plan, plan.seconds))), action)
            for i, plan in enumerate(self)
            for j, action in enumerate(plan.actions or ("",))
        ]
        return [
            Table(
                f"Frontier for {self[0].device} (working memory, as the compiler reports it)",
                ("number", *kinds),
                rows,
                ("plan", *header, "what it does"),
            ),
            Table(
                "For comparison",
                kinds,
                [(*figures(other, seconds), other.label) for other, seconds in self._others()],
                (*header, ""),
            ),
        ]


def frontier(
    loss: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: Any = 0,
    filter: Any = None,
    has_aux: bool = False,
    device: Any = None,
    points: int = 8,
    compare: Mapping[str, Callable[..., Any]] | None = None,
    objective: str = "time",
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
) -> Frontier:
    """The best plans across the whole range of budgets. Each is compiled, which takes a while.

    Args:
        loss: As in `jaxckpt.plan`, like `args` and the options up to `device`.
        points: How many budgets to try, spaced evenly on a log scale.
        compare: Other versions of the loss to measure, by label, such as one with a checkpoint on
            each block. By default, `jax.checkpoint` around the whole loss, with each stock policy.
        objective: As in `jaxckpt.plan`, like the options after it.
    """
    if not isinstance(points, int) or points < 2:
        raise ValueError(f"points={points!r} must be an integer of 2 or more.")
    if compare is not None and not (
        isinstance(compare, Mapping) and all(map(callable, compare.values()))
    ):
        raise TypeError(f"compare={compare!r} must be a dict from labels to loss functions.")
    chosen = select(args, kwargs, argnums, filter)
    options = Options(objective, fuse_attention, skip_masked)
    planning, target = prepare(*chosen.call(loss), has_aux, device)
    planner = GradientPlanner(planning, target, parse_budget("100%"), options)
    with progress():
        trials = [planner.least()]
        limits = np.geomspace(trials[0].memory + 1, planner.baseline.memory + 1, points)[1:-1]
        for trial in (*(planner.within(int(limit)) for limit in limits), planner.baseline):
            if trial is not None and trial.memory > trials[-1].memory:
                trials.append(trial)
    records = (planner.as_record(trial, trial.memory) for trial in trials)
    plans = tuple(as_plan(planning, target, record, chosen, has_aux) for record in records)

    def measured(label: str, step: Callable[..., Any], on: Target) -> tuple[Alternative, float]:
        compiled, plain = on.compile(step), planning.program.flops
        extra = max(flops(compiled.jaxpr) - plain, 0) / max(plain, 1)
        return Alternative(label, compiled.memory, extra), compiled.forecast()

    others = []
    # A stock checkpoint would repeat a loss's effects, or refuse them.
    if compare is None and not planning.program.has_effects:
        for policy in _STOCK:
            saved = getattr(jax.checkpoint_policies, policy)
            whole = jax.checkpoint(planning.program.loss, policy=saved)
            step = gradient_step(whole, planning.program.parameters)
            others.append(measured(f"whole loss, {policy}", step, target))
    for label, other in (compare or {}).items():
        theirs, on = prepare(*chosen.call(other), has_aux, device)
        step = plain_step(theirs.program.step, theirs.program.outputs)
        others.append(measured(str(label), step, on))
    return Frontier(plans, *map(tuple, zip(*others, strict=True)))


def gradient_step(loss: Callable[..., Sequence[Any]], parameters: int) -> Callable[..., Any]:
    """The plain step of a loss of flat inputs, of which the first `parameters` are varied."""

    def split(varied: Sequence[Any], fixed: Sequence[Any]) -> tuple[Any, Any]:
        value, *rest = loss(*varied, *fixed)
        return value, rest

    both = jax.value_and_grad(split, has_aux=True)
    return lambda *inputs: both(inputs[:parameters], inputs[parameters:])
