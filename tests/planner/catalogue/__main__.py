"""Checks the rules on all of JAX's catalogue: `python -m tests.planner.catalogue [PATTERN]`."""

import argparse
import collections
import os
import re
import sys
import traceback

import jax

from conftest import QUICK_COMPILES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--first", type=int, default=0, help="how many of those to skip")
    options = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
    # A batched factorization waits for other threads of XLA's pool. With as many of them at once as
    # the pool has threads, they wait for ever.
    os.environ.setdefault("PJRT_NPROC", "32")
    # The catalogue makes arrays as it is imported, and so must wait for XLA's flags.
    from tests.planner.catalogue import compare

    cases = [case for case in compare.cases() if re.search(options.pattern, case.fullname)]
    cases = cases[options.first :]
    counts, seen = collections.Counter(), set()
    for done, case in enumerate(cases, 1):
        try:
            counts += compare.check(case, seen)
        except Exception:
            counts["failed"] += 1
            print(f"FAILED {case.fullname}\n{traceback.format_exc(limit=-2)}", flush=True)
        if done % 200 == 0:
            print(done, dict(counts), flush=True)
            jax.clear_caches()
    print(f"jax {jax.__version__}, {len(cases)} cases: {dict(counts)}")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
