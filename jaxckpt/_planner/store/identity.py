"""Telling whether a plan is for this program."""

import collections
import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Literal
from jaxlib.version import __version__ as jaxlib_version

from jaxckpt._base.jaxprs import inner_consts
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.frontend.inline import settings_of
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.store.hashes import digest, digest_bytes, source_hash

# JAX's options that change what is compiled from one jaxpr, with the values that go unsaid.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "jax_compiler_enable_remat_pass": (True,),
    "jax_disable_most_optimizations": (False,),
    "jax_exec_time_optimization_effort": (0.0,),
    "jax_memory_fitting_effort": (0.0,),
    "jax_memory_fitting_level": ("O2", "UNKNOWN"),
    "jax_optimization_level": ("UNKNOWN",),
    "jax_threefry_partitionable": (True,),
    "jax_use_shardy_partitioner": (True,),
}
# JAX compiles only far smaller constants into a program, if it can pass them instead.
_LARGE_CONSTANT = 1 << 20
# Nodes that only rearrange or convert, and whose number depends on how an argument was traced.
_STRUCTURAL = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type")


class Identity(NamedTuple):
    """Hashes of a program, from the strictest to the loosest. Each is "" if it is not known.

    Attributes:
        contents: Every type, parameter and literal, at any depth. The compiler's figure holds for
            any program with the same one.
        operations: What it computes from its parameters, however its other arguments were traced.
        signature: What no version of JAX or jaxckpt changes. It tells the model of a saved plan
            from another, so its definition is part of the file format. For a gradient it is the
            parameters' types and the products' sizes; for a step, the types at its ends.
    """

    contents: str = ""
    operations: str = ""
    signature: str = ""


def operations_of(graph: Graph, parameters: int) -> str:
    """The `operations` of a gradient's identity."""
    links = list(relations(graph, graph.step.forward))
    varied = dependents(links, graph.inputs[:parameters])
    counts = collections.Counter(
        (node.op, *(graph.values[v].shape for v in node.outs))
        for node in links
        if node.op not in (*_STRUCTURAL, "carry", "stacked") and not varied.isdisjoint(node.ins)
    )
    return digest(sorted(counts.items()))


def signature_of(graph: Graph, parameters: int) -> str:
    """The `signature` of a gradient's identity."""
    links = relations(graph, graph.step.forward)
    products = (node for node in links if node.op in ("dot_general", "conv_general_dilated"))
    types = [str(graph.values[v]) for v in graph.inputs[:parameters]]
    return digest(types, sorted(node.flops for node in products))


def fingerprint_of(graphs: Iterable[Graph]) -> str:
    """A hash of some graphs. Their schedules are valid for any graphs with the same one."""
    return digest([graph.remember(functools.partial(_hashed, graph), "hash") for graph in graphs])


def _hashed(graph: Graph) -> str:
    listed = (n for step in graph.steps for n in step.nodes)
    nodes = [graph.nodes[n] for n in graph.descend(listed)]
    used = sorted({v for node in nodes for v in node.ends})
    rows = [(n.op, n.ins, n.outs, n.settings, n.effectful, n.loop) for n in nodes]
    values = [(v, graph.values[v], v in graph.literals) for v in used]
    return digest(graph.steps, graph.cotangent, rows, values)


def contents_of(jaxpr: Any, *, ordered: bool = True) -> str:
    """A hash of every type, parameter and literal of a jaxpr.

    Unless its inputs are `ordered`, they are numbered as they are first read, and those that are
    never read don't count.
    """
    return _contents(jaxpr, {}, ordered=ordered)


def _contents(jaxpr: Any, known: dict[int, str], *, ordered: bool = True) -> str:
    if id(jaxpr) in known:
        return known[id(jaxpr)]
    given = (*jaxpr.constvars, *jaxpr.invars) if ordered else ()
    numbers = {var: number for number, var in enumerate(given)}

    def atom(x: Any) -> Any:
        value = _array(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        return value, getattr(x.aval, "shape", None), str(getattr(x.aval, "dtype", None))

    rows = [
        (
            eqn.primitive.name,
            settings_of(eqn.params),
            [*map(atom, eqn.invars), *map(atom, eqn.outvars)],
            [_contents(inner, known) for inner in inner_jaxprs(eqn)],
            [_array(const) for const in inner_consts(eqn.params.values())],
        )
        for eqn in jaxpr.eqns
    ]
    known[id(jaxpr)] = digest(list(map(atom, given)), rows, list(map(atom, jaxpr.outvars)))
    return known[id(jaxpr)]


def _array(x: Any) -> str:
    if jnp.issubdtype(getattr(x, "dtype", np.float32), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            x = jax.random.key_data(x)
    return digest_bytes(np.asarray(x).tobytes())


def constants_of(arrays: Iterable[Any]) -> str:
    """A hash of the arrays that are compiled into a program, where XLA may fold them."""

    def key(x: Any) -> str:
        # The compiler never sees what is in an argument, and reading a model's weights is slow.
        unseen = constants_are_arguments() and nbytes(x) > _LARGE_CONSTANT
        return f"{x.dtype}{x.shape}" if unseen else _array(x)

    return digest(sorted(map(key, arrays)))


def constants_are_arguments() -> bool:
    """Whether JAX passes the large arrays that a program closes over as it does arguments."""
    return jax.config.values.get("jax_use_simplified_jaxpr_constants", True)


def toolchain() -> str:
    """The versions, flags and options that bear on tracing, emitting and compiling a program."""
    values = jax.config.values
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    options = (
        f"{name}={values[name]}"
        for name, usual in _OPTIONS.items()
        if name in values and values[name] not in usual
    )
    versions = ["jaxckpt", source_hash(), "jax", jax.__version__, "jaxlib", jaxlib_version]
    remat = ["remat3"] if values.get("jax_remat3") else []
    return " ".join((*versions, *remat, *sorted(flags.split()), *options))


def is_of_this_version(other: str) -> bool:
    """Whether a `toolchain` has this very version of jaxckpt."""
    return other.split()[:2] == toolchain().split()[:2]
