"""The optimizer of `jaxckpt train`, and the whole step around a loss."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxckpt
from jaxckpt import precision
from jaxckpt._cli.layout import place


def schedule(peak: float, steps: int) -> optax.Schedule:
    """A linear warm-up over a twentieth of the steps, and a cosine decay to a tenth of the peak."""
    return optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps, peak / 10)


def adamw(peak: float, steps: int, *, scaled: bool = False) -> optax.GradientTransformation:
    """AdamW on `schedule`, with gradients clipped to norm 1, and loss scaling if `scaled`."""

    def decays(path: Any, leaf: Any) -> bool:
        # Stacked over the layers, biases and scales have two axes too.
        name = getattr(path[-1], "key", None) if path else None
        return leaf.ndim > 1 and name not in ("bias", "scale")

    def mask(params: Any) -> Any:
        return jax.tree.map_with_path(decays, params)

    update = optax.adamw(schedule(peak, steps), b2=0.95, weight_decay=0.01, mask=mask)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), update)
    return precision.dynamic_loss_scale(clipped) if scaled else clipped


def initial_state(optimizer: optax.GradientTransformation, params: Any, places: Any) -> Any:
    """The state of `adamw`, made where it will live: it may not fit on the device."""
    shapes = jax.eval_shape(optimizer.init, params)
    # Each of its arrays starts at a constant, which the state of single numbers gives.
    constants = jax.jit(optimizer.init)(jax.tree.map(lambda x: np.zeros((), x.dtype), params))
    filled = jax.tree.map(lambda x, s: np.broadcast_to(np.asarray(x), s.shape), constants, shapes)
    return place(filled, places)


def whole_step(
    loss: Callable[..., Any], optimizer: optax.GradientTransformation, *, has_aux: bool = True
) -> Callable[..., Any]:
    """From parameters, state and the loss's other arguments, to the new two and what it gave."""

    def step(params: Any, state: Any, *inputs: Any) -> tuple[Any, Any, Any]:
        value, grads = jaxckpt.value_and_grad(loss, has_aux=has_aux)(params, *inputs)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    # A plan says where each argument lives by its name.
    if names := getattr(loss, "input_names", ()):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        given = [inspect.Parameter(n, kind, default=None) for n in ("trained", "optimizer", *names)]
        step.__signature__ = inspect.Signature(given)  # pyright: ignore[reportFunctionMemberAccess]
    return step
