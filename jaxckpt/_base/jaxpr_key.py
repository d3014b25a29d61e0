"""A hashable key that is equal for two jaxprs only if they are the same program."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    Literal,
)
from jax.extend.linear_util import WrappedFun

from jaxckpt._base.private.rules import has_own_rule, with_rules_as_sources

_PLAIN = frozenset({type(None), bool, int, str})
_inner_keys: dict[bool, weakref.WeakKeyDictionary[Any, Hashable]] = {
    True: weakref.WeakKeyDictionary(),
    False: weakref.WeakKeyDictionary(),
}


class _IncomparableError(Exception):
    """The program holds something that can't be compared, such as a Python derivative rule."""


def jaxpr_key(jaxpr: Jaxpr | ClosedJaxpr, *, rules: bool = True) -> Hashable | None:
    """Identifies a program, up to its source lines and the values of its outermost consts.

    Args:
        jaxpr: The program.
        rules: Whether the user's `custom_jvp` and `custom_vjp` rules, and host callbacks, count.
            They must if the key finds code to run; they need not if it only finds a decision.

    Returns:
        The key, or None if the program can't be compared with others, and must not be cached.
    """
    try:
        key = _program(getattr(jaxpr, "jaxpr", jaxpr), rules)
        hash(key)
    except (_IncomparableError, TypeError):
        return None
    return key


def _program(jaxpr: Any, rules: bool) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def atom(x: Any) -> Hashable:
        return (x.aval, _array(x.val)) if isinstance(x, Literal) else numbers[x]

    equations = []
    for eqn in jaxpr.eqns:
        operands = tuple(map(atom, eqn.invars))
        scope = eqn.source_info.name_stack
        equations.append((eqn.primitive, operands, _parameters(eqn, rules), eqn.ctx, scope))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    avals = tuple(var.aval for var in inputs)
    return len(jaxpr.constvars), avals, tuple(equations), tuple(map(atom, jaxpr.outvars))


def _parameters(eqn: JaxprEqn, rules: bool) -> Hashable:
    params = dict(eqn.params)
    if not rules:
        params.pop("callback", None)
    if not (rules and has_own_rule(eqn)):
        params = with_rules_as_sources(eqn, params)
    return _value(params, rules)


def _array(value: Any) -> Hashable:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _value(value: Any, rules: bool) -> Hashable:
    cls = type(value)
    if cls in _PLAIN:
        return cls, value
    if isinstance(value, tuple | list):
        return cls, *[_value(x, rules) for x in value]
    if isinstance(value, dict):
        return cls, *[(key, _value(x, rules)) for key, x in value.items()]
    if isinstance(value, float | complex | np.generic | np.ndarray):
        return cls, _array(value)  # 0.0 == -0.0, but they are different programs.
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _inner_keys[rules]:
            consts = tuple(map(_array, getattr(value, "consts", ())))
            _inner_keys[rules][value] = _program(getattr(value, "jaxpr", value), rules), consts
        return _inner_keys[rules][value]
    if isinstance(value, WrappedFun):
        raise _IncomparableError
    if hasattr(value, "in_avals") and hasattr(value, "params"):  # A JAX_REMAT3=1 primitive.
        return cls, _value(value.params, rules)
    return cls, value
