"""The fuzzer's long mode: `python -m tests.planner.fuzz COUNT [--first SEED]`."""

import argparse
import collections
import functools
import os
import sys
import traceback

import jax

from conftest import QUICK_COMPILES
from tests.planner.fuzz import compare
from tests.planner.fuzz.programs import program

# A budget takes several compiles and larger arrays, so only one program in this many gets one.
BUDGETED = 40


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many programs to try")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--pieces", nargs="*", default=(), help="only those of these modules")
    parser.add_argument("--sharded", action="store_true", help="spread even batches over 2 devices")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 1 + options.sharded)
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
    counts = collections.Counter()
    for seed in range(options.first, options.first + options.count):
        run, length = (compare.forced, None) if (seed + 1) % BUDGETED else (compare.budgeted, 192)
        drawn = program(seed, modules=options.pieces, length=length)
        if options.sharded and len(drawn.args[1]) % 2 == 0:
            run = functools.partial(compare.forced, mesh=jax.sharding.Mesh(jax.devices(), "data"))
        try:
            counts[run(drawn, seed)] += 1
        except Exception:
            counts["failed"] += 1
            print(f"FAILED {drawn.name}\n{traceback.format_exc(limit=-3)}", flush=True)
        if counts.total() % 50 == 0:
            print(dict(counts), flush=True)
            jax.clear_caches()
    print(f"jax {jax.__version__}, {counts.total()} programs: {dict(counts)}")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
