"""Whole training steps on one H100, against the expert's recipe. Compiled and modelled, not run.

JAX_PLATFORMS=cpu python -m bench.step [CASE ...] [--layers N] [--verbose] [--write]

Only the jit is changed: the step calls `jax.value_and_grad` on a model whose attention is written
out. The recipe has a card of unlimited memory. Both compute in bfloat16, train with AdamW and
clipping by the global norm, and are timed by the same bare roofline. A case with `master` weights
keeps them and the optimizer's state in float32.
"""

import dataclasses
import logging
import time

import jax
import optax
from jax import numpy as jnp

import jaxckpt
from bench import h100
from bench.baselines import PER_BLOCK, Recipe
from bench.h100 import CHUNK, ROOFLINE
from bench.llama import Sizes, llama
from bench.tables import Table, parser_of, run_tables
from jaxckpt._planner.devices.target import target_of

# The shapes of Llama 3.2 and 3.1.
SIZES = {
    "1B": h100.SIZES["1B"],
    "8B": Sizes(4096, 32, 32, 8, 128, 14336, 128256, tied=False),
    "70B": Sizes(8192, 80, 64, 8, 128, 28672, 128256, tied=False),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, its batch, the card's memory, and the time to beat as a share of the recipe's.

    With no `memory`, the step gets what the recipe needs, and nothing goes to the host.
    """

    size: str
    batch: int
    length: int
    memory: str | None
    target: float | None = None
    rank: int = 0
    clipped: bool = True
    master: bool = False
    checkpointed: bool = False


CASES = {
    "1B": Case("1B", 8, 4096, None, 0.95),
    "1B-checkpointed": Case("1B", 8, 4096, None, 0.95, checkpointed=True),
    "8B": Case("8B", 8, 4096, "22GiB", 1.25),
    "8B-unclipped": Case("8B", 8, 4096, "22GiB", 1.05, clipped=False),
    "8B-f32": Case("8B", 8, 4096, "22GiB", master=True),
    "70B": Case("70B", 8, 4096, "74GiB"),
    "8B-lora-131k": Case("8B", 1, 131072, "22GiB", 0.85, rank=16),
    "8B-lora-512k": Case("8B", 1, 512000, "74GiB", rank=16),
}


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


def training(case, attention, layers=None):
    """A case's model, its arguments, and its optimizer."""
    sizes = SIZES[case.size]
    model = llama(
        dataclasses.replace(sizes, layers=layers or sizes.layers),
        batch=case.batch,
        length=case.length,
        attention=attention,
        rank=case.rank,
    )
    model = with_master_weights(model) if case.master else model
    clipping = optax.clip_by_global_norm(1.0) if case.clipped else optax.identity()
    optimizer = optax.chain(clipping, optax.adamw(1e-4))
    params, *others = model.shapes
    return model, (params, jax.eval_shape(optimizer.init, params), *others), optimizer


def measure(name, options):
    case = CASES[name]
    fused, shapes, optimizer = training(case, "cuDNN", options.layers)
    recipe = Recipe(PER_BLOCK, chunks=case.batch * case.length // CHUNK)
    donated = range(len(jax.tree.leaves(shapes[:2])))
    expert = h100.compiled(training_step(recipe.step(fused), optimizer), shapes, donated)

    model, _, _ = training(case, "written", options.layers)
    loss = model.wrapped(jax.checkpoint) if case.checkpointed else model.loss
    step = jaxckpt.jit(
        training_step(jax.value_and_grad(loss), optimizer),
        memory=case.memory or expert.total,
        offload="auto" if case.memory else False,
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
    return {
        "bytes": {"recipe": expert.total, "card": ours.total, "host": ours.host},
        "seconds": {"recipe": expert.seconds, "plan": timing.seconds},
        "copies": blocking.count(False),
        "transfers": len(blocking),
        "planning": round(planning),
    }


def rows(name, figures):
    case, seconds = CASES[name], figures["seconds"]
    yield (
        name,
        f"{case.batch} x {case.length:,}",
        *(f"{size / 2**30:.1f}" for size in figures["bytes"].values()),
        f"{seconds['recipe']:.3g}",
        f"{seconds['plan'] / seconds['recipe']:.2f}x",
        f"{case.target}x" if case.target else "",
        f"{figures['copies']} of {figures['transfers']}" if figures["transfers"] else "",
        figures["planning"],
    )


_COLUMNS = (
    *("Case", "Tokens", "Recipe, GiB", "Card, GiB", "Host, GiB", "Recipe, s"),
    *("Time, of recipe", "Target", "True copies", "Planning, s"),
)
STEPS = Table(
    "steps",
    "Whole steps on an H100, compiled and modelled",
    CASES,
    _COLUMNS,
    measure,
    rows,
    command="make bench-step",
    settled=lambda figures: {
        "the time": figures["seconds"]["plan"],
        "the memory of card and host": figures["bytes"]["card"] + figures["bytes"]["host"],
    },
)


def main():
    parser = parser_of([STEPS], __doc__)
    parser.add_argument("--layers", type=int, help="cut each model to so many layers")
    parser.add_argument("--verbose", action="store_true", help="print each trial and each plan")
    options = parser.parse_args()
    if options.verbose:
        logging.basicConfig()
        logging.getLogger("jaxckpt.planner").setLevel(logging.INFO)
    run_tables([STEPS], parser, options)


if __name__ == "__main__":
    main()
