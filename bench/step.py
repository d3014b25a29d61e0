"""Whole training steps on one H100, against the expert's recipe. Compiled and modelled, not run.

JAX_PLATFORMS=cpu python -m bench.step [CASE ...] [--layers N] [--verbose] [--write]

The recipe has a card of unlimited memory. Both compute in bfloat16, train with AdamW and clipping
by the global norm, and are timed by the same bare roofline. A case with `master` weights keeps them
and the optimizer's state in float32.
"""

import argparse
import dataclasses
import logging
import os
import time

import jax
import optax
from jax import numpy as jnp

import jaxckpt
from bench.baselines import PER_BLOCK, Recipe
from bench.h100 import CHUNK, ROOFLINE
from bench.llama import Sizes, llama
from bench.tables import Section
from jaxckpt._planner.devices.target import target_of

# The shapes of Llama 3.1.
SIZES = {
    "8B": Sizes(4096, 32, 32, 8, 128, 14336, 128256, tied=False),
    "70B": Sizes(8192, 80, 64, 8, 128, 28672, 128256, tied=False),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, its batch, the card's memory, and the time to beat as a share of the recipe's."""

    size: str
    batch: int
    length: int
    memory: str
    target: float | None = None
    rank: int = 0
    scanned: bool = True
    clipped: bool = True
    master: bool = False


CASES = {
    "8B": Case("8B", 8, 4096, "22GiB", 1.25),
    "8B-unclipped": Case("8B", 8, 4096, "22GiB", 1.05, clipped=False),
    "8B-f32": Case("8B", 8, 4096, "22GiB", master=True),
    "70B": Case("70B", 8, 4096, "74GiB"),
    "8B-lora-131k": Case("8B", 1, 131072, "22GiB", 0.85, rank=16),
    "8B-lora-512k": Case("8B", 1, 512000, "74GiB", rank=16),
    "8B-unrolled": Case("8B", 8, 4096, "22GiB", scanned=False),
}
# The unrolled model takes several times as long to plan.
RECORDED = [name for name, case in CASES.items() if case.scanned]


def training_step(gradient, optimizer):
    def train_step(params, state, *others):
        value, grads = gradient(params, *others)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def with_master_weights(model):
    """The model with float32 weights, which its loss rounds to the dtype that it had."""
    like, *others = model.shapes

    def loss(params, *others, **wrap):
        rounded = jax.tree.map(lambda x, to: x.astype(to.dtype), params, like)
        return model.loss(rounded, *others, **wrap)

    wide = jax.tree.map(lambda x: x.update(dtype=jnp.float32), like)
    return dataclasses.replace(model, loss=loss, shapes=(wide, *others))


def training(case, layers=None):
    """A case's model, its arguments, and its optimizer."""
    sizes = SIZES[case.size]
    model = llama(
        dataclasses.replace(sizes, layers=layers or sizes.layers),
        batch=case.batch,
        length=case.length,
        attention="cuDNN",
        scanned=case.scanned,
        rank=case.rank,
    )
    model = with_master_weights(model) if case.master else model
    clipping = optax.clip_by_global_norm(1.0) if case.clipped else optax.identity()
    optimizer = optax.chain(clipping, optax.adamw(1e-4))
    params, *others = model.shapes
    return model, (params, jax.eval_shape(optimizer.init, params), *others), optimizer


def compiled(step, shapes):
    """The figures of a step for an H100, with its weights and optimizer state donated."""
    leaves, tree = jax.tree.flatten(shapes)
    target = target_of(leaves, "h100", arguments=len(leaves))
    donated = range(len(jax.tree.leaves(shapes[:2])))
    return target.compile(lambda *xs: step(*tree.unflatten(xs)), donate=donated)


def measure(name, options, section):
    case = CASES[name]
    model, shapes, optimizer = training(case, options.layers)
    recipe = Recipe(PER_BLOCK, chunks=case.batch * case.length // CHUNK)
    expert = compiled(training_step(recipe.step(model), optimizer), shapes)
    reference = expert.workload.timing(ROOFLINE).seconds

    step = jaxckpt.jit(
        training_step(jaxckpt.value_and_grad(model.loss), optimizer),
        memory=options.memory or case.memory,
        device="h100",
        donate_argnums=(0, 1),
    )
    start = time.process_time()
    plan = step.plan(*shapes)
    planning = time.process_time() - start
    # The figures come from what a user would compile, and not from the plan's own account.
    ours = target_of((), "h100", arguments=0).measure(step.lower(*shapes), None, ())
    timing = ours.workload.timing(ROOFLINE)
    assert ours.total <= plan.budget, f"{name} is over its budget"
    blocking = [k.blocks for k in ours.workload.kernels() if k.to_host or k.to_device]
    if options.verbose:
        print(plan, timing, sep="\n")
    section.row(
        name,
        f"{case.batch} x {case.length:,}",
        *(f"{size / 2**30:.1f}" for size in (expert.total, ours.total, ours.host)),
        f"{reference:.3g}",
        f"{timing.overlapped / reference:.2f}x",
        f"{timing.seconds / reference:.3f}x",
        f"{case.target}x" if case.target else "",
        f"{blocking.count(False)} of {len(blocking)}",
        f"{planning:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut each model to so many layers")
    parser.add_argument("--memory", help="give each card so much instead")
    parser.add_argument("--verbose", action="store_true", help="print each trial and each plan")
    parser.add_argument("--write", action="store_true", help="write the table to docs/results.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{', '.join(unknown)} is not one of: {', '.join(CASES)}")
    if options.write and (options.layers or options.memory):
        parser.error("--write records the cases as they are, so leave out --layers and --memory")
    if options.verbose:
        logging.basicConfig()
        logging.getLogger("jaxckpt.planner").setLevel(logging.INFO)
    os.environ["JAXCKPT_CACHE_DIR"] = ""

    section = Section("Whole steps on an H100, compiled and modelled")
    section.add(f"Written by `make bench-step` on jax {jax.__version__}. Nothing was run.")
    memory = "Recipe, GiB", "Card, GiB", "Host, GiB"
    times = "Recipe, s", "Overlapped", "As scheduled", "Target"
    section.header("Case", "Tokens", *memory, *times, "True copies", "Planning, CPU s", left=2)
    for name in options.cases or RECORDED:
        measure(name, options, section)
    if options.write:
        section.write()


if __name__ == "__main__":
    main()
