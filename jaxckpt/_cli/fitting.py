"""`jaxckpt plan --memory`: whether a whole training step fits a device, and how fast it runs."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jaxckpt
from jaxckpt._base.sizes import format_size
from jaxckpt._cli.largest import last_that_fits, round_sizes
from jaxckpt._cli.optimizer import adamw, whole_step
from jaxckpt._cli.options import dtype_policy
from jaxckpt._cli.problems import Problem, describe

_SHORTEST = 16


class _Size(NamedTuple):
    batch: int
    length: int | None

    def __str__(self) -> str:
        return f"batch {self.batch}" + (f" x {self.length:,} tokens" if self.length else "")


def fit(problem: Problem, args: argparse.Namespace) -> Any:
    """Prints and returns the plan at the given sizes, or the largest that fit, set in `args`."""
    unit = problem.layout.mesh.size
    batch = problem.layout.batch_size(args.batch_size, 1 if args.longest_context else 8)
    size, plan_at = (
        _Size(batch, problem.length),
        functools.cache(lambda at: _plan(problem, at, args)),
    )
    if args.largest_batch:
        batches = round_sizes(1, args.largest_batch // unit)
        sizes = [size._replace(batch=unit * n) for n in batches]
        size = _search("Largest batch", sizes, plan_at, lambda at: f"{at.batch}")
    elif args.longest_context:
        # The flag alone gives True.
        limit = problem.limit if args.longest_context is True else args.longest_context
        sizes = [size._replace(length=n) for n in round_sizes(_SHORTEST, limit or _SHORTEST)]
        size = _search("Longest context", sizes, plan_at, lambda at: f"{at.length:,} tokens")
    args.batch_size, args.seq_len = size
    print(describe(args.model, problem, size.batch, size.length), flush=True)
    plan = plan_at(size)
    if isinstance(plan, jaxckpt.BudgetError):
        raise plan
    print(f"\n{plan}\n")
    host = f", and {format_size(plan.host_memory)} on the host" if plan.host_memory else ""
    print(f"It fits: {format_size(plan.memory)} on the device{host}")
    print_speed(plan, size.batch * size.length if size.length else None)
    return plan


def print_speed(plan: Any, tokens: int | None) -> None:
    """The time that the planner predicts for a step of so many tokens."""
    rate = f", {tokens / plan.seconds:,.0f} tokens/s" if tokens and plan.seconds else ""
    plain = f"the plain step, given the memory, {plan.baseline_seconds:.3g} s"
    print(f"Modelled time: {plan.seconds:.3g} s a step{rate} ({plain})")


def _plan(problem: Problem, size: _Size, args: argparse.Namespace) -> Any:
    """The plan for a step of `jaxckpt train`'s optimizer, or the `BudgetError` in its place."""
    loss, params, *inputs = problem.at(size.batch, size.length)
    # The rate and the number of steps change no cost.
    optimizer = adamw(1e-4, 1000, scaled=dtype_policy(args.dtype or "f32").needs_loss_scaling)
    state = problem.like_weights(jax.eval_shape(optimizer.init, params))
    step = jaxckpt.jit(
        whole_step(loss, optimizer, has_aux=problem.has_aux),
        memory=args.memory or "auto",
        host_memory=args.host_memory or "auto",
        device=args.device,
        donate_argnums=(0, 1),
    )
    try:
        return step.plan(params, state, *inputs)
    except jaxckpt.BudgetError as error:
        return error
    except TypeError as error:
        hint = str(error).replace("Set has_aux=True", "Pass --has-aux")
        raise ValueError(f"The loss of {args.model} can't be traced: {hint}") from error


def _search(
    title: str, sizes: list[_Size], plan_at: Callable[[_Size], Any], said: Callable[[_Size], str]
) -> _Size:
    """The largest of `sizes` that fits, or the smallest if none does."""

    def fits(size: _Size) -> bool:
        plan = plan_at(size)
        if isinstance(plan, jaxckpt.BudgetError):
            print(f"  {size}: doesn't fit", flush=True)
            return False
        print(f"  {size}: fits in {format_size(plan.memory)}, {plan.seconds:.3g} s", flush=True)
        return True

    found = last_that_fits(fits, sizes)
    more = " or more" if found == sizes[-1] else ""
    print(f"{title}: {said(found) if found else 'none'}{more}\n")
    return found or sizes[0]
