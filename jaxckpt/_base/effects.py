"""Keeping effects from happening twice, where a program runs twice.

A derivative runs a function's rules in its place, and those may have effects that it has not:

    def forward(x):                 # The rule of a `jax.custom_vjp` whose function is only a sine.
        jax.debug.print("{}", x)
        return jnp.sin(x), jnp.cos(x)
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    Var,
)

from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._base.private.classes import only_names_axis, uses_ref, writes_ref
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.private.rules import has_own_rule, sees_perturbations, with_checked_forward_rule


def has_effects_in_gradient(eqn: JaxprEqn) -> bool:
    """Whether an equation must run exactly once in the forward pass of a gradient."""
    return has_effects(eqn) or contains(eqn, _rule_has_effects)


def _rule_has_effects(eqn: JaxprEqn) -> bool:
    """Whether the forward pass of an equation has effects, if all its arguments are varied."""
    if not has_own_rule(eqn) or sees_perturbations(eqn):
        return False
    avals: list[Any] = [var.aval for var in eqn.invars]
    arguments = range(eqn.params.get("num_consts", 0), len(avals))
    varied = [i for i in arguments if jnp.issubdtype(avals[i].dtype, jnp.inexact)]
    bind = functools.partial(eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params))

    def forward(*operands: Any) -> Any:
        def of_varied(values: dict[int, Any]) -> Any:
            return bind(*(values.get(i, x) for i, x in enumerate(operands)))

        return jax.vjp(of_varied, {i: operands[i] for i in varied})[0]

    try:
        with eqn.ctx.manager:
            traced = jax.make_jaxpr(forward)(*avals)
    except Exception:
        # A rule may raise anything to say that there is no derivative. It will again, if asked.
        return False
    return any(map(has_effects, traced.eqns))


def may_hide_effects(jaxpr: Jaxpr) -> bool:
    """Whether a program has a rule that `has_effects_in_gradient` can't try."""
    return any(contains(eqn, sees_perturbations) for eqn in jaxpr.eqns)


def edited(function: Callable[..., Any], edit: Callable[[Jaxpr], Jaxpr]) -> Callable[..., Any]:
    """A function of pytrees of arrays, whose program is traced and edited at each call."""

    def run(*args: Any) -> Any:
        trees = []

        def flat(*args: Any) -> list[Any]:
            leaves, tree = jax.tree.flatten(function(*args))
            trees.append(tree)
            return leaves

        closed = jax.make_jaxpr(flat)(*args)
        results = eval_jaxpr(edit(closed.jaxpr), closed.consts, *jax.tree.leaves(args))
        return trees[0].unflatten(results)

    return run


def refusing_hidden_effects(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, whose gradient is an error if a rule that can't be tried has effects."""

    def refuse(rule: Jaxpr, source: str) -> None:
        if unrepeatable(rule):
            raise ValueError(
                f"The forward rule {source} has a side effect that its function lacks, and "
                "recomputing it would repeat that. Give the function the same effect, or define "
                "the rule without symbolic_zeros=True."
            )

    def guard(eqn: JaxprEqn) -> JaxprEqn:
        if not sees_perturbations(eqn) or has_effects(eqn):
            return eqn
        return with_checked_forward_rule(eqn, refuse)

    def edit(program: Jaxpr) -> Jaxpr:
        if not may_hide_effects(program):
            return program
        return program.replace(eqns=[guard(_with_programs(eqn, edit)) for eqn in program.eqns])

    return edit(jaxpr)


def unrepeatable(holder: Jaxpr | JaxprEqn) -> set[Any]:
    """The effects that reach the outside, if all the refs are a run's own copies."""
    return {each for each in holder.effects if not (uses_ref(each) or only_names_axis(each))}


def for_second_run(jaxpr: Jaxpr, cause: str) -> Jaxpr:
    """A program as it can run again, which `cause` says is needed: with none of its effects.

    Raises:
        TypeError: It writes to a ref of the caller's, or reads the answer of an effect.
    """
    quiet = without_reports(jaxpr)
    writes = any(map(writes_ref, quiet.effects))
    if writes or unrepeatable(quiet):
        what = "a write to a ref" if writes else "an io_callback whose answer it reads"
        raise TypeError(
            f"{cause}, which would repeat a side effect: {what}. Move that out of the function, "
            "and pass in what it needs as an argument."
        )
    return quiet


def without_reports(jaxpr: Jaxpr) -> Jaxpr:
    """The same results, without the prints, checks and callbacks whose answers nothing reads."""
    if not unrepeatable(jaxpr):
        return jaxpr
    read, kept = {var for var in jaxpr.outvars if isinstance(var, Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if unrepeatable(eqn) and inner_jaxprs(eqn):
            eqn = _with_programs(eqn, without_reports)
            eqn = eqn.replace(effects=_effects_left(eqn, inner_jaxprs(eqn)))
        elif unrepeatable(eqn) and read.isdisjoint(eqn.outvars):
            continue
        read.update(var for var in eqn.invars if isinstance(var, Var))
        kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1], effects=_effects_left(jaxpr, kept))


def _effects_left(whole: Jaxpr | JaxprEqn, parts: Sequence[Jaxpr | JaxprEqn]) -> frozenset[Any]:
    gone = unrepeatable(whole).difference(*map(unrepeatable, parts))
    return frozenset(whole.effects) - gone


def _with_programs(eqn: JaxprEqn, edit: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """An equation with each program among its parameters edited."""

    def visit(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return edit(value)
        if isinstance(value, ClosedJaxpr):
            inner = edit(value.jaxpr)
            return value if inner is value.jaxpr else ClosedJaxpr(inner, value.consts)
        return tuple(map(visit, value)) if type(value) is tuple else value

    return eqn.replace(params={key: visit(value) for key, value in eqn.params.items()})
