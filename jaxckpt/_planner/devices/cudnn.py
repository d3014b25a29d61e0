"""Compiling for a card that is not attached: the options that it takes, and what cuDNN needs."""

import ctypes
import functools
from typing import Any

import jax
from jax import numpy as jnp

from jaxckpt._base.private import messages
from jaxckpt._planner.devices.cards import CHIPS, Gpu
from jaxckpt._planner.devices.placement import at_top_level
from jaxckpt._planner.devices.topologies import cuda_version, unattached

_DEVICELESS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}
# It needs 9.15 or later. 9.29 is known not to work without a card.
_GOOD_CUDNN = "9.17.1.4"


def unattached_options(name: str) -> dict[str, Any]:
    """The compiler's options that any program needs for a device in `CHIPS`."""
    if not isinstance(CHIPS[name], Gpu):
        return {}
    # Autotuning runs kernels.
    return {"xla_gpu_autotune_level": 0} | (_DEVICELESS if _has_deviceless_mode(name) else {})


@functools.cache
def _has_deviceless_mode(name: str) -> bool:
    try:
        _compile(lambda x: x, name, _DEVICELESS)
    except jax.errors.JaxRuntimeError as error:
        if not messages.is_about_unknown_option(error):
            raise
        return False
    return True


def _compile(function: Any, name: str, options: dict[str, Any]) -> None:
    sharding = jax.sharding.make_single_device_sharding(unattached(name)[0])
    x = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16, sharding=sharding)
    at_top_level(lambda: jax.jit(function).lower(x).compile(options))


@functools.cache
def cudnn_obstacle(name: str) -> str | None:
    """Why cuDNN's attention can't be compiled here for a card in `CHIPS`, with the fix; or None."""

    def attend(x: Any) -> Any:
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn")

    try:
        _compile(attend, name, unattached_options(name))
    except RuntimeError as error:
        return f"cuDNN's kernels can't be compiled for device=\"{name}\" here. {_cure(name, error)}"
    return None


def _cure(name: str, error: Exception) -> str:
    if not _has_deviceless_mode(name):
        return f"With jax {jax.__version__} they need the card. Upgrade to jax 0.12.1 or later."
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "They need libcuda.so.1, though no card. Run `conda install -c conda-forge "
            "cuda-compat`, and add the cuda-compat folder of that environment to LD_LIBRARY_PATH."
        )
    return (
        f"Not every cuDNN works without a card: run `pip install nvidia-cudnn-cu{cuda_version()}"
        f"=={_GOOD_CUDNN}`. This one said: {str(error).splitlines()[0]}"
    )
