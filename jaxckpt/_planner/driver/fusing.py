"""Whether a target's fused attention is used, and whether it can be trusted."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxckpt._planner import tuning
from jaxckpt._planner.devices.cards import kind_of
from jaxckpt._planner.devices.placement import at_top_level
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.driver.search import Outcome, Search
from jaxckpt._planner.frontend.attention.kernel import Empty, Implementation, Kernel
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.schedule import Schedule
from jaxckpt._planner.solve.settings import Candidate

# The names of the rewritten programs, as plan files have them.
CUDNN, XLA = "cudnn attention", "xla attention"
IMPLEMENTATIONS: dict[str, Implementation] = {CUDNN: "cudnn", XLA: "xla"}
# What JAX raises for a kernel that it can't trace, lower or run. Its runtime errors are among them.
KERNEL_ERRORS = (RuntimeError, TypeError, ValueError)


class FusedSearch(Search):
    """Searches a rewritten program, and the original where that fails or needs less memory."""

    def __init__(self, program: Program, variant: str, original: Search) -> None:
        super().__init__(program, original.target, original.objective, original)
        self._variant, self._written = variant, original
        self._tried: dict[int, bool] = {}

    def measure(self, schedule: Schedule) -> Outcome:
        return super().measure(schedule)._replace(variant=self._variant)

    def outcome(self, candidate: Candidate) -> Outcome | None:
        # If the compiler refuses the kernel, as for a sharded sequence, it does so in every plan.
        if len(self._tried) >= tuning.MOST_REFUSALS and not any(self._tried.values()):
            return None
        found = super().outcome(candidate)
        self._tried[id(candidate)] = found is not None
        return found

    def within(self, limit: int) -> Outcome | None:
        found = super().within(limit)
        return found if found and found.variant else self._written.within(limit)

    def least(self) -> Outcome:
        # Written out, attention can be sliced along its queries, which a kernel can't.
        return min(super().least(), self._written.least(), key=lambda outcome: outcome.memory)


def wanted(target: Target, options: Options) -> str:
    """The rewrite that the options ask for on a target, or ""."""
    has_cudnn = target.platform == "gpu" and bool(target.chip or _has_kernels(target.hardware[0]))
    return rewrite_for(options, has_cudnn=has_cudnn)


def rewrite_for(options: Options, *, has_cudnn: bool) -> str:
    if options.fuse_attention == "auto":
        return CUDNN if has_cudnn and options.objective == "time" else ""
    return "" if not options.fuse_attention else CUDNN if has_cudnn else XLA


def _has_kernels(card: Any) -> bool:
    """Whether it is from Ampere on. AMD's cards give a name such as "gfx942" here."""
    major = str(getattr(card, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def obstacle(variant: str, kernels: Iterable[Kernel], target: Target) -> str | None:
    """Why a rewrite's kernels can't be used on a target, or None."""
    if variant != CUDNN:
        return None
    return target.cudnn_obstacle() or cudnn_fault(kernels, target.kind)


def cudnn_fault(kernels: Iterable[Kernel], kind: str) -> str | None:
    """What is wrong with cuDNN's results on this process's card of some kind, if it has one."""
    cards = (d for d in jax.local_devices() if kind_of(d.device_kind) == kind)
    if (card := next((d for d in cards if d.platform == "gpu"), None)) is None:
        return None
    fault = next(filter(None, (fault_of(shortened(k), "cudnn", card) for k in kernels)), None)
    if fault and jax.process_count() > 1:
        # The other hosts may have no fault, and would wait for this one to run their plan.
        raise RuntimeError(f"On process {jax.process_index()}, {fault}. Pass fuse_attention=False.")
    return fault


def shortened(kernel: Kernel) -> Kernel:
    """A small call of the same kind: with the same groups, heads and ragged last tile."""
    _, queries, keys, heads, shared, size = kernel.shape
    most, few = tuning.CHECKED_LENGTH, min(shared, 2)
    queries, keys = (min(length, most + length % 128) for length in (queries, keys))
    return kernel._replace(
        shape=(2, queries, keys, heads // shared * few, few, size),
        window=kernel.window and min(kernel.window, most // 2),
        empty=Empty.MEAN if kernel.empty == Empty.NAN else kernel.empty,
    )


@functools.cache
def fault_of(kernel: Kernel, implementation: Implementation, device: Any) -> str | None:
    """Runs a kernel and its gradient on random arrays, and compares them with XLA's in float32."""
    try:
        errors = at_top_level(lambda: _errors(kernel, implementation, device))
    except KERNEL_ERRORS as error:
        return f"the fused attention ({kernel}) fails: {str(error).splitlines()[0]}"
    if all(error <= tuning.KERNEL_TOLERANCE for error in errors):
        return None
    return f"the fused attention ({kernel}) is off by {np.max(errors):.0%} on {device.device_kind}"


def _errors(kernel: Kernel, implementation: Implementation, device: Any) -> list[float]:
    batch, queries, keys, heads, shared, size = kernel.shape
    rng = np.random.default_rng(0)
    shapes = [(batch, queries, heads, size)] * 2 + [(batch, keys, shared, size)] * 2
    cotangent, q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
    arrays = [x.astype(kernel.dtype) for x in (cotangent, q / (kernel.scale * size**0.5), k, v)]
    mask = (rng.random((batch, 1, queries, keys)) < 0.7) | np.eye(queries, keys, dtype=bool)
    mask[0, 0, 1] = kernel.empty is None

    def results(kernel: Kernel, implementation: Implementation) -> list[np.ndarray]:
        def both(mask: Any, cotangent: Any, *operands: Any) -> list[Any]:
            attend = functools.partial(kernel.attend, implementation, mask=mask)
            out, pull_back = jax.vjp(attend, *operands)
            return [out, *pull_back(cotangent)]

        given = [mask if kernel.masked else None, *(x.astype(kernel.dtype) for x in arrays)]
        return [np.asarray(x, np.float32) for x in jax.jit(both)(*jax.device_put(given, device))]

    exact = results(kernel._replace(dtype=np.dtype(np.float32), precise=True), "xla")
    pairs = zip(results(kernel, implementation), exact, strict=True)
    return [float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)) for a, b in pairs]
