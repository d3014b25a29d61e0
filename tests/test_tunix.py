"""The manual's recipe for Tunix, against Tunix's own trainer. Skipped unless it is installed."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.step.steps import assert_same

peft_trainer = pytest.importorskip("tunix.sft.peft_trainer")
gemma = pytest.importorskip("tunix.models.gemma3.model")

PAGE = Path(__file__).resolve().parents[1] / "docs" / "trainers.md"
TOKENS = np.random.default_rng(0).integers(1, 512, (3, 8, 16), np.int32)


def inputs(tokens):
    rows, length = tokens.shape
    return {
        "input_tokens": tokens,
        "input_mask": tokens > 0,
        "positions": np.broadcast_to(np.arange(length), tokens.shape),
        "attention_mask": np.broadcast_to(np.tri(length, dtype=bool), (rows, length, length)),
    }


def trained(kind, memory=None):
    sizes = {"num_layers": 1, "num_embed": 512, "embed_dim": 8, "hidden_dim": 16, "head_dim": 4}
    config = gemma.ModelConfig(
        **sizes, num_heads=2, num_kv_heads=1, sliding_window_size=8, param_dtype=np.float32
    )
    model = gemma.Gemma3(config, rngs=nnx.Rngs(0))
    settings = peft_trainer.TrainingConfig(eval_every_n_steps=2, max_steps=len(TOKENS))
    trainer = kind(model, optax.sgd(0.1), settings).with_gen_model_input_fn(inputs)
    trainer.memory = memory
    trainer.train(list(TOKENS), list(TOKENS[:1]))
    return trainer, jax.tree.leaves(nnx.state(model))


@pytest.mark.slow
def test_the_recipe_trains_as_tunix_does():
    names = {}
    exec(re.search(r"## Tunix.*?```py\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    trainer, found = trained(names["Trainer"], memory="50%")
    assert_same(found, trained(peft_trainer.PeftTrainer)[1])
    step = trainer.steps[0]
    assert step.func.jitted_fn._cache_size() == 1
