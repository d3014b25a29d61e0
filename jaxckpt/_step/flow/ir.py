"""A whole training step, after its gradients have been scheduled.

Its values and nodes are those of a `Graph`. What a flow adds is loops that say which rows they read
and write, so that more work can join them, and their rows can wait on the host.

A barrier of ours is a `Node` with no results: later units read its operands as they come out of it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.inline import value_of
from jaxckpt._planner.ir.graph import Carry, Graph, Node, Value
from jaxckpt._planner.ir.ops import Split


class Applied(NamedTuple):
    """A JAX function of its operands, with one result. Its memory is estimated as that of `op`."""

    function: Callable[..., Any]
    ins: tuple[int, ...]
    outs: tuple[int]
    op: str = "add"


class RowRange(NamedTuple):
    """Iteration `t` of a loop touches `size` positions of `axis`, from `start + t * step`."""

    axis: int
    start: int
    step: int
    size: int

    def positions(self, iterations: int) -> np.ndarray:
        """Those of each iteration, in a row of their own."""
        return (self.start + self.step * np.arange(iterations))[:, None] + np.arange(self.size)


class Read(NamedTuple):
    stack: int
    row: int
    rows: RowRange


class Write(NamedTuple):
    """`out` is `base` with the rows replaced.

    Attributes:
        base: None for a new buffer.
        fresh: Whether all of `base` is overwritten before it is read, here or in later loops.
    """

    base: int | None
    out: int
    row: int
    rows: RowRange
    fresh: bool = False


@dataclasses.dataclass(eq=False)
class RowScan:
    """A scan, with each slice that it takes or fills in order made explicit.

    Attributes:
        counter: The number of the iteration.
        source: The scan that it came from, as long as it has not been changed.
    """

    length: int
    counter: int
    body: list["Unit"] = dataclasses.field(default_factory=list)
    carries: list[Carry] = dataclasses.field(default_factory=list)
    reads: list[Read] = dataclasses.field(default_factory=list)
    writes: list[Write] = dataclasses.field(default_factory=list)
    unroll: int = 1
    source: Node | None = None
    origin: Any = None

    @property
    def results(self) -> list[int]:
        """What each iteration must compute."""
        return [*(c.leave for c in self.carries), *(w.row for w in self.writes)]

    @property
    def bases(self) -> list[int]:
        """The buffers whose rows are replaced."""
        return [write.base for write in self.writes if write.base is not None]

    @property
    def own_values(self) -> set[int]:
        """The values that differ from one iteration to the next."""
        given = (self.counter, *(c.enter for c in self.carries), *(r.row for r in self.reads))
        return {*given, *(v for unit in self.body for v in unit.outs)}

    @property
    def ins(self) -> tuple[int, ...]:
        own = self.own_values
        inside = (*(v for unit in self.body for v in unit.ins), *self.results)
        found = (
            *(v for v in inside if v not in own),
            *(c.initial for c in self.carries),
            *(r.stack for r in self.reads),
            *self.bases,
            *(self.source.ins if self.source else ()),
        )
        return tuple(dict.fromkeys(found))

    @property
    def outs(self) -> tuple[int, ...]:
        return (*(c.final for c in self.carries), *(w.out for w in self.writes))


@dataclasses.dataclass(eq=False)
class UpdatePass:
    """Nodes that are proved to work on one slice of their values at a time.

    Attributes:
        steps: The nodes, each with the axes that are sliced.
        units: Each of those axes divides into this many equal parts.
        outs: The results that are kept. The others never exist whole.
        reuses: For some of `outs`, the value whose buffer it may take, such as a donated argument.
    """

    steps: list[tuple[Node, Split]]
    units: int
    outs: tuple[int, ...]
    reuses: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def made(self) -> dict[int, int | None]:
        """The sliced axis of each value that the nodes compute, or `SUM`."""
        return {v: d for n, cut in self.steps for v, d in zip(n.outs, cut.outs, strict=True)}

    @property
    def sources(self) -> list[tuple[int, int | None]]:
        """The values that it reads, each with its sliced axis, or None if it is read whole."""
        pairs = (pair for n, cut in self.steps for pair in zip(n.ins, cut.ins, strict=True))
        made = set(self.made.items())
        return list(dict.fromkeys(pair for pair in pairs if pair not in made))

    @property
    def ins(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(v for v, _ in self.sources))

    @property
    def origin(self) -> Any:
        return self.steps[-1][0].origin


Unit = Node | Applied | RowScan | UpdatePass


def is_barrier(unit: Unit) -> TypeGuard[Node]:
    return isinstance(unit, Node) and unit.op == "optimization_barrier" and not unit.outs


def operands(unit: Unit) -> Sequence[int]:
    """The values whose contents a unit needs."""
    return () if is_barrier(unit) else unit.ins


def nodes_in(unit: Unit) -> Iterator[Node]:
    """The nodes of a unit, at any depth."""
    if isinstance(unit, RowScan):
        yield from (node for inner in unit.body for node in nodes_in(inner))
    elif isinstance(unit, UpdatePass):
        yield from (node for node, _ in unit.steps)
    elif isinstance(unit, Node):
        yield unit


def is_heavy(unit: Unit) -> bool:
    return isinstance(unit, RowScan) or (isinstance(unit, Node) and unit.flops > 0)


@dataclasses.dataclass(eq=False)
class Flow:
    """A step.

    Attributes:
        graph: Its values. A slice has the JAX type of its whole.
        planned: The values that are computed inside a gradient.
        large: The bytes from which a value is worth moving to the host.
        piece: The bytes of a slice that is streamed.
        devices: How many share the step.
        shares: For the shapes of the inputs and of their rows, the share that one device holds.
    """

    graph: Graph
    units: list[Unit] = dataclasses.field(default_factory=list)
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    planned: set[int] = dataclasses.field(default_factory=set)
    large: int = 0
    piece: int = 0
    devices: int = 1
    shares: dict[tuple[int, ...], float] = dataclasses.field(default_factory=dict)

    @property
    def values(self) -> list[Value]:
        return self.graph.values

    @property
    def avals(self) -> list[Any]:
        return self.graph.avals

    def add(self, aval: Any, shape: Iterable[int] | None = None) -> int:
        """Numbers a value of a type, or of that type with another shape."""
        value = value_of(aval)
        self.values.append(value if shape is None else value.resized(tuple(shape)))
        self.avals.append(aval)
        return len(self.values) - 1

    def size(self, v: int) -> int:
        return self.values[v].size

    def local(self, v: int) -> int:
        """The bytes on one device. A value is taken to be sharded as an input of its shape is."""
        return int(self.size(v) * self.shares.get(self.values[v].shape, 1 / self.devices))

    def is_large(self, v: int) -> bool:
        """Whether a value can wait on the host, and is worth the trip."""
        return (
            self.size(v) >= max(self.large, 1)
            and bool(self.values[v].shape)
            and v not in self.graph.literals
            and not jnp.issubdtype(self.avals[v].dtype, jax.dtypes.extended)
            and self.avals[v].memory_space == jax.memory.Space.Device
        )
