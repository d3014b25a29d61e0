"""How many rows a trip takes.

Each trip reads the weights again and adds to their gradients, which costs as much as some number of
rows, `c`. The last trip is half empty on average. With half of `R` rows live, trips of `S` rows so
waste `c * R / (2 * S) + S / 2` rows, which is least at `S = sqrt(c * R)`.
"""

import math

from jaxckpt._planner.masks.rows import Rows

# `c`. A card's arithmetic is far faster than its memory, and it waits for the host at each trip.
ROWS_PER_TRIP = {"cpu": 24}
ROWS_PER_TRIP_ON_A_CARD = 512

# A step gets loops if this share of its arithmetic has rows to skip. With half of them dead, that
# is worth a tenth of its time.
WORTH_SKIPPING = 0.2


def trip_cost(platform: str) -> int:
    """What a trip costs on a platform, in rows."""
    return ROWS_PER_TRIP.get(platform, ROWS_PER_TRIP_ON_A_CARD)


def trip_size(rows: Rows, cost: int, share: float = 1.0) -> int:
    """The rows in a trip, which are at most a `share` of all. An even division is preferred."""
    span = rows.extents[-1] if rows.in_blocks else rows.count
    # A block can't be filled up from the next example, so each example wastes half of one.
    height = rows.height * span / rows.count
    most = max(1, min(span // 2, math.floor(share * rows.count)))
    best = min(max(1.0, span * math.sqrt(cost / height)), most)
    near = range(math.ceil(best / 1.4), min(math.floor(best * 1.4), most) + 1)
    even = (size for size in near if span % size == 0)
    return min(even, key=lambda size: abs(size - best), default=round(best))
