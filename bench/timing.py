"""Timing peers against each other on a noisy machine."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np


def round_times(
    calls: Mapping[str, Callable[[], Any]], *, repeats: int = 5, warmup: int = 1
) -> dict[str, list[float]]:
    """The time of each call in each round, in seconds.

    The calls take turns, so that a busy spell slows all of them. Results are waited for.

    Args:
        calls: Functions of no arguments, by name.
        repeats: Timed rounds.
        warmup: Untimed rounds before them, which absorb compilation.
    """
    times = {name: [] for name in calls}
    for turn in range(-warmup, repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            if turn >= 0:
                times[name].append(time.perf_counter() - start)
    return times


def best_times(
    calls: Mapping[str, Callable[[], Any]], *, repeats: int = 5, warmup: int = 1
) -> dict[str, float]:
    """The least of each call's `round_times`."""
    return {name: min(t) for name, t in round_times(calls, repeats=repeats, warmup=warmup).items()}


class Ratio(NamedTuple):
    """The median of the ratios of two calls' times, round by round, and half their middle half."""

    median: float
    noise: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ± {self.noise:.2f}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """Compares two calls' `round_times`."""
    low, median, high = np.quantile(np.divide(ours, theirs), [0.25, 0.5, 0.75])
    return Ratio(float(median), float(high - low) / 2)


def run_torch(script: str | os.PathLike[str], *args: object) -> Any:
    """Runs a PyTorch script, and returns the JSON on the last line that it prints.

    The interpreter is the one named by `JAXCKPT_TORCH_PYTHON`, or else this one. The script runs
    from the repository root and can import `bench`.

    Returns:
        The decoded JSON, or None, with a note on stderr, if this interpreter has no PyTorch and
        no other is named.
    """
    python = os.environ.get("JAXCKPT_TORCH_PYTHON")
    if not python and importlib.util.find_spec("torch") is None:
        print("No PyTorch: set JAXCKPT_TORCH_PYTHON to a Python that has it.", file=sys.stderr)
        return None
    root = Path(__file__).resolve().parent.parent
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [python or sys.executable, os.path.abspath(script), *map(str, args)],
        cwd=root,
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])
