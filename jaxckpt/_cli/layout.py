"""Spreading a model and its batches over devices: data parallelism and FSDP."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

_AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device takes a share of the batch, and with `fsdp` a share of each weight matrix."""

    mesh: Mesh | AbstractMesh
    fsdp: bool

    @classmethod
    def over(cls, devices: Sequence[Any] | int, sharding: str | None) -> Self:
        """The layout on some devices, or on a number of them that need not be attached."""
        if isinstance(devices, int):
            mesh = AbstractMesh((devices,), (_AXIS,), (AxisType.Auto,))
        else:
            mesh = Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))
        return cls(mesh, sharding == "fsdp")

    def __str__(self) -> str:
        return f"{self.mesh.size} devices, {'FSDP' if self.fsdp else 'data parallel'}"

    def batch_size(self, given: int | None, default: int) -> int:
        """The user's batch size, or the default rounded up to what the devices can share."""
        devices = self.mesh.size
        rounded = -(-(given or default) // devices) * devices
        if given not in (None, rounded):
            raise ValueError(
                f"--batch-size {given} can't be divided among {devices} devices. "
                f"Use a multiple of {devices}, such as {rounded}, or fewer --devices."
            )
        return rounded

    def of_batch(self, x: Any) -> Sharding:
        """The sharding of an array of examples, or of a scalar."""
        return self._sharding(_AXIS) if x.shape else self._sharding()

    def of_weights(self, x: Any) -> Sharding:
        """The sharding of a parameter, or of the optimizer's state for one."""
        # Of three axes or more, the first is the layers, and each layer needs every device.
        axes = range(len(x.shape) > 2, len(x.shape))
        even = [axis for axis in axes if x.shape[axis] % self.mesh.size == 0]
        if not self.fsdp or len(x.shape) < 2 or not even:
            return self._sharding()
        return self._sharding(*[None] * even[0], _AXIS)

    def _sharding(self, *spec: str | None) -> Sharding:
        # A mesh changes how a loss traces, even one of one device, and `jaxckpt plan` has none.
        if self.mesh.size == 1 and isinstance(self.mesh, Mesh):
            return jax.sharding.make_single_device_sharding(self.mesh.devices.item())
        return NamedSharding(self.mesh, jax.P(*spec))

    def pin(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss`, with gradients sharded like the parameters. Left alone, XLA may copy them."""
        if not self.fsdp or self.mesh.size == 1:
            return loss
        abstract = dataclasses.replace(self, mesh=self.mesh.abstract_mesh)

        @functools.wraps(loss)
        def pinned(params: Any, *args: Any) -> Any:
            shardings = jax.tree.map(abstract.of_weights, params)
            return loss(jax.lax.with_sharding_constraint(params, shardings), *args)

        return pinned


def shaped(tree: Any, sharding_of: Callable[[Any], Sharding]) -> Any:
    """The shapes of arrays, with their shardings."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)), tree
    )


def place(tree: Any, shardings: Any) -> Any:
    """Places arrays that every process holds in full, without sending them to one another."""

    def one(x: Any, sharding: Any) -> jax.Array:
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(one, tree, shardings)


def put(tree: Any, sharding_of: Callable[[Any], Sharding]) -> Any:
    """`place`, with each array's sharding following from its shape."""
    return place(tree, jax.tree.map(sharding_of, tree))


def alias(x: jax.Array) -> jax.Array:
    """The same buffers as a new array. A copy that is made on the host goes when that does."""
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
