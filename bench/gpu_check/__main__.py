"""Checks jaxckpt on a real card: parity, gradients, memory and time. It needs no network."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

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
    os.environ["JAX_PLATFORMS"] = "cpu" if cpu else os.environ.get("JAX_PLATFORMS") or "cuda,cpu"
    if cpu:
        # Otherwise glibc keeps freed arrays, and a step's peak would not show.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    import jax

    try:
        # This process leaves the card to its workers, which have the allocator that users get.
        with mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false"):
            device = jax.local_devices(backend="cpu" if cpu else "gpu")[0]
    except RuntimeError as error:
        sys.exit(
            f"JAX finds no GPU here ({str(error).strip()}). Run this on a machine with a card and "
            "JAX's CUDA plugin, or try it at toy sizes with `make gpu-check ARGS=--cpu`."
        )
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

    table, verdicts, left = Section("gpu-check"), [], []

    def save():
        with replacing(options.output) as scratch:
            scratch.write_text("\n".join(table.lines) + "\n", encoding="utf-8")

    table.add(f"# Measured on {_device_name(device)}{', at toy sizes' if options.cpu else ''}", "")
    table.add(f"{', '.join(_versions())}.")
    if SPARES:
        table.add(f"Not installed, and stood in for: {', '.join(SPARES)}.")
    table.header("Check", "What", "Found", "Limit", "Verdict", left=5)
    save()
    with tempfile.TemporaryDirectory() as folder:
        # A kernel that one worker has tuned is not tuned again.
        shared = f" --xla_gpu_per_fusion_autotune_cache_dir={folder}"
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + shared
        for name, row in runner.run(names, toy=options.cpu, deadline=start + options.seconds):
            *cells, passed = row
            verdicts.append(passed)
            left += [name] if row == runner.NOT_RUN else []
            table.row(name, *(cell.replace("|", r"\|") for cell in cells), _VERDICTS[passed])
            save()
    passes, failures = verdicts.count(True), verdicts.count(False)
    table.add("", f"{passes} pass and {failures} fail, in {time.monotonic() - start:.0f} s.")
    if left:
        again = " ".join(f'\\"{name}\\"' for name in left)
        table.add(
            "", f'{len(left)} were not run. For those: `make gpu-check ARGS="--only {again}"`'
        )
    save()
    if failures:
        sys.exit(f"{failures} rows fail. The table is in {options.output}.")
    if left and not passes:
        sys.exit("No check finished in the time. Raise --seconds.")


if __name__ == "__main__":
    main()
