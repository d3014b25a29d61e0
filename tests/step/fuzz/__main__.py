"""The long mode for whole steps: `python -m tests.step.fuzz COUNT [--first SEED] [--sharded]`."""

import argparse
import collections
import os
import re
import sys
import traceback

import jax

from conftest import QUICK_COMPILES
from tests.step.fuzz.compare import check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many steps to try")
    parser.add_argument("--first", type=int, default=0, help="the first step's seed")
    parser.add_argument("--sharded", action="store_true", help="spread arguments over 2 devices")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2 if options.sharded else 1)
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
    failed, done = [], collections.Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            done.update({re.split(r" \S*\d", action)[0] for action in check(seed)})
        except Exception:
            failed.append(seed)
            print(f"FAILED {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    for action, count in done.most_common():
        print(f"{count:6} {action}")
    print(f"jax {jax.__version__}, {options.count} steps, of which these failed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
