"""The compiler's options: for a program that runs, and for one that is only measured."""

import os
import re
from collections.abc import Mapping
from typing import Any

from jaxckpt._base.quirks import quirks_of

# Tuning runs each matmul on the card, with operands and results of their real sizes.
UNTUNED = {"xla_gpu_autotune_level": 0}
# Untuned, XLA writes its own matmuls with the smallest tiles. cuBLAS chooses good ones by rule.
UNTUNED_CUBLAS = UNTUNED | {"xla_gpu_enable_triton_gemm": False}

# By default XLA's GPU scheduler has only two copies in flight, where a layer has a dozen. It counts
# the stacks on the host as pressure on the card, and so starts copies late. And its estimator for
# collectives would take a copy's latency for work.
OVERLAPPING = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_experimental_parallel_async_compute_limit": 256,
    "xla_gpu_memory_limit_slop_factor": 100_000,
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
}

_DISABLED = "xla_disable_hlo_passes"


def run_options(platform: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with what keeps a program as it was planned. Trials have these too.

    Examples:
        >>> run_options("gpu", {"xla_disable_hlo_passes": "cse"})
        {'xla_disable_hlo_passes': 'cse,rematerialization'}
    """
    if not quirks_of(platform).rematerializes:
        return dict(given)
    # The pass would shrink a step that fills the card, by recomputation that no plan counts.
    flagged = re.findall(rf"--{_DISABLED}=[\"']?([^\s\"']+)", os.environ.get("XLA_FLAGS", ""))
    passes = ",".join([*flagged, given.get(_DISABLED, ""), "rematerialization"]).split(",")
    return {**given, _DISABLED: ",".join(dict.fromkeys(filter(None, passes)))}


def trial_options(platform: str) -> dict[str, Any]:
    """The further options of a program that never runs. They leave its buffers as they are."""
    quirks = quirks_of(platform)
    options: dict[str, Any] = {}
    if quirks.assigns_buffers_before_llvm:
        options["xla_backend_optimization_level"] = 0
    if quirks.autotunes:
        # The plain step's matmuls may not fit on the card. Untuned, every host also gets the same
        # figures, and none waits for another that has the plan in its cache.
        options |= UNTUNED | {"xla_gpu_shard_autotuning": False}
        # This saves a third of the time.
        options["xla_backend_optimization_level"] = 0
        options["xla_gpu_disable_gpuasm_optimizations"] = True
    return options
