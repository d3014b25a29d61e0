"""Telling whether a plan is for this program."""

import os
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr
from jaxlib.version import __version__ as jaxlib_version

from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.store import format1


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


def identify(graph: Graph, written: Jaxpr, parameters: int) -> Identity:
    loose = format1.operations(graph, parameters), format1.signature(graph, parameters)
    return Identity(format1.fingerprint(graph, written), *loose)


def toolchain() -> str:
    """The versions and flags that bear on how a program is traced and compiled."""
    flags = " ".join(sorted(os.environ.get("XLA_FLAGS", "").split()))
    remat = "remat3" if jax.config.values.get("jax_remat3") else ""
    return " ".join(f"jax {jax.__version__} jaxlib {jaxlib_version} {remat} {flags}".split())
