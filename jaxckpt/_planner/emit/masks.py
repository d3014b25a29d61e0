"""Computing a step's masks from its inputs, and finding the part of one that a slice has."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.emit.buffers import Cutter, Env, varied, varying
from jaxckpt._planner.emit.nodes import bind, primitive_of
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.masks import attention
from jaxckpt._planner.masks.algebra import Factor, Kind, Mask, Move, Term
from jaxckpt._planner.masks.moves import CONVOLUTION, SCATTERS, moved_operands
from jaxckpt._planner.masks.needs import Liveness
from jaxckpt._planner.masks.skipping import Skipping
from jaxckpt.layers._attention.passes import with_live


@dataclasses.dataclass(frozen=True)
class Masks:
    """The masks of one batch, as they are seen from inside some slices.

    Attributes:
        arrays: Each term's. Inside a `shard_map`, each (factor, value)'s on this device instead.
        cutters: One for each slice since then, from the outermost.
    """

    skipping: Skipping
    arrays: Mapping[Any, Any]
    cutters: tuple[Cutter, ...] = ()

    @classmethod
    def of(cls, skipping: Skipping, inputs: Env, quirks: Quirks) -> "Masks":
        liveness = skipping.liveness
        guards = (guard.mask for own in liveness.guards.values() for guard in own)
        terms = _Terms(skipping.graph, liveness, quirks, dict(inputs), {})
        with jax.named_scope("masks"):
            terms.compute(f.term for mask in (*liveness.live.values(), *guards) for f in mask)
        return cls(skipping, terms.arrays)

    def inside(self, cutter: Cutter) -> "Masks":
        return dataclasses.replace(self, cutters=(*self.cutters, cutter))

    def array(self, factor: Factor, v: int) -> Any:
        """A factor of a value's mask, with extent 1 along the axes that it does not vary on."""
        if (x := self.arrays.get((factor, v))) is None:
            rank = len(self.skipping.graph.values[v].shape)
            x = _laid(self.arrays[factor.term], factor.axes, rank)
        for cutter in self.cutters:
            x = cutter(x, v, factor.axes)
        return x

    def read_by(self, nodes: Iterable[int]) -> dict[tuple[Factor, int], Any]:
        """The array of each factor and value that some nodes may ask for."""
        graph, liveness, keys = self.skipping.graph, self.skipping.liveness, set()
        for n in nodes:
            touched = (*graph.nodes[n].ins, *graph.nodes[n].outs)
            keys.update((f, v) for v in touched for f in liveness.live.get(v, ()))
            keys.update((f, touched[g.place]) for g in liveness.guards.get(n, ()) for f in g.mask)
        return {key: self.array(*key) for key in sorted(keys)}

    def with_live_queries(self, n: int, node: Node, operands: list[Any]) -> tuple[Node, list[Any]]:
        """A fused attention kernel that knows which queries it may skip, and its operands."""
        guard = next((g for g in self.skipping.liveness.guards.get(n, ()) if g.place == 0), None)
        if node.op not in attention.OURS or node.params["kernel"].live or guard is None:
            return node, operands
        kept = (self.array(factor, node.ins[0]) for factor in sorted(guard.mask))
        live = functools.reduce(operator.and_, kept)[:, :, 0, 0]
        live = live & jnp.ones_like(operands[0][:, :, 0, 0], bool)
        kernel, operands = with_live(node.params["kernel"], operands, live)
        return dataclasses.replace(node, params={"kernel": kernel}), operands

    def guarded(
        self, n: int, values: Sequence[int], arrays: Sequence[Any], first: int
    ) -> list[Any]:
        """Some of a node's operands and results, from place `first` on, with its guards applied."""
        found = list(arrays)
        for place, mask, fill in self.skipping.liveness.guards.get(n, ()):
            if first <= place < first + len(found):
                v, x = values[place - first], found[place - first]
                kept = (self.array(factor, v) for factor in sorted(mask))
                found[place - first] = _filled(x, functools.reduce(operator.and_, kept), fill)
        return found


