"""A program whose graph has fused kernels in the place of its written-out attention."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax import numpy as jnp

from jaxckpt._planner.frontend.attention.readers import Readers
from jaxckpt._planner.frontend.attention.signatures import Signature
from jaxckpt._planner.frontend.attention.sites import AttentionSite, Result, by_cotangent, find
from jaxckpt._planner.frontend.attention.views import (
    UnprovenError,
    Values,
    View,
    arranged,
    extent_of,
    summed,
)
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import BACKWARD, FORWARD, Kernel, Operands
from jaxckpt.layers._sharding import on_mesh

# "cpu" is tiles too, but only for attention that is long enough to gain from them on a CPU.
Implementation = Literal["cudnn", "tiles", "cpu"]
# On a CPU, tiles are slower than written attention at 128 queries and keys, and keep up with it
# from 256 on: see `bench/attention_tiles.py`.
_SHORTEST_ON_CPU = 256
_SMALL_TILE, _LARGE_TILE, _LONGEST_IN_SMALL_TILES = 128, 256, 512


def tile_on_cpu(kernel: Kernel, keys: int) -> int:
    """Large tiles have the faster matmuls. Small ones skip more of what a band or a mask hides."""
    hides = kernel.masks > 0 or (kernel.left, kernel.right) != (None, None)
    return _SMALL_TILE if hides and keys <= _LONGEST_IN_SMALL_TILES else _LARGE_TILE


class FusedAttention:
    """The attention of a program that one implementation can take over."""

    def __init__(self, program: Program, implementation: Implementation) -> None:
        self._on_card = implementation == "cudnn"
        self._fused, rewrite = program, _Fuser(program, implementation)
        if any(rewrite.may_change(program.graph, node) for node in program.graph.nodes):
            self._fused = dataclasses.replace(program, rewrite=rewrite)
        graph = self._fused.graph
        nodes = (graph.nodes[n] for n in graph.descend(graph.step.nodes))
        self._refused = rewrite.refused
        self._passes = [
            (node, Signature.of(graph, node))
            for node in nodes
            if node.op in (FORWARD, BACKWARD)
            and (node.params["kernel"].implementation == "cudnn") == self._on_card
            # By default a CPU runs `layers.attention` as it would without a plan.
            and (rewrite.has_changed or implementation != "cpu")
        ]

    @property
    def kernels(self) -> list[Signature]:
        """The distinct calls."""
        return list(dict.fromkeys(signature for _, signature in self._passes))

    def done(self) -> list[str]:
        """What is replaced, in words."""
        title = "cuDNN's fused kernel" if self._on_card else "a fused kernel, in tiles"
        locate = self._fused.graph.locate
        return _counted(
            f"runs the attention at {locate(node)} as {title} ({signature})"
            for node, signature in self._passes
            if node.op == FORWARD
        )

    def left(self) -> list[str]:
        """What is not, and why."""
        lines = (
            f"leaves the attention at {self._fused.graph.locate(node)} as written: {why}"
            for node, why in self._refused
        )
        return _counted(list(dict.fromkeys(lines)))

    def program(self) -> Program:
        """The same program with the fused graph. Its `step` is still the one that was written."""
        return self._fused


class _Replacement(NamedTuple):
    """A function from the values `ins` to the values `outs`, for the attention at `node`."""

    node: Node
    signature: Signature
    function: Callable[..., Sequence[Any]]
    ins: Sequence[int]
    outs: Sequence[int]


class _Fuser:
    """Fuses the attention of each body that it is given, and notes what it has `refused`."""

    def __init__(self, program: Program, implementation: Implementation) -> None:
        self._known = {reading.position: reading.array() for reading in program.readings}
        self._implementation: Implementation = implementation
        self._shortest = _SHORTEST_ON_CPU if implementation == "cpu" else 2
        self.refused: list[tuple[Node, str]] = []
        self.has_changed = False

    def may_change(self, graph: Graph, node: Node) -> bool:
        """A quick test, which spares most programs with no attention a second graph."""
        if node.op == "exp":
            return sum(extent >= self._shortest for extent in graph.values[node.outs[0]].shape) > 1
        return node.op in (FORWARD, BACKWARD) and self._implementation == "cudnn"

    def __call__(self, builder: Builder, scope: Scope, boundary: int, results: list[int]) -> int:
        graph = builder.graph
        if not any(self.may_change(graph, graph.nodes[n]) for n in scope.nodes):
            return boundary
        constants = {v: self._known[i] for v, i in builder.positions.items() if i in self._known}
        readers = Readers(Values(graph, builder.producers, constants), scope.nodes, results)
        sites, refused = find(readers, self._shortest)
        self.refused += refused
        replacements = [*map(self._of_site, sites), *self._of_layers(readers)]
        makers = {v: n for n in scope.nodes for v in graph.nodes[n].outs}
        before: dict[int, list[int]] = {}
        for replacement in replacements:
            try:
                before |= _replace(builder, readers, makers, replacement)
            except UnprovenError as error:
                self.refused.append((replacement.node, str(error)))
        self.has_changed |= bool(before)
        boundary += sum(len(before.get(n, ())) for n in scope.nodes[:boundary])
        scope.nodes[:] = [m for n in scope.nodes for m in (*before.get(n, ()), n)]
        return boundary

    def _of_site(self, site: AttentionSite) -> _Replacement:
        kernel, layout = site.kernel, site.layout
        if self._implementation == "cudnn":
            kernel = kernel._replace(implementation="cudnn")
        elif self._implementation == "cpu":
            kernel = kernel._replace(tile=tile_on_cpu(kernel, extent_of(layout.k[1])))
        dims = layout.q, layout.k, layout.v, *(dims for _, dims in (*layout.biases, *layout.masks))
        shapes = kernel.operands([tuple(map(extent_of, each)) for each in dims])
        views = [*layout.views, *(result.cotangent for result in site.results if result.cotangent)]
        ins = list(dict.fromkeys(view.value for view in views))

        def function(*arrays: Any) -> list[Any]:
            found = _results(site, kernel, dict(zip(ins, arrays, strict=True)))
            return [found[result.view.value] for result in site.results]

        outs = [result.view.value for result in site.results]
        return _Replacement(site.node, Signature(kernel, shapes, site.dtype), function, ins, outs)

    def _of_layers(self, readers: Readers) -> Iterator[_Replacement]:
        """The passes of `layers.attention`, which only need another implementation."""
        for node in readers.nodes:
            if node.op in (FORWARD, BACKWARD) and self._implementation == "cudnn":
                kernel = node.params["kernel"]._replace(implementation="cudnn")
                signature = Signature.of(readers.values.graph, node)._replace(kernel=kernel)
                function = functools.partial(node.eqn.primitive.bind, **passes.params_of(kernel))
                yield _Replacement(node, signature, function, node.ins, node.outs)


def _replace(
    builder: Builder, readers: Readers, makers: dict[int, int], replacement: _Replacement
) -> dict[int, list[int]]:
    """Gives each result its old number. Returns the new nodes, by the node that they go before."""
    (anchor, signature, function, ins, outs), nodes = replacement, builder.graph.nodes
    if obstacle := signature.obstacle():
        raise UnprovenError(obstacle)
    with anchor.eqn.ctx.manager:
        try:
            traced = jax.make_jaxpr(function)(*(builder.avals[v] for v in ins))
        except Exception as error:
            # JAX does not export the error that it raises for a reshape of sharded types.
            if not builder.avals[outs[0]].sharding.mesh.explicit_axes:
                raise
            raise UnprovenError(
                "its heads or examples are spread in a way that it can't keep"
            ) from error
        same = jax.make_jaxpr(lambda x: x.copy())(builder.avals[outs[0]]).eqns[0]
    for new, v in zip(traced.out_avals, outs, strict=True):
        if new.update(weak_type=False) != builder.avals[v].update(weak_type=False):
            raise UnprovenError(
                "its mask or its values differ between devices where its scores don't"
            )
    scope, before = Scope(), dict[int, list[int]]()
    results = dict(zip(outs, builder.call(scope, traced, ins, None), strict=True))
    unplaced = scope.nodes
    for v in sorted(outs, key=readers.places.__getitem__):
        needed = builder.graph.needed(unplaced, [results[v]])
        if any(
            readers.places.get(u, -1) >= readers.places[v] for n in needed for u in nodes[n].ins
        ):
            raise UnprovenError("its softmax is over the queries, or its values come too late")
        unplaced = [n for n in unplaced if n not in needed]
        before.setdefault(makers[v], []).extend(needed)
    for v in outs:
        for n in before[makers[v]]:
            origin = (anchor if nodes[n].op == FORWARD else nodes[makers[v]]).origin
            builder.put(n, dataclasses.replace(nodes[n], origin=origin))
    # The last result of each old node takes its place, and any others go before it.
    last = {makers[v]: v for v in outs}
    for v, n in ((v, makers[v]) for v in outs):
        node = Node("same", (results[v],), (v,), eqn=same, origin=nodes[n].origin)
        if v != last[n]:
            before[n].append(n := builder.append(node))
        builder.put(n, node)
    return before


def _results(site: AttentionSite, kernel: Kernel, arrays: dict[int, Any]) -> dict[int, Any]:
    """Each result of a site, from the arrays of the values that it reads."""
    layout = site.layout

    def laid_out(view: View, dims: Any) -> Any:
        return arranged(arrays[view.value], view.dims, dims, jnp)

    def like(result: Result, array: Any, dims: Any) -> Any:
        aval, array = result.view.aval, summed(array, dims, result.view.dims, jnp)
        array = array.astype(aval.dtype)
        array = array if result.factor == 1 else array * result.factor
        is_placed = jax.typeof(array).sharding.spec == aval.sharding.spec
        return array if is_placed else jax.sharding.reshard(array, aval.sharding)

    dims: dict[str | int, Any] = {"q": layout.q, "k": layout.k, "v": layout.v}
    q, k, v = (
        laid_out(view, own).astype(site.dtype)
        for view, own in zip(layout.qkv, dims.values(), strict=True)
    )
    masks = tuple(
        _equals(laid_out(*mask), condition.value)
        for mask, condition in zip(layout.masks, layout.band.conditions, strict=True)
    )
    x = Operands(q, k, v, tuple(laid_out(*bias) for bias in layout.biases), masks)
    out, peak, total = on_mesh(functools.partial(passes.forward, kernel), x, like=[(q, 3)] * 3)
    found = {r.view.value: like(r, out, layout.out) for r in site.results if r.of == "out"}
    dims |= {number: own for number, (_, own) in enumerate(layout.biases)}
    for view, results in by_cotangent(site.results):
        trained = tuple(sorted({result.of for result in results if isinstance(result.of, int)}))
        cotangent = laid_out(view, layout.out).astype(site.dtype)
        gradients = on_mesh(
            functools.partial(passes.backward, kernel._replace(trained=trained)),
            x._replace(out=out, peak=peak, total=total, cotangent=cotangent),
            like=[(each, 4) for each in (q, k, v, *(x.biases[number] for number in trained))],
        )
        named = dict[str | int, Any](zip(("q", "k", "v", *trained), gradients, strict=True))
        found |= {r.view.value: like(r, named[r.of], dims[r.of]) for r in results}
    return found


def _equals(array: Any, value: Any) -> Any:
    if array.dtype != bool:
        return array == value
    return array if value else ~array


def _counted(lines: Iterable[str]) -> list[str]:
    counts = collections.Counter(lines).most_common(3)
    return [f"{line}, in {count} places" if count > 1 else line for line, count in counts]
