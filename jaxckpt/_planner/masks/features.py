"""Telling the axes of features from those of rows.

Dropout, a one-hot label and a norm's scale all multiply by zero somewhere, and none is padding.
What sets them apart is that they vary along an axis that some layer's weights have too. So each
axis of a weight is followed through the step, and a mask that varies along one is dropped. This
only judges what is worth skipping: no proof rests on it.
"""

from collections.abc import Iterator, Mapping, Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.linearity import dependents
from jaxckpt._planner.masks.spaces import RESHAPES, Space, is_heavy, reshape_groups

ValueAxis = tuple[int, int]
# These change the extent of an axis, and not what it stands for.
_KEEP_AXES = ("concatenate", "pad", "rev", "slice", "split", "tile", "carry")


def feature_axes(
    graph: Graph, links: Sequence[Node], forward: Sequence[Node], spaces: Mapping[int, Space]
) -> frozenset[ValueAxis]:
    """Each (value, axis) that is one of features.

    Args:
        graph: The graph.
        links: The step's nodes, with its loops opened.
        forward: Those of its forward half.
        spaces: The joint axes of each node that is not a loop's link, by its identity.
    """
    # Constants are shared between uses that have nothing to do with each other.
    floats = (v for v in graph.inputs if graph.values[v].is_float)
    data = dependents(list(links), floats)
    follows: dict[ValueAxis, list[tuple[list[ValueAxis], list[ValueAxis]]]] = {}
    for node in links:
        for causes, effects in _implications(graph, node, spaces):
            for axis in causes:
                follows.setdefault(axis, []).append((causes, effects))
    stacked = {node.outs[0] for node in links if node.op == "stacked"}
    found = {
        axis
        for node in forward
        if is_heavy(node)
        for axis in _of_weights(graph, node, spaces[id(node)], stacked)
    }
    queue = list(found)
    for axis in queue:
        for causes, effects in follows.get(axis, ()) if axis[0] in data else ():
            if found.issuperset(causes):
                queue += (each for each in effects if each not in found)
                found.update(effects)
    return frozenset(found)


def _implications(
    graph: Graph, node: Node, spaces: Mapping[int, Space]
) -> Iterator[tuple[list[ValueAxis], list[ValueAxis]]]:
    """Some axes of a node's values, and others that are features if all of those are."""
    touched = (*node.ins, *node.outs)
    ranks = [len(graph.values[v].shape) for v in touched]
    if node.op in RESHAPES:
        old, new = node.ins[0], node.outs[0]
        for ours, theirs in reshape_groups(graph.values[old].shape, graph.values[new].shape):
            before, after = [(old, d) for d in ours], [(new, d) for d in theirs]
            yield from ((before, after), (after, before))
        return
    same: dict[int, list[ValueAxis]] = {}
    for place, v in enumerate(touched):
        for d in range(ranks[place]):
            if node.op in _KEEP_AXES or node.op == "stacked":
                joint = d - ranks[place]  # Counted from the end, past a loop's leading axis.
            elif id(node) in spaces:
                joint = spaces[id(node)].axes[place][d]
            else:
                return
            same.setdefault(joint, []).append((v, d))
    yield from (([axis], axes) for axes in same.values() for axis in axes)


def _of_weights(graph: Graph, node: Node, space: Space, stacked: set[int]) -> Iterator[ValueAxis]:
    """The axes that a matmul or a convolution shares with its weights."""
    if not ops.rule(node.op).multiplicative:
        return
    given = [i for i in (0, 1) if _is_given(graph, node.ins[i], stacked)]
    left, right, result = (set(space.axes[i]) for i in (0, 1, -1))
    if left <= right or right <= left:
        # A vector's product pools, as `losses @ mask` does, unless a weight gives it one output.
        return
    if node.op == "conv_general_dilated":
        joints = right
    elif len(given) == 1:
        joints = (left, right)[given[0]] - (left & right & result)
    else:
        # In a first layer the data is an argument too, and only what is summed over is certain.
        joints = (left & right) - result if given else set[int]()
    for v, axes in zip((*node.ins, *node.outs), space.axes, strict=True):
        yield from ((v, d) for d, joint in enumerate(axes) if joint in joints)


def _is_given(graph: Graph, v: int, stacked: set[int]) -> bool:
    """Whether a value is an argument or one layer of it, but for its layout and dtype."""
    while v not in stacked and v in graph.producers:
        node = graph.nodes[graph.producers[v]]
        if node.op not in ops.VIEWS and node.op not in ("convert_element_type", "slice", "pvary"):
            return False
        v = node.ins[0]
    return v in stacked or v in graph.arguments