def _filled(x: Any, kept: Any, fill: float) -> Any:
    return jnp.where(kept, x, lax.full_like(x, fill, shape=()))


def _on_every_device(x: Any) -> Any:
    """An array whose type shards no axis, as those of two masks must not disagree."""
    sharding, mesh = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        # It may come from inside `auto_axes`, as the indices of a gather with an `out_sharding` do.
        return jax.sharding.reshard(x, jax.P())
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _laid(x: Any, axes: Sequence[int], rank: int) -> Any:
    """An array with its axes at these places among `rank`."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return lax.expand_dims(lax.transpose(x, order), [d for d in range(rank) if d not in axes])


@dataclasses.dataclass(frozen=True)
class _Terms:
    """Evaluates terms, and the known values of the graph that they test."""

    graph: Graph
    liveness: Liveness
    quirks: Quirks
    known: Env
    arrays: dict[int, Any]

    def _lacking(self, wanted: Iterable[int]) -> list[int]:
        """The terms that have yet to be computed for `wanted`, in order."""
        found, queue = set[int](), list(wanted)
        for number in queue:
            if number not in found and number not in self.arrays:
                found.add(number)
                operands = self.liveness.algebra.terms[number].operands
                queue += (factor.term for mask in operands for factor in mask)
        return sorted(found)

    def compute(self, wanted: Iterable[int]) -> None:
        for number in self._lacking(wanted):
            term = self.liveness.algebra.terms[number]
            if term.kind is not Kind.CARRIED:
                self.arrays[number] = self._term(term)
            elif number not in self.arrays:
                self._settle(term.detail[0])

    def _mask(self, mask: Mask, shape: Sequence[int]) -> Any:
        laid = (_laid(self.arrays[term], axes, len(shape)) for term, axes in sorted(mask))
        return functools.reduce(operator.and_, laid, jnp.ones(shape, bool))

    def _value(self, v: int) -> Any:
        if v not in self.known:
            node = self.graph.nodes[self.graph.producers[v]]
            operands = [self._value(u) for u in node.ins]
            outs = bind(self.graph, node, operands, self.quirks, looped=False)
            self.known.update(zip(node.outs, outs, strict=True))
        return jnp.asarray(self.known[v])

    def _term(self, term: Term) -> Any:
        match term.kind:
            case Kind.TEST:
                v, comparison, number = term.detail
                x = _on_every_device(self._value(v))
                if comparison in ("gt", "lt"):
                    # A NaN is no fill.
                    return ~(x <= number if comparison == "gt" else x >= number).reshape(term.shape)
                return getattr(operator, comparison)(x, jnp.zeros((), x.dtype)).reshape(term.shape)
            case Kind.ANY:
                shape = (*term.shape, *term.detail)
                joined = functools.reduce(
                    operator.or_, (self._mask(m, shape) for m in term.operands)
                )
                return joined.any(tuple(range(len(term.shape), len(shape))))
            case Kind.BAND:
                queries, keys = (lax.broadcasted_iota(jnp.int32, term.shape, d) for d in (0, 1))
                left, right = (max(term.shape) if side is None else side for side in term.detail)
                return (keys >= queries - left) & (keys <= queries + right)
            case Kind.NOT:
                return ~self._mask(term.operands[0], term.shape)
            case Kind.RESHAPE:
                return self._mask(term.operands[0], term.detail).reshape(term.shape)
            case Kind.MOVED:
                return self._moved(term.detail, term.operands).reshape(term.shape)
        return jnp.zeros((), bool)

    def _moved(self, move: Move, masks: Sequence[Mask]) -> Any:
        node, values = self.graph.nodes[move.node], self.graph.values
        if node.op == CONVOLUTION:
            return self._convolved(move, masks)
        own, count = moved_operands(node), len(node.ins)
        given = {
            i: _on_every_device(self._value(node.ins[i])) for i in range(count) if i not in own
        }
        apply = _on_shapes(node, values, move.shapes)

        def run(*arrays: Any) -> list[Any]:
            operands = given | dict(zip(own, arrays, strict=True))
            return jax.tree.leaves(apply(*(operands[i] for i in range(count))))

        def counts(shapes: Iterable[Sequence[int]]) -> list[Any]:
            pairs = zip(masks, shapes, strict=True)
            return [self._mask(mask, shape).astype(jnp.float32) for mask, shape in pairs]

        if move.wanted >= count:
            return run(*counts(move.shapes[i] for i in own))[move.wanted - count] != 0
        marks = counts(move.shapes[count:])
        axes = frozenset().union(*map(varying, (*marks, *given.values())))
        zeros = (varied(jnp.zeros(move.shapes[i], jnp.float32), axes) for i in own)
        pulled = jax.vjp(run, *zeros)[1]([varied(x, axes) for x in marks])
        return pulled[own.index(move.wanted)] != 0

    def _convolved(self, move: Move, masks: Sequence[Mask]) -> Any:
        params = self.graph.nodes[move.node].params
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
        options = {name: params[name] for name in names}
        run = functools.partial(lax.conv_general_dilated, precision="highest", **options)
        shapes = (shape for i, shape in enumerate(move.shapes) if i != move.wanted)
        marks = [self._mask(m, s).astype(jnp.float32) for m, s in zip(masks, shapes, strict=True)]
        axes = frozenset().union(*map(varying, marks))
        first, second = (varied(x, axes) for x in marks)
        # The counts are whole numbers, but a card may compute them by a Fourier transform.
        if move.wanted:
            return run(first, second) > 0.5
        image = varied(jnp.zeros(move.shapes[0], jnp.float32), axes)
        return jax.vjp(lambda image: run(image, first), image)[1](second)[0] > 0.5

    def _settle(self, number: int) -> None:
        """Computes the terms of a loop's carries, in a loop of its own."""
        algebra = self.liveness.algebra
        numbers, following, steps = algebra.fixpoints[number]
        terms = [algebra.terms[each] for each in numbers]
        read = [f.term for mask in (*following, *(t.operands[0] for t in terms)) for f in mask]
        # What is older than the carries can't depend on them.
        self.compute(each for each in self._lacking(read) if each < numbers[0])
        axes = frozenset().union(*map(varying, self.known.values()))

        def gain(state: Any) -> Any:
            step, _, masks = state
            arrays = self.arrays | dict(zip(numbers, masks, strict=True))
            inner = dataclasses.replace(self, known=dict(self.known), arrays=arrays)
            inner.compute(read)
            new = [x | inner._mask(mask, x.shape) for x, mask in zip(masks, following, strict=True)]
            changes = [(a != b).any() for a, b in zip(new, masks, strict=True)]
            return step + 1, functools.reduce(operator.or_, changes), new

        start = [varied(self._mask(term.operands[0], term.shape), axes) for term in terms]
        state = 0, varied(jnp.array(True), axes), start
        found = lax.while_loop(lambda state: (state[0] < steps) & state[1], gain, state)[2]
        self.arrays.update(zip(numbers, found, strict=True))


def _on_shapes(node: Node, values: Any, shapes: Sequence[tuple[int, ...]]) -> Callable[..., Any]:
    """A node's primitive, for floats of other shapes."""
    if node.op in SCATTERS:
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return functools.partial(lax.scatter_add, dimension_numbers=numbers, mode=mode)
    touched = (*node.ins, *node.outs)
    # An operand may appear twice, so each place stands for a value of its own.
    places = range(len(touched))
    own = dataclasses.replace(
        node, ins=tuple(places[: len(node.ins)]), outs=tuple(places[len(node.ins) :])
    )
    old = [values[v] for v in touched]
    params = ops.resized_params(own, old, [x.resized(s) for x, s in zip(old, shapes, strict=True)])
    if node.op == "gather":
        # Its transpose must add up the indices that repeat, whatever was promised of them.
        params |= {"fill_value": 0, "unique_indices": False, "indices_are_sorted": False}
    return primitive_of(node, **params)
