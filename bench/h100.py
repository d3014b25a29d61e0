"""Plans against the expert's recipe at real sizes, compiled for H100s. Nothing is run.

JAX_PLATFORMS=cpu python -m bench.h100 [CASE ...] [--layers N] [--attention KIND] [--search] [--write]
"""

import argparse
import dataclasses
import functools
import math
import os
import time

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxckpt
from bench import baselines
from bench.baselines import PER_BLOCK, Recipe
from bench.llama import ATTENTION, Sizes, llama
from bench.tables import Section, spread
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices.target import target_of

# A bare roofline, and not the fitted figures that the planner chooses by.
ROOFLINE = Speeds(
    half=780e12,
    single=390e12,
    double=55e12,
    eighth=1560e12,
    bandwidth=2.9e12,
    costly=math.inf,
    launch=3e-6,
    trip=0.0,
    tile=1,
    overlap=math.inf,
    attention_share=500 / 780,
    link=360e9,
    hop=0.0,
    host_link=50e9,
)
# The shapes of Qwen3-0.6B, Llama 3.2 1B, SmolLM2-1.7B and Llama 3.2 3B.
SIZES = {
    "0.6B": Sizes(1024, 28, 16, 8, 128, 3072, 151936),
    "1B": Sizes(2048, 16, 32, 8, 64, 8192, 128256),
    "1.7B": Sizes(2048, 24, 32, 32, 64, 8192, 49152),
    "3B": Sizes(3072, 28, 24, 8, 128, 8192, 128256),
}
# The recipe's loss takes this many tokens at a time on each card. Fewer would slow its matmuls.
CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class Case:
    """A model and its batch on each card. `rank` is that of LoRA, or 0 to train all weights."""

    size: str
    batch: int
    length: int
    rank: int = 0
    scanned: bool = True
    cards: int = 1

    def model(self, attention, layers=None):
        sizes = SIZES[self.size]
        model = llama(
            dataclasses.replace(sizes, layers=layers or sizes.layers),
            batch=self.batch * self.cards,
            length=self.length,
            attention=attention,
            scanned=self.scanned,
            rank=self.rank,
        )
        if self.cards == 1:
            return model
        mesh = AbstractMesh((self.cards,), ("data",), (AxisType.Auto,))

        def placed(tree, *spec):
            return jax.tree.map(
                lambda x: x.update(sharding=NamedSharding(mesh, jax.P(*spec))), tree
            )

        shapes = (*placed(model.shapes[:-2]), *placed(model.shapes[-2:], "data"))
        return dataclasses.replace(model, shapes=shapes)


CASES = {
    "0.6B": Case("0.6B", 16, 2048),
    "0.6B-lora": Case("0.6B", 4, 8192, rank=16),
    "1B": Case("1B", 8, 4096),
    "1B-unrolled": Case("1B", 8, 2048, scanned=False),
    "1B-lora-unrolled": Case("1B", 16, 1024, rank=16, scanned=False),
    "1.7B": Case("1.7B", 32, 1024),
    "3B": Case("3B", 2, 8192),
    "3B-lora": Case("3B", 8, 2048, rank=16),
    "1B-8-cards": Case("1B", 8, 4096, cards=8),
    "1.7B-8-cards": Case("1.7B", 8, 2048, cards=8),
}


def compiled(step, shapes):
    """The figures of a step for H100s, with its time by the bare roofline."""
    leaves, tree = jax.tree.flatten(shapes)
    target = target_of(leaves, "h100", arguments=len(leaves))
    found = target.compile(lambda *xs: step(*tree.unflatten(xs)))
    return found._replace(seconds=found.workload.timing(ROOFLINE).seconds)


def measure(name, options, section):
    """Adds a case's rows, and returns for each kind of attention its ratios by their names."""
    case = CASES[name]
    fused = case.model("cuDNN", options.layers)
    by_hand = functools.cache(lambda recipe: compiled(recipe.step(fused), fused.shapes))
    recipe = Recipe(PER_BLOCK, chunks=case.batch * case.length // CHUNK)
    expert, plain = by_hand(recipe), by_hand(Recipe())

    def show(method, found, planning=""):
        sent = f"{found.sent / plain.sent:.2f}x" if plain.sent else ""
        figures = f"{found.memory / 2**30:.2f}", f"{1e3 * found.seconds:.0f}"
        section.row(
            name, method, *figures, f"{found.seconds / expert.seconds:.2f}x", sent, planning
        )

    show("plain", plain)
    show(f"recipe: {recipe}", expert)
    best = None
    if options.search:
        chunks = (recipe.chunks // 2, recipe.chunks, recipe.chunks * 2)
        found = baselines.mixes(
            lambda mix: by_hand(mix).memory, expert.memory, batch=case.batch, chunks=chunks
        )
        best = min([recipe, *found], key=lambda mix: by_hand(mix).seconds)
        show(f"best mix: {best}", by_hand(best))

    ratios = {}
    for attention in options.attention:
        model, start = case.model(attention, options.layers), time.perf_counter()
        plan = jaxckpt.plan(model.loss, *model.shapes, budget=expert.memory, device="h100")
        planning = time.perf_counter() - start
        ours = compiled(jax.value_and_grad(plan.apply(model.loss)), model.shapes)
        show(f"plan, {attention} attention", ours, f"{planning:.0f}")
        if options.verbose:
            print(plan, ours.timing, sep="\n")
        assert ours.memory <= expert.memory, f"{name} is over its budget"
        cards = "8 cards" if case.cards > 1 else "One card"
        ratios[f"{cards}, {attention} attention, time over the recipe's"] = (
            ours.seconds / expert.seconds
        )
        if best:
            ratios[f"{cards}, {attention} attention, time over the best mix's"] = (
                ours.seconds / by_hand(best).seconds
            )
        if plain.sent:
            ratios[f"{cards}, {attention} attention, bytes sent over the plain step's"] = (
                ours.sent / plain.sent
            )
        if seconds := getattr(plan, "seconds", None):
            ratios[f"`plan.seconds` over this table's time, {attention} attention"] = (
                seconds / ours.seconds
            )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut each model to so many layers")
    parser.add_argument("--attention", nargs="*", choices=ATTENTION, default=list(ATTENTION))
    parser.add_argument("--search", action="store_true", help="find the best mix by hand, too")
    parser.add_argument("--verbose", action="store_true", help="print each plan")
    parser.add_argument("--write", action="store_true", help="write the table to docs/results.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{', '.join(unknown)} is not one of: {', '.join(CASES)}")
    if options.write and options.layers:
        parser.error("--write records whole models, so leave out --layers")
    os.environ["JAXCKPT_CACHE_DIR"] = ""

    section, summary = Section("H100, compiled and modelled"), {}
    section.add(f"Written by `make bench-h100` on jax {jax.__version__}. Nothing was run.")
    section.header("Case", "Method", "GiB", "ms", "Of recipe", "Sent", "Planning, s", left=2)
    for name in options.cases or CASES:
        for claim, ratio in measure(name, options, section).items():
            summary.setdefault(claim, {})[name] = ratio
    section.add("", *(f"- {claim}: {spread(summary[claim])}." for claim in sorted(summary)))
    if options.write:
        section.write()


if __name__ == "__main__":
    main()
