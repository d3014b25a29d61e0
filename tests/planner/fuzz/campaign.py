"""Running many seeds of a fuzzer, and counting their verdicts.

A fuzzer is a function from a seed to a case: a name, and a check that returns a verdict or raises.
The seed decides all of it, so `1 --first SEED` repeats a failure.
"""

import argparse
import collections
import gc
import logging
import math
import os
import sys
import time
import traceback

import jax

from conftest import QUICK_COMPILES
from tests.planner.fuzz import schedules
from tests.planner.fuzz.compare import EQUAL, ILL_CONDITIONED, RefusedByJax, against_uncompiled_jax

FAILED, REFUSED = "failed", "refused by JAX"
MISCOMPILED = "miscompiled in plain JAX"
# Little is learnt from these, so a fuzzer that has more than this share of any is broken.
MOST_UNDECIDED = 0.1


def complaint(counts):
    """Why a run with so many of each verdict has failed, or None."""
    if counts[FAILED]:
        return f"{counts[FAILED]} programs failed."
    for verdict in ILL_CONDITIONED, REFUSED, MISCOMPILED:
        if counts[verdict] > math.ceil(MOST_UNDECIDED * counts.total()):
            return f"{counts[verdict]} of {counts.total()} programs were {verdict}."
    return None


def two_devices():
    return jax.sharding.Mesh(jax.devices()[:2], "data")


class _Faults(logging.Handler):
    """The planner goes on past its own errors, which would hide them."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if hasattr(record, "fault") or "is left whole" in str(record.msg):
            self.found.append(record.getMessage())


def _tried(check):
    """A verdict, and what there is to say about it."""
    log, faults = logging.getLogger("jaxckpt.planner"), _Faults()
    log.setLevel(logging.INFO)
    log.addHandler(faults)
    try:
        verdict = check()
    except RefusedByJax as error:
        return REFUSED, str(error).partition("\n")[0][:160]
    except Exception as error:
        # On a CPU, XLA can't fuse a matmul that rounds to fp16 inside, yet tries to once a slice
        # makes it thin. A search drops such a plan.
        if "Algorithm not supported by the Elemental" in str(error):
            return REFUSED, str(error).partition("\n")[0]
        return FAILED, "\n" + traceback.format_exc(limit=-4)
    finally:
        log.removeHandler(faults)
    return (FAILED, faults.found[0]) if faults.found else (verdict, "")


def _judged(check):
    """As `_tried`. Where the two compiled programs differ, uncompiled JAX says which is right."""
    verdict, detail = _tried(check)
    if verdict == FAILED and "AssertionError" in detail:
        with against_uncompiled_jax():
            if _tried(check)[0] == EQUAL:
                return MISCOMPILED, ""
    return verdict, detail


def _options():
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("count", type=int, help="how many seeds to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="*", default=(), help="words that a case's name must have")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start none after this")
    parser.add_argument("--verbose", action="store_true", help="print each verdict")
    return parser.parse_args()


def main(case_of):
    """A fuzzer's command."""
    options, counts = _options(), collections.Counter()
    os.environ.setdefault("XLA_FLAGS", f"{QUICK_COMPILES} --xla_cpu_parallel_codegen_split_count=1")
    jax.config.update("jax_num_cpu_devices", 2)
    # Tracing makes many objects, and collecting them often would take a tenth of the time.
    gc.freeze()
    gc.set_threshold(200_000)
    stop, seed = time.time() + options.seconds, options.first
    while seed < options.first + options.count and time.time() < stop:
        start, (name, check) = time.process_time(), case_of(seed)
        if all(word in name for word in options.only):
            verdict, detail = _judged(check)
            counts[verdict] += 1
            if options.verbose or verdict == FAILED:
                spent = time.process_time() - start
                print(f"{verdict} | {spent:.1f} s | {name} {detail}", flush=True)
            # Each compiled program maps memory, and a process may have only so many mappings.
            if counts.total() % 50 == 0:
                jax.clear_caches()
                gc.collect()
        seed += 1
    print(f"jax {jax.__version__}: {dict(counts)}. Go on with --first {seed}.")
    print(*(f"{count:6} {what}" for what, count in schedules.met.most_common()), sep="\n")
    sys.exit(complaint(counts))
