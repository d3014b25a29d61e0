"""Whether a target's fused attention is used, and whether it can be trusted."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt._base.errors import DeviceError
from jaxckpt._planner import tuning
from jaxckpt._planner.devices.cards import CHIPS, kind_of
from jaxckpt._planner.devices.placement import at_top_level
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.frontend.attention.rewrite import Implementation
from jaxckpt._planner.frontend.attention.signatures import LARGEST_HEAD, Signature
from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import Empty, Kernel, Operands

# The names of the rewritten programs, as plan files have them.
CUDNN, XLA, CPU = "cudnn attention", "xla attention", "cpu attention"
IMPLEMENTATIONS: dict[str, Implementation] = {CUDNN: "cudnn", XLA: "tiles", CPU: "cpu"}
# What JAX raises for a kernel that it can't trace, lower or run. Its runtime errors are among them.
KERNEL_ERRORS = (RuntimeError, TypeError, ValueError)
# Compute capabilities.
_AMPERE, _HOPPER = 8, 9


def wanted(target: Target, options: Options) -> str:
    """The rewrite that the options ask for on a target, or ""."""
    # Tiles would gather a sequence that the compiler has spread over devices.
    on_cpu = target.platform == "cpu" and target.devices == 1
    return rewrite_for(options, has_cudnn=_generation(target) >= _AMPERE, on_cpu=on_cpu)


def rewrite_for(options: Options, *, has_cudnn: bool, on_cpu: bool = False) -> str:
    if options.fuse_attention is True:
        return CUDNN if has_cudnn else XLA
    if options.fuse_attention != "auto" or options.objective != "time":
        return ""
    if has_cudnn:
        return CUDNN
    return CPU if on_cpu else ""


def _generation(target: Target) -> int:
    """The major compute capability of an NVIDIA card, or else 0."""
    if target.platform != "gpu":
        return 0
    if target.chip:
        return getattr(CHIPS[target.chip], "capability", (0, 0))[0]
    # AMD's cards give a name such as "gfx942" here.
    major = str(getattr(target.hardware[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def obstacle(variant: str, kernels: Sequence[Signature], target: Target) -> str | None:
    """Why a rewrite's kernels can't be used on a target, or None."""
    if variant != CUDNN or target.platform != "gpu":
        return None
    largest = LARGEST_HEAD if _generation(target) >= _HOPPER else LARGEST_HEAD // 2
    if any(signature.head_size > largest for signature in kernels):
        return f"cuDNN takes heads larger than {largest} only on Hopper and later cards"
    return target.cudnn_obstacle() or cudnn_fault(kernels, target.kind)


def cudnn_fault(kernels: Iterable[Signature], kind: str) -> str | None:
    """What is wrong with cuDNN's results on this process's card of some kind, if it has one."""
    cards = (d for d in jax.local_devices() if kind_of(d.device_kind) == kind)
    if (card := next((d for d in cards if d.platform == "gpu"), None)) is None:
        return None
    fault = next(filter(None, (fault_of(shortened(each), card) for each in kernels)), None)
    if fault and jax.process_count() > 1:
        # The other hosts may have no fault, and would wait for this one to run their plan.
        raise DeviceError(f"On process {jax.process_index()}, {fault}. Pass fuse_attention=False.")
    return fault


def shortened(signature: Signature) -> Signature:
    """A small call of the same kind.

    It has the same groups, heads and ragged last tile, and its masks and biases broadcast alike.
    """
    kernel, x, dtype = signature
    most, shared = tuning.CHECKED_LENGTH, min(x.k[2], 2)
    queries, keys = (min(length, most + length % 128) for length in (x.q[1], x.k[1]))
    if queries == keys and x.q[1] != x.k[1]:
        keys += 128  # Only a square is causal for cuDNN.
    scores = batch, heads, *_ = min(x.q[0], 2), x.q[2] // x.k[2] * shared, queries, keys
    biases, masks = (
        tuple(
            tuple(new if old > 1 else 1 for new, old in zip(scores, shape, strict=True))
            for shape in shapes
        )
        for shapes in (x.biases, x.masks)
    )
    k, v = ((batch, keys, shared, each[3]) for each in (x.k, x.v))
    shapes = Operands((batch, queries, heads, x.q[3]), k, v, biases, masks)
    kernel = kernel._replace(
        left=kernel.left and min(kernel.left, most // 2), live=False, tile=None
    )
    if kernel.empty != Empty.UNMASKED:
        # With a fill, the data might send the call to the tiles, and cuDNN would go unchecked.
        kernel = kernel._replace(fill=None, empty=kernel.empty and Empty.ZERO)
    return Signature(kernel, shapes, dtype)


@functools.cache
def fault_of(signature: Signature, device: Any) -> str | None:
    """Runs both passes on random arrays, and compares them with those of the tiles in float32."""
    try:
        errors = at_top_level(lambda: _errors(signature, device))
    except KERNEL_ERRORS as error:
        return f"the fused attention ({signature}) fails: {str(error).splitlines()[0]}"
    if all(error <= tuning.KERNEL_TOLERANCE for error in errors):
        return None
    worst = np.max(errors)
    return f"the fused attention ({signature}) is off by {worst:.0%} on {device.device_kind}"


def _errors(signature: Signature, device: Any) -> list[float]:
    (kernel, shapes, dtype), rng = signature, np.random.default_rng(0)

    def normal(shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    q = normal(shapes.q, 1 / (abs(kernel.scale) * shapes.q[3] ** 0.5 or 1))
    biases = tuple(
        normal(s, 1 / how.factor) for s, how in zip(shapes.biases, kernel.biases, strict=True)
    )
    masks = tuple(_mask(shape, rng) for shape in shapes.masks)
    x = Operands(q, normal(shapes.k), normal(shapes.v), biases, masks)
    cotangent = normal((*shapes.q[:3], shapes.v[3]))
    live = np.broadcast_to(np.arange(q.shape[1]) < 0.6 * q.shape[1], q.shape[:2])

    def results(kernel: Kernel, dtype: Any) -> list[np.ndarray]:
        def both(x: Operands, cotangent: Any, live: Any) -> list[Any]:
            found = []
            for own in (x, x._replace(live=live)):
                each = kernel._replace(live=own.live is not None)
                out, peak, total = passes.forward(each, own)
                saved = own._replace(out=out, peak=peak, total=total, cotangent=cotangent)
                found += [out * live[..., None, None] if each.live else out]
                found += passes.backward(each, saved)
            return found

        given = jax.tree.map(
            lambda a: a if a.dtype == bool else a.astype(dtype), (x, cotangent, live)
        )
        return [np.asarray(a, np.float32) for a in jax.jit(both)(*jax.device_put(given, device))]

    exact = results(kernel._replace(implementation="tiles", precise=True), np.float32)
    pairs = zip(results(kernel, dtype), exact, strict=True)
    return [float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)) for a, b in pairs]


def _mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A random one if it varies with queries and keys, and else padding on both sides."""
    if min(shape[2:]) > 1:
        return (rng.random(shape) < 0.7) | np.eye(*shape[2:], dtype=bool)
    place = np.linspace(0, 1, max(shape[2:])).reshape(shape[2:])
    start, stop = rng.uniform((0, 0.7), (0.3, 1), (*shape[:2], 1, 1, 2)).transpose(4, 0, 1, 2, 3)
    return (place >= start) & (place <= stop) if place.size > 1 else np.ones(shape, bool)
