"""Plans against what an expert writes by hand: time in the same memory, and the least memory."""

import dataclasses
import functools
import statistics

import jax

from bench import baselines
from bench.baselines import PER_BLOCK, Recipe
from bench.steps import MODELS, Steps
from bench.tables import Table, spread
from bench.timing import ratio, round_times

PLAIN, BLOCKS, PLAN, MIX = "plain", "checkpoint per block", "plan", "best mix"
FINALISTS = 3


def _mixes(steps, budget):
    """The recipes that keep `budget`, and could be the fastest that do."""
    found = baselines.mixes(
        steps.memory, budget, batch=steps.batch, chunks=steps.chunks, scans=steps.scans
    )
    # Smaller micro-batches than the budget needs can be faster, as they stay in the cache.
    finer = (dataclasses.replace(r, parts=2 * r.parts) for r in found if r.policy is None)
    found += [r for r in finer if steps.batch % r.parts == 0 and steps.memory(r) <= budget]
    return list(dict.fromkeys(found))


def _single_techniques(steps, budget):
    """Accumulation as far as `budget` needs, a chunked loss, and two kinds of nested scan."""
    recipes = [baselines.fewest_parts(Recipe(), steps.memory, budget, steps.batch)]
    recipes += [Recipe(PER_BLOCK, count) for count in steps.chunks[1:]]
    recipes += [Recipe(nested=True)] * steps.scans
    found = {str(recipe): steps.by_hand(recipe) for recipe in recipes if recipe}
    return found | ({"Equinox's scan": steps.equinox()} if steps.scans else {})


def _race(steps, contenders, mixes, options):
    """The figures and times of some steps by method, and of the fastest of `mixes`."""
    mixes = {f"{MIX}: {recipe}": steps.by_hand(recipe) for recipe in mixes}
    if options.verbose:
        print(*contenders[PLAN].actions, sep="\n")
    times = {}
    if not options.untimed:
        args = jax.tree.leaves(steps.model.arguments())

        def timed(entrants, rounds):
            # A step that has two names is run once.
            calls = {id(step): functools.partial(step.run, *args) for step in entrants.values()}
            found = round_times(calls, repeats=rounds, warmup=0)
            return {method: found[id(step)] for method, step in entrants.items()}

        # This warms every step up, too. The winner is timed anew, so that luck does not flatter it.
        times = timed(contenders | mixes, 1)
        finalists = {method: mixes[method] for method in sorted(mixes, key=times.get)[:FINALISTS]}
        if len(finalists) > 1:
            again = timed(finalists, 2)
            winner = min(again, key=lambda method: min(again[method] + times[method]))
            finalists = {winner: mixes[winner]}
        mixes = finalists
        times = timed(contenders | mixes, options.rounds)
    return {
        "steps": {
            method: {
                "memory": step.memory,
                "flops": step.flops,
                "modelled": round(step.predicted(), 5),
                "times": [round(seconds, 5) for seconds in times.get(method, ())],
            }
            for method, step in (contenders | mixes).items()
        }
    }


def _speed(name, options):
    steps = Steps(name, options.cache, options.layers)
    found = {PLAIN: steps.by_hand(Recipe()), BLOCKS: steps.by_hand(Recipe(PER_BLOCK))}
    budget, mixes = found[BLOCKS].memory, []
    if not options.quick:
        found |= _single_techniques(steps, budget)
        mixes = _mixes(steps, budget)
    return _race(steps, found | {PLAN: steps.planned(budget)}, mixes, options)


def _rows(name, figures):
    steps = figures["steps"]
    for method, step in steps.items():
        times, blocks = step["times"], steps[BLOCKS]
        modelled = "" if method == "Equinox's scan" else f"{1e3 * step['modelled']:.0f}"
        yield (
            name,
            f"**{method}**" if method == PLAN else method,
            ratio(times, blocks["times"]) if times and method != BLOCKS else "",
            f"{1e3 * statistics.median(times):.0f}" if times else "",
            modelled,
            f"{step['memory'] / 2**20:.1f}",
            f"{step['flops'] / blocks['flops']:.2f}" if modelled else "",
        )


