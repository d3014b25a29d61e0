"""Attention's forward and backward passes as two primitives, which a `Kernel` describes.

Differentiation, checkpoints and scans leave a primitive in one piece, so a plan finds each pass as
one node. What runs it is chosen when it is lowered, so a plan for a card also runs on a CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxckpt.layers._arrays import accumulator
from jaxckpt.layers._attention import cudnn, tiles
from jaxckpt.layers._attention.kernel import BACKWARD, FORWARD, Kernel, Operands
from jaxckpt.layers._attention.tiles import TileSkipping

# What profiles and compiled programs call either pass.
_SCOPE = "fused_attention"


def forward(kernel: Kernel, x: Operands) -> list[jax.Array]:
    """`out`, `peak` and `total`."""
    return _forward_p.bind(*x.flat(), **params_of(kernel))


def backward(kernel: Kernel, x: Operands) -> list[jax.Array]:
    """The gradients of `q`, `k`, `v` and the trained biases."""
    return _backward_p.bind(*x.flat(), **params_of(kernel))


def params_of(kernel: Kernel) -> dict[str, Any]:
    """The parameters of either primitive."""
    if kernel.implementation == "tiles":
        return {"kernel": kernel}
    return {"kernel": kernel, "partitioned": _partitioned()}


@functools.cache
def _partitioned() -> Any:
    """A program that is never run.

    cuDNN's primitives partition themselves, and so need the devices when they are lowered. JAX
    passes those on only if it has seen such a primitive beforehand, at any depth of the program.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(partition=None, sharding_rule="i -> i")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), jnp.float32)).jaxpr


def with_live(kernel: Kernel, operands: Sequence[Any], live: Any) -> tuple[Kernel, list[Any]]:
    """The kernel and operands of the same pass, of which only the `live` queries are needed."""
    return kernel._replace(live=True), kernel.operands(operands)._replace(live=live).flat()


def _forward_types(*avals: Any, kernel: Kernel, **_: Any) -> list[Any]:
    x = kernel.operands(avals)
    rows = x.q.sharding.update(spec=jax.P(*tuple(x.q.sharding.spec)[:3]))
    like = functools.partial(x.q.update, sharding=rows, weak_type=False)
    statistic = like(shape=x.q.shape[:3], dtype=jnp.dtype(accumulator(x.q)))
    return [like(shape=(*x.q.shape[:3], x.v.shape[3])), statistic, statistic]


def _backward_types(*avals: Any, kernel: Kernel, **_: Any) -> list[Any]:
    x = kernel.operands(avals)
    trained = (x.biases[index] for index in kernel.trained)
    return [aval.update(weak_type=False) for aval in (x.q, x.k, x.v, *trained)]


def _is_spread(ctx: Any) -> bool:
    """Whether the compiler may divide what is being lowered among devices."""
    context = ctx.module_context.axis_context
    if mesh := getattr(context, "mesh", None):
        return any(n > 1 and name not in context.manual_axes for name, n in mesh.shape.items())
    return context.num_devices > 1


def _primitive(
    name: str, types: Callable[..., Any], in_tiles: Callable[..., Any], on_card: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def tiled(skipping: TileSkipping, *arrays: Any, kernel: Kernel, **_: Any) -> list[jax.Array]:
        with jax.named_scope(_SCOPE):
            return in_tiles(kernel, kernel.operands(arrays), skipping)

    def lower_on_cuda(ctx: Any, *arrays: Any, kernel: Kernel, **_: Any) -> Any:
        def run(*arrays: Any) -> list[jax.Array]:
            if kernel.implementation == "tiles":
                return tiled(TileSkipping.BATCH, *arrays, kernel=kernel)
            with jax.named_scope(_SCOPE):
                return on_card(kernel, kernel.operands(arrays), spread=_is_spread(ctx))

        return mlir.lower_fun(run)(ctx, *arrays)

    def lower_on_cpu(ctx: Any, *arrays: Any, kernel: Kernel, **_: Any) -> Any:
        # An accelerator needs large tiles, and a loop over a spread batch would gather it.
        skipping = TileSkipping.BATCH if _is_spread(ctx) else TileSkipping.EXAMPLES
        return mlir.lower_fun(functools.partial(tiled, skipping))(ctx, *arrays, kernel=kernel)

    def jvp(primals: Any, tangents: Any, *, kernel: Kernel, **_: Any) -> Any:
        function = functools.partial(tiled, TileSkipping.STATIC, kernel=kernel)
        return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))

    def batched(arrays: Any, axes: Any, *, kernel: Kernel, **_: Any) -> Any:
        if kernel.implementation == "tiles":
            function = functools.partial(tiled, TileSkipping.STATIC, kernel=kernel)
            results = jax.vmap(function, tuple(axes))(*arrays)
        else:
            # JAX's own rule for cuDNN fails on a mask that the heads share.
            def one(mapped: dict[int, Any]) -> list[jax.Array]:
                operands = (mapped.get(i, x) for i, x in enumerate(arrays))
                return primitive.bind(*operands, **params_of(kernel))

            moved = {i: jnp.moveaxis(arrays[i], d, 0) for i, d in enumerate(axes) if d is not None}
            results = lax.map(one, moved)
        return results, [0] * len(results)

    primitive.def_abstract_eval(types)
    primitive.def_impl(functools.partial(tiled, TileSkipping.BATCH))
    mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(tiled, TileSkipping.BATCH)))
    mlir.register_lowering(primitive, lower_on_cpu, platform="cpu")
    mlir.register_lowering(primitive, lower_on_cuda, platform="cuda")
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batched
    return primitive


_forward_p = _primitive(FORWARD, _forward_types, tiles.forward, cudnn.forward)
_backward_p = _primitive(BACKWARD, _backward_types, tiles.backward, cudnn.backward)
