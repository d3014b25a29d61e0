"""What XLA's GPU compiler makes of transfers, read from the list of what it will launch."""

import re

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.devices import runtime
from jaxckpt._planner.devices.cudnn import unattached_options
from jaxckpt._planner.devices.hlo import Module
from jaxckpt._planner.devices.pricing import workload_of
from jaxckpt._planner.devices.topologies import unattached
from tests.accelerators import test_steps
from tests.accelerators.compiling import compiled_step
from tests.step import steps

MISCOMPILES = quirks_of("gpu").miscompiles_host_slices


def transfers(compiled):
    return [k for k in workload_of(compiled).kernels() if k.to_host or k.to_device]


def launched(folder):
    """What each transfer on a stream for copies is launched as."""
    (path,) = folder.glob("*thunk_sequence.txt")
    return re.findall(
        r"stream=memcpy_.*\n(?:.*kDynamicSliceFusion.*\n)?\s+\d+: (\w+)", path.read_text()
    )


@pytest.mark.parametrize("optimizer", ["clipped", "adamw"])
def test_a_steps_transfers_are_true_copies_where_those_are_right(optimizer, tmp_path):
    optimizer, (params, _, batch) = steps.OPTIMIZERS[optimizer], test_steps.shapes(layers=7)
    args = params, jax.eval_shape(optimizer.init, params), batch
    memory = test_steps.held(args) // 2
    step = jaxckpt.jit(steps.training(optimizer), memory=memory, device="h100", **steps.DONATE)
    compiled = step.lower(*args).compile({"xla_dump_to": str(tmp_path)})
    sliced = [k.blocks for k in transfers(compiled)]
    assert len(sliced) > 8
    if MISCOMPILES:
        assert not host_strides(compiled.as_text())
        assert any(sliced)
    else:
        assert not any(sliced)
    if jax.__version_info__ >= (0, 12):
        assert set(launched(tmp_path)) == {"kCopy"}


def host_strides(text):
    """The bytes by which each true copy from a stack on the host moves on with every trip."""
    module, found = Module(text), []
    for name in re.findall(r"fusion-start\(.*calls=%([\w.\-]+)", text):
        for line in module[name].instructions.values():
            if line.op == "dynamic-slice" and module[name].operands(line)[0].arrays[0].on_host:
                found += re.findall(r'"byte_stride":"(-?\d+)"', line.attributes)[-1:]
    return list(map(int, found))


def test_a_backward_scan_reads_offloaded_rows_backwards_unless_that_is_refused():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    def loss(ws, x):
        layer = jax.checkpoint(lambda x, w: jnp.sin(x @ w), policy=policy)
        return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0].sum()

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(6, 64, 64), (256, 64)]]
    row = 256 * 64 * 4
    strides = host_strides(compiled_step(loss, shapes, "h100").as_text())
    assert strides == [row if MISCOMPILES else -row]


@pytest.mark.parametrize("kind", [runtime.HOST, runtime.CARD])
def test_a_block_takes_only_the_memory_that_it_is_in(kind):
    maker = runtime.block_maker(unattached("h100")[0], 83 << 30, kind)
    stats = maker.lower().compile(unattached_options("h100")).memory_analysis()
    sizes = {
        runtime.HOST: stats.host_output_size_in_bytes,
        runtime.CARD: stats.output_size_in_bytes,
    }
    assert sizes.pop(kind) == 83 << 30
    assert [*sizes.values(), stats.temp_size_in_bytes, stats.host_temp_size_in_bytes] == [0, 0, 0]
