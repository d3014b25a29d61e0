"""Running the checks in worker processes, the most telling first, each within its deadline."""

import collections
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import time
import traceback

import jax

from bench.gpu_check import checks
from bench.gpu_check.rows import Row, Setting

# Checks run in the order of the first of these that their names start with. The rest come last.
FIRST = (
    "transfers/",
    "steps/whole step, clipped",
    "limits/",
    "attention/causal",
    "parity/",
    "plans/decoder",
)
# Deadlines are for a card. A CPU that runs tests may be this many times slower.
_BUSY_CPU = 5
NOT_RUN = Row("not run", "no time was left")


@functools.cache
def all_checks():
    """Every check, named after its module, in the order in which they run."""
    modules = (found.name for found in pkgutil.iter_modules(checks.__path__))
    found = {
        f"{module}/{name}": check
        for module in modules
        for name, check in importlib.import_module(f"{checks.__name__}.{module}").CHECKS.items()
    }

    def rank(name):
        return next((i for i, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))

    return {name: found[name] for name in sorted(found, key=rank)}


def rows_of(check, toy):
    try:
        yield from check.run(Setting(jax.local_devices()[0], toy))
    except Exception as error:  # What one check can't do mustn't hide the rest.
        traceback.print_exc()
        yield _failure(f"{type(error).__name__}: {error}")


def _failure(reason):
    return Row("did not finish", reason.partition("\n")[0][:200], "", False)


def _serve(connection, known, toy, shares):
    """A worker: for each name that it is sent, it sends back the rows and then None."""
    if shares:
        # By default the first process to allocate anything takes 75% of the card.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    while True:
        for row in rows_of(known()[connection.recv()], toy):
            connection.send(row)
        connection.send(None)


class _Worker:
    def __init__(self, *setup):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *setup), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self):
        self._process.kill()
        self._process.join()
        self.connection.close()


def run(names, *, toy, deadline, known=all_checks):
    """Yields a check's name with each of its rows, as they come.

    A check that passes its own deadline fails. One that `deadline` leaves no time for is `NOT_RUN`.
    Each worker calls `known` to find the checks.
    """
    batches, chosen = [], {name: known()[name] for name in names}
    for name, check in chosen.items():
        if batches and (toy or not (check.alone or chosen[batches[-1][-1]].alone)):
            batches[-1].append(name)
        else:
            batches.append([name])
    for batch in batches:
        # Most of a small check's time goes into compiling, on one core.
        count = 1 if toy else max(1, min((os.cpu_count() or 1) // 2, 6, len(batch)))
        yield from _in_workers(batch, known, count, toy, deadline)


def _in_workers(names, known, count, toy, deadline):
    batch, waiting, idle, busy = known(), collections.deque(names), [], {}
    try:
        while (waiting or busy) and (now := time.monotonic()) < deadline:
            while waiting and len(busy) < count:
                worker = idle.pop() if idle else _Worker(known, toy, count > 1)
                worker.connection.send(name := waiting.popleft())
                busy[worker] = name, now + batch[name].seconds * (_BUSY_CPU if toy else 1)
            soonest = min(deadline, *(due for _, due in busy.values()))
            ready = multiprocessing.connection.wait([w.connection for w in busy], soonest - now)
            for worker, (name, due) in list(busy.items()):
                try:
                    if worker.connection not in ready:
                        if time.monotonic() >= due:
                            raise TimeoutError
                    elif row := worker.connection.recv():
                        yield name, row
                    else:
                        del busy[worker]
                        idle.append(worker)
                except (EOFError, OSError) as error:
                    del busy[worker]
                    worker.stop()
                    late = f"over its deadline of {batch[name].seconds:g} s"
                    yield name, _failure(late if isinstance(error, TimeoutError) else "it crashed")
        unfinished = [*(name for name, _ in busy.values()), *waiting]
    finally:
        for worker in (*idle, *busy):
            worker.stop()
    yield from ((name, NOT_RUN) for name in unfinished)
