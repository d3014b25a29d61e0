"""`jaxckpt.keras.MemoryLimit` against Keras without it."""

import numpy as np
import pytest

import jaxckpt
from tests.step.steps import assert_same

keras = pytest.importorskip("keras")
pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((520, 4), np.float32)
QUIET = {"batch_size": 256, "verbose": 0}


def compiled(**options):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(128, "tanh"), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    return model


def used(*callbacks, **options):
    model, given = compiled(**options), {"callbacks": list(callbacks), **QUIET}
    history = model.fit(X, X, shuffle=False, epochs=2, validation_data=(X[:8], X[:8]), **given)
    scores = model.evaluate(X[:8], X[:8], **given), model.predict(X[:16], **given)
    model(X[:8])  # Keras can use the weights where they are.
    assert "train_step" not in vars(model) and model.jit_compile
    return history.history, model.get_weights(), scores


def test_fit_evaluate_and_predict_in_a_share():
    # The last batch has 8 rows, and can't be run in half of its own memory.
    limit = jaxckpt.keras.MemoryLimit("50%")
    assert_same(used(limit), used())
    assert limit.plan.memory <= limit.plan.baseline_memory / 2
    # Each shape of a training batch is planned once.
    trained = [steps for (kind, *_), steps in limit._steps.items() if kind == "train"]
    assert [[step._cache_size() for step in steps.values()] for steps in trained] == [[1, 1]]


def test_with_the_state_on_the_host_and_several_steps_in_a_call():
    limit = jaxckpt.keras.MemoryLimit("1GiB", offload=True)
    assert_same(used(limit, steps_per_execution=2), used(steps_per_execution=2))
    assert limit.plan.host_memory > 0


def test_a_refusal_leaves_the_model_as_it_was():
    model = compiled()
    before = model.get_weights()
    with pytest.raises(jaxckpt.BudgetError):
        model.fit(X[:8], X[:8], callbacks=[jaxckpt.keras.MemoryLimit("1KiB")], **QUIET)
    assert_same(model.get_weights(), before)
    model.fit(X[:8], X[:8], **QUIET)
