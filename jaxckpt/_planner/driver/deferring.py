"""A gradient with no budget, in a step that `jaxckpt.jit` plans as a whole.

It is written as a plain gradient, and is found again as JAX's own are. Its options travel in the
name of a scope, which JAX keeps through every transformation:

    jaxckpt.grad(loss, skip_masked=False)       jaxckpt.options:time:auto:False
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxckpt._base.private import stacks
from jaxckpt._base.sources import OPTIONS_SCOPE
from jaxckpt._planner.driver.budget import DEFAULTS, Options
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.program import Program

# It is True while `jaxckpt.jit` traces a step. JAX's trace caches are keyed by it.
deferral = jax.make_user_context(default_value=False)

_FLAGS = {"True": True, "False": False}


def deferred(program: Program, options: Options, *inputs: Any) -> tuple[list[Any], list[Any]]:
    """The outputs and the gradients of the plain step, under the scope of its options."""
    name = ":".join(map(str, (OPTIONS_SCOPE, *dataclasses.astuple(options))))
    with contextlib.nullcontext() if options == DEFAULTS else jax.named_scope(name):
        return plain_step(program.step, program.outputs)(*inputs)


def scopes_of(eqns: Iterable[JaxprEqn]) -> list[str]:
    """The scopes of options that some equations are in, once each."""
    names = (name for eqn in eqns for name in stacks.scopes(eqn.source_info))
    return list(dict.fromkeys(name for name in names if name.startswith(OPTIONS_SCOPE)))


def options_of(eqns: Iterable[JaxprEqn], outer: Options) -> Options:
    """The options of some equations: those of their scopes, and otherwise the `outer` ones."""

    def over(outer: Options, scope: str) -> Options:
        words: list[Any] = [_FLAGS.get(word, word) for word in scope.split(":")[1:]]
        return Options(*words).over(outer)

    return functools.reduce(over, scopes_of(eqns), outer)
