"""All that we rely on inside the object that `nnx.jit` returns. `tests/nnx/test_jit.py` checks it.

Its `jitted_fn` is the `jax.jit` of a pure function. With graph updates, which are the default, that
returns (args, kwargs, result), with the whole state of every module in the first two. Without, it
returns (result, updates), with only the state that has changed or was donated.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import nnx

_ONLY_FLAX = ("graph", "graph_updates")


def exchange_jit(
    wrapper: Any,
    options: Mapping[str, Any],
    jit: Callable[[Callable[..., Any], Mapping[str, Any], Collection[int]], Any],
) -> None:
    """Has Flax call `jit(pure function, jax.jit's options, parts of its result that are state)`.

    Args:
        wrapper: What `nnx.jit` returned.
        options: What it was given.
        jit: Makes what takes the place of the `jax.jit`.
    """
    pure = wrapper.jitted_fn.__wrapped__
    options = {key: value for key, value in options.items() if key not in _ONLY_FLAX}
    if hasattr(wrapper, "jax_in_shardings"):
        given = jax.tree.map(_as_prefix, wrapper.in_shardings)
        options["in_shardings"] = wrapper.jax_in_shardings
        options["out_shardings"] = given, None, wrapper.jax_out_shardings
        state = 0, 1
    else:
        options["out_shardings"] = wrapper.out_shardings, list(pure.update_shardings)
        state = ()
    wrapper.jitted_fn = jit(pure, options, state)


def _as_prefix(sharding: Any) -> Any:
    if isinstance(sharding, nnx.StateSharding):
        return nnx.NodeStates.from_prefixes(sharding.shardings, metadata=sharding)
    return sharding
