"""The processor time of planning, over that of one plain compile, from 8 to 120 layers."""

import functools
import os
import tempfile
import time
from unittest import mock

import jax

import jaxckpt
from bench import zoo
from bench.tables import Table, spread
from jaxckpt._planner.driver.planning import forget

_decoder = functools.partial(zoo.decoder, batch=1, length=1024, width=128, heads=4, vocab=4096)
# Each family's builder and budget. Batch statistics keep a convnet's activations whole.
FAMILIES = {
    "unrolled": (_decoder, "10%"),
    "scanned": (functools.partial(_decoder, scanned=True), "10%"),
    "convnet": (functools.partial(zoo.resnet, batch=16, size=32, width=32), "50%"),
}
CASES = {f"{family}-{layers}": (family, layers) for family in FAMILIES for layers in (8, 32, 120)}


def _processor_time(work):
    """The seconds of all threads, with nothing that this process has traced or planned at hand."""
    forget()
    jax.clear_caches()
    start = time.process_time()
    work()
    return round(time.process_time() - start, 3)


def _measure(name, options):
    family, layers = CASES[name]
    build, budget = FAMILIES[family]
    # Starting the compiler and calibrating happen once, and belong to neither side.
    small = zoo.mlp(batch=1024, width=8, layers=2)
    jaxckpt.plan(small.loss, *small.shapes, budget="90%")
    model = build(layers=layers)

    def plan():
        jaxckpt.plan(model.loss, *model.shapes, budget=budget)

    def plain():
        jax.jit(jax.value_and_grad(model.loss)).lower(*model.shapes).compile()

    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, JAXCKPT_CACHE_DIR=empty),
    ):
        works = {"plain": plain, "first": plan, "cached": plan}
        return {key: _processor_time(work) for key, work in works.items()}


def _rows(name, figures):
    family, layers = CASES[name]
    ratios = (f"{figures[key] / figures['plain']:.1f}x" for key in ("first", "cached"))
    yield family, FAMILIES[family][1], layers, f"{figures['plain']:.1f}", *ratios


def _summary(results):
    for key in ("first", "cached"):
        ratios = {name: figures[key] / figures["plain"] for name, figures in results.items()}
        yield f"- A {key} plan over a plain compile: {spread(ratios)}."


PLANNING = Table(
    "planning",
    "Planning one gradient",
    CASES,
    ("Model", "Budget", "Layers", "Plain compile, s", "First plan", "Cached plan"),
    _measure,
    _rows,
    _summary,
)
