"""The fuzzer finds each kind of fault that plans once had, when it is put back."""

import functools

import jax
import pytest
from jax import numpy as jnp

from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.ir import decisions
from jaxckpt._planner.solve import regions
from tests.planner.fuzz import compare, effects
from tests.planner.fuzz.programs import program


def assert_found(module, first):
    """Some program from this module's pieces gets wrong results, with the checker turned off."""
    with pytest.raises(AssertionError, match="off by"):
        for seed in range(first, first + 60):
            compare.forced(program(seed, modules=(module,)), seed, checked=False)


def test_early_gradients_that_ignore_the_cotangent(monkeypatch):
    monkeypatch.setattr(PlannedStep, "_corrected", lambda *_: {})
    assert_found("dense", 0)


def test_a_kept_maximum_that_meets_recomputed_features(monkeypatch):
    monkeypatch.setattr(decisions, "ties", lambda *_: [])
    assert_found("maxima", 0)


def test_anything_with_one_varying_operand_taken_as_linear(monkeypatch):
    def hopeful(graph, node, varying, **_):
        return node.op in ("gather", "pad", "convert_element_type", "div", "reduce_sum")

    monkeypatch.setattr(regions, "is_linear", hopeful)
    assert_found("sums", 12)


def _step(names="ab", written=1.0, dtype=None, scale=1.0):
    def step(x):
        for name in names:
            jax.debug.callback(functools.partial(effects.note, name, True), x, ordered=True)
        effects.tally()[0] += written
        return [jnp.asarray(2.0, dtype)], [x * scale]

    return jax.jit(step)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"names": "abb"}, "other effects"),
        ({"names": "ba"}, "other effects"),
        ({"written": 2.0}, "off by"),
        ({"scale": 1.001}, "off by"),
        ({"dtype": "float32"}, "has the type"),
    ],
    ids=["a repeated callback", "their order", "a ref", "a value", "a weak type"],
)
def test_each_kind_of_difference_is_seen(change, complaint):
    drawn, args = program(0, modules=("dense",)), (jnp.ones(2),)
    assert compare.verdict_on(drawn, _step(), _step(), args, "") == compare.EQUAL
    with pytest.raises(AssertionError, match=complaint):
        compare.verdict_on(drawn, _step(**change), _step(), args, "")
