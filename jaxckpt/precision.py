"""Mixed precision: which dtype goes where, and loss scaling for float16."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax
from jax import numpy as jnp
from jax.typing import ArrayLike, DTypeLike

__all__ = [
    "LossScaleState",
    "Policy",
    "dynamic_loss_scale",
    "loss_scale_state",
    "policy",
    "scale_loss",
]

_Tree = TypeVar("_Tree")
_SHORT_NAMES = {
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
}


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes of a model. Make one with `policy`.

    Attributes:
        param_dtype: What parameters are stored and updated in: a Flax module's `param_dtype`.
        compute_dtype: What the layers compute in: a Flax module's `dtype`.
        output_dtype: What results are returned in.
    """

    param_dtype: np.dtype
    compute_dtype: np.dtype
    output_dtype: np.dtype

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _float(getattr(self, field.name), field.name))

    @property
    def needs_loss_scaling(self) -> bool:
        """Whether gradients pass through float16, where small ones underflow."""
        return np.dtype("float16") in (self.param_dtype, self.compute_dtype, self.output_dtype)

    def cast_to_param(self, tree: _Tree) -> _Tree:
        """Casts the floating-point arrays of a pytree to `param_dtype`."""
        return _cast(tree, self.param_dtype)

    def cast_to_compute(self, tree: _Tree) -> _Tree:
        """Casts the floating-point arrays of a pytree to `compute_dtype`."""
        return _cast(tree, self.compute_dtype)

    def cast_to_output(self, tree: _Tree) -> _Tree:
        """Casts the floating-point arrays of a pytree to `output_dtype`."""
        return _cast(tree, self.output_dtype)

    def apply(self, fun: Callable[..., _Tree]) -> Callable[..., _Tree]:
        """Wraps a pure function: arguments go in as `compute_dtype`, results out as `output_dtype`.

        Gradients come back in the dtypes of the original arguments.
        """

        @functools.wraps(fun)
        def mixed(*args: Any, **kwargs: Any) -> _Tree:
            args, kwargs = self.cast_to_compute((args, kwargs))
            return self.cast_to_output(fun(*args, **kwargs))

        return mixed


def policy(
    compute_dtype: DTypeLike,
    *,
    param_dtype: DTypeLike = "float32",
    output_dtype: DTypeLike = "float32",
) -> Policy:
    """Makes a `Policy` from dtypes or their names, such as "bf16", "fp16" or "float32".

    Examples:
        >>> matmul = policy("bf16").apply(jnp.matmul)
        >>> matmul(jnp.ones((2, 3)), jnp.ones(3))
        Array([3., 3.], dtype=float32)
    """
    dtypes: list[Any] = [param_dtype, compute_dtype, output_dtype]
    return Policy(*dtypes)


class LossScaleState(NamedTuple):
    """The optimizer state of `dynamic_loss_scale`.

    Attributes:
        scale: What `scale_loss` multiplies the loss by.
        finite_steps: Finite steps since the scale last changed.
        guard: The state of `optax.apply_if_finite`, which holds the inner optimizer's.
    """

    scale: jax.Array
    finite_steps: jax.Array
    guard: Any

    @property
    def last_finite(self) -> jax.Array:
        """Whether the latest step was taken."""
        return self.guard.last_finite

    @property
    def skipped(self) -> jax.Array:
        """How many steps have been skipped."""
        return self.guard.total_notfinite


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    *,
    initial_scale: float = 2.0**15,
    growth_interval: int = 2000,
    factor: float = 2.0,
    min_scale: float = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it takes the gradients of `scale_loss(loss, opt_state)`.

    The gradients are divided by the scale before `inner` sees them. If any is not finite, the
    updates are zero, the state of `inner` stays as it was, and the scale shrinks. `inner` sees
    float16 gradients and parameters as float32, so its state and its updates are float32 too.

    Args:
        inner: The whole optimizer, gradient clipping and accumulation included.
        initial_scale: The scale of the first step.
        growth_interval: The scale grows after this many finite steps in a row.
        factor: What the scale grows and shrinks by.
        min_scale: The scale never shrinks below this.

    Examples:
        >>> optimizer = dynamic_loss_scale(optax.sgd(0.5))
        >>> w = jnp.array(3.0)
        >>> state = optimizer.init(w)
        >>> grad = jax.grad(lambda w: scale_loss(w**2, state))(w)
        >>> updates, state = optimizer.update(grad, state)
        >>> float(updates), int(state.skipped)
        (-3.0, 0)
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner={inner!r} is not an optimizer. Pass one such as optax.adam(1e-3).")
    # Dividing by a larger scale can be compiled to multiplying by a subnormal, which is zero.
    max_scale = 2.0**126
    if not 0 < min_scale <= initial_scale <= max_scale:
        raise ValueError(
            f"initial_scale={initial_scale} and min_scale={min_scale} must satisfy "
            "0 < min_scale <= initial_scale <= 2**126."
        )
    if not 1 <= factor < math.inf:
        raise ValueError(f"factor={factor} must be at least 1. With 1, the scale is fixed.")
    if growth_interval < 1:
        raise ValueError(f"growth_interval={growth_interval} must be at least 1 step.")
    guarded = optax.apply_if_finite(
        _keeping_dtypes(inner), max_consecutive_errors=np.iinfo(np.int32).max
    )

    def init(params: optax.Params) -> LossScaleState:
        return LossScaleState(
            jnp.float32(initial_scale), jnp.int32(0), guarded.init(_widen(params))
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, LossScaleState]:
        updates, params = _widen((updates, params))
        # A skipped step gives zeros like the gradients, so they take the dtypes of the updates.
        like, _ = jax.eval_shape(
            lambda: optax.with_extra_args_support(inner).update(
                updates, state.guard.inner_state, params, **extra_args
            )
        )
        updates = jax.tree.map(functools.partial(_unscale, scale=state.scale), updates, like)
        guard: Any
        updates, guard = guarded.update(updates, state.guard, params, **extra_args)
        steps = jnp.where(guard.last_finite, state.finite_steps + 1, 0)
        grow = steps >= growth_interval
        change = jnp.where(guard.last_finite, jnp.where(grow, factor, 1.0), 1 / factor)
        scale = jnp.clip(state.scale * change, min_scale, max_scale)
        return updates, LossScaleState(scale, jnp.where(grow, 0, steps), guard)

    return optax.GradientTransformationExtraArgs(init, update)


