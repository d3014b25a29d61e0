"""Finding the cheapest point of a front that fits, in a few compiles.

The compiler's figure is taken to be a line in the estimate, and each compile corrects that line.
With a limit of 100 MiB, of which the state holds 40:

    estimated at 58, so 98 is expected      compiles to 110, so the line is now 40 + 1.2 x
    estimated at 48, so 98 is expected      compiles to 90, and is kept
    estimated at 55, so 97 is expected      is tried too, if it promises to be clearly faster

Unlike the bands of a gradient's search, this may give a larger limit a dearer plan. But it bounds
the compiles, even if the optimizer's own temporaries hide all that a smaller schedule saves.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.fronts import Point
from jaxckpt._planner.driver.search import Trial


def descend(
    front: Sequence[Point],
    compiled: Callable[[Point], Trial | None],
    limit: int,
    *,
    held: int,
    beside: int,
) -> Trial | None:
    """The fastest trial in `limit` bytes that is found.

    Args:
        front: The points, from the cheapest.
        compiled: Gives a point's trial, or None if it is dropped.
        limit: The bytes that each device has.
        held: Those that are sure to be taken, whatever the point.
        beside: Those that are estimated to be taken besides, such as the gradients.
    """
    if held + tuning.STEP_OPTIMISM * (beside + front[-1].memory) > limit:
        return None
    best, hopeful = None, range(len(front))
    offset, slope, aim = float(held + beside), 1.0, float(limit)
    for count in range(1, tuning.MOST_TRIALS + tuning.LATE_TRIALS + 1):
        expected = [i for i in hopeful if offset + slope * front[i].memory <= aim]
        if not expected and (best or not hopeful):
            break
        index = expected[0] if expected else hopeful[-1]
        trial = compiled(point := front[index])
        if trial and trial.memory <= limit:
            best = trial if best is None or trial.seconds < best.seconds else best
            dear = point.cost / (1 + tuning.WORTH_COMPILING)
            hopeful = range(hopeful.start, bisect.bisect_left([each.cost for each in front], dear))
        else:
            hopeful = range(index + 1, hopeful.stop)
            aim -= tuning.MARGIN * (limit - held)
        if trial:
            slope = float(np.clip((trial.memory - offset) / max(point.memory, 1), 0.5, 2))
            offset = trial.memory - slope * point.memory
        if count >= tuning.MOST_TRIALS:
            # All have missed, as they do if the compiler adds a large array to each. If a smaller
            # point may yet fit, that beats the smallest, which is far slower.
            if best or not trial or trial.memory - point.memory > limit:
                break
            slope, offset = 1.0, aim - point.memory / 2
    return best
