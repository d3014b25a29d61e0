"""Finding `softmax(mask(scale * q @ k)) @ v`, however its axes are laid out.

The walk goes backward from each matmul. Each primitive on the way must be a change of layout or of
float dtype, or a step of the pattern, so whatever else touches the scores ends the proof.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxckpt._planner.frontend.attention.bands import Band, Stage, band_of
from jaxckpt._planner.frontend.attention.kernel import Kernel
from jaxckpt._planner.frontend.attention.masks import Condition, Inputs, Prover, bare
from jaxckpt._planner.frontend.attention.terms import Block, Op, Term, live_terms, ops_in
from jaxckpt._planner.frontend.attention.views import (
    Digits,
    Dims,
    UnprovenError,
    View,
    behind,
    extent_of,
    flat,
    merged,
    refined,
    whole,
)

# The axes of the weights are numbered from 0. These are the sizes of a key and of a value.
_KEY_SIZE, _VALUE_SIZE = -1, -2
_FLOATS = ("bfloat16", "float16", "float32")
# No attention scales and masks its scores in more steps.
_MOST_STEPS = 8


class Site(NamedTuple):
    """Attention that is proved.

    Attributes:
        op: Its second matmul, whose result is laid out as `result`.
        scores: The result of its first.
        operands: The queries, keys and values, each with the layout that the kernel takes.
        conditions: What the kernel's mask is made of.
    """

    op: Op
    result: Dims
    scores: Term
    operands: tuple[tuple[View, Dims], ...]
    conditions: tuple[Condition, ...]
    kernel: Kernel

    @property
    def ins(self) -> list[Term]:
        return [view.term for view, *_ in (*self.operands, *self.conditions)]


def find(block: Block, inputs: Inputs) -> tuple[list[Site], list[tuple[Op, str]]]:
    """The attention that is proved, and the rest with the reason for each."""
    sites, refused = list[Site](), list[tuple[Op, str]]()
    for op in ops_in(block):
        for side in (0, 1) if op.name == "dot_general" else ():
            try:
                if site := _site(op, side, inputs):
                    sites.append(site)
                    break
            except UnprovenError as error:
                refused.append((op, str(error)))
    live = live_terms(block, {site.op: site.ins for site in sites}) if sites else set()
    sites = [site for site in sites if site.op.outs[0] in live]
    refused += [
        (s.op, "its scores or weights are used elsewhere") for s in sites if s.scores in live
    ]
    return [site for site in sites if site.scores not in live], refused


def _site(op: Op, side: int, inputs: Inputs) -> Site | None:
    """The attention whose weights are this operand of a matmul, if they are a softmax."""
    (summed, paired), weights, values = op.eqn.params["dimension_numbers"], *op.ins[:: 1 - 2 * side]
    if len(summed[side]) != 1 or not weights.aval.size or not values.aval.size:
        return None
    dims = tuple(whole(d, extent) for d, extent in enumerate(weights.aval.shape))
    keys = dims[summed[side][0]]
    found = _softmax(View(weights, dims), keys) if keys else None
    if found is None:
        return None
    scalars = Prover(inputs)
    scores, scale, stages = _scores(*found, scalars, _MOST_STEPS)
    q, k = _queries_and_keys(scores, keys)

    given = {summed[1 - side][0]: keys}
    given |= {d: dims[own] for d, own in zip(paired[1 - side], paired[side], strict=True)}
    features = [whole(_VALUE_SIZE, n) for d, n in enumerate(values.aval.shape) if d not in given]
    if len(flat(features)) != 1:
        raise UnprovenError("its values don't have exactly one axis of features")
    supply = iter(features)
    v = View(
        values, tuple(given[d] if d in given else next(supply) for d in range(values.aval.ndim))
    )
    rows = [dims[d] for d in range(len(dims)) if d not in (*summed[side], *paired[side])]
    result = (*(dims[d] for d in paired[side]), *(features + rows if side else rows + features))

    size, value_size = (tuple(d for d in x.digits if d.axis < 0) for x in (q, v))

    assert scores.term.op is not None
    precise = any(map(_is_precise, (op, scores.term.op)))
    (q, a), (k, b), (v, _) = _source(q, scalars), _source(k, scalars), _source(v, None)
    if any(x.term.aval.dtype.name not in _FLOATS for x in (q, k, v)):
        raise UnprovenError("its dtype is not bfloat16, float16 or float32")
    # A kernel rounds its weights and its result to its own dtype.
    rounded = not precise and (_is_half(weights) or _ends_in_half(op.outs[0]))
    dtypes = {x.term.aval.dtype for x in (q, k, v)}
    dtype = dtypes.pop() if len(dtypes) == 1 and rounded else np.dtype(np.float32)

    others = tuple(digit for digit in flat(dims) if digit not in keys)
    taken = _axes(k) | _axes(v)
    if not (free := tuple(digit for digit in others if digit.axis not in taken)):
        return None  # Each query has keys or values of its own, as with the gates of experts.
    queries, band = _queries_axis(free, keys, stages, inputs)
    batch, shared, group = _roles([d for d in others if d not in queries], queries, q, (k, v))
    layouts = (
        (batch, queries, shared + group, size),
        (batch, keys, shared, size),
        (batch, keys, shared, value_size),
    )
    b_, t, s, n, h = map(extent_of, (batch, queries, keys, shared + group, shared))
    kernel = Kernel(
        (b_, t, s, n, h, max(extent_of(size), extent_of(value_size))),
        dtype,
        scale * a * b,
        band.causal,
        band.window,
        bool(band.conditions),
        band.empty,
        precise,
    )
    operands = tuple(zip((q, k, v), layouts, strict=True))
    conditions = tuple(c._replace(view=bare(c.view)) for c in band.conditions)
    # These raise if some array can't be laid out as the kernel needs.
    every = flat(flat(view.dims) for view, *_ in (*operands, *conditions))
    refined(others + keys, every)
    if any(_is_sharded(view, queries + keys) for view, _ in operands):
        raise UnprovenError("its sequence is spread over devices")
    return Site(op, result, scores.term, operands, conditions, kernel)


def _plain(view: View, later: tuple[Any, ...] = ()) -> tuple[View, tuple[Any, ...]]:
    """The view behind changes of layout and of float dtype, with those dtypes before `later`."""
    while True:
        dtype: Any = getattr(view.term.aval, "dtype", None)
        later = later if later and later[0] is dtype else (dtype, *later)
        cast = view.name == "convert_element_type" and view.ins[0].aval.dtype.name in _FLOATS
        if (cast and dtype.name in _FLOATS) or view.name in ("pvary", "sharding_constraint"):
            view = View(view.ins[0], view.dims)
        elif source := behind(view):
            view = source
        else:
            return view, later


def _softmax(weights: View, keys: Digits) -> tuple[View, tuple[Any, ...]] | None:
    """The operand of a softmax over `keys`, if the weights are one."""
    weights, _ = _plain(weights)
    if weights.name in ("mul", "select_n", "div") and _is_altered(weights, keys):
        raise UnprovenError("its weights are changed after the softmax, as by dropout")
    if weights.name != "div":
        return None
    top, bottom = (_plain(x)[0] for x in weights.operands())
    terms = _reduced(bottom, "reduce_sum", keys)
    if top.name != "exp" or terms is None or (terms := _plain(terms)[0]).name != "exp":
        return None
    (logits, later), (again, _) = (_plain(x.operands()[0]) for x in (top, terms))
    if logits.term is not again.term or [*map(merged, logits.dims)] != [*map(merged, again.dims)]:
        return None
    # Whatever the maximum is taken of, it is the same for all keys, and so cancels.
    if logits.name == "sub" and _is_maximum(logits.operands()[1], keys):
        return logits.operands()[0], later
    return logits, later


def _is_altered(weights: View, keys: Digits, depth: int = 3) -> bool:
    """Whether a softmax is a few elementwise steps back. It only serves to give the reason."""
    for operand in weights.operands() if depth else ():
        inner = _plain(operand)[0]
        if inner.name == "div" and _reduced(_plain(inner.operands()[1])[0], "reduce_sum", keys):
            return True
        if inner.name in ("mul", "select_n", "div") and _is_altered(inner, keys, depth - 1):
            return True
    return False


def _reduced(view: View, name: str, keys: Digits) -> View | None:
    """The operand of this reduction, if it is over all the keys and nothing else."""
    if view.name != name or any(digit.axis == keys[0].axis for digit in view.digits):
        return None
    shape, axes, supply = view.ins[0].aval.shape, view.params["axes"], iter(view.dims)
    if [shape[d] for d in axes if shape[d] > 1] != [extent_of(keys)]:
        return None
    dims = (next(supply) if d not in axes else keys * (n > 1) for d, n in enumerate(shape))
    return View(view.ins[0], tuple(dims))


def _is_maximum(view: View, keys: Digits) -> bool:
    view = _plain(bare(view))[0]
    if view.name in ("max", "stop_gradient"):
        varies = any(digit.axis == keys[0].axis for digit in view.digits)
        return not varies and any(_is_maximum(x, keys) for x in view.operands())
    return _reduced(view, "reduce_max", keys) is not None


def _scores(
    view: View, later: tuple[Any, ...], scalars: Prover, steps: int
) -> tuple[View, float, list[Stage]]:
    """The matmul behind the operand of a softmax, its scale, and the stages that mask it."""
    view, later = _plain(view, later)
    if view.name == "dot_general":
        return view, math.prod(x for x in later if isinstance(x, float)), []
    if steps and (scaled := _scaled(view, scalars)):
        return _scores(scaled[0], (scaled[1], *later), scalars, steps - 1)
    if view.name == "tanh":
        raise UnprovenError("its scores have a soft cap")
    error = UnprovenError(f"its scores go through {view.name or 'a loop or a call'}")
    for source, stage in _maskings(view, later, scalars) if steps else ():
        try:
            scores, scale, stages = _scores(source, later, scalars, steps - 1)
        except UnprovenError as deeper:
            error = deeper if source.term is view.ins[0] or stage.fill is not None else error
        else:
            return scores, scale, [*stages, stage]
    raise error


def _maskings(view: View, later: tuple[Any, ...], scalars: Prover) -> Iterator[tuple[View, Stage]]:
    """Each way to read a primitive as masking one of its operands."""
    if view.name in ("add", "sub"):
        a, b = view.operands()
        yield a, Stage(b, True, None, (-1.0, *later) if view.name == "sub" else later)
        yield from [(b, Stage(a, True, None, later))] * (view.name == "add")
    elif view.name == "select_n" and len(view.ins) == 3 and view.ins[0].aval.dtype == bool:
        which, *cases = view.operands()
        for kept in (0, 1):
            if (fill := scalars.scalar(cases[1 - kept])) is not None:
                yield cases[kept], Stage(which, bool(kept), fill, later)


def _scaled(view: View, scalars: Prover) -> tuple[View, float] | None:
    """The operand of a product with a positive constant, and that constant."""
    for i in {"mul": (1, 0), "div": (1,)}.get(view.name, ()):
        operands = view.operands()
        value = scalars.scalar(operands[i])
        if value is not None and 0 < (factor := float(value)) < math.inf:
            return operands[1 - i], factor if view.name == "mul" else 1 / factor
    return None


def _queries_and_keys(scores: View, keys: Digits) -> tuple[View, View]:
    summed, paired = scores.params["dimension_numbers"]
    rest, views, own = iter(scores.dims[len(paired[0]) :]), [], []
    for term, size, batch in zip(scores.ins, summed, paired, strict=True):
        if len(size) != 1 or term.aval.shape[size[0]] < 2:
            raise UnprovenError("its scores are not a sum over one axis of features")
        dims = dict(zip(batch, scores.dims, strict=False))
        dims[size[0]] = whole(_KEY_SIZE, term.aval.shape[size[0]])
        free = {d: next(rest) for d in range(term.aval.ndim) if d not in dims}
        views.append(View(term, tuple((dims | free)[d] for d in range(term.aval.ndim))))
        own.append(View(term, tuple(free.values())).digits)
    if keys not in own:
        raise UnprovenError("its softmax is not over the keys alone")
    return views[1 - own.index(keys)], views[own.index(keys)]


def _source(view: View, scalars: Prover | None) -> tuple[View, float]:
    """An operand before it was repeated or widened, and the factor that was applied since."""
    best, factor = (view, 1.0), 1.0
    while True:
        widens = view.name == "convert_element_type" and _is_half(view.ins[0])
        if widens and view.term.aval.dtype == np.float32:
            view = View(view.ins[0], view.dims)
            best = view, factor
        elif source := behind(view):
            best = (source, factor) if source.digits != view.digits else best
            view = source
        elif scalars and not _is_half(view.term) and (scaled := _scaled(view, scalars)):
            if scaled[0].digits != view.digits:
                return best
            view, factor = scaled[0], factor * scaled[1]
        else:
            return best


def _axes(view: View) -> set[int]:
    return {digit.axis for digit in view.digits}


def _is_half(term: Term) -> bool:
    return term.aval.dtype.name in _FLOATS[:2]


def _ends_in_half(term: Term) -> bool:
    """Whether it is in half precision, or only ever read once it is."""
    moves = ("convert_element_type", "reshape", "squeeze", "transpose", "broadcast_in_dim")
    ends = (op.name in moves and _ends_in_half(op.outs[0]) for op in term.readers)
    return _is_half(term) or (bool(term.readers) and all(ends))


def _is_precise(dot: Op) -> bool:
    """Half-precision operands are multiplied exactly, whatever is asked for."""
    usual = (None, (lax.Precision.DEFAULT,) * 2)
    return dot.eqn.params["precision"] not in usual and not all(map(_is_half, dot.ins))


def _is_sharded(view: View, digits: Digits) -> bool:
    axes, specs = {digit.axis for digit in digits}, view.term.aval.sharding.spec
    pairs = zip(specs, view.dims, strict=False)
    return any(names and digit.axis in axes for names, dim in pairs for digit in dim)


def _queries_axis(
    axes: Digits, keys: Digits, stages: Sequence[Stage], inputs: Inputs
) -> tuple[Digits, Band]:
    """Of the axes that keys and values lack, the one along which most of the mask is proved."""
    found, errors = [], []
    for digit in axes:
        try:
            found.append(((digit,), band_of(stages, Prover(inputs, (digit,), keys))))
        except UnprovenError as error:
            errors.append(error)
    if not found:
        raise errors[-1]
    return max(found, key=lambda x: (x[1].causal, -len(x[1].conditions), extent_of(x[0])))


def _roles(
    axes: Sequence[Any], queries: Digits, q: View, keyed: Sequence[View]
) -> tuple[Digits, Digits, Digits]:
    """The digits of the batch, of the keys' heads, and of the heads that share a key.

    Any division is right. This one is the user's own, for which nothing has to be transposed.
    """
    theirs = flat(view.digits for view in keyed)
    while source := behind(q):
        q = source
    order = [digit.axis for digit in flat(q.dims)] + [digit.axis for digit in (*axes, *queries)]
    digits = refined(tuple(sorted(axes, key=lambda digit: order.index(digit.axis))), theirs)
    present = refined(theirs, digits)
    shared = tuple(digit for digit in digits if digit in present)
    group = tuple(digit for digit in digits if digit not in present)
    last = shared[-1].axis if shared else queries[0].axis
    is_heads = len({d.axis for d in shared}) > 1 or order.index(last) > order.index(queries[0].axis)
    heads = tuple(digit for digit in shared if is_heads and digit.axis == last)
    return tuple(digit for digit in shared if digit not in heads), heads, group
