"""Checks jaxckpt on a real card: parity, gradients, memory and time. It needs no network."""

import argparse
import importlib.util
import os
import sys
import time
from pathlib import Path

from bench.gpu_check import SPARES

_VERDICTS = {True: "ok", False: "FAIL", None: ""}


def _options():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--cpu", action="store_true", help="run on the CPU, at toy sizes")
    add("--only", nargs="+", metavar="TEXT", help="run the checks with one of these in their name")
    add("--seconds", type=float, default=570, help="give up after so long (default: 570)")
    add("--output", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    return parser.parse_args()


def _device(cpu):
    """Sets up JAX, for this process and its workers."""
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    # The workers share the card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cpu" if cpu else os.environ.get("JAX_PLATFORMS") or "cuda,cpu"
    if cpu:
        # Otherwise glibc keeps freed arrays, and a step's peak would not show.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    import jax

    try:
        device = jax.local_devices(backend="cpu" if cpu else "gpu")[0]
    except RuntimeError as error:
        sys.exit(
            f"JAX finds no GPU here ({str(error).strip()}). Run this on a machine with a card and "
            "JAX's CUDA plugin, or try it at toy sizes with `make gpu-check ARGS=--cpu`."
        )
    if not cpu and not importlib.util.find_spec("torch"):
        sys.exit("The parity suite needs PyTorch, which is not installed. Run `pip install torch`.")
    return device


def main():
    start, options = time.monotonic(), _options()
    if options.output.is_dir() or not options.output.parent.is_dir():
        sys.exit(f"--output {options.output} must name a file in a folder that exists.")
    device = _device(options.cpu)
    from bench.gpu_check import runner
    from bench.tables import Section
    from jaxckpt._base.files import replacing
    from jaxckpt._parity_suite.runner import _device_name, _versions

    known = [name for name, check in runner.all_checks().items() if check.on_cpu or not options.cpu]
    if unknown := [text for text in options.only or () if not any(text in n for n in known)]:
        sys.exit(f"No check has {unknown[0]!r} in its name. The checks are {', '.join(known)}.")
    names = [name for name in known if any(text in name for text in options.only or [""])]

    table, verdicts = Section("gpu-check"), []

    def save():
        with replacing(options.output) as scratch:
            scratch.write_text("\n".join(table.lines) + "\n", encoding="utf-8")

    table.add(f"# Measured on {_device_name(device)}{', at toy sizes' * options.cpu}", "")
    table.add(f"{', '.join(_versions())}.")
    if SPARES:
        table.add(f"Not installed, and stood in for: {', '.join(SPARES)}.")
    table.header("Check", "What", "Found", "Limit", "Verdict", left=5)
    for name, rows in runner.run(names, toy=options.cpu, deadline=start + options.seconds):
        for *cells, passed in rows:
            verdicts.append(passed)
            table.row(name, *(cell.replace("|", r"\|") for cell in cells), _VERDICTS[passed])
        save()
    passes, failures = verdicts.count(True), verdicts.count(False)
    table.add("", f"{passes} pass and {failures} fail, in {time.monotonic() - start:.0f} s.")
    save()
    if failures:
        sys.exit(f"{failures} rows fail. The table is in {options.output}.")


if __name__ == "__main__":
    main()
