"""How plan format 1 tells programs apart. Saved files depend on every character hashed here.

Each hash is the first 32 hex digits of the SHA-256 of a Python tuple's `repr`. The records inside
that tuple are spelled out below under the names that they had in format 1, so that the graph's own
classes are free to change. A format 1 schedule refers to the graph that `Flattener` builds with
`released=True`, which must therefore never change.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._planner.ir import graph as ir
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.store.hashes import digest

Section = collections.namedtuple("Section", "forward backward early late")
Carry = collections.namedtuple("Carry", "initial enter leave final")
Ports = collections.namedtuple("Ports", "carries xs ys")
Loop = collections.namedtuple("Loop", "length reverse body forward backward tape")
Value = collections.namedtuple("Value", "shape dtype itemsize zero sharded")

_STRUCTURAL = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type")


def fingerprint(graph: ir.Graph, written: Jaxpr) -> str:
    """The hash of a graph, and of the outline of the jaxpr that it came from."""
    listed = (n for step in graph.steps for n in (*step.forward, *step.backward))
    nodes = [graph.nodes[n] for n in graph.descend(listed)]
    used = sorted({v for node in nodes for v in (*node.ins, *node.outs)})
    rows = [
        (n.op, n.ins, n.outs, n.settings, _flops(n.eqn), n.effectful, n.loop and _loop(n.loop))
        for n in nodes
    ]
    values = [(v, _value(graph.values[v]), v in graph.literals) for v in used]
    return digest((_section(graph.step), graph.cotangent, list(_outline(written)), rows, values))


def operations(graph: ir.Graph, parameters: int) -> str:
    """The hash of what a loss computes from its parameters.

    It is the same whether a Python number or a NumPy argument was traced or not.
    """
    links = list(relations(graph, graph.step.forward))
    varied = dependents(links, graph.inputs[:parameters])
    counts = collections.Counter(
        (node.op, *(graph.values[v].shape for v in node.outs))
        for node in links
        if node.op not in (*_STRUCTURAL, "carry", "stacked") and not varied.isdisjoint(node.ins)
    )
    return digest(_types(graph, parameters), sorted(counts.items()))


def signature(graph: ir.Graph, parameters: int) -> str:
    """The hash of the parameters' types and the products' sizes, which is the same in every JAX."""
    links = relations(graph, graph.step.forward)
    heavy = (n for n in links if n.op in ("dot_general", "conv_general_dilated"))
    return digest(_types(graph, parameters), sorted(_flops(n.eqn) for n in heavy))


def _types(graph: ir.Graph, parameters: int) -> list[str]:
    def text(value: ir.Value) -> str:
        short = value.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
        return f"{short}[{','.join(map(str, value.shape))}]"

    return [text(graph.values[v]) for v in graph.inputs[:parameters]]


def _section(body: ir.Body) -> Section:
    return Section(body.forward, body.backward, body.outputs, body.gradients)


def _loop(loop: ir.Loop) -> Loop:
    forward, backward = (
        Ports(tuple(Carry(c.initial, c.enter, c.leave, c.final) for c in p.carries), p.xs, p.ys)
        for p in (loop.forward, loop.backward)
    )
    return Loop(loop.length, loop.reverse, _section(loop.body), forward, backward, loop.residuals)


def _value(value: ir.Value) -> Value:
    return Value(value.shape, value.dtype, value.itemsize, value.zero, value.sharded)


def _outline(jaxpr: Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        shapes = [getattr(var.aval, "shape", None) for var in eqn.outvars]
        inside = [digest(*_outline(inner)) for inner in inner_jaxprs(eqn)]
        yield eqn.primitive.name, shapes, eqn.params.get("prevent_cse"), inside


def _flops(eqn: JaxprEqn) -> int:
    """FLOPs as format 1 counts them: of matmuls and convolutions, and of no other kernel."""
    name = eqn.primitive.name
    avals: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * avals[-1].size * math.prod(avals[0].shape[d] for d in contracted)
    if name == "conv_general_dilated":
        features = avals[1].shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        zeros = math.prod(eqn.params["lhs_dilation"])
        return 2 * avals[-1].size * avals[1].size // max(features * zeros, 1)
    inner = [sum(map(_flops, jaxpr.eqns)) for jaxpr in inner_jaxprs(eqn)]
    if name == "cond":
        return max(inner)
    return sum(inner) * (eqn.params["length"] if name == "scan" else 1)
