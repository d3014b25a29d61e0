"""Fits the time model to kernels that were measured on real cards, and checks it on others.

python -m bench.speeds FOLDER [--fit] [--write]

FOLDER holds the Parquet files that NVIDIA published in ai-dynamo/aiconfigurator (commit 095f58a,
Apache-2.0), named as in `CASES`. Reading them needs pandas and pyarrow. The errors are those of the
figures in the package, on the third of the shapes that --fit leaves out.
"""

import argparse
import dataclasses
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from bench.tables import Table
from jaxckpt._planner.costs.speeds import REFERENCE, Speeds

# The median error that a matmul must stay under.
TARGET = 0.10
MOST_FITTED = 1500


class Sample(NamedTuple):
    """A measured kernel: its sizes, and its seconds.

    Those of one `group` are all fitted or all held out. `large` ones are what training runs.
    """

    arguments: tuple
    seconds: float
    group: tuple
    large: bool

    @property
    def held_out(self):
        return zlib.crc32(repr(self.group).encode()) % 3 == 0


def _matmuls(kind):
    def samples(table):
        for r in table[table.gemm_dtype == kind].itertuples():
            # The group is the weight's shape, so that no near neighbour gives a held-out one away.
            large = min(r.m, r.n, r.k) >= 512
            yield Sample((r.m, r.n, r.k), r.latency / 1e3, (r.n, r.k), large)

    return samples


def _half(speeds, m, n, k):
    return speeds.matmul(1, m, n, k, "bfloat16")


def _eighth(speeds, m, n, k):
    """What was timed rounds the left operand from bfloat16 first, and gives bfloat16."""
    traffic = m * k + k * n + 2 * m * n
    return speeds.fusion(3 * m * k) + speeds.matmul(1, m, n, k, "float8_e4m3fn", traffic)


def _attention(table):
    chosen = (table.attn_dtype == "bfloat16") & (table.kv_cache_dtype == "bfloat16")
    for r in table[chosen].itertuples():
        rows = r.batch_size * r.isl
        # Two causal matmuls. Queries, keys and values are read, and the result is written.
        flops = 2 * rows * r.num_heads * r.isl * r.head_dim
        traffic = 4 * rows * r.head_dim * (r.num_heads + r.num_key_value_heads)
        large = r.isl >= 1024 and r.num_heads >= 8
        yield Sample((flops, traffic, "bfloat16"), r.latency / 1e3, (r.batch_size, r.isl), large)


def _collectives(table):
    for r in table.itertuples():
        kind = r.op_name.replace("alltoall", "all_to_all")
        size = r.message_size * {"half": 2, "int8": 1}[r.nccl_dtype]
        arguments = kind, size, r.num_gpus
        yield Sample(arguments, r.latency / 1e3, arguments, size >= 1 << 24)


class Case(NamedTuple):
    """A file's kernels, what prices them, and the figures that they settle."""

    card: str
    file: str
    samples: Callable
    price: Callable
    figures: tuple[str, ...]


_HALF = _matmuls("bfloat16"), _half
_EIGHTH = _matmuls("fp8"), _eighth
_SHAPED = ("half", "bandwidth", "idle", "overlap")
_CACHED = ("launch", "cache", "cache_bandwidth", "cache_edge")
_LINKED = ("link", "link_ramp", "hop")
_FUSED = ("attention_share", "attention_ramp", "attention_start")
CASES = {
    "H100, bf16 matmul": Case("h100", "h100_sxm_gemm", *_HALF, (*_SHAPED, "ramp")),
    "A100, bf16 matmul": Case("a100", "a100_sxm_gemm", *_HALF, (*_SHAPED, "ramp", "library")),
    "L40S, bf16 matmul": Case("l40s", "l40s_gemm", *_HALF, (*_SHAPED, *_CACHED)),
    "H100, fp8 matmul": Case("h100", "h100_sxm_gemm", *_EIGHTH, ("eighth",)),
    "L40S, fp8 matmul": Case("l40s", "l40s_gemm", *_EIGHTH, ("eighth",)),
    "H100, attention": Case("h100", "h100_sxm_attention", _attention, Speeds.attention, _FUSED),
    "H100, collectives": Case("h100", "h100_sxm_nccl", _collectives, Speeds.collective, _LINKED),
}


def ratios(speeds, price, samples):
    """Each sample's modelled time over its measured time."""
    return np.array([price(speeds, *sample.arguments) / sample.seconds for sample in samples])


def fit(speeds, price, figures, samples):
    """`speeds` with the `figures` that best explain the samples that are not held out."""
    given = [sample for sample in samples if not sample.held_out]
    chosen = [given[i] for i in np.random.default_rng(0).permutation(len(given))[:MOST_FITTED]]
    start = np.array([getattr(speeds, name) for name in figures])

    def scaled(logs):
        values = (start * np.exp(logs)).tolist()
        return dataclasses.replace(speeds, **dict(zip(figures, values, strict=True)))

    # The loss is close to the absolute error, so that the few slow kernels of a library count less.
    found = least_squares(
        lambda logs: np.log(ratios(scaled(logs), price, chosen)),
        np.zeros(len(start)),
        loss="soft_l1",
        f_scale=0.05,
        bounds=(-5, 5),
        ftol=1e-4,
    )
    return scaled(found.x)


def errors(speeds, price, samples):
    held = [sample for sample in samples if sample.held_out]
    found = np.abs(ratios(speeds, price, held) - 1)
    large = found[[sample.large for sample in held]]
    figures = np.median(found), np.quantile(found, 0.9), np.median(large)
    return {"count": len(held), "errors": [round(float(figure), 4) for figure in figures]}


def measure(name, options):
    import pandas

    case = CASES[name]
    samples = list(case.samples(pandas.read_parquet(options.folder / f"{case.file}.parquet")))
    if options.fit:
        fitted = fit(REFERENCE[case.card], case.price, case.figures, samples)
        words = ", ".join(f"{figure}={getattr(fitted, figure):.3g}" for figure in case.figures)
        print(f"{words}: {errors(fitted, case.price, samples)['errors']}", file=sys.stderr)
    figures = errors(REFERENCE[case.card], case.price, samples)
    missed = "bf16 matmul" in name and figures["errors"][0] >= TARGET
    failure = {"failure": f"its median error is over {TARGET:.0%}"} if missed else {}
    return {"setting": "NVIDIA's measurements"} | figures | failure


def rows(name, figures):
    yield name, f"{figures['count']:,}", *(f"{error:.1%}" for error in figures["errors"])


SPEEDS = Table(
    "speeds",
    "Errors against measured kernels",
    CASES,
    ("Kernels", "Held out", "Median error", "90th percentile", "Median of the large ones"),
    measure,
    rows,
    command="python -m bench.speeds FOLDER --write",
    left=1,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the measured kernels")
    parser.add_argument("--fit", action="store_true", help="print newly fitted figures, too")
    parser.add_argument("--write", action="store_true", help="record it in docs/benchmarks.md")
    options = parser.parse_args()
    files = dict.fromkeys(f"{case.file}.parquet" for case in CASES.values())
    if absent := [file for file in files if not (options.folder / file).is_file()]:
        parser.error(f"{options.folder} lacks {', '.join(absent)}. Name the data's folder.")
    if failures := SPEEDS.run(CASES, options):
        sys.exit(f"These failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
