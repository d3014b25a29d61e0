"""The whole gradient step, forward and backward, as one first-order program.

Differentiation is over by the time a graph exists. A plan only reorders, repeats and slices its
nodes, so custom derivative rules need no special care. Nodes and values are numbered once for the
whole graph, loop bodies included, and a body reads outer values by their own numbers.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Value:
    """An array.

    Attributes:
        zero: Whether it is known to be all zeros.
        sharded: The axes that its type says are spread over devices.
        fixed: Within a slice, the axes that can't be cut again.
    """

    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    zero: bool = False
    sharded: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.itemsize

    def resized(self, shape: tuple[int, ...]) -> "Value":
        return Value(shape, self.dtype, self.itemsize, self.zero, self.sharded, self.fixed)

    def cut(self, axis: int, extent: int, *, fixed: bool = False) -> "Value":
        """With another extent along one axis."""
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        axes = (*self.fixed, axis) if fixed else self.fixed
        return Value(shape, self.dtype, self.itemsize, self.zero, self.sharded, axes)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def is_half(self) -> bool:
        return self.dtype.endswith("float16")

    @property
    def has_short_range(self) -> bool:
        """Whether it is a float that overflows and underflows long before float32 does."""
        return self.is_float and self.itemsize < 4 and self.dtype != "bfloat16"

    @property
    def is_summable(self) -> bool:
        """Whether a sum in its dtype may be taken in parts. Floats of 8 bits round too much."""
        return not self.is_float or self.itemsize > 1

    def __str__(self) -> str:
        short = self.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
        return f"{short}[{','.join(map(str, self.shape))}]"


class Body(NamedTuple):
    """The step, or one step of a loop: its nodes in order, and the results of each half."""

    forward: tuple[int, ...]
    backward: tuple[int, ...]
    outputs: tuple[int, ...]
    gradients: tuple[int, ...]

    @property
    def halves(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.forward, self.backward

    @property
    def nodes(self) -> tuple[int, ...]:
        return *self.forward, *self.backward

    @property
    def results(self) -> tuple[int, ...]:
        return *self.outputs, *self.gradients


class Form(NamedTuple):
    """Other nodes that give the step's results, and avoid stacking up to `stacked` bytes."""

    name: str
    step: Body
    stacked: int


class Carry(NamedTuple):
    """A value that a loop carries: before it, at both ends of its body, and after it."""

    initial: int
    enter: int
    leave: int
    final: int


class Ports(NamedTuple):
    """How one direction of a loop meets the outside.

    Attributes:
        xs: Each value that it takes in parts, with one step's or one device's part.
        ys: The same for what it gives. A `cond` lists each result once for each branch.
        control: The index of a `cond`, or the result of a while loop's test, if it is either.
        specs: For a `shard_map`, the partition spec of each of `xs`, then of each of `ys`.
    """

    carries: tuple[Carry, ...]
    xs: tuple[tuple[int, int], ...]
    ys: tuple[tuple[int, int], ...]
    control: tuple[int, ...] = ()
    specs: tuple[Any, ...] = ()


NO_PORTS = Ports((), (), ())
SCAN, WHILE, COND, SHARD_MAP = "scan", "while", "cond", "shard_map"


