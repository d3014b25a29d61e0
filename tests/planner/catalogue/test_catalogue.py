"""The rules on a seeded sample of JAX's own test cases. `python -m` runs them all."""

import collections
import random

import pytest
from jax import numpy as jnp

from jaxckpt._planner.ir import ops
from tests.planner.catalogue import compare

_GROUPS = collections.defaultdict(list)
for _case in compare.cases():
    _GROUPS[_case.group_name].append(_case)
# Most cases are scatters, so the groups are drawn first. These have the most to get wrong.
_ALWAYS = ["scatter", "scatter_add", "gather", "pad", "conv_general_dilated", "reduce_window_max"]
_OTHERS = random.Random(0).sample(sorted(_GROUPS.keys() - {*_ALWAYS}), 18)


def one_of(group):
    return random.Random(group).choice(_GROUPS[group])


@pytest.mark.parametrize("group", [*_ALWAYS, *_OTHERS])
def test_a_case_is_the_same_in_slices(group):
    assert compare.check(one_of(group), set()).total()


@pytest.mark.slow
def test_every_group_has_its_parameters_declared():
    graphs = (compare.graph_for(*next(compare.forms(one_of(group))))[0] for group in _GROUPS)
    assert [line for graph in graphs for line in compare.unproved(graph)] == []


@pytest.mark.parametrize(
    "group, op, changes, kind",
    [
        ("cumsum", "cumsum", {"splits": ops.rule("sin").splits}, "slices"),
        ("cos", "cos", {"additive": slice(None)}, "linear"),
        ("pad", "pad", {"params": {}}, "padding_config"),
    ],
)
def test_a_wrong_rule_is_caught(monkeypatch, group, op, changes, kind):
    monkeypatch.setitem(ops.RULES, op, ops.rule(op).but(**changes))
    case = next(case for case in _GROUPS[group] if case.dtype == jnp.float16)
    with pytest.raises(AssertionError, match=kind):
        compare.check(case, set())
