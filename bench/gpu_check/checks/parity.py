"""The parity suite in half precision."""

import functools
import importlib.util

from bench.gpu_check.rows import Check, Row
from jaxckpt._parity_suite import CASES

# The tests run the whole suite on a CPU.
ON_CPU = ("checkpoint/policy", "layer/cross-entropy")


def _compare(case, setting):
    needs = dict.fromkeys(("torch", *case.needs))
    if absent := [module for module in needs if not importlib.util.find_spec(module)]:
        yield Row("bf16, fp16", f"skipped: needs {', '.join(absent)}")
        return
    for dtype in ("bf16", "fp16"):
        comparison = case.run(dtype, setting.device)
        worst = comparison.worst
        found = f"{worst.error:.1e}, PyTorch {worst.torch_error:.1e}"
        yield Row(f"{dtype} error against float64", found, "the kit's", bool(comparison))


CHECKS = {
    name: Check(functools.partial(_compare, case), on_cpu=name in ON_CPU)
    for name, case in CASES.items()
}
