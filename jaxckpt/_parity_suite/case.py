"""What a case is, and the random numbers and PyTorch tools that cases share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt import parity
from jaxckpt._base.errors import import_extra

_EXTRAS = {"torch": "torch", "transformers": "torch", "gudhi": "rips", "sklearn": "rips"}


class Pair(NamedTuple):
    """Two functions that should agree, and the rest of what `parity.compare` takes."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    args: tuple[Any, ...]
    argnums: tuple[int, ...] | None = None
    jit: bool = True


@dataclasses.dataclass(frozen=True)
class Case:
    """One comparison, for any dtype and device.

    Attributes:
        build: Draws the inputs and makes the functions, which take their dtype from the inputs.
        needs: The optional modules that it imports.
        build_fp16: Takes the place of `build` in fp16.
    """

    build: Callable[[np.random.Generator], Pair]
    needs: tuple[str, ...] = ("torch",)
    build_fp16: Callable[[np.random.Generator], Pair] | None = None

    def run(self, dtype: str, device: Any, seed: int = 0) -> parity.Comparison:
        """Judges the pair by the kit's default limits."""
        build = self.build_fp16 if dtype == "fp16" and self.build_fp16 else self.build
        ours, theirs, args, argnums, jit = build(np.random.default_rng(seed))
        return parity.compare(
            ours, theirs, *args, argnums=argnums, dtype=dtype, device=device, seed=seed, jit=jit
        )


def load(module: str) -> Any:
    """Imports PyTorch or another optional module when a case runs, so that listing needs none."""
    extra = _EXTRAS[module.partition(".")[0]]
    return import_extra(module, extra=extra, needed_by="The parity suite")


def torch_checkpoint(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `fun` under PyTorch's checkpoint, of the kind that takes any arguments."""
    return load("torch.utils.checkpoint").checkpoint(fun, *args, use_reentrant=False, **kwargs)


def kernel(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Weights that keep the variance of what they multiply. The last axis is the output's."""
    return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)


def random_variables(rng: np.random.Generator, module: Any, *args: Any) -> Any:
    """A Linen module's variables, all random: initial ones and zeros would hide a mix-up."""

    def draw(path: Any, like: Any) -> np.ndarray:
        if path[-1].key == "kernel":
            return kernel(rng, *like.shape)
        if path[-1].key in ("scale", "var"):
            return rng.uniform(0.5, 1.5, like.shape)
        return rng.normal(0, 0.3, like.shape)

    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *args))
    return jax.tree.map_with_path(lambda path, like: draw(path, like).astype(like.dtype), shapes)


def dtype_of(tree: Any) -> Any:
    """The dtype under test, from either framework's parameters."""
    return jax.tree.leaves(tree)[0].dtype
