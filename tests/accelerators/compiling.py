import jax

from jaxckpt._base.memory import working_memory
from jaxckpt._planner.devices.cudnn import unattached_options
from jaxckpt._planner.devices.topologies import unattached


def compiled_step(loss, shapes, device, **options):
    """`jax.jit(jax.value_and_grad(loss))`, compiled for a device as a user's own step would be."""
    on_device = jax.sharding.make_single_device_sharding(unattached(device)[0])
    placed = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=on_device), shapes
    )
    step = jax.jit(jax.value_and_grad(loss, **options))
    return step.lower(*placed).compile(unattached_options(device))


def memory(loss, shapes, device, **options):
    step = compiled_step(loss, shapes, device, **options)
    return working_memory(step, unattached(device)[0].platform)