class Loop(NamedTuple):
    """Control flow and its transpose, joined so that the backward body reads the forward body's.

    A `cond` and a `shard_map` are loops of one step. Control flow that has no transpose, in either
    half of the step, has only the forward direction, and a schedule may list it as any other node.

    Attributes:
        length: Its steps. For a while loop that is a guess, which bears only on costs.
        residuals: Stands for whatever a schedule stacks up between the two directions.
        kind: The primitive that it came from.
        parts: The branches of a `cond`, or the test and the step of a while loop. `body` has all.
        operands: If it has no transpose, those of its primitive, which runs unless it is sliced.
            There are none if the front end has changed its body.
    """

    length: int
    reverse: bool
    body: Body
    forward: Ports
    backward: Ports
    residuals: int
    kind: str = SCAN
    parts: tuple[Body, ...] = ()
    operands: tuple[int, ...] | None = None

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The bodies that are scheduled apart. But for a scan's, each has exactly one segment."""
        return self.parts or (self.body,)

    def reading(self, values: Mapping[int, int]) -> "Loop":
        """The loop with other `values` in place of those that it reads from outside."""

        def each(group: Iterable[int]) -> tuple[int, ...]:
            return tuple(values.get(v, v) for v in group)

        def of_ports(ports: Ports) -> Ports:
            return ports._replace(
                carries=tuple(Carry._make((*each(c[:3]), c.final)) for c in ports.carries),
                xs=tuple((values.get(whole, whole), one) for whole, one in ports.xs),
                ys=tuple((whole, values.get(one, one)) for whole, one in ports.ys),
                control=each(ports.control),
            )

        body, *parts = (
            Body(*b.halves, each(b.outputs), each(b.gradients)) for b in (self.body, *self.parts)
        )
        return self._replace(
            body=body,
            parts=tuple(parts),
            forward=of_ports(self.forward),
            backward=of_ports(self.backward),
            operands=self.operands and each(self.operands),
        )


LOOP_FORWARD, LOOP_BACKWARD = "loop_forward", "loop_backward"


@dataclasses.dataclass(frozen=True, slots=True)
class Node:
    """One primitive, or one direction of a `Loop`.

    Attributes:
        settings: `params` as text that is the same in every process.
        effectful: Whether it has an effect, and so must run exactly once.
        eqn: The jaxpr equation that it came from.
        origin: The equation's source, paired with the origin of the call that it was in.
        tiles: Within tiles, its `Tile` in each, from the outermost.
    """

    op: str
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    settings: str = ""
    flops: int = 0
    effectful: bool = False
    loop: Loop | None = None
    eqn: Any = None
    origin: Any = None
    tiles: tuple[Any, ...] = ()

    @property
    def ends(self) -> tuple[int, ...]:
        """Its operands, and then its results."""
        return *self.ins, *self.outs

    @property
    def paired(self) -> bool:
        """Whether it is one of a loop's two directions, which must be scheduled together."""
        return self.loop is not None and self.loop.operands is None

    def half(self) -> tuple[Ports, tuple[int, ...]]:
        """The ports and body nodes of this direction of a loop."""
        assert self.loop is not None
        if self.op == LOOP_FORWARD:
            return self.loop.forward, self.loop.body.forward
        return self.loop.backward, self.loop.body.backward


class Spread(NamedTuple):
    """How a step's batch lies on a mesh, as far as that is known.

    Attributes:
        axes: The batch's axis, in each value that has it.
        ways: The equal parts that it is cut into.
        alone: Whether nothing else is spread, as in plain data parallelism.
        copied: If so, the weights and their like, of which each device has all.
    """

    axes: Mapping[int, int]
    ways: int = 1
    alone: bool = False
    copied: frozenset[int] = frozenset()

    def shards(self, axes: Iterable[tuple[int, int]], devices: int) -> int:
        """How many devices an axis may be spread over, given its place in some values."""
        if any(self.axes.get(v) == axis for v, axis in axes):
            return self.ways
        return 1 if self.alone else devices


