"""The run behind `jaxckpt plan`: what a step needs at a batch size, against what there is."""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import jax

import jaxckpt
from jaxckpt._base.sizes import format_size
from jaxckpt._cli.fitting import fit
from jaxckpt._cli.largest import largest
from jaxckpt._cli.plan_sizes import save_with_sizes
from jaxckpt._cli.problems import Problem, describe, problem_of
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.devices.placement import bytes_per_device
from jaxckpt._planner.devices.target import check_device
from jaxckpt._planner.driver.budget import Budget, parse_budget
from jaxckpt._planner.frontend.selection import select


class _SizedStep:
    """The gradient step at one batch size."""

    def __init__(self, problem: Problem, batch: int, args: argparse.Namespace) -> None:
        loss, *arguments = problem.at(batch, problem.length)
        self.batch, self._options = batch, args
        self.plan = functools.partial(
            jaxckpt.plan, loss, *arguments, has_aux=problem.has_aux, device=args.device
        )
        try:
            call = select(arguments, None, 0).call(loss)
            planning, self._target = prepare(*call, problem.has_aux, args.device)
        except TypeError as error:
            hint = str(error).replace("Set has_aux=True", "Pass --has-aux")
            raise ValueError(f"The loss of {args.model} can't be traced: {hint}") from error
        self._parameters: tuple[Any, ...] = self._target.types[: planning.program.parameters]
        self._copies = 2 if args.optimizer_copies is None else args.optimizer_copies
        self.resident = (2 + self._copies) * sum(map(bytes_per_device, self._parameters))
        self.resident += sum(map(bytes_per_device, jax.tree.leaves(problem.frozen)))

    @functools.cached_property
    def budget(self) -> int | str:
        """The user's budget, with "auto" as what is free once the optimizer has its state."""
        if parse_budget(self._options.budget).word != "auto":
            return self._options.budget
        size = sum(map(bytes_per_device, self._parameters))
        return self._target.free_memory((1 + self._copies) * size)

    def excess(self, budget: str) -> int:
        """The bytes by which the plan for `budget` is above the user's."""
        memory = self.plan(budget=budget).memory
        allowed = parse_budget(self.budget).size
        assert allowed is not None
        verdict = "fits" if memory <= allowed else "is over"
        kind = "least" if budget == "min" else "plain"
        sizes = f"{format_size(memory)} {verdict} {format_size(allowed)}"
        print(f"  batch {self.batch}, {kind}: {sizes}", flush=True)
        return memory - allowed


def size_up(args: argparse.Namespace, kind: str) -> None:
    """Plans with the options of `jaxckpt plan`, checking the cheap things first."""
    budget = parse_budget(args.budget or args.memory or "auto")
    if output := args.output and args.output.expanduser():
        _check_output(output)
    check_device(args.device)
    problem = problem_of(args, kind)
    if not problem.batched and (args.batch_size or args.largest_batch):
        raise ValueError(f"{args.model} takes no batch size. Give it a parameter for one.")
    if (args.largest_batch or args.longest_context) and not (budget.size or budget.word == "auto"):
        search = "--largest-batch" if args.largest_batch else "--longest-context"
        raise ValueError(
            f"{search} needs a fixed amount of memory, which {budget.given} is not. Give a size, "
            "such as 2GiB, or auto."
        )
    if args.largest_batch and args.largest_batch < (unit := problem.layout.mesh.size):
        raise ValueError(f"--largest-batch {args.largest_batch} must be at least --devices {unit}.")
    gradient_alone = args.budget or args.optimizer_copies is not None
    if (
        args.memory
        or args.host_memory
        or args.longest_context
        or (problem.whole and not gradient_alone)
    ):
        plan = fit(problem, args)
    else:
        args.budget = args.budget or "auto"
        plan = _plan_gradient(problem, budget, args)
    if output:
        if kind == "text":
            save_with_sizes(plan, output, args)
        else:
            plan.save(output)
        print(f"\nSaved to {output}")


def _plan_gradient(problem: Problem, budget: Budget, args: argparse.Namespace) -> jaxckpt.Plan:
    if args.largest_batch:
        step = _largest_step(problem, args)
    else:
        step = _SizedStep(problem, problem.layout.batch_size(args.batch_size, 8), args)
    args.batch_size, args.seq_len = step.batch, problem.length
    print(describe(args.model, problem, step.batch, problem.length))
    print(f"Parameters, gradients and optimizer: {format_size(step.resident)} per device")
    if budget.word == "auto" and step.budget == 0:
        raise ValueError(
            "These and the batch leave no memory free. Use more --devices with --sharding fsdp, "
            "fewer --optimizer-copies, or a larger --device."
        )
    plan = step.plan(budget=step.budget)
    print(f"\n{plan}")
    return plan


def _largest_step(problem: Problem, args: argparse.Namespace) -> _SizedStep:
    """The step at the largest batch that a plan can fit, or at the smallest if there is none."""
    unit = problem.layout.mesh.size
    limit = args.largest_batch // unit
    step = functools.lru_cache(4)(lambda n: _SizedStep(problem, n * unit, args))
    plain = largest(lambda n: step(n).excess("100%"), limit)
    # Micro-batches often make the least memory the same for every batch size.
    planned = limit
    if plain < limit and step(limit).excess("min") > 0:
        planned = largest(lambda n: step(n).excess("min"), limit - 1, fits=plain)

    def said(n: int) -> str:
        return f"{n * unit} or more" if n == limit else str(n * unit or "none")

    print(f"Largest batch: {said(plain)} with the plain step, {said(planned)} with a plan\n")
    return step(max(planned, 1))


def _check_output(path: Path) -> None:
    """Fails now, not after planning, if saving would fail or replace another kind of file."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--output {path}: create the folder {path.parent} first.")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"--output {path}: {path.parent} is read-only. Name another file.")
    if path.exists():
        try:
            jaxckpt.Plan.load(path)
        except (OSError, ValueError) as error:
            message = f"--output {path} exists and is not a plan. Name another file."
            raise FileExistsError(message) from error
