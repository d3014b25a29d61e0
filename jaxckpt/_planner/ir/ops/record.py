"""The record that holds all that the planner knows about one primitive."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.ir.ops.parameters import Parameters, Test, takes

SUM = -1
SplitAxes = tuple[int | None, ...]
Shapes = Sequence[tuple[int, ...]]
ALL, FIRST, NONE = slice(None), slice(1), slice(0)


class Split(NamedTuple):
    """An axis, or None for "whole", for each operand; an axis, or `SUM`, for each result.

    It says: give the node the same slice of each of these operand axes, and the other operands
    whole, and it returns that slice of each result, or that slice's part of a result's sum.
    """

    ins: SplitAxes
    outs: SplitAxes


class EdgeFill(enum.Enum):
    """What a node must find past the ends of an operand."""

    NOTHING = None
    GIVEN = "its second operand"
    ZERO = 0
    LOWEST = -math.inf
    HIGHEST = math.inf


class Tap(NamedTuple):
    """Position `p` touches the `span` elements from `p * stride + offset`.

    They are counted with `dilation - 1` fills between each two true ones.
    """

    offset: int = 0
    stride: int = 1
    span: int = 1
    dilation: int = 1
    fill: EdgeFill = EdgeFill.NOTHING


class Slide(NamedTuple):
    """A split whose work is done at `extent` positions, each of which touches a few elements.

    Attributes:
        taps: One for each operand, and then for each result.
        params: The parameters that change when it works on a window, from those so far, the length
            of its first operand's window, and the padding that this lacks at each end.
        placed: Whether it must also be told where the window is. See `emit/tiles.py`.
    """

    ins: SplitAxes
    outs: SplitAxes
    extent: int
    taps: tuple[Tap, ...]
    params: Callable[[Mapping[str, Any], int, tuple[int, int]], Mapping[str, Any]] | None = None
    placed: bool = False


def replaced(entries: Sequence[Any], index: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:index], entry, *entries[index + 1 :])


def unchanged(*_: Any) -> dict[str, Any]:
    """The `Slide.params` of a primitive that needs no new ones, though it has no plain split."""
    return {}


def repadding(index: int) -> Callable[..., dict[str, Any]]:
    """The `Slide.params` of a primitive with a pair of paddings for each axis."""
    return lambda params, _, padding: {"padding": replaced(params["padding"], index, padding)}


class Site(NamedTuple):
    """A node with the types of its operands and results: all that a rule may look at."""

    node: Node
    operands: Sequence[Value]
    results: Sequence[Value]

    @classmethod
    def of(cls, node: Node, values: Sequence[Value]) -> "Site":
        if not node.tiles:
            return cls(node, [values[v] for v in node.ins], [values[v] for v in node.outs])
        seen = [values[v] for v in node.ends]
        for tile in node.tiles:
            pairs = zip(seen, tile.spans, strict=True)
            seen = [value.cut(span.axis, span.length) if span else value for value, span in pairs]
        return cls(node, seen[: len(node.ins)], seen[len(node.ins) :])

    @property
    def params(self) -> Mapping[str, Any]:
        return self.node.params

    @property
    def ins(self) -> Shapes:
        return [value.shape for value in self.operands]

    @property
    def outs(self) -> Shapes:
        return [value.shape for value in self.results]


class Fusion(enum.Enum):
    """How XLA combines a primitive with its neighbours."""

    KERNEL = "It runs alone, on operands that are stored."
    REDUCTION = "Its result is stored. Some compilers compute its operand on the fly."
    INDEXED = "It is computed inside the loop of its reader."
    ELEMENTWISE = "The same, and a stored result can take over the buffer of an operand."
    VIEW = "It only changes how its reader indexes its operand."
    ALIAS = "It is the same bytes under another shape."


SplitRule = Callable[[Site], Iterable[Split]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """What the planner knows about a primitive. Each default is the safe answer.

    Attributes:
        splits: The axes along which its work is independent.
        params: Every parameter of the primitive, with the values that this record and the op's
            rewrites are proved for. An equation with any other is left whole.
        primitive: The primitive's name, if this is a second record for it, with other `params`.
        calls: If it only calls a program, the parameter that holds that.
        slides: The axes along which it reads near, or at a known distance from, what it writes.
        pieces: How many equal parts a split allows at most, if not as many as its axes do.
        resize: The parameters that change when its values shrink, from the old and the new site.
        fusion: How XLA combines it with its neighbours.
        costly: Whether XLA stores its result rather than compute it for several readers.
        mergeable: Whether its parameters are plain data, so two nodes that read alike are one.
        opaque: Whether it is a kernel written for its dtypes, whose parameters may hold code.
        additive: The operands in which it is jointly linear.
        multiplicative: Whether it is linear in each operand alone.
        exact: Whether that linearity holds at a site with no rounding or fill value of its own.
        short_range: Whether, whatever its types, it works in floats that overflow or underflow long
            before float32 does. A loss scale must then reach it.
        extreme: For a maximum or a minimum, what it starts from. Its tiles' parts are not added:
            the most extreme is kept.
        selects: Whether each of its results is a copy of some operand's element, chosen by value.
        compares: Whether its result jumps when an operand changes in its last bit.
        steers: Whether each slice may go by a result of its own, which none but it then reads.
        indices: The operands that say where it reads or writes.
        unit: What does its arithmetic: "matmul", "convolution", "attention", or "" for a loop.
        dimensions: For a matmul, its (batch, m, n, k).
        scratch: The bytes that it needs for operands in another layout, or for indices.
    """

    splits: SplitRule = lambda site: ()
    params: Parameters = dataclasses.field(default_factory=dict)
    primitive: str = ""
    calls: str = ""
    resize: Callable[[Site, Site], Mapping[str, Any]] | None = None
    slides: Callable[[Site], Iterable[Slide]] | None = None
    pieces: Callable[[Site, Split], int] | None = None
    fusion: Fusion = Fusion.KERNEL
    costly: bool = False
    mergeable: bool = False
    opaque: bool = False
    additive: slice = dataclasses.field(default_factory=lambda: NONE)
    multiplicative: bool = False
    exact: Callable[[Site], bool] | None = None
    short_range: Callable[[Site], bool] = lambda site: False
    extreme: EdgeFill | None = None
    selects: bool = False
    compares: bool = False
    steers: bool = False
    indices: slice = dataclasses.field(default_factory=lambda: NONE)
    unit: str = ""
    dimensions: Callable[[Site], tuple[int, int, int, int]] | None = None
    scratch: Callable[[Site], int] | None = None

    def but(self, **changes: Any) -> "Rule":
        return dataclasses.replace(self, **changes)

    def taking(self, free: str = "", **tested: Test) -> "Rule":
        """With more parameters declared. See `parameters.takes`."""
        return self.but(params={**self.params, **takes(free, **tested)})


def each(names: str, rule: Rule) -> dict[str, Rule]:
    """The same rule for several primitives."""
    return dict.fromkeys(names.split(), rule)


def along(axes: Iterable[int], site: Site) -> Iterator[Split]:
    """Splits that use one axis throughout. Scalars and operands of extent 1 are broadcast."""
    ins, outs = site.ins, site.outs
    for d in axes:
        if all(shape[d : d + 1] == outs[0][d : d + 1] for shape in outs):
            operands = tuple(d if d < len(s) and s[d] == outs[0][d] else None for s in ins)
            yield Split(operands, (d,) * len(outs))


def all_but(busy: Callable[[Site], Iterable[int]]) -> SplitRule:
    """The rule of a primitive that keeps its rank, and works along the `busy` axes alone."""

    def rule(site: Site) -> Iterator[Split]:
        rank = len(site.results[0].shape)
        taken = {d % rank for d in busy(site)}
        return along((d for d in range(rank) if d not in taken), site)

    return rule


def dropping(site: Site, dropped: Sequence[int]) -> Iterator[Split]:
    """The splits of a primitive whose results lack the `dropped` axes of its operand."""
    kept = [i for i in range(len(site.operands[0].shape)) if i not in dropped]
    return (Split((i,), (d,) * len(site.results)) for d, i in enumerate(kept))


def keeps_precision(site: Site) -> bool:
    """Whether no operand is rounded on its way into a result of another type."""
    (result,) = site.results
    floats = (value for value in site.operands if value.is_float)
    return all(value.dtype == result.dtype or value.itemsize < result.itemsize for value in floats)


def following(key: str) -> Callable[[Site, Site], dict[str, Any]]:
    """Resizes a parameter with an entry for each axis: one that covered its axis still does."""

    def resize(old: Site, new: Site) -> dict[str, Any]:
        extents = zip(old.params[key], old.ins[0], new.ins[0], strict=True)
        return {key: tuple(now if size == was else size for size, was, now in extents)}

    return resize
