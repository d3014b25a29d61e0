"""Checks that a refactoring of the planner changes no plan: `python -m bench.pins [--write]`.

For each benchmark model, `pins.json` holds a hash of every candidate schedule, and the compiled
bytes of the middle one. They hold for one version of JAX, so write them before the change.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

from bench import zoo
from bench.planner_cases import CASES
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.solve.front import pareto_front
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._planner.store.planfile import _encode

PINS = Path(__file__).with_name("pins.json")


def pin(builder, sizes):
    workload = getattr(zoo, builder)(**sizes)
    planning, target = prepare(workload.loss, workload.shapes, None, 0, False, None)
    front = pareto_front(planning.program.graph, Settings())
    text = json.dumps([(each.memory, _encode(tuple(each.build()))) for each in front])
    return {
        "candidates": len(front),
        "schedules": hashlib.sha256(text.encode()).hexdigest()[:16],
        "bytes": planning.search(target).measure(front[len(front) // 2].build()).memory,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="pin today's plans")
    write = parser.parse_args().write
    found = {name: pin(*case) for name, case in CASES.items()}
    if write:
        PINS.write_text(json.dumps(found, indent=1) + "\n")
    pinned = json.loads(PINS.read_text())
    if changed := [name for name in found if found[name] != pinned.get(name)]:
        sys.exit(f"These plans have changed: {', '.join(changed)}")


if __name__ == "__main__":
    main()
