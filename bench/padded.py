"""Whole steps on batches that are about half padding, against the expert's recipe in its memory.

Only the jit is changed: the step calls `jax.value_and_grad` on the model as people write it.
"""

import dataclasses
import functools
import statistics
import time

import jax
import optax

import jaxckpt
from bench import padded_cases
from bench.llama import Sizes
from bench.padded_cases import Transformer
from bench.tables import Table, spread
from bench.timing import ratio, round_times
from bench.trips import trips_of
from jaxckpt._planner.devices.pricing import with_attention_share, workload_of

OPTIMIZER = optax.adamw(1e-4)


def training_step(loss):
    def step(params, state, batch):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def total_memory(compiled):
    stats = compiled.memory_analysis()
    ends = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return stats.temp_size_in_bytes + ends


def measured(case, rounds):
    """The times of each method on the attached device, in the memory that the recipe needs."""
    params, batches = case.parameters(), jax.device_put(case.batches)
    state = OPTIMIZER.init(params)
    recipe = jax.jit(training_step(functools.partial(case.loss, recipe=True)))
    memory = total_memory(recipe.lower(params, state, batches["padded"]).compile())
    ours, unskipped = (
        jaxckpt.jit(training_step(case.loss), memory=memory, skip_masked=skips)
        for skips in (True, False)
    )
    runs = {
        "recipe": (recipe, "padded"),
        "packed": (recipe, "packed"),
        "plan": (ours, "padded"),
        "plan, full": (ours, "full"),
        "no skipping, full": (unskipped, "full"),
    }
    calls = {
        name: functools.partial(step, params, state, batches[batch])
        for name, (step, batch) in runs.items()
    }
    # Adam's first moment is the gradient, which the update itself would hide behind its sign.
    for name in ("packed", "plan"):
        found, expected = (jax.tree.leaves(calls[n]()[1][0].mu) for n in (name, "recipe"))
        error = max(abs(a - b).max() / abs(b).max() for a, b in zip(found, expected, strict=True))
        # A card multiplies float32 in TF32.
        assert error < (1e-3 if jax.default_backend() == "cpu" else 0.1), f"{name}: {error}"
    times = round_times(calls, repeats=rounds)
    return {"real": float(case.real.mean()), "memory": memory} | {
        "times": {name: [round(t, 5) for t in each] for name, each in times.items()}
    }


def _ratios(figures):
    times = figures["times"]
    return (
        ratio(times["plan"], times["recipe"]),
        ratio(times["packed"], times["recipe"]),
        ratio(times["plan, full"], times["recipe"]),
        ratio(times["plan, full"], times["no skipping, full"]),
    )


def _rows(name, figures):
    milliseconds = 1e3 * statistics.median(figures["times"]["recipe"])
    found = _ratios(figures)
    shown = found if len(figures["times"]["recipe"]) > 1 else (f"{r.median:.2f}" for r in found)
    yield name, f"{1 - figures['real']:.0%}", f"{milliseconds:.0f}", *shown


def _summary(results):
    found = {name: [each.median for each in _ratios(f)] for name, f in results.items()}
    claims = {
        "A plan's time over the recipe's": {name: r[0] for name, r in found.items()},
        "Over that of the recipe on packed data": {name: r[0] / r[1] for name, r in found.items()},
        "On a full batch, over `skip_masked=False`": {name: r[3] for name, r in found.items()},
    }
    yield from (f"- {claim}: {spread(ratios)}." for claim, ratios in claims.items())


_COLUMNS = (
    *("Workload", "Padding", "Recipe, ms", "Plan, of recipe", "Packed by hand, of recipe"),
    *("Plan on a full batch, of recipe", "The same, of no skipping"),
)
PADDED = Table(
    "padded",
    "Padded batches on a CPU, measured",
    padded_cases.CASES,
    _COLUMNS,
    lambda name, options: measured(padded_cases.CASES[name](options.layers), options.rounds),
    _rows,
    _summary,
    left=1,
)

# The shapes of Llama 3.2 1B, Llama 3.1 8B and BERT-large, with Llama's layers.
_1B = Transformer(Sizes(2048, 16, 32, 8, 64, 8192, 128256), card=True)
_8B = Transformer(Sizes(4096, 32, 32, 8, 128, 14336, 128256, tied=False), rank=16, card=True)
_ENCODER = Transformer(Sizes(1024, 24, 16, 16, 64, 2816, 30720), causal=False, card=True)
CARD_CASES = {
    "1B-chats": lambda layers: padded_cases.chats(_1B.cut(layers), 8, 4096),
    "8B-lora-chats": lambda layers: padded_cases.chats(_8B.cut(layers), 8, 4096),
    "1B-rollouts": lambda layers: padded_cases.rollouts(_1B.cut(layers), 16, 1536),
    "masked-words": lambda layers: padded_cases.masked_words(_ENCODER.cut(layers), 64, 512),
    "graphs": lambda layers: padded_cases.graphs(512, layers or 4, 256, 2**15, 2**19),
}


def modelled(case, compile_recipe, speeds, verbose=False):
    """As `measured`, for an H100 that is not attached. Each loop takes the batch's own trips."""
    state = jax.eval_shape(OPTIMIZER.init, case.shapes)

    def arguments(name):
        batch = jax.eval_shape(lambda batch: batch, case.batches[name])
        return case.shapes, state, batch | ({"frozen": case.frozen} if case.frozen else {})

    step, shapes = training_step(functools.partial(case.loss, recipe=True)), arguments("padded")
    recipe, packed = (compile_recipe(step, arguments(name)) for name in ("padded", "packed"))
    options = {"memory": recipe.total, "device": "h100", "donate_argnums": (0, 1), "offload": False}
    ours, start = jaxckpt.jit(training_step(case.loss), **options), time.process_time()
    plan = ours.plan(*shapes)
    planning = time.process_time() - start
    compiled = ours.lower(*shapes).compile()
    unskipped = jaxckpt.jit(training_step(case.loss), skip_masked=False, **options)
    places = {id(x): i for i, x in enumerate(jax.tree.leaves(shapes))}
    known = {places[id(shapes[2][name])]: x for name, x in case.batches["padded"].items()}
    trips = trips_of(ours.trace(*shapes).jaxpr, known)
    work = workload_of(compiled, trips)
    if trips and case.real.ndim == 2:
        # cuDNN is told each example's length, and its work goes with the square of that.
        work = work._replace(body=with_attention_share(work.body, (case.real.mean(1) ** 2).mean()))
    workloads = {
        "recipe": recipe.workload,
        "packed": packed.workload,
        "plan": work,
        "plan, full": workload_of(compiled),
        "no skipping, full": workload_of(unskipped.lower(*shapes).compile()),
    }
    if verbose:
        print(plan)
    assert total_memory(compiled) <= recipe.total
    return {"real": float(case.real.mean()), "memory": recipe.total, "planning": planning} | {
        "times": {name: [each.timing(speeds).seconds] for name, each in workloads.items()}
    }


def for_a_card(measure):
    """The table of `CARD_CASES`, given how to measure one."""
    return dataclasses.replace(
        PADDED,
        name="padded_h100",
        title="Padded batches on an H100, compiled and modelled",
        cases=CARD_CASES,
        measure=measure,
        command="make bench-h100",
        settled=lambda figures: {f"the time of {n!r}": t for n, (t,) in figures["times"].items()},
    )