def _widen(tree: _Tree) -> _Tree:
    """Casts float16 to float32: an unscaled gradient, or its square, can be too small for it."""
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if getattr(x, "dtype", None) == jnp.float16 else x, tree
    )


def _unscale(gradient: Any, update: Any, *, scale: jax.Array) -> Any:
    if not jnp.issubdtype(jnp.result_type(gradient), jnp.inexact):
        return gradient
    with jax.numpy_dtype_promotion("standard"):
        return (gradient / scale).astype(jnp.result_type(gradient, update.dtype))


def _keeping_dtypes(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`inner`, with results in the dtypes of its arguments, as both branches of a cond need."""

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        new = optax.with_extra_args_support(inner).update(updates, state, params, **extra_args)
        return jax.tree.map(cast, new, (updates, state))

    def cast(new: Any, old: Any) -> Any:
        dtype = jnp.result_type(old)
        return new if jnp.result_type(new) == dtype else jnp.asarray(new, dtype)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def loss_scale_state(opt_state: Any) -> LossScaleState:
    """Finds the `LossScaleState` in an optax state, or in an `nnx.Optimizer`'s `opt_state`."""

    def is_state(node: Any) -> bool:
        return isinstance(node, LossScaleState)

    found = list(filter(is_state, jax.tree.leaves(opt_state, is_leaf=is_state)))
    if len(found) != 1:
        raise ValueError(
            f"opt_state holds {len(found)} loss scales, not one. "
            "Wrap the whole optimizer once in jaxckpt.precision.dynamic_loss_scale."
        )
    (state,) = found

    def array(value: Any) -> jax.Array:
        return jax.tree.leaves(value)[0]  # NNX boxes each array in a Variable.

    flags = {name: array(getattr(state.guard, name)) for name in ("last_finite", "total_notfinite")}
    return LossScaleState(
        array(state.scale), array(state.finite_steps), state.guard._replace(**flags)
    )


def scale_loss(loss: ArrayLike, opt_state: Any) -> jax.Array:
    """Multiplies a loss by the current scale, in at least float32. Differentiate the result."""
    return loss_scale_state(opt_state).scale * jnp.asarray(loss)


def _float(dtype: Any, argument: str) -> np.dtype:
    name = _SHORT_NAMES.get(dtype.lower(), dtype.lower()) if isinstance(dtype, str) else dtype
    try:
        parsed = None if name is None else jnp.dtype(name)
    except TypeError:
        parsed = None
    if parsed is None or parsed.name not in _SHORT_NAMES.values():
        raise ValueError(
            f'{argument}={dtype!r} is not a supported dtype. Use "f32", "bf16", "fp16" or "f64".'
        )
    return parsed


def _cast(tree: _Tree, dtype: np.dtype) -> _Tree:
    def cast(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf.astype(dtype) if is_array and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)
