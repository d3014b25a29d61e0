"""Plans in the memory of hand-placed checkpoints: their gradients, their peaks and their times."""

import dataclasses
import functools
import statistics

import jax
from jax import numpy as jnp

import jaxckpt
from bench import zoo
from bench.baselines import PER_BLOCK, Recipe
from bench.gpu_check.rows import Check, Row, error_row, model_row, peak_row
from bench.llama import Sizes, llama
from bench.timing import ratio, round_times
from jaxckpt._base.memory import working_memory
from jaxckpt._base.sizes import format_size

# A loss scale, as a cotangent of 1 would hide a gradient that ignores it.
SCALE = 3.0


def _decoder(attention, toy):
    """The model, its peer by hand, and the peer's recipe. The plain step fits in 20 GiB."""
    if toy:
        sizes = Sizes(32, 2, 2, 1, 16, 64, 2048)
        model = llama(sizes, batch=8, length=256, attention=attention, dtype=jnp.float32)
        return model, model, Recipe(PER_BLOCK)
    build = functools.partial(llama, Sizes(2048, 4, 32, 8, 64, 8192, 32768), batch=8, length=1024)
    return build(attention=attention), build(attention="cuDNN"), Recipe(PER_BLOCK, chunks=4)


def _convnet(toy):
    model = zoo.resnet(batch=64, size=56, width=64, layers=8)
    return model, model, Recipe(PER_BLOCK)


def _recurrent(toy):
    model = zoo.lstm(batch=256, length=512, width=1024, vocab=256)
    return model, model, Recipe(PER_BLOCK)


def _scaled(model, loss):
    return dataclasses.replace(model, loss=lambda *args, **wrap: SCALE * loss(*args, **wrap))


def _against_hand(build, setting):
    model, peer, recipe = build(setting.toy)

    def compiled(step):
        return jax.jit(step).lower(*model.shapes).compile()

    by_hand = compiled(recipe.step(peer))
    plan = jaxckpt.plan(model.loss, *model.shapes, budget=working_memory(by_hand))
    ours = compiled(Recipe().step(_scaled(model, plan.apply(model.loss))))
    memory, args = working_memory(ours), model.arguments()
    words = f"{format_size(memory)}, plain {format_size(plan.baseline_memory)}"
    yield Row("compiled working memory", words, format_size(plan.budget), memory <= plan.budget)
    yield peak_row("measured peak", ours, args, setting)

    calls = {"plan": lambda: ours(*args), "hand": lambda: by_hand(*args)}
    times = round_times(calls, repeats=2 if setting.toy else 15)
    slowdown, seconds = ratio(times["plan"], times["hand"]), statistics.median(times["plan"])
    fast = None if setting.toy else slowdown.median - slowdown.noise <= 1.05
    yield Row(f"time over that of {recipe}", f"{slowdown}, {1e3 * seconds:.1f} ms", "1.05", fast)
    yield model_row(plan, seconds, setting)

    plain = compiled(Recipe().step(_scaled(model, model.loss)))
    half = jax.tree.leaves(args)[0].dtype == jnp.bfloat16
    # A card rounds the operands of float32 matmuls to 10 bits.
    limit = 5e-2 if half else 1e-4 if setting.toy else 1e-2
    yield error_row("gradients against the plain ones", ours(*args), plain(*args), limit)


def _check(build, *, on_cpu=False):
    return Check(functools.partial(_against_hand, build), alone=True, on_cpu=on_cpu)


CHECKS = {
    "decoder": _check(functools.partial(_decoder, "written"), on_cpu=True),
    "decoder-cudnn": _check(functools.partial(_decoder, "cuDNN")),
    "convnet": _check(_convnet),
    "recurrent": _check(_recurrent),
}
