"""A memory limit for `fit`, `evaluate` and `predict`, in Keras with its JAX backend."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt import _step
from jaxckpt._base.errors import import_extra

if TYPE_CHECKING:
    import keras
else:
    try:
        keras = import_extra("keras", extra="keras", needed_by="jaxckpt.keras")
    except ImportError as error:
        error.add_note("If Keras is installed, set KERAS_BACKEND=jax before it is imported.")
        raise

__all__ = ["MemoryLimit"]

# The variables in the state that each of a model's steps takes, in order.
_STATE = {
    "train": ("trainable", "non_trainable", "optimizer", "metrics"),
    "test": ("trainable", "non_trainable", "metrics"),
    "predict": ("trainable", "non_trainable"),
}


class MemoryLimit(keras.callbacks.Callback):
    """Runs the model's own `train_step`, `test_step` and `predict_step` with `jaxckpt.jit`.

    Args:
        memory: As for `jaxckpt.jit`. A share is of the first step that runs, and then stands for
            that many bytes: in a last, smaller batch, in validation and in prediction.
        **options: The other options of `jaxckpt.jit`, such as `offload`. A saved `plan` is for the
            first training batch. Other steps keep its memory.

    Attributes:
        plan: The plan of the first training batch, or None before that.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> limit = MemoryLimit("1GiB")
        >>> _ = model.fit(np.ones((8, 2)), np.ones(8), verbose=0, callbacks=[limit])
        >>> limit.plan.memory <= 2**30
        True
    """

    def __init__(self, memory: int | float | str = "auto", **options: Any) -> None:
        super().__init__()
        if keras.backend.backend() != "jax":
            raise ValueError(
                f"MemoryLimit needs Keras's JAX backend, not {keras.backend.backend()}. Set "
                "KERAS_BACKEND=jax before Keras is imported."
            )
        self._limits, self._options = _step.Limits.split({"memory": memory, **options})
        self.plan: _step.StepPlan | None = None
        self._first: _step.StepPlan | None = None
        self._steps: dict[Hashable, dict[Hashable, _step.JittedStep]] = {}
        self._originals: dict[str, Any] = {}
        # The bytes of the optimizer's state on the card, which stays there during validation.
        self._waiting = 0

    def on_train_begin(self, logs: Any = None) -> None:
        # A model that was compiled again, or another one, has other steps.
        self.plan = self._first = None
        self._steps.clear()
        self._enter("train")

    def on_train_end(self, logs: Any = None) -> None:
        self._finish("train")

    def on_test_begin(self, logs: Any = None) -> None:
        self._enter("test")

    def on_test_end(self, logs: Any = None) -> None:
        self._finish("test")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._enter("predict")

    def on_predict_end(self, logs: Any = None) -> None:
        self._finish("predict")

    def _enter(self, kind: str) -> None:
        """Has Keras build its function, such as `train_function`, around our step and no jit."""
        model: Any = self.model
        if model.run_eagerly or keras.config.is_nnx_enabled():
            raise ValueError(
                "MemoryLimit can't keep a limit with run_eagerly=True, or in Keras's NNX mode. "
                "Turn that off, or in NNX mode write a step for jaxckpt.nnx.jit."
            )
        self._leave(kind)
        name, was_jitted = f"{kind}_step", model.jit_compile
        stock, own = getattr(model, f"{kind}_function"), vars(model).get(name)
        self._originals[kind] = model, stock, own
        if kind != "train" and "train" not in self._originals:
            self._waiting = 0
        setattr(model, name, self._limited(kind, getattr(model, name), stock))
        model.jit_compile = False
        try:
            getattr(model, f"make_{kind}_function")(force=True)
        finally:
            model.jit_compile = was_jitted
        setattr(model, f"{kind}_function", self._guarded(kind, getattr(model, f"{kind}_function")))

    def _finish(self, kind: str) -> None:
        """Brings variables back from the host, where Keras's own functions can't use them.

        The model's come first, and then the optimizer's, each only if all of them fit the limit.
        """
        self._leave(kind)
        if self._originals or self._first is None:
            return
        model: Any = self.model
        optimizer = getattr(model, "optimizer", None)
        groups = [*model.variables, *model.metrics_variables], getattr(optimizer, "variables", [])
        held = [v for group in groups for v in group if isinstance(v.value, jax.Array)]
        room = self._first.budget - sum(_bytes_on_the_card(v, v.value.sharding) for v in held)
        for group in groups:
            offloaded = [v for v in group if _is_offloaded(v.value)]
            room -= sum(_bytes_on_the_card(v, _on_the_card(v.value)) for v in offloaded)
            if room >= 0:
                for variable in offloaded:
                    variable.assign(_step.put(variable.value, _on_the_card(variable.value)))

    def _leave(self, kind: str) -> None:
        if kind in self._originals:
            model, stock, own = self._originals.pop(kind)
            setattr(model, f"{kind}_function", stock)
            vars(model).pop(f"{kind}_step")
            if own is not None:
                setattr(model, f"{kind}_step", own)

    def _limited(self, kind: str, function: Callable[..., Any], stock: Any) -> Callable[..., Any]:
        """One of the model's steps, within the limit. It is made again when `stock` is."""
        waiting = 0 if kind == "train" else self._waiting
        steps = self._steps.setdefault((kind, stock, waiting), {})
        # A share or a saved plan is for one batch's shapes. Any other limit serves them all.
        by_shape = self._limits.saved or self._limits.request.memory.share is not None

        def limited(state: Any, data: Any) -> Any:
            shapes = tuple(map(np.shape, jax.tree.leaves(data))) if by_shape else ()
            if shapes not in steps:
                steps[shapes] = self._step(kind, function, state, data)
            return steps[shapes](state, data)

        return limited

    def _step(
        self, kind: str, function: Callable[..., Any], state: Any, data: Any
    ) -> _step.JittedStep:
        options = dict(self._options)
        if kind != "predict":
            options["donate_argnums"] = 0
            if keras.distribution.distribution() is not None:
                options["out_shardings"] = None, jax.tree.map(_on_the_card, state)
        limits = self._limits
        if self._first is not None or (kind != "train" and limits.saved):
            limits = limits.in_bytes(self._first, less=self._waiting if kind != "train" else 0)
        step = limits.step(function, options, (1,) if kind == "predict" else ())
        plan = step.plan(state, data)
        self._first = self._first or plan
        if kind == "train" and self.plan is None:
            self.plan = plan
            pairs = zip(state[2], plan.in_shardings[0][2], strict=True)
            self._waiting = sum(_bytes_on_the_card(*pair) for pair in pairs)
        return step

    def _guarded(self, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Keras empties the variables while it holds their state, so a failure must refill them."""

        def guarded(state: Any, iterator: Iterator[Any]) -> Any:
            with _step.Moves() as moves:
                try:
                    outputs, new = function(state, iterator)
                except StopIteration:
                    raise
                except BaseException:
                    self._refill(kind, jax.tree.map(moves.now, state))
                    for each in list(self._originals):
                        self._leave(each)
                    raise
            # Prediction hands the weights on as it was given them.
            return outputs, jax.tree.map(moves.now, new) if moves.found else new

        return guarded

    def _refill(self, kind: str, state: Sequence[Sequence[Any]]) -> None:
        model: Any = self.model
        for part, values in zip(_STATE[kind], state, strict=True):
            held = (
                model.optimizer.variables
                if part == "optimizer"
                else getattr(model, f"{part}_variables")
            )
            for variable, value in zip(held, values, strict=True):
                if not (isinstance(value, jax.Array) and value.is_deleted()):
                    variable.assign(value)


def _is_offloaded(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"


def _on_the_card(x: Any) -> Any:
    return x.sharding.with_memory_kind("device")


def _bytes_on_the_card(x: Any, sharding: Any) -> int:
    if sharding.memory_kind == "pinned_host":
        return 0
    return math.prod(sharding.shard_shape(tuple(x.shape))) * jnp.dtype(x.dtype).itemsize
