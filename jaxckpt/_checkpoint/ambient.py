"""What a call depends on besides its arguments: JAX's settings, context variables, global RNGs."""

import contextlib
import contextvars
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import eval_context

from jaxckpt._base.private.classes import is_scoped_setting

T = TypeVar("T")

# Each generator's functions to read and to set its state.
_GENERATORS: tuple[tuple[Callable[[], Any], Callable[[Any], None]], ...] = (
    (random.getstate, random.setstate),
    (
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
    ),
)


class Ambient:
    """The surroundings of a call that is about to be made.

    Args:
        reachable: The objects that the call can reach, which hold any `jax.make_user_context`.
    """

    def __init__(self, reachable: Iterable[Any]) -> None:
        self._scoped = [
            (x, x.value) for x in (*vars(jax).values(), *reachable) if is_scoped_setting(x)
        ]
        self._flags = dict(jax.config.values)
        self._mesh, self._abstract_mesh = _mesh(), jax.sharding.get_abstract_mesh()
        self._variables = contextvars.copy_context()
        self._starts = [get() for get, _ in _GENERATORS]
        self._ends: list[Any] | None = None

    def run(self, call: Callable[[], T]) -> T:
        """Makes the call. After the first time, it finds its surroundings as they first were.

        Only the first time leaves any change in them.
        """
        if self._ends is not None:
            with self._generators(self._ends), self._settings():
                return self._variables.copy().run(call)
        result = call()
        self._ends = [get() for get, _ in _GENERATORS]
        return result

    @contextlib.contextmanager
    def _generators(self, ends: list[Any]) -> Iterator[None]:
        # A generator that the call doesn't use is left alone, as another thread may be using it.
        # One that it seeds may end as it started, and shows itself by ending there again.
        states = list(zip(_GENERATORS, self._starts, ends, strict=True))
        found = [get() for get, _ in _GENERATORS]
        for (_, put), start, end in states:
            if start != end:
                put(start)
        try:
            yield
        finally:
            for ((get, put), start, end), state in zip(states, found, strict=True):
                if start != end or get() == end:
                    put(state)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting, value in self._scoped:
                if setting.value != value:
                    stack.enter_context(setting(value))
            # The rest have no public context manager.
            for name, now in jax.config.values.items():
                if (value := self._flags.get(name, now)) != now:
                    jax.config.update(name, value)
                    # Otherwise one of JAX's own contexts hides the global value, which isn't `now`.
                    if jax.config.values[name] == value:
                        stack.callback(jax.config.update, name, now)
            if _mesh() != self._mesh:
                with eval_context():
                    stack.enter_context(jax.set_mesh(None if self._mesh.empty else self._mesh))
            if jax.sharding.get_abstract_mesh() != self._abstract_mesh:
                stack.enter_context(jax.sharding.use_abstract_mesh(self._abstract_mesh))
            yield


def _mesh() -> Any:
    with eval_context():  # JAX refuses to give the mesh under any transform.
        return jax.sharding.get_mesh()
