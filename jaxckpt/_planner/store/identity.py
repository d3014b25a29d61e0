"""Telling whether a plan is for this program."""

import collections
import hashlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jaxlib.version import __version__ as jaxlib_version

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.linearity import dependents, relations


class Identity(NamedTuple):
    """Three hashes of a program, from the strictest to the loosest.

    Attributes:
        fingerprint: Its graph, and how it was written. A schedule and its memory hold for any
            program with the same one.
        operations: What it computes from its parameters. It is the same whether a Python number
            or a NumPy argument was traced or not.
        signature: Its parameters' types, and its matmuls and convolutions. It is the same in every
            version of JAX. Saved plans depend on this definition.
    """

    fingerprint: str
    operations: str
    signature: str


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _outline(jaxpr: Jaxpr) -> Iterator[Any]:
    """What the graph leaves out that bears on memory: checkpoints, and the insides of branches."""
    for eqn in jaxpr.eqns:
        shapes = [getattr(var.aval, "shape", None) for var in eqn.outvars]
        inside = [digest(*_outline(inner)) for inner in inner_jaxprs(eqn)]
        yield eqn.primitive.name, shapes, eqn.params.get("prevent_cse"), inside


def identify(graph: Graph, written: Jaxpr, parameters: int) -> Identity:
    step = graph.step
    order = list(graph.descend((*step.forward, *step.backward)))
    nodes = [graph.nodes[n] for n in order]
    used = sorted({v for node in nodes for v in (*node.ins, *node.outs)})
    exact = (
        step,
        graph.seed,
        list(_outline(written)),
        [(n.op, n.ins, n.outs, n.settings, n.flops, n.pinned, n.loop) for n in nodes],
        [(v, graph.values[v], v in graph.literals) for v in used],
    )
    types = [str(graph.values[v]) for v in graph.inputs[:parameters]]
    links = list(relations(graph, step.forward))
    varied = dependents(links, graph.inputs[:parameters])
    structural = ops.VIEWS | {"convert_element_type", "carry", "stacked"}
    operations = collections.Counter(
        (node.op, *(graph.values[v].shape for v in node.outs))
        for node in links
        if node.op not in structural and not varied.isdisjoint(node.ins)
    )
    heavy = sorted(n.flops for n in links if n.op in ("dot_general", "conv_general_dilated"))
    return Identity(digest(exact), digest(types, sorted(operations.items())), digest(types, heavy))


def toolchain() -> str:
    """The versions and flags that bear on how a program is traced and compiled."""
    flags = " ".join(sorted(os.environ.get("XLA_FLAGS", "").split()))
    remat = "remat3" if jax.config.values.get("jax_remat3") else ""
    return " ".join(f"jax {jax.__version__} jaxlib {jaxlib_version} {remat} {flags}".split())
