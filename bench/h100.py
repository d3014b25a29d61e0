"""Plans against the expert's recipe at real sizes, compiled for H100s. Nothing is run.

JAX_PLATFORMS=cpu python -m bench.h100 [CASE ...] [--layers N] [--search] [--write]
"""

import collections
import dataclasses
import functools
import math
import time

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxckpt
from bench import baselines, padded
from bench.baselines import PER_BLOCK, Recipe
from bench.llama import ATTENTION, Sizes, llama
from bench.tables import Table, method_of, parser_of, run_tables, spread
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


def compiled(step, shapes, donate=()):
    """The figures of a step for H100s, with its time by the bare roofline."""
    leaves, tree = jax.tree.flatten(shapes)
    target = target_of(leaves, "h100", arguments=len(leaves))
    found = target.compile(lambda *xs: step(*tree.unflatten(xs)), donate=donate)
    return found._replace(seconds=found.workload.timing(ROOFLINE).seconds)


def measure(name, options):
    """The figures of a case's steps, by method."""
    case, steps = CASES[name], {}
    fused = case.model("cuDNN", options.layers)
    by_hand = functools.cache(lambda recipe: compiled(recipe.step(fused), fused.shapes))
    recipe = Recipe(PER_BLOCK, chunks=case.batch * case.length // CHUNK)
    expert = by_hand(recipe)

    def add(method, found, **others):
        steps[method] = {"memory": found.memory, "seconds": found.seconds, "sent": found.sent}
        steps[method] |= others

    add("plain", by_hand(Recipe()))
    add(f"recipe: {recipe}", expert)
    if options.search:
        chunks = (recipe.chunks // 2, recipe.chunks, recipe.chunks * 2)
        found = baselines.mixes(
            lambda mix: by_hand(mix).memory, expert.memory, batch=case.batch, chunks=chunks
        )
        best = min([recipe, *found], key=lambda mix: by_hand(mix).seconds)
        add(f"best mix: {best}", by_hand(best))

    for attention in options.attention:
        model, start = case.model(attention, options.layers), time.process_time()
        plan = jaxckpt.plan(model.loss, *model.shapes, budget=expert.memory, device="h100")
        planning = time.process_time() - start
        ours = compiled(jax.value_and_grad(plan.apply(model.loss)), model.shapes)
        add(f"plan, {attention} attention", ours, planning=planning, predicted=plan.seconds)
        if options.verbose:
            print(plan, ours.timing, sep="\n")
        if ours.memory > expert.memory:
            return {"steps": steps, "failure": "its plan is over the budget"}
    return {"steps": steps}


def rows(name, figures):
    steps = figures["steps"]
    plain, expert = steps["plain"], method_of(steps, "recipe")
    for method, step in steps.items():
        yield (
            name,
            method,
            f"{step['seconds'] / expert['seconds']:.2f}",
            f"{1e3 * step['seconds']:.0f}",
            f"{step['memory'] / 2**30:.2f}",
            f"{step['sent'] / plain['sent']:.2f}" if plain["sent"] else "",
            f"{step['planning']:.0f}" if "planning" in step else "",
        )


def summary(results):
    claims, errors = collections.defaultdict(dict), []
    for name, figures in results.items():
        steps = figures["steps"]
        for attention in ATTENTION:
            if not (ours := steps.get(f"plan, {attention} attention")):
                continue
            kind = f"{'8 cards' if CASES[name].cards > 1 else 'One card'}, {attention} attention"
            for peer in ("recipe", "best mix"):
                if theirs := method_of(steps, peer):
                    ratio = ours["seconds"] / theirs["seconds"]
                    claims[f"{kind}, time over the {peer}'s"][name] = ratio
            if sent := steps["plain"]["sent"]:
                claims[f"{kind}, bytes sent over the plain step's"][name] = ours["sent"] / sent
            errors.append(ours["predicted"] / ours["seconds"])
    yield from (f"- {claim}: {spread(claims[claim])}." for claim in sorted(claims, reverse=True))
    if errors:
        yield f"- `plan.seconds` over this table's time: {min(errors):.2f}x to {max(errors):.2f}x."


H100 = Table(
    "h100",
    "Gradients in the recipe's memory",
    CASES,
    ("Case", "Method", "Time, of recipe", "ms", "GiB", "Sent, of plain", "Planning, s"),
    measure,
    rows,
    summary,
    command="make bench-h100",
    settled=lambda figures: {
        f"the time of the {method}": step["seconds"]
        for method, step in figures["steps"].items()
        if "planning" in step
    },
)


def _padded(name, options):
    def with_donated_state(step, shapes):
        return compiled(step, shapes, range(len(jax.tree.leaves(shapes[:2]))))

    case = padded.CARD_CASES[name](options.layers)
    return padded.modelled(case, with_donated_state, ROOFLINE, options.verbose)


TABLES = padded.for_a_card(_padded), H100


def main():
    parser = parser_of(TABLES, __doc__)
    parser.add_argument("--layers", type=int, help="cut each model to so many layers")
    parser.add_argument("--attention", nargs="*", choices=ATTENTION, default=list(ATTENTION))
    parser.add_argument("--search", action="store_true", help="find the best mix by hand, too")
    parser.add_argument("--verbose", action="store_true", help="print each plan")
    run_tables(TABLES, parser, parser.parse_args())


if __name__ == "__main__":
    main()
