"""Running the checks in worker processes, within a deadline."""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import pkgutil
import time
import traceback

import jax

from bench.gpu_check import checks
from bench.gpu_check.rows import Row, Setting


@functools.cache
def all_checks():
    """Every check, named after its module."""
    modules = (found.name for found in pkgutil.iter_modules(checks.__path__))
    return {
        f"{module}/{name}": check
        for module in modules
        for name, check in importlib.import_module(f"{checks.__name__}.{module}").CHECKS.items()
    }


def rows_of(name, toy):
    rows = []
    try:
        for row in all_checks()[name].run(Setting(jax.local_devices()[0], toy)):
            rows.append(row)
    except Exception as error:  # What one check can't do mustn't hide the rest.
        traceback.print_exc()
        rows.append(_failure(f"{type(error).__name__}: {error}"))
    return rows


def _failure(reason):
    return Row("did not finish", reason.partition("\n")[0][:120], "", False)


def run(names, *, toy, deadline):
    """Yields each check's name and rows. What is not done by `deadline` fails."""
    alone = [name for name in names if all_checks()[name].alone]
    # Most of a small check's time goes into compiling, on one core.
    workers = max(1, min((os.cpu_count() or 1) // 2, 6))
    batches = [([name for name in names if name not in alone], workers)]
    batches += [([name], 1) for name in alone]
    for batch, count in [(names, 1)] if toy else batches:
        if time.monotonic() < deadline:
            yield from _in_workers(batch, count, toy, deadline)
        else:
            yield from ((name, [_failure("out of time")]) for name in batch)


def _in_workers(names, count, toy, deadline):
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, context) as pool:
        try:
            futures = {name: pool.submit(rows_of, name, toy) for name in names}
            for name, future in futures.items():
                try:
                    yield name, future.result(max(deadline - time.monotonic(), 0))
                except TimeoutError:
                    yield name, [_failure("out of time")]
                except concurrent.futures.BrokenExecutor:
                    yield name, [_failure("a worker crashed")]
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
