"""The benchmark's baselines are right, and its page shows what was measured."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from bench import baselines, h100, planner, tables, zoo
from bench.baselines import PER_BLOCK, Recipe
from bench.calls import CALLS
from bench.contest import LEAST
from bench.first_call import FIRST_CALL
from bench.planner_cases import BATCH_AXIS
from bench.speeds import SPEEDS
from bench.step import STEPS

PUBLISHED = (tables.DOCS / "benchmarks.md").read_text(encoding="utf-8")
_TEXT = {"batch": 4, "length": 8, "width": 8, "vocab": 16}
MIXES = {
    "decoder": ({**_TEXT, "layers": 4, "heads": 2, "scanned": True}, Recipe(PER_BLOCK, 2, 2, True)),
    "lstm": (_TEXT, Recipe(parts=2, nested=True)),
}


@pytest.mark.parametrize("builder", MIXES)
def test_a_mix_has_the_plain_gradients(builder):
    sizes, recipe = MIXES[builder]
    model = getattr(zoo, builder)(**sizes)
    ours, plain = (
        jax.tree.leaves(jax.jit(each.step(model, BATCH_AXIS[builder]))(*model.arguments()))
        for each in (recipe, Recipe())
    )
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("budget", [3000, 700, 150, 60, 5])
def test_the_search_finds_the_fewest_micro_batches_of_each_policy(budget):
    def memory(recipe):
        return 20 + (2400 if recipe.policy is None else 600) / recipe.parts

    counts = (1, 2, 3, 4, 6, 8, 12, 24)
    fitting = (
        [Recipe(policy, parts=n) for n in counts if memory(Recipe(policy, parts=n)) <= budget]
        for policy in (None, *baselines.POLICIES)
    )
    assert baselines.mixes(memory, budget, batch=24) == [each[0] for each in fitting if each]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "DOCS", tmp_path)
    (tmp_path / "benchmarks.md").write_text(PUBLISHED, encoding="utf-8")
    return tmp_path / "benchmarks.md"


def test_runs_add_up_and_a_failure_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MEASURED", tmp_path)
    figures = {"plain": 8 << 20, "usual": 4 << 20, "any": 2 << 20, "plan": 1 << 20}
    table = dataclasses.replace(
        LEAST, measure=lambda name, _: {"ViT": figures, "MoE": figures}[name]
    )
    options = types.SimpleNamespace(write=True)
    assert table.run(["MoE"], options) == []
    assert table.run(["LSTM", "ViT"], options) == ["LSTM"]
    text = page.read_text(encoding="utf-8")
    assert text.count("## ") == PUBLISHED.count("## ")
    assert "| ViT | 8.00 | 4.00 | 2.00 | 1.00 | 0.50 |\n| MoE | 8.00 |" in text
    assert "- LSTM failed: `KeyError`." in text
    assert "Not measured: GPT-2, Llama" in text


@pytest.mark.parametrize(("size", "failed"), [(90, []), (102, []), (103, ["ViT"])])
def test_a_run_that_loses_over_two_percent_fails(size, failed, page, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MEASURED", tmp_path)

    def run(size, write):
        figures = {"plain": 800, "usual": 400, "any": 200, "plan": size}
        table = dataclasses.replace(LEAST, measure=lambda *_: figures)
        return table.run(["ViT"], types.SimpleNamespace(write=write))

    assert run(100, write=True) == []
    assert run(size, write=False) == failed


def test_the_page_holds_the_recorded_figures(page):
    for table in (*planner.TABLES.values(), *h100.TABLES, STEPS, FIRST_CALL, CALLS, SPEEDS):
        assert table.stored(), table.name
        table.write()
    assert page.read_text(encoding="utf-8") == PUBLISHED
