"""Other ways to apply a primitive, where XLA would get it wrong, be slow, or hold too much.

`_base/quirks.py` says what each fault is, and which compilers have it.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.convolutions import convolve
from jaxckpt._base.pooling import can_unpool, unpool
from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.emit import buffers
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt.layers._attention.tiles import less_the_peak

Operation = Callable[..., Any]

_MASKING = ("add", "min", "select_n", "sub")
_SCALING = ("div", "mul")


class Application(NamedTuple):
    """A node that is about to be applied, `looped` if that is inside a loop or a branch."""

    graph: Graph
    node: Node
    operands: Sequence[Any]
    quirks: Quirks
    looped: bool

    def makers(self, values: Iterable[int]) -> list[Node]:
        """The nodes that write those of some values that are computed."""
        producers = self.graph.producers
        return [self.graph.nodes[producers[v]] for v in values if v in producers]

    def behind(self, v: int, passes: Callable[[Node], bool]) -> set[int]:
        """A value and all that it is computed from, through the nodes that `passes` allows."""
        queue, found = [v], {v}
        for each in queue:
            for maker in filter(passes, self.makers([each])):
                queue += set(maker.ins) - found
                found.update(maker.ins)
        return found


def worked_round(at: Application, apply: Operation) -> Operation:
    """`apply`, or what must stand in for it."""
    workaround = _WORKAROUNDS.get(at.node.op)
    return workaround(at, apply) if workaround else apply


def guarded(at: Application, result: Any) -> Any:
    """A result, hidden if XLA would otherwise scatter it straight into a running total."""
    is_risky = at.node.op == "scatter-add" and at.looped and at.quirks.miscompiles_scatter_sums
    if is_risky and any(map(_is_spread, at.operands)):
        return lax.optimization_barrier(result)
    return result


def _is_spread(x: Any) -> bool:
    """Whether the compiler may divide an array among devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def _unpooled(at: Application, apply: Operation) -> Operation:
    if not at.quirks.hoists_pooling_indices:
        return apply
    if can_unpool(at.operands[1], at.node.params):
        return functools.partial(unpool, params=at.node.params)
    return functools.partial(buffers.isolated, apply)


def _convolved(at: Application, apply: Operation) -> Operation:
    is_slow = at.looped and at.quirks.slow_convolutions_in_loops
    return functools.partial(convolve, params=at.node.params) if is_slow else apply


def _transposed_apart(at: Application, apply: Operation) -> Operation:
    """For a matmul that transposes a left operand which is stored anyway, for another matmul.

    A weight's gradient does so with the cotangent that also gives its input's.
    """
    graph, left = at.graph, at.node.ins[0]
    (summed, _), _ = at.node.params["dimension_numbers"]
    transposes = summed and min(summed) != len(graph.values[left].shape) - len(summed)
    if not (transposes and at.quirks.slow_fused_transposes and at.quirks.barriers_hold):
        return apply

    def readers() -> collections.Counter[int]:
        return collections.Counter(v for n in graph.nodes if n.op == "dot_general" for v in n.ins)

    if graph.remember(readers, "matmul operands")[left] < 2:
        return apply
    return lambda x, y: apply(lax.optimization_barrier(x), y)


def _updated_apart(at: Application, apply: Operation, *, place: int) -> Operation:
    """For `x.at[1:3].set(f(x[:2]))` in a slice that is one element thick.

    The update gets a computation of its own, so that what it writes is complete by then. That is
    its operand at `place`.
    """
    whole, window = jnp.shape(at.operands[0]), jnp.shape(at.operands[place])
    is_thin = 1 in whole and len(whole) == len(window)
    if not (at.looped and at.quirks.miscompiles_shifted_updates and is_thin):
        return apply
    if not any(1 < part < extent for part, extent in zip(window, whole, strict=True)):
        return apply  # Two such windows are the same, or don't meet.
    # XLA stores the result of a matmul or a loop before it writes any of it.
    sources = at.behind(at.node.ins[place], lambda maker: not (maker.flops or maker.loop))
    if at.node.ins[0] not in sources:
        return apply
    return lambda target, *others: buffers.isolated(
        lambda *xs: apply(xs[-1], *xs[:-1]), *others, target
    )


def _shifted_safely(at: Application, apply: Operation) -> Operation:
    """For `x - x.max()`, on scores that may have been masked and then scaled."""
    scores, shift = at.node.ins
    if not at.graph.values[at.node.outs[0]].is_float:
        return apply
    # XLA folds several scalings into one, so the mask may be behind any number of them.
    unscaled = at.behind(scores, lambda maker: maker.op in _SCALING) - {scores}
    if not any(maker.op in _MASKING for maker in at.makers(unscaled)):
        return apply
    peaks = at.makers(at.behind(shift, lambda maker: maker.op in ops.VIEWS or maker.op == "max"))
    is_peak = any(maker.op == "reduce_max" and maker.ins == (scores,) for maker in peaks)
    return less_the_peak if is_peak else apply


_WORKAROUNDS: dict[str, Callable[[Application, Operation], Operation]] = {
    "conv_general_dilated": _convolved,
    "dot_general": _transposed_apart,
    "dynamic_update_slice": functools.partial(_updated_apart, place=1),
    "scatter": functools.partial(_updated_apart, place=2),
    "scatter-add": functools.partial(_updated_apart, place=2),
    "select_and_scatter_add": _unpooled,
    "sub": _shifted_safely,
}
