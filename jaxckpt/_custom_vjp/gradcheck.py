"""Checking derivatives against finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._custom_vjp.positions import describe, flatten

# An input with at most this many entries is checked one entry at a time.
_SMALL = 16
_DIRECTIONS = 4


def gradcheck(
    fun: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 1,
    forward: bool = False,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-7,
    seed: int = 0,
) -> bool:
    """Checks the gradients of `fun(*args, **kwargs)` against central differences, in float64.

    Each output is weighted at random. Each input is moved along every one of its axes if it is
    small, and otherwise along a few random directions.

    Args:
        fun: Any function. The floating-point arrays in its result are differentiated.
        *args: Where to check. Their floating-point arrays are converted to float64.
        kwargs: Keyword arguments, whose arrays are checked too unless `argnums` is given.
        argnums: The positional arguments to check. By default, all that hold such arrays, or
            failing that, all that are Python floats.
        order: The highest order of derivative to check.
        forward: Whether to check forward mode as well.
        eps: The step of the differences.
        rtol: The error allowed, relative to the largest of an input's derivatives.
        atol: The error allowed besides.
        seed: For the random weights and directions.

    Returns:
        True, so that the call can be asserted.

    Raises:
        AssertionError: A derivative is wrong. The message names the input and the output.

    Examples:
        >>> gradcheck(lambda x, w: jnp.tanh(x) * w, jnp.ones(3), jnp.ones(3), order=2)
        True
    """
    if order < 1 or not eps > 0:
        raise ValueError(f"order={order} must be at least 1, and eps={eps} positive.")
    chosen = None if argnums is None else np.atleast_1d(argnums).tolist()
    if chosen is not None and not all(-len(args) <= i < len(args) for i in chosen):
        raise ValueError(f"argnums={argnums} is out of range for {len(args)} arguments.")
    promoted = [i % len(args) for i in chosen or ()]
    if chosen is None and not flatten((args, kwargs), _is_float)[0]:
        promoted = range(len(args))
    values = [
        np.float64(x) if i in promoted and type(x) is float else x for i, x in enumerate(args)
    ]
    leaves, structure = flatten({"args": values, "kwargs": dict(kwargs or {})}, _is_float)
    names = {
        i: describe(str(path[0]), path[1:])
        for i, path in enumerate(structure.paths)
        if chosen is None or (path[0] == "args" and path[1] in promoted)
    }
    if not names:
        raise ValueError("There is nothing to check: no argument holds a floating-point array.")

    with jax.enable_x64(True):
        wide = [jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float64)) for x in leaves]

        def flat(inputs: dict[str, Any]) -> dict[str, Any]:
            call = structure.build(
                inputs[names[i]] if i in names else x for i, x in enumerate(wide)
            )
            outputs, found = flatten(fun(*call["args"], **call["kwargs"]), _is_float)
            return {describe("output", p): y for p, y in zip(found.paths, outputs, strict=True)}

        inputs, rng = {name: wide[i] for i, name in names.items()}, np.random.default_rng(seed)
        for _ in range(order):
            _check(flat, inputs, rng, forward, eps, rtol, atol)
            flat = _gradient_of(flat, inputs, rng)
    return True


def _is_float(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


def _random_like(x: Any, rng: np.random.Generator) -> np.ndarray:
    real, imaginary = rng.normal(size=(2, *x.shape))
    return np.asarray(real + 1j * imaginary if jnp.iscomplexobj(x) else real, x.dtype)


def _gradient_of(fun: Any, inputs: dict[str, Any], rng: np.random.Generator) -> Any:
    weights = {name: _random_like(y, rng) for name, y in fun(inputs).items()}

    def gradient(inputs: dict[str, Any]) -> dict[str, Any]:
        (grads,) = jax.vjp(fun, inputs)[1](weights)
        return {f"the gradient of {name}": g for name, g in grads.items()}

    return gradient


def _pair(a: Any, b: Any) -> float:
    return float(np.sum(np.asarray(a) * np.asarray(b)).real)


def _check(
    fun: Any,
    inputs: dict[str, Any],
    rng: np.random.Generator,
    forward: bool,
    eps: float,
    rtol: float,
    atol: float,
) -> None:
    outputs, pull = jax.vjp(fun, inputs)
    if not outputs:
        raise ValueError("There is nothing to check: the result holds no floating-point array.")
    weights = {name: _random_like(y, rng) for name, y in outputs.items()}
    nothing = jax.tree.map(np.zeros_like, weights)
    grads = {name: pull({**nothing, name: w})[0] for name, w in weights.items()}
    for name, x in inputs.items():
        if x.size <= _SMALL and not jnp.iscomplexobj(x):
            directions = np.eye(x.size).reshape(x.size, *x.shape)
        else:
            directions = [_random_like(x, rng) for _ in range(_DIRECTIONS)]

        def along(value: Any, name: str = name) -> dict[str, Any]:
            return fun({**inputs, name: value})

        # In NumPy, as JAX would compile each of these operations for each shape.
        shifted = ((np.asarray(x) + eps * d, np.asarray(x) - eps * d) for d in directions)
        ends = [jax.device_get([along(jax.device_put(y)) for y in pair]) for pair in shifted]
        pushed = [jax.jvp(along, (x,), (d,))[1] for d in directions] if forward else []
        for output, w in weights.items():
            # An infinite output that stays put, such as a bar that never dies, has no slope.
            with np.errstate(invalid="ignore"):
                pairs = [(a[output], b[output]) for a, b in ends]
                steps = [np.where(a == b, 0, a - b) for a, b in pairs]
            expected = np.array([_pair(w, step) / (2 * eps) for step in steps])
            found = {"Reverse": [_pair(grads[output][name], d) for d in directions]}
            if forward:
                found["Forward"] = [_pair(w, tangents[output]) for tangents in pushed]
            allowed = atol + rtol * np.abs(expected).max(initial=0)
            for mode, actual in found.items():
                errors = np.abs(actual - expected)
                if not (errors <= allowed).all():
                    worst = np.argmax(errors)
                    raise AssertionError(
                        f"{mode} mode gives {actual[worst]:.6g} for a derivative of {output} with "
                        f"respect to {name}, but finite differences give {expected[worst]:.6g}. "
                        "Correct the rule, or check at a point where the function is smooth and "
                        "computes in the dtype of its arguments."
                    )
