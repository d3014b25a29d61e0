"""Random losses against plain JAX: `python -m tests.planner.fuzz 200`."""

import functools
import random

from tests.planner.fuzz import campaign, compare
from tests.planner.fuzz.drawing import random_program

# The share of each check. A budget takes several compiles and larger arrays.
_CHECKS = {"forced": 32, "whole": 50, "stock": 66, "forward": 40, "transformed": 5}
_CHECKS |= {"partly": 5, "budgeted": 2}


def case_of(seed):
    draw = random.Random(f"check {seed}")
    (kind,) = draw.choices(list(_CHECKS), list(_CHECKS.values()))
    spread = kind not in ("transformed", "partly", "budgeted") and draw.random() < 0.15
    effects = not spread and kind not in ("transformed", "partly")
    program = random_program(seed, effects=effects, length=192 if kind == "budgeted" else None)
    check = functools.partial(getattr(compare, kind), program, seed)
    if spread and len(program.args[1]) % 2 == 0:
        kind, check = f"sharded {kind}", functools.partial(check, mesh=campaign.two_devices())
    return f"{kind} | {program.name}", check


if __name__ == "__main__":
    campaign.main(case_of)
