"""Walking forward from a value, through the nodes of one body that read it."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxckpt._planner.frontend.attention.masks import Prover
from jaxckpt._planner.frontend.attention.scores import scaled
from jaxckpt._planner.frontend.attention.views import Digits, Values, View, is_float_cast, is_within
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node, by_value


class Readers:
    """The `nodes` of a body that its `results` need, in order."""

    def __init__(self, values: Values, nodes: Sequence[int], results: Sequence[int]) -> None:
        self.values, self.scalars, self._results = values, Prover(), set(results)
        self.nodes = [values.graph.nodes[n] for n in values.graph.needed(nodes, results)]
        self._readers = by_value((node, dict.fromkeys(node.ins)) for node in self.nodes)
        self.places = {v: i for i, node in enumerate(self.nodes) for v in node.outs}

    def of(self, view: View) -> list[Node]:
        return self._readers[view.value]

    def moved(self, view: View, node: Node) -> View | None:
        """The result of a reader that only changes the layout or the float dtype."""
        return view.at(node.outs[0]) if is_float_cast(self.values, node) else view.ahead(node)

    def region(self, seed: View, *, arithmetic: bool) -> list[View]:
        """What is made of `seed` by moving its elements, and perhaps by `arithmetic` on each."""
        found = {seed.value: seed}
        queue = [seed]
        for view in queue:
            for node in self.of(view):
                result = self.moved(view, node)
                elementwise = arithmetic and node.op in ops.ELEMENTWISE
                if elementwise and view.shape_of(node.outs[0]) == view.aval.shape:
                    result = view.at(node.outs[0])
                if result and result.value not in found:
                    found[result.value] = result
                    queue.append(result)
        return sorted(found.values(), key=lambda view: self.places[view.value])

    def totals(
        self, view: View, digits: Digits, factor: float = 1.0
    ) -> Iterator[tuple[View, float]]:
        """The first values that are a `factor` times sums of a view, and have only these digits.

        Keys that were repeated for a group of heads have such a sum in their gradient.
        """
        if is_within(view, digits):
            yield view, factor
            return
        for node in self.of(view):
            if result := self.moved(view, node):
                yield from self.totals(result, digits, factor)
            elif node.op == "reduce_sum":
                dims = (dim for d, dim in enumerate(view.dims) if d not in node.params["axes"])
                yield from self.totals(view.at(node.outs[0], dims), digits, factor)
            elif node.op in ("mul", "div") and view.shape_of(node.outs[0]) == view.aval.shape:
                result = view.at(node.outs[0])
                if (inner := scaled(result, self.scalars)) and inner[0].value == view.value:
                    yield from self.totals(result, digits, factor * inner[1])

    def is_needed(
        self, seeds: Iterable[int], replaced: Collection[int], read: Collection[int]
    ) -> bool:
        """Whether `seeds` are still needed once some values are `replaced`, from those `read`."""
        stack = list(seeds)
        seen = set(stack)
        while stack:
            v = stack.pop()
            if v in self._results or v in read or any(node.effectful for node in self._readers[v]):
                return True
            new = {u for node in self._readers[v] for u in node.outs if u not in replaced} - seen
            seen |= new
            stack += new
        return False

    def ends_in_half(self, view: View) -> bool:
        """Whether it is in half precision, or only ever read once it is."""
        if view.is_half:
            return True
        later = [self.moved(view, node) for node in self.of(view)]
        return view.value not in self._results and all(x and self.ends_in_half(x) for x in later)
