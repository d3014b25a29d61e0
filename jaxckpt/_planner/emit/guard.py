"""Checking how many devices a step runs on, which under `jax.jit` only its lowering can tell."""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_expect = Primitive("jaxckpt_expect_devices")
_expect.def_impl(lambda x, *, count: x)
_expect.def_abstract_eval(lambda x, *, count: x)
ad.deflinear2(_expect, lambda cotangent, x, *, count: [cotangent])
batching.defvectorized(_expect)


def _lower(ctx: Any, x: Any, *, count: int) -> list[Any]:
    found = getattr(ctx.module_context.axis_context, "num_devices", count)
    if found < count:
        raise ValueError(
            f"This plan was made for a step that is sharded over {count} devices, and can't keep "
            f"its budget on {found}. Shard the arguments as they were, or make a plan for these "
            "with jaxckpt.plan."
        )
    return [x]


mlir.register_lowering(_expect, _lower)


def expecting_devices(x: Any, count: int) -> Any:
    """`x`. Compiling it for fewer than `count` devices raises a `ValueError`."""
    return _expect.bind(x, count=count)
