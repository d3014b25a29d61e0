"""Finding `softmax(mask(scale * q @ k)) @ v` and its derivative, however their axes are laid out.

Each softmax is followed forward to the matmuls that read it. With P for its weights, and S for the
softmax's derivative on the cotangent `g @ v.T`, masked and scaled as the scores were, those are

    out = P @ v        dv = P.T @ g        dq = S @ k        dk = S.T @ q

Each one that is proved is a result of the kernel, as is a sum of S that gives a bias's gradient.
The attention is fused if nothing else then needs the scores. So a custom rule or a stopped gradient
is either outside these matmuls, and still applies, or leaves the attention as it is written.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxckpt._planner.frontend.attention import polynomials
from jaxckpt._planner.frontend.attention.bands import addition_of
from jaxckpt._planner.frontend.attention.layouts import KernelLayout, layout_of
from jaxckpt._planner.frontend.attention.polynomials import (
    WEIGHTS,
    Polynomial,
    SoftmaxAlgebra,
    Symbol,
)
from jaxckpt._planner.frontend.attention.readers import Readers
from jaxckpt._planner.frontend.attention.scores import (
    KEY_FEATURES,
    VALUE_FEATURES,
    Scores,
    factor_of,
    scores_of,
    source_of,
)
from jaxckpt._planner.frontend.attention.views import (
    FLOATS,
    Digits,
    Dims,
    UnprovenError,
    View,
    extent_of,
    flat,
    identity,
    whole,
)
from jaxckpt._planner.ir.graph import Node
from jaxckpt.layers._attention.kernel import Kernel

_USED_ELSEWHERE = "its scores or weights are used elsewhere, or have a derivative rule of their own"


class Result(NamedTuple):
    """A value that is `factor` times a result of the kernel, summed along the digits that it lacks.

    Attributes:
        of: "out"; or "q", "k", "v" or a bias's number, for that operand's gradient.
        cotangent: For a gradient, that of the kernel's output.
    """

    view: View
    of: str | int
    factor: float = 1.0
    cotangent: View | None = None


class AttentionSite(NamedTuple):
    """Attention that is proved. `node` is the matmul that it is reported at."""

    node: Node
    kernel: Kernel
    dtype: Any
    layout: KernelLayout
    results: tuple[Result, ...]


class _Matmul(NamedTuple):
    """A matmul of something like the scores, `operand`, and some `other` array."""

    node: Node
    operand: View
    side: int

    def sums(self, keys: Digits) -> bool:
        summed = self.node.params["dimension_numbers"][0][self.side]
        return any(digit.axis == keys[0].axis for d in summed for digit in self.operand.dims[d])

    def views(self, features: int) -> tuple[View, View]:
        """The other operand and the result, given the number of the former's axis of features."""
        (summed, paired), side = self.node.params["dimension_numbers"], self.side
        dims, other = self.operand.dims, self.node.ins[1 - side]
        shape, taken = self.operand.shape_of(other), (*summed[side], *paired[side])
        theirs = (*summed[1 - side], *paired[1 - side])
        given = {d: dims[own] for d, own in zip(theirs, taken, strict=True)}
        free = {d: whole(features, n) for d, n in enumerate(shape) if d not in given}
        if len(flat(free.values())) != 1:
            raise UnprovenError("its values don't have exactly one axis of features")
        rows = [dim for d, dim in enumerate(dims) if d not in taken]
        unpaired = [*free.values(), *rows] if side else [*rows, *free.values()]
        return (
            self.operand.at(other, ((given | free)[d] for d in range(len(shape)))),
            self.operand.at(self.node.outs[0], (*(dims[d] for d in paired[side]), *unpaired)),
        )


def find(readers: Readers, shortest: int) -> tuple[list[AttentionSite], list[tuple[Node, str]]]:
    """The attention of a body that is proved, and the rest with the reason for each.

    Attention with fewer than `shortest` keys, or no other axis that long, is passed over.
    """
    sites, refused = list[AttentionSite](), list[tuple[Node, str]]()
    for softmax in _softmaxes(readers):
        others = [extent_of(dim) for dim in softmax.exp.dims if dim != softmax.keys]
        if min(extent_of(softmax.keys), max(others)) < shortest:
            continue
        try:
            if site := softmax.site():
                sites.append(site)
        except UnprovenError as error:
            refused.append((softmax.matmuls[0].node, str(error)))
    return sites, refused