NOT_SPREAD = Spread({})


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A gradient step.

    Attributes:
        inputs: The step's arguments.
        cotangent: The cotangent of the loss.
        avals: The JAX type of each value, before any slicing.
        literals: The contents of the constant values.
        external: The values that need no working memory, as they are the step's results or
            become them in place.
        partial_sums: Within a slice, the values that are only ever added to a sum.
        wide: Within a slice, the half-precision parts of sums that are computed in float32.
        forms: Other ways to compute the step. A schedule runs the nodes of `step`, or of one form.
        unreduced: Within a slice, the sums over devices that are left for the end of its chunk.
        spread: What a solver may know of the shardings. Sizes are those on all devices together.
        locate: Gives a node's place in the user's code, as "file.py:line".
    """

    values: list[Value]
    nodes: list[Node]
    step: Body
    inputs: tuple[int, ...]
    cotangent: int
    avals: list[Any]
    literals: Mapping[int, Any]
    external: frozenset[int] = frozenset()
    partial_sums: frozenset[int] = frozenset()
    wide: frozenset[int] = frozenset()
    forms: tuple[Form, ...] = ()
    locate: Callable[[Node], str] = lambda node: "an unknown line"
    unreduced: frozenset[int] = frozenset()
    spread: Spread = NOT_SPREAD
    _shared: dict[int, int] = dataclasses.field(default_factory=dict, repr=False)

    @functools.cached_property
    def sizes(self) -> list[int]:
        _, ways, _, copied = self.spread
        return [value.size * (ways if v in copied else 1) for v, value in enumerate(self.values)]

    @functools.cached_property
    def arguments(self) -> frozenset[int]:
        return frozenset(self.inputs)

    @property
    def producers(self) -> dict[int, int]:
        """The node that writes each value. Slices share it with their graph."""
        if not self._shared:
            # The step's own nodes come first, and win over those of its other forms.
            numbered = reversed(list(enumerate(self.nodes)))
            self._shared.update((v, n) for n, node in numbered for v in node.outs)
        return self._shared

    def in_form(self, form: Form) -> "Graph":
        """The graph with one of its other forms as its step."""
        nodes = self.descend(form.step.nodes)
        producers = self.producers | {v: n for n in nodes for v in self.nodes[n].outs}
        return dataclasses.replace(self, step=form.step, forms=(), _shared=producers)

    @property
    def steps(self) -> tuple[Body, ...]:
        """The step in each of its forms."""
        return self.step, *(form.step for form in self.forms)

    @property
    def nodes_of_all_forms(self) -> list[int]:
        """The nodes of the step in each of its forms, once each, without entering loops."""
        return list(dict.fromkeys(n for step in self.steps for n in step.nodes))

    def loop(self, n: int) -> Loop:
        """The loop of a node that is known to have one."""
        loop = self.nodes[n].loop
        assert loop is not None
        return loop

    def remember(self, compute: Callable[[], T], *key: Any) -> T:
        """`compute()`, once for each `key`. Steps are compared by identity, as hashing is slow."""
        identity = tuple(part if isinstance(part, int | str) else id(part) for part in key)
        if identity not in self._memo:
            self._memo[identity] = compute(), key
        return self._memo[identity][0]

    @functools.cached_property
    def _memo(self) -> dict[Any, Any]:
        return {}

    def working_size(self, values: Iterable[int]) -> int:
        return sum(self.sizes[v] for v in values if v not in self.external)

    def descend(self, nodes: Iterable[int]) -> Iterator[int]:
        """`nodes`, each loop followed by the nodes of its body."""
        for n in nodes:
            yield n
            if self.nodes[n].loop:
                yield from self.descend(self.nodes[n].half()[1])

    def needed(self, nodes: Iterable[int], wanted: Iterable[int]) -> list[int]:
        """The `nodes` that compute `wanted` or have an effect."""
        live, kept = set(wanted), []
        for n in reversed(list(nodes)):
            node = self.nodes[n]
            if node.effectful or not live.isdisjoint(node.outs):
                kept.append(n)
                live.difference_update(node.outs)
                live.update(node.ins)
        return kept[::-1]


def by_value(pairs: Iterable[tuple[T, Iterable[int]]]) -> collections.defaultdict[int, list[T]]:
    """For each value, the keys that list it, in order: its readers, if each lists its operands.

    Examples:
        >>> dict(by_value([("add", (1, 2)), ("neg", (2,))]))
        {1: ['add'], 2: ['add', 'neg']}
    """
    found = collections.defaultdict[int, list[T]](list)
    for key, values in pairs:
        for v in values:
            found[v].append(key)
    return found
