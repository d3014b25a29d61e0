"""`sliceable`: declaring the axes along which a kernel's work is independent.

A kernel's grid and result types follow from its operands' shapes, so a slice has to trace it again.
The call is therefore one primitive that holds the Python function, and the declared axes as splits.
Its derivative is another such call, whose splits follow from the first's.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import numpy as jnp
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxckpt._base.jaxprs import has_effects
from jaxckpt._base.private.classes import only_names_axis

_WHOLE, _BATCH = "_", "..."


class _Axis(NamedTuple):
    """One independent axis: its place in each operand and result, or None where it has none."""

    ins: tuple[int | None, ...]
    outs: tuple[int | None, ...]
    multiple: int


@dataclasses.dataclass(frozen=True)
class _DeclaredKernel:
    """A function of flat arrays. Two are equal if they come from one kernel and trace alike."""

    function: Callable[..., Sequence[Any]] = dataclasses.field(compare=False, repr=False)
    source: Hashable = dataclasses.field(repr=False)
    digest: str

    def __call__(self, *operands: Any) -> Sequence[Any]:
        try:
            return self.function(*operands)
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in operands)
            raise ValueError(
                f"A sliceable kernel failed on operands of shapes {shapes}: {error!r}. Make it "
                "take any extent along its named axes, or give their multiple_of."
            ) from error


def sliceable(
    kernel: Callable[..., Any],
    axes: str,
    *,
    summed: str = "",
    multiple_of: Mapping[str, int] | None = None,
) -> Callable[..., Any]:
    """Declares the axes along which a kernel's work is independent, so that a budget can slice it.

    It is for what the planner can't look into, such as a foreign call, a Pallas kernel or a
    `jax.pure_callback`. A plan may call `kernel` on any slice of a named axis, and may repeat it.
    That is your promise: only the shapes are checked.

    A derivative of the result runs the kernel's own, after running the kernel again. To keep its
    residuals instead, declare the forward and backward kernels inside your `custom_vjp`.

    Args:
        kernel: A function of arrays that returns an array or a tuple of them. It must read its
            sizes from their shapes. Keyword arguments are passed on, and must not be traced.
        axes: A name for each axis of each argument and result, as in `"n _, _ m -> n m"`. An axis
            that is needed whole is `_`, and a leading `...` stands for any batch axes.
        summed: The names that a result may lack because it is a sum along them, as the gradient of
            a weight is along the batch.
        multiple_of: For a name, the number that a slice's extent must be a multiple of.

    Returns:
        A function with the same results, which has no forward-mode derivative.

    Examples:
        >>> import jax, jax.numpy as jnp, numpy as np, jaxckpt
        >>> def ranks(x):
        ...     return jax.pure_callback(lambda x: np.argsort(x).argsort().astype(x.dtype), x, x)
        >>> jaxckpt.sliceable(ranks, "... _ -> ... _")(jnp.array([[5.0, 1.0, 3.0]]))
        Array([[2., 0., 1.]], dtype=float32)
    """
    if not callable(kernel):
        raise TypeError(f"kernel must be a function, not a {type(kernel).__name__}.")
    multiples = dict(multiple_of or {})
    ins, outs = _parsed(axes, summed.split(), multiples)

    @functools.wraps(kernel)
    def declared(*args: Any, **kwargs: Any) -> Any:
        trees = []

        def flat(*operands: Any) -> list[Any]:
            results, tree = jax.tree.flatten(kernel(*operands, **kwargs))
            trees.append(tree)
            return results

        operands = [jnp.asarray(x) for x in args]
        results = jax.eval_shape(flat, *operands)
        found = _placed(axes, ins, outs, operands, results, multiples)
        return trees[0].unflatten(_differentiable(flat, kernel, found)(*operands))

    return declared


def _parsed(
    axes: str, summed: Sequence[str], multiples: Mapping[str, int]
) -> tuple[list[list[str]], list[list[str]]]:
    if not isinstance(axes, str) or axes.count("->") != 1:
        raise ValueError(f'axes={axes!r} must be a string with one "->", such as "n _ -> n _".')
    ins, outs = ([array.split() for array in side.split(",")] for side in axes.split("->"))
    named = {name for names in ins for name in names} - {_WHOLE}
    for names in (*ins, *outs):
        for i, name in enumerate(names):
            if not (name.isidentifier() or (name == _BATCH and i == 0)):
                raise ValueError(f"axes={axes!r} has {name!r}. Use names, _, or a leading `...`.")
            if name != _WHOLE and (name not in named or names.count(name) > 1):
                problem = "twice in one array" if name in named else "in no argument"
                raise ValueError(f"axes={axes!r} has {name!r} {problem}. Write _ for that axis.")
    if lacking := sorted({name for names in outs for name in named - {*names, *summed}}):
        raise ValueError(
            f"axes={axes!r} has a result without {lacking[0]!r}. If that result is a sum along it, "
            f"pass summed={lacking[0]!r}. If not, the axis is needed whole: write _ for it."
        )
    if unknown := sorted({*summed, *multiples} - named):
        raise ValueError(f"{unknown[0]!r} is no name in axes={axes!r}. Use one of {sorted(named)}.")
    if not all(isinstance(n, int) and n > 0 for n in multiples.values()):
        raise ValueError(f"multiple_of={multiples} must map names to positive integers.")
    return ins, outs


def _placed(
    axes: str,
    ins: list[list[str]],
    outs: list[list[str]],
    operands: Sequence[Any],
    results: Sequence[Any],
    multiples: Mapping[str, int],
) -> tuple[_Axis, ...]:
    """The named axes of one call."""
    if (len(ins), len(outs)) != (len(operands), len(results)):
        raise TypeError(
            f"axes={axes!r} is for {len(ins)} arguments and {len(outs)} results, but the kernel "
            f"has {len(operands)} and {len(results)}. Pass what is not an array by keyword."
        )
    labels = [
        *(f"argument {i}" for i in range(len(ins))),
        *(f"result {i}" for i in range(len(outs))),
    ]
    places: list[dict[tuple[str, int], int]] = []
    extents: dict[tuple[str, int], int] = {}
    batch = None
    for label, names, x in zip(labels, (*ins, *outs), (*operands, *results), strict=True):
        keys, spare = [(name, 0) for name in names], x.ndim - len(names) + 1
        if names[:1] == [_BATCH]:
            batch = max(spare, 0) if batch is None else batch
            keys[:1] = [(_BATCH, d) for d in range(batch)]
        if len(keys) != x.ndim:
            raise ValueError(
                f"axes={axes!r} gives {label} {len(keys)} axes, but its shape is {list(x.shape)}. "
                "Write a name or _ for each."
            )
        places.append({key: d for d, key in enumerate(keys) if key[0] != _WHOLE})
        for key, d in places[-1].items():
            if extents.setdefault(key, x.shape[d]) != x.shape[d]:
                raise ValueError(
                    f"In axes={axes!r}, {key[0]!r} has the extent {extents[key]}, but {x.shape[d]} "
                    f"in {label}. Give axes that differ their own names, or write _."
                )
    rows = {key: [place.get(key) for place in places] for key in extents}
    return tuple(
        _Axis(tuple(row[: len(ins)]), tuple(row[len(ins) :]), multiples.get(name, 1))
        for (name, _), row in rows.items()
    )


def _differentiable(
    flat: Callable[..., list[Any]], source: Any, axes: Sequence[_Axis]
) -> Callable[..., list[Any]]:
    call = jax.custom_vjp(lambda *operands: _bind(flat, source, axes, operands))

    def forward(*operands: Any) -> Any:
        values = [x.value for x in operands]
        varied = {i: None for i, x in enumerate(operands) if x.perturbed}
        return _bind(flat, source, axes, values), (values, varied)

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        operands, varied = saved[0], sorted(saved[1])
        given = [i for i, ct in enumerate(cotangents) if _is_given(ct)]

        def pulled(*arrays: Any) -> list[Any]:
            def chosen(values: dict[int, Any]) -> list[Any]:
                results = flat(*(values.get(i, x) for i, x in enumerate(arrays[: len(operands)])))
                return [results[i] for i in given]

            pull_back = jax.vjp(chosen, {i: arrays[i] for i in varied})[1]
            return list(pull_back(list(arrays[len(operands) :]))[0].values())

        # What is whole has a gradient that is a sum, and a sum has a cotangent that is whole.
        back = [
            _Axis((*ins, *(outs[i] for i in given)), tuple(ins[i] for i in varied), multiple)
            for ins, outs, multiple in axes
        ]
        arrays = *operands, *(cotangents[i] for i in given)
        found = dict(zip(varied, _bind(pulled, source, back, arrays), strict=True)) if given else {}
        return tuple(found.get(i) for i in range(len(operands)))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _is_given(cotangent: Any) -> bool:
    zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
    return not zero and cotangent.dtype != jax.dtypes.float0


def _bind(
    function: Callable[..., Any], source: Any, axes: Sequence[_Axis], operands: Sequence[Any]
) -> list[Any]:
    traced = jax.make_jaxpr(function)(*operands)
    if any(isinstance(const, Tracer) for const in traced.consts):
        raise TypeError(
            "A sliceable kernel closes over a traced array, or got one by keyword. Pass it by "
            "position, and name its axes."
        )
    if not all(map(only_names_axis, traced.effects)):
        raise TypeError(
            "A sliceable kernel has a side effect, which a plan would repeat for each slice. Move "
            "the effect out of it."
        )
    text = re.sub(r"0x[0-9a-f]+", "", str(traced))
    kernel = _DeclaredKernel(
        function, _identity(source), hashlib.sha256(text.encode()).hexdigest()[:32]
    )
    # The program lets its FLOPs be counted. A callback in plain view would have to run just once.
    shown = {} if any(map(has_effects, traced.eqns)) else {"jaxpr": traced}
    results = tuple(traced.out_avals)
    return _call_p.bind(*operands, kernel=kernel, axes=tuple(axes), results=results, **shown)


def _identity(source: Any) -> Hashable:
    return source if isinstance(source, Hashable) else object()


def _run(*operands: Any, kernel: _DeclaredKernel, **_: Any) -> Sequence[Any]:
    return kernel.function(*operands)


def _jvp(primals: Any, tangents: Any, *, kernel: _DeclaredKernel, **_: Any) -> Any:
    """Only a derivative of a derivative comes here, and it looks into the kernel."""
    return jax.jvp(kernel.function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(
    operands: Any, dims: Any, *, kernel: _DeclaredKernel, axes: Any, results: Any, **_: Any
) -> Any:
    front = tuple(None if d is None else 0 for d in dims)
    moved = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)]

    def shifted(places: Sequence[int | None], mapped: Sequence[int | None]) -> tuple[Any, ...]:
        pairs = zip(places, mapped, strict=True)
        return tuple(d if d is None or new is None else d + 1 for d, new in pairs)

    everywhere = (0,) * len(results)
    later = (_Axis(shifted(a.ins, front), shifted(a.outs, everywhere), a.multiple) for a in axes)
    mapped = jax.vmap(kernel.function, front)
    return _bind(mapped, kernel.source, [_Axis(front, everywhere, 1), *later], moved), everywhere


_call_p = Primitive("sliceable")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_call_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_call_p] = _jvp
batching.primitive_batchers[_call_p] = _batched
