"""Train JAX and Flax models in less memory, with the same gradients."""

import importlib
from typing import TYPE_CHECKING

from jaxckpt import layers, policies
from jaxckpt._base.errors import BudgetError
from jaxckpt._checkpoint import checkpoint, name
from jaxckpt._custom_vjp import custom_vjp, gradcheck
from jaxckpt._loops import scan, while_loop
from jaxckpt._planner import Frontier, Plan, frontier, grad, plan, value_and_grad
from jaxckpt._planner.devices.pinned import raise_cap as _raise_cap
from jaxckpt._planner.devices.running import OutOfMemoryError
from jaxckpt._report import Report, report
from jaxckpt._sequential import checkpoint_sequential
from jaxckpt._sliceable import sliceable
from jaxckpt._step import StepPlan, jit

# XLA reads its cap on pinned host memory once, when JAX starts.
_raise_cap()

if TYPE_CHECKING:
    from jaxckpt import equinox as equinox
    from jaxckpt import keras as keras
    from jaxckpt import linen as linen
    from jaxckpt import models as models
    from jaxckpt import nnx as nnx
    from jaxckpt import parity as parity
    from jaxckpt import precision as precision
else:
    # These need Equinox, Flax, Keras, optax or PyTorch, so each is imported on first use.
    _LAZY = ("equinox", "keras", "linen", "models", "nnx", "parity", "precision")

    def __getattr__(attribute: str) -> object:
        if attribute in _LAZY:
            return importlib.import_module(f"jaxckpt.{attribute}")
        raise AttributeError(f"module 'jaxckpt' has no attribute {attribute!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_LAZY]


__all__ = [
    "BudgetError",
    "Frontier",
    "OutOfMemoryError",
    "Plan",
    "Report",
    "StepPlan",
    "checkpoint",
    "checkpoint_sequential",
    "custom_vjp",
    "frontier",
    "grad",
    "gradcheck",
    "jit",
    "layers",
    "name",
    "plan",
    "policies",
    "report",
    "scan",
    "sliceable",
    "value_and_grad",
    "while_loop",
]
