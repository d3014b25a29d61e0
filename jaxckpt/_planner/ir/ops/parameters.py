"""How a rule declares the parameters that it is proved for.

    takes("dimension_numbers", update_jaxpr=is_none)

says that the rule holds for any `dimension_numbers`, and only without an `update_jaxpr`. It holds
for no equation that has a third parameter. One that an older JAX lacks is simply absent there.
"""

from collections.abc import Callable, Mapping
from typing import Any

Test = Callable[[Any], bool]
Parameters = Mapping[str, Test]


def takes(free: str = "", **tested: Test) -> dict[str, Test]:
    """The `free` parameters with any value, and the others with the values that pass their test."""
    return dict.fromkeys(free.split(), lambda _: True) | tested


def unproved(declared: Parameters, params: Mapping[str, Any]) -> list[str]:
    """Those of an equation's `params` that are not `declared`, or not with that value."""
    return [key for key, value in params.items() if key not in declared or not declared[key](value)]


def is_none(value: Any) -> bool:
    return value is None


def is_empty(value: Any) -> bool:
    return len(value) == 0


def named(names: str) -> Test:
    """Accepts the members of an enum, or the primitives, that have one of these names."""
    allowed = frozenset(names.split())
    return lambda value: getattr(value, "name", None) in allowed


def applies(primitives: str) -> Test:
    """Accepts a program that only applies one of these primitives to its two inputs, in order."""
    is_allowed = named(primitives)

    def test(program: Any) -> bool:
        jaxpr = getattr(program, "jaxpr", program)
        if jaxpr is None or len(jaxpr.eqns) != 1:
            return False
        (eqn,) = jaxpr.eqns
        ends = (*eqn.invars, *eqn.outvars) == (*jaxpr.invars, *jaxpr.outvars)
        return ends and is_allowed(eqn.primitive)

    return test
