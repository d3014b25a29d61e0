"""Telling whether a plan is for this program."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Literal
from jaxlib.version import __version__ as jaxlib_version

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._base.jaxprs import inner_consts
from jaxckpt._planner.frontend.inline import settings_of
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.store import format1
from jaxckpt._planner.store.hashes import digest, digest_bytes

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


class Identity(NamedTuple):
    """Hashes of a program. `format1` defines the first three, which saved plans depend on.

    Attributes:
        fingerprint: Its graph. A schedule is valid for any program with the same one.
        operations: What it computes from its parameters, however its other arguments were traced.
        signature: Its parameters' types and its products' sizes, in any version of JAX.
        contents: Every type, parameter and literal, at any depth. The compiler's figure holds for
            any program with the same one. Format 1 has none.
    """

    fingerprint: str
    operations: str
    signature: str
    contents: str = ""


def identify(program: Program) -> Identity:
    graph, parameters = program.graph, program.parameters
    return Identity(
        format1.fingerprint(graph, program.step),
        format1.operations(graph, parameters),
        format1.signature(graph, parameters),
        _contents(program.step, {}, ordered=False),
    )


def contents_of(jaxpr: Any) -> str:
    """A hash of every type, parameter and literal of a jaxpr, with its inputs in order."""
    return _contents(jaxpr, {})


def _contents(jaxpr: Any, known: dict[int, str], *, ordered: bool = True) -> str:
    """Unless they are `ordered`, inputs are numbered as they are first read."""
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
    known[id(jaxpr)] = digest(rows, list(map(atom, jaxpr.outvars)))
    return known[id(jaxpr)]


def _array(x: Any) -> str:
    if jnp.issubdtype(getattr(x, "dtype", np.float32), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            x = jax.random.key_data(x)
    return digest_bytes(np.asarray(x).tobytes())


def constants_of(arrays: Iterable[Any]) -> str:
    """A hash of the arrays that are compiled into a program, where XLA may fold them."""
    return digest(sorted(map(_array, arrays)))


def toolchain() -> str:
    """The versions, flags and options that bear on how a program is traced and compiled."""
    values = jax.config.values
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    options = (
        f"{name}={values[name]}"
        for name, usual in _OPTIONS.items()
        if name in values and values[name] not in usual
    )
    versions = ["jax", jax.__version__, "jaxlib", jaxlib_version]
    remat = ["remat3"] if values.get("jax_remat3") else []
    return " ".join((*versions, *remat, *sorted(flags.split()), *options))