def _fastest_by_hand(steps):
    """Of all the rows that keep the budget. The winner of the search may be slower when retimed."""
    fitting = (s for m, s in steps.items() if m != PLAN and s["memory"] <= steps[BLOCKS]["memory"])
    return min(fitting, key=lambda step: ratio(step["times"], steps[BLOCKS]["times"]).median)


def _summary(results):
    plans = {name: f["steps"] for name, f in results.items() if PLAN in f["steps"]}
    timed = {name: steps for name, steps in plans.items() if steps[PLAN]["times"]}
    peers = {f"a {BLOCKS}'s": lambda steps: steps[BLOCKS], "the fastest by hand": _fastest_by_hand}
    for claim, peer in peers.items() if timed else ():
        ratios = {n: ratio(s[PLAN]["times"], peer(s)["times"]).median for n, s in timed.items()}
        yield f"- A plan's time over {claim}, on {len(ratios)} models: {spread(ratios)}."
    errors = {
        n: s[PLAN]["modelled"] / statistics.median(s[PLAN]["times"]) for n, s in timed.items()
    }
    if errors:
        ends = (f"{errors[name]:.2f}x ({name})" for name in sorted(errors, key=errors.get))
        low, *others = ends
        yield f"- `plan.seconds` over the measured time: {' to '.join([low, *others[-1:]])}."
    if not timed and plans:
        ratios = {name: s[PLAN]["modelled"] / s[BLOCKS]["modelled"] for name, s in plans.items()}
        yield f"- A plan's modelled time over a {BLOCKS}'s: {spread(ratios)}."


def _least(name, options):
    steps = Steps(name, options.cache, options.layers)
    memory = functools.partial(steps.memory, runs=False)
    # A micro-batch of one can be laid out worse than one of two.
    counts = {max(steps.batch // 2, 1), steps.batch}
    usual = [Recipe(PER_BLOCK, parts=parts) for parts in sorted(counts)]
    best = min([*usual, Recipe(parts=steps.batch)], key=memory)
    everything = (
        dataclasses.replace(usual[-1], chunks=chunks, nested=nested)
        for chunks in steps.chunks
        for nested in {False, steps.scans}
    )
    figures = {
        "plain": memory(Recipe()),
        "usual": memory(best),
        "any": min(map(memory, [best, *everything])),
        "plan": steps.planned("min", runs=False).memory,
    }
    above = figures["plan"] > figures["usual"]
    return figures | ({"failure": f'`"min"` is above {best}'} if above else {})


def _least_rows(name, figures):
    sizes = (f"{figures[key] / 2**20:.2f}" for key in ("plain", "usual", "any", "plan"))
    yield name, *sizes, f"{figures['plan'] / figures['any']:.2f}"


def _least_summary(results):
    for claim, key in (("checkpoints with accumulation", "usual"), ("any mix", "any")):
        ratios = {name: figures["plan"] / figures[key] for name, figures in results.items()}
        yield f'- `"min"` over the least of {claim}: {spread(ratios)}.'


_COLUMNS = (
    "Model",
    "Method",
    "Time, of per block",
    "ms",
    "Modelled ms",
    "MiB",
    "FLOPs, of per block",
)
SPEED = Table(
    "speed",
    "Time in the memory of a checkpoint per block",
    MODELS,
    _COLUMNS,
    _speed,
    _rows,
    _summary,
)
LEAST = Table(
    "least",
    "The least memory, in MiB",
    MODELS,
    ("Model", "Plain", "Checkpoints with accumulation", "Any mix", '`"min"`', "Of any mix"),
    _least,
    _least_rows,
    _least_summary,
    left=1,
    settled=lambda figures: {"the least memory": figures["plan"]},
)
