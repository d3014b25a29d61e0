"""Fits the price of attention's biases and backward pass to times measured on an H100.

python -m bench.attention_speeds FOLDER

FOLDER is `tokamax/data/autotuning/nvidia_h100_80gb_hbm3` in Tokamax's wheel (0.0.18, Apache-2.0).
Its forward passes are cuDNN's. It has no backward pass of cuDNN, so those are the best of its own
kernel for Hopper, which is within a tenth of cuDNN on long forward passes. Heads above 128, for
which that kernel's backward pass is three times slower, are left out of the backward times.
"""

import argparse
import json
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from jaxckpt._planner.costs.attention import attention_work
from jaxckpt._planner.costs.speeds import REFERENCE

FORWARD, BACKWARD = "jax_nn_dot_product_attention", "pallas_mosaic_gpu_flash_attention_vjp"


class Sample(NamedTuple):
    """A measured pass. `bias` is the bytes of the one array that its mask and bias add up to."""

    flops: float
    features: int
    traffic: int
    bias: int
    backward: bool
    seconds: float

    def modelled(self, **figures):
        speeds = REFERENCE["h100"]
        options = {"backward": self.backward, "biased": self.bias > 0, **figures}
        work = attention_work(self.flops, self.features, **options)
        writing = speeds.fusion(self.bias) if self.bias else 0
        return writing + speeds.attention(work, self.traffic + self.bias, "bfloat16")


def samples(folder, name):
    backward = name == BACKWARD
    for key, runs in json.loads((folder / f"{name}.json").read_text()).items():
        call, times = json.loads(key), [run.get("evaluation_times_ms") for run in runs.values()]
        if not any(times) or call["paging_info"] or not call["q"].startswith("bf16"):
            continue
        q, k, v = ([int(n) for n in re.findall(r"\d+", call[x])[1:]] for x in "qkv")
        if len(q) != 4 or q[3] != v[3] or q[1] != k[1] or (backward and q[3] > 128):
            continue
        scores = q[0] * q[1] * q[2] * k[1]
        computed = scores / 2 if call["mask"].get("causal_mask") else scores
        arrays = 4 if backward else 2
        yield Sample(
            computed * q[3] * (10 if backward else 4),
            q[3],
            2 * arrays * (math.prod(q) + math.prod(k)),
            2 * scores if call["bias"] else 0,
            backward,
            min(statistics.median(each) for each in times if each) / 1e3,
        )


def error(chosen, **figures):
    """The median relative error."""
    return float(np.median([abs(each.modelled(**figures) / each.seconds - 1) for each in chosen]))


def fitted(chosen, name, bounds):
    """The value of a figure with the least squared error in the logarithm."""

    def loss(value):
        return sum(math.log(each.modelled(**{name: value}) / each.seconds) ** 2 for each in chosen)

    return minimize_scalar(loss, bounds=bounds).x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    found = [*samples(folder, FORWARD), *samples(folder, BACKWARD)]
    kinds = {
        "forward": (False, False, None),
        "forward, with a bias": (False, True, ("bias_flops", (0, 2000))),
        "backward": (True, False, ("slowdown", (1, 3))),
        "backward, with a bias": (True, True, None),
    }
    for title, (backward, biased, figure) in kinds.items():
        chosen = [each for each in found if (each.backward, each.bias > 0) == (backward, biased)]
        without = error(chosen, bias_flops=0, slowdown=1)
        print(f"{title}: {len(chosen)} passes, off by {error(chosen):.0%} ({without:.0%} unpriced)")
        if figure:
            print(f"  the best {figure[0]} is {fitted(chosen, *figure):.3g}")


if __name__ == "__main__":
    main()
