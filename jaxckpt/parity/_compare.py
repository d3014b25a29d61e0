"""`compare` and `check`.

Two results in half precision differ by more than many a bug does, so neither is compared with the
other. Each is compared with PyTorch in float64 on the same rounded inputs, and JAX's error may be
a small multiple of PyTorch's.
"""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.typing import DTypeLike

from jaxckpt.parity._results import Comparison, is_float, judge
from jaxckpt.parity._sides import Cotangents, NeutralCall, load_torch, rounded, run_jax, run_torch
from jaxckpt.parity._trees import output_leaves, to_host

DTYPES = {"f32": "float32", "bf16": "bfloat16", "fp16": "float16"}
PLATFORMS = ("cpu", "gpu", "tpu")
# In half precision, one step of the format.
_TOLERANCES = {"float32": 1e-5, "bfloat16": 2.0**-7, "float16": 2.0**-10}


def compare(
    jax_fun: Callable[..., Any],
    torch_fun: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    dtype: DTypeLike = "f32",
    device: Any = None,
    cotangents: Any = None,
    seed: int = 0,
    multiple: float = 3.0,
    tolerance: float | None = None,
    jit: bool = True,
) -> Comparison:
    """Runs both functions on the same inputs and cotangents, and judges each output and gradient.

    An array passes if its error against PyTorch in float64 is at most `multiple` times PyTorch's
    own in `dtype`, or at most `tolerance`. A NaN always fails. Integers, booleans and strings must
    be equal. Matmuls run at their highest precision.

    Args:
        jax_fun: A function of `args`, with JAX arrays for its arrays.
        torch_fun: The same on CPU tensors. It must compute in the dtype of its arguments, as it
            is also the float64 reference. Outputs are matched by their paths.
        *args: Pytrees of NumPy, JAX or PyTorch arrays. Floating-point arrays are rounded to
            `dtype`. Leaves that are not arrays reach both functions as they are.
        kwargs: Keyword arguments, which are converted alike but not differentiated.
        argnums: The arguments whose floating-point arrays are differentiated. By default, all.
            `()` compares only the outputs.
        dtype: "f32", "bf16" or "fp16", or that dtype.
        device: Where JAX runs: "cpu", "gpu", "tpu" or a JAX device. By default, JAX's default.
        cotangents: One for each floating-point output, in the output's structure. By default
            they have random signs, and sizes from 0.5 to 1.5.
        seed: Fixes the random cotangents.
        multiple: How many times PyTorch's error ours may be, up to a relative error of 0.5.
        tolerance: A relative error that always passes. The default is 1e-5 in f32, 2**-7 in bf16
            and 2**-10 in fp16.
        jit: Whether to compile `jax_fun` with its backward pass, or run them eagerly.

    Returns:
        A table with a row for each output and gradient, which is true if they all pass.

    Raises:
        ImportError: PyTorch is not installed.
        ValueError: `device` is absent, or there is nothing to compare.
    """
    name, device = _dtype_name(dtype), find_device(device)
    limits = {
        "multiple": _check_limit(multiple, "multiple"),
        "tolerance": _check_limit(
            _TOLERANCES[name] if tolerance is None else tolerance, "tolerance"
        ),
    }
    call = NeutralCall.of(args, kwargs or {}, _positions(argnums, len(args)), jnp.dtype(name))
    _check_differentiated(call, argnums)
    load_torch()
    source = _random_cotangents(seed) if cotangents is None else _given_cotangents(cotangents)

    @functools.cache
    def cotangent(path: str, shape: tuple[int, ...]) -> np.ndarray:
        return rounded(source(path, shape), jnp.dtype(name))

    exact = run_torch(torch_fun, call, cotangent, "float64")
    if not any(isinstance(leaf, np.ndarray) for leaf in exact.outputs.values()):
        raise ValueError("torch_fun returned no array, so there is nothing to compare.")
    theirs = run_torch(torch_fun, call, cotangent, name)
    seeds = {path: cotangent(path, y.shape) for path, y in exact.outputs.items() if is_float(y)}
    ours = run_jax(jax_fun, call, seeds, name, device, jit)
    rows = [row for part in zip(ours, theirs, exact, strict=True) for row in judge(*part, **limits)]
    return Comparison(name, device.device_kind, tuple(rows))


def check(
    jax_fun: Callable[..., Any], torch_fun: Callable[..., Any], *args: Any, **options: Any
) -> Comparison:
    """`compare`, for tests: raises an `AssertionError` that holds the table if a row fails."""
    __tracebackhide__ = True
    comparison = compare(jax_fun, torch_fun, *args, **options)
    if not comparison:
        worst = comparison.worst
        raise AssertionError(f"{worst.path}: {worst.problem}.\n{comparison}")
    return comparison


def find_device(device: Any) -> Any:
    """The device that was asked for, and never another."""
    if device is None:
        (device,) = jax.device_put(0).devices()
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str) or device not in PLATFORMS:
        raise ValueError(f'device={device!r} must be "cpu", "gpu", "tpu" or a JAX device.')
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        install = {"gpu": ", and install jax[cuda12]", "tpu": ", and install jax[tpu]"}
        raise ValueError(
            f"JAX finds no {device.upper()} here ({str(error).strip()}). Run on a machine that "
            f"has one, check that JAX_PLATFORMS allows it{install.get(device, '')}."
        ) from error


def _dtype_name(dtype: Any) -> str:
    try:
        name = jnp.dtype(DTYPES.get(dtype, dtype)).name
    except (TypeError, ValueError):
        name = str(dtype).removeprefix("torch.")
    if name not in _TOLERANCES:
        raise ValueError(f'dtype={dtype!r} must be "f32", "bf16" or "fp16".')
    return name


def _check_limit(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number, at least 0.")
    return float(value)


def _positions(argnums: Any, count: int) -> list[int]:
    if argnums is None:
        return list(range(count))
    given = argnums if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(i, int | np.integer) and -count <= i < count for i in given):
        raise ValueError(f"argnums={argnums!r} must be positions among the {count} arguments.")
    return [int(i) % count for i in given]


def _check_differentiated(call: NeutralCall, argnums: Any) -> None:
    """Refuses a comparison that would pass only because it has no gradient in it."""
    args, _ = call.tree.unflatten(call.leaves)
    differentiable = [any(map(is_float, jax.tree.leaves(arg))) for arg in args]
    if argnums is None:
        lacking = [] if any(differentiable) else ["args"]
    else:
        lacking = [f"args[{i}]" for i in _positions(argnums, len(args)) if not differentiable[i]]
    if lacking:
        raise ValueError(
            f"{lacking[0]} holds no floating-point array to differentiate. Pass arrays, not Python "
            "numbers, or argnums=() to compare only the outputs."
        )


def _random_cotangents(seed: int) -> Cotangents:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed={seed!r} must be an integer, at least 0.")

    def draw(path: str, shape: tuple[int, ...]) -> np.ndarray:
        # None is near zero, where it would hide an entry's gradient or underflow in float16.
        values = np.random.default_rng([seed, *path.encode()]).uniform(-1, 1, shape)
        return values + np.copysign(0.5, values)

    return draw


def _given_cotangents(cotangents: Any) -> Cotangents:
    leaves = {path: to_host(leaf, path) for path, leaf in output_leaves(cotangents).items()}

    def look_up(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path not in leaves or np.shape(leaves[path]) != shape:
            raise ValueError(
                f"cotangents needs an array of shape {shape} for {path}. Give it the structure "
                "of the output."
            )
        return leaves[path]

    return look_up
