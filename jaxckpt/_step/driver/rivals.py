"""The choices that `tune` tries beside the one that the time model ranks first."""

from collections.abc import Collection, Iterator

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.fronts import Point
from jaxckpt._planner.driver.padding import padded
from jaxckpt._planner.ir.choice import AS_WRITTEN, Choice
from jaxckpt._step.driver.search import StepSearch
from jaxckpt._step.driver.variants import ORDERED


def rivals(
    search: StepSearch, best: Choice, hosted: Collection[int], limit: int
) -> Iterator[Choice]:
    """Other choices that may fit in `limit`, from the most promising.

    They have the same inputs `hosted` as the `best`, so the state stays in place between steps.
    They don't depend on what was compiled before, so every process gets the same.
    """
    fronts = search.fronts

    def with_the_same_state(point: Point) -> Choice:
        layout = search.variants.layout(point.schedules, best.mode)
        placer = layout.placer(best.ahead)
        state = {v for group in placer.groups if group.state for v in group.values}
        temporaries = set(placer.within(limit).hosted) - state
        values = temporaries.union(layout.flow.inputs[i] for i in hosted)
        return best._replace(schedules=point.schedules, hosted=tuple(sorted(values)))

    def with_the_same_skipping(point: Point) -> Choice:
        # The first batches may be full and the later ones padded, so every rival skips too.
        skipping = padded(search.gradients, point.schedules) if best.padded else ()
        return best._replace(schedules=point.schedules, padded=skipping)

    if best.mode in (AS_WRITTEN, ORDERED):
        gradients = search.variants.gradient_bytes if best.mode == AS_WRITTEN else 0
        room = (limit - search.held - gradients) / tuning.OPTIMISM
        points = fronts.varied(room, microbatches=best.mode == AS_WRITTEN)
        choices = map(with_the_same_skipping, points)
    else:
        choices = (with_the_same_state(p) for p in fronts.offloaded if p.memory <= limit)
    seen = {best.schedules}
    for choice in choices:
        if choice.schedules not in seen:
            seen.add(choice.schedules)
            yield choice