def _softmaxes(readers: Readers) -> Iterator["_Softmax"]:
    """The exponentials that are summed along one axis, and that some matmul depends on."""
    values = readers.values
    for v in (node.outs[0] for node in readers.nodes if node.op == "exp"):
        value = values.graph.values[v]
        if len(value.shape) < 2 or not value.elements:
            continue
        exp = View(values, v, tuple(whole(d, extent) for d, extent in enumerate(value.shape)))
        summed = (
            flat(view.dims[d] for d in node.params["axes"])
            for view in readers.region(exp, arithmetic=False)
            for node in readers.of(view)
            if node.op == "reduce_sum"
        )
        if keys := next((digits for digits in summed if digits and digits in exp.dims), None):
            region = readers.region(exp, arithmetic=True)
            matmuls = [
                _Matmul(node, view, node.ins.index(view.value))
                for view in region
                for node in readers.of(view)
                if node.op == "dot_general"
            ]
            matmuls.sort(key=lambda matmul: readers.places[matmul.node.outs[0]])
            algebra = SoftmaxAlgebra(exp, keys, readers.scalars)
            if matmuls:
                yield _Softmax(readers, exp, keys, region, matmuls, algebra)


@dataclasses.dataclass(frozen=True)
class _Softmax:
    """A softmax over `keys`, with its exponentials, and the `region` that follows from them."""

    readers: Readers
    exp: View
    keys: Digits
    region: list[View]
    matmuls: list[_Matmul]
    algebra: SoftmaxAlgebra

    def site(self) -> AttentionSite | None:
        """Its attention, or None if it is none."""
        weighted = [m for m in self.matmuls if self.algebra.of(m.operand) == WEIGHTS]
        if not weighted:
            # A classifier's gradient is like changed weights too, but has no heads or examples.
            batched = (m for m in self.matmuls if m.node.params["dimension_numbers"][1][0])
            if any(polynomials.has_changed_weights(self.algebra.of(m.operand)) for m in batched):
                raise UnprovenError("its weights are changed after the softmax, as by dropout")
        if (v := self._values(weighted)) is None:
            return None
        scores = scores_of(self.exp, self.keys, self.readers.scalars)
        # If the gradients of repeated keys are not simply summed, each head gets its own keys.
        for repeated in (False, True):
            sources = [
                source_of(scores.q, self.readers.scalars),
                source_of(scores.k, self.readers.scalars, repeated=repeated),
                source_of(v, None, repeated=repeated),
            ]
            layout = layout_of(self.exp, self.keys, scores.stages, [x for x, _ in sources])
            if layout is None:
                return None
            factors = sources[0][1], sources[1][1]
            results = list(self._of_matmuls(scores, v, layout, factors))
            results += self._of_biases(scores, v, layout, results)
            if results and not self._is_needed(scores, layout, results):
                return self._fused(scores, layout, results, factors[0] * factors[1], weighted)
        raise UnprovenError(_USED_ELSEWHERE)

    def _values(self, weighted: Sequence[_Matmul]) -> View | None:
        """What the weights average. A step that gives only gradients may not compute that."""
        if outputs := [m for m in weighted if m.sums(self.keys)]:
            return outputs[0].views(VALUE_FEATURES)[0]
        for matmul in self.matmuls:
            found = self.algebra.of(matmul.operand)
            for name in self._products(found):
                if polynomials.is_derivative(found, name):
                    return self.algebra.products[name][1]
        return None

    def _products(self, found: Polynomial) -> set[Symbol]:
        return {name for monomial in found for name, _ in monomial if name.kind == "product"}

    def _cotangent(self, view: View, v: View, factor: float, stages: Sequence[Any]) -> View | None:
        """The output's cotangent, if `view` is `factor` times the scores' before `stages`."""
        found = self.algebra.of(view)
        masks = [polynomials.mask(s.view, s.kept) for s in stages if s.fill is not None]
        for name in self._products(found):
            cotangent, values = self.algebra.products[name]
            true = polynomials.times(
                polynomials.derivative(name), polynomials.constant(factor), *masks
            )
            if identity(values) == identity(v) and polynomials.is_close(found, true):
                return cotangent
        return None

    def _of_matmuls(
        self, scores: Scores, v: View, layout: KernelLayout, factors: tuple[float, float]
    ) -> Iterator[Result]:
        """The results among the matmuls. The kernel takes q and k before their `factors`."""
        for matmul in self.matmuls:
            over_keys = matmul.sums(self.keys)
            if self.algebra.of(matmul.operand) == WEIGHTS:
                other, result = matmul.views(VALUE_FEATURES)
                if over_keys and identity(other) == identity(v):
                    yield Result(result, "out")
                elif not over_keys and _has_features(other, layout.out):
                    yield from self._totals(result, layout.v, Result(result, "v", 1.0, other))
            elif cotangent := self._cotangent(matmul.operand, v, scores.scale, scores.stages):
                other, result = matmul.views(KEY_FEATURES)
                if over_keys and identity(other) == identity(scores.k):
                    yield Result(result, "q", 1 / factors[0], cotangent)
                elif not over_keys and identity(other) == identity(scores.q):
                    yield from self._totals(
                        result, layout.k, Result(result, "k", 1 / factors[1], cotangent)
                    )

    def _totals(self, view: View, dims: Dims, like: Result) -> Iterator[Result]:
        for total, factor in self.readers.totals(view, flat(dims)):
            yield like._replace(view=total, factor=like.factor * factor)

    def _of_biases(
        self, scores: Scores, v: View, layout: KernelLayout, others: Sequence[Result]
    ) -> list[Result]:
        """The biases' gradients that are needed, each from the smallest bias that gives it."""
        found: dict[int, Result] = {}
        numbered = sorted(enumerate(layout.biases), key=lambda x: -extent_of(flat(x[1][1])))
        for number, (_, dims) in numbered:
            stage = layout.band.biases[number]
            factor, later = factor_of(scores.stages[stage].later), scores.stages[stage:]
            for view in self.region:
                if cotangent := self._cotangent(view, v, factor, later):
                    totals = self._totals(view, dims, Result(view, number, 1.0, cotangent))
                    found.update((result.view.value, result) for result in totals)
        replaced, needed = {result.view.value for result in others}, list[Result]()
        for value in sorted(found, key=self.readers.places.__getitem__, reverse=True):
            if self.readers.is_needed([value], replaced, ()):
                replaced.add(value)
                needed.append(found[value])
        return needed

    def _is_needed(self, scores: Scores, layout: KernelLayout, results: Sequence[Result]) -> bool:
        """Whether anything like the scores would still be computed."""
        seeds = self.exp.value, scores.product.value
        read = {view.value for view in (*layout.views, *(r.cotangent for r in results)) if view}
        return self.readers.is_needed(seeds, {result.view.value for result in results}, read)

    def _fused(
        self,
        scores: Scores,
        layout: KernelLayout,
        results: Sequence[Result],
        factor: float,
        weighted: Sequence[_Matmul],
    ) -> AttentionSite:
        dtypes = {view.aval.dtype for view in layout.views[:3]}
        if any(dtype.name not in FLOATS for dtype in dtypes):
            raise UnprovenError("its dtype is not bfloat16, float16 or float32")
        first = (weighted or self.matmuls)[0]
        precise = any(_is_precise(self.exp, n) for n in (first.node, scores.product.node) if n)
        # A kernel rounds its weights and its results to its own dtype.
        ends = [r.view for r in results if r.of == "out"] or [r.view for r in results]
        rounded = first.operand.is_half or all(map(self.readers.ends_in_half, ends))
        is_own = len(dtypes) == 1 and rounded and not precise
        band = layout.band
        kernel = Kernel(
            scale=scores.scale * factor,
            left=band.left,
            right=band.right,
            masks=len(band.conditions),
            biases=tuple(addition_of(scores.stages[stage]) for stage in band.biases),
            fill=band.fill,
            empty=band.empty,
            precise=precise,
        )
        dtype = dtypes.pop() if is_own else np.dtype(np.float32)
        return AttentionSite(first.node, kernel, dtype, layout, tuple(results))


def by_cotangent(results: Sequence[Result]) -> list[tuple[View, list[Result]]]:
    """Each backward pass's cotangent, and the gradients that it gives."""
    passes = dict[Hashable, tuple[View, list[Result]]]()
    for result in results:
        if result.cotangent:
            passes.setdefault(identity(result.cotangent), (result.cotangent, []))[1].append(result)
    return list(passes.values())


def _has_features(view: View, dims: Dims) -> bool:
    return tuple(digit for digit in view.digits if digit.axis < 0) == dims[-1]


def _is_precise(view: View, matmul: Node) -> bool:
    """Half-precision operands are multiplied exactly, whatever is asked for."""
    usual = (None, (lax.Precision.DEFAULT,) * 2)
    return matmul.params["precision"] not in usual and not all(
        view.at(v).is_half for v in matmul.ins
    )
