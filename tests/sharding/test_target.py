import os
import sys
import types

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt._base import memory
from jaxckpt._base.private import messages
from jaxckpt._planner.devices import cards, hardware, target, topologies
from tests.sharding.layouts import loss, sharded

GiB = 1 << 30


def square(w):
    return (w**2).sum()


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'h1000' is not a known.*a100.*h100.*tpu-v5e"):
        jaxckpt.plan(square, 1.0, budget="auto", device="h1000")
    with pytest.raises(TypeError, match=r"device=0 must be a JAX device.*tpu-v5e"):
        jaxckpt.plan(square, 1.0, budget="auto", device=0)
    assert cards.chip_name(" TPU_v5e") == "tpu-v5e"


def test_the_tpu_is_kept_offline_and_a_missing_extra_is_named(monkeypatch):
    environment = {"TPU_SKIP_MDS_QUERY": "", "TPU_WORKER_ID": "3"}
    monkeypatch.setattr(topologies, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tpu\]"'):
        topologies.unattached("tpu-v5e", 1)
    assert environment == {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "3",
    }


def test_a_missing_gpu_extra_is_named(monkeypatch):
    def absent(*args, **kwargs):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr(topologies.topologies, "get_topology_desc", absent)
    monkeypatch.setitem(sys.modules, "jax_plugins.xla_cuda12", None)
    with pytest.raises(ImportError, match=r'device="h100" needs.*pip install "\.\[gpu\]"'):
        topologies.unattached("h100", 1)


def test_a_gpus_usable_memory_follows_jaxs_setting(monkeypatch):
    monkeypatch.setitem(os.environ, "XLA_CLIENT_MEM_FRACTION", "0.5")
    assert cards.CHIPS["h100"].usable_memory == 79 * GiB // 2


@pytest.mark.parametrize(("platform", "expected"), [("tpu", 700), ("gpu", 0)])
def test_only_tpu_memory_comes_from_the_peak(platform, expected):
    stats = types.SimpleNamespace(
        temp_size_in_bytes=0,
        argument_size_in_bytes=200,
        output_size_in_bytes=150,
        alias_size_in_bytes=50,
        peak_memory_in_bytes=1000,
    )
    compiled = types.SimpleNamespace(memory_analysis=lambda: stats)
    assert memory.working_memory(compiled, platform) == expected


def test_other_errors_are_not_read_as_a_size():
    assert memory.refused_memory("RESOURCE_EXHAUSTED: Used 20.1M of 16.0M vmem.") is None


def test_auto_is_what_the_fullest_device_has_free():
    def device(used):
        stats = {"bytes_limit": 16 * GiB, "bytes_in_use": used * GiB}
        return types.SimpleNamespace(
            memory_stats=lambda: stats, platform="tpu", process_index=0, client=None
        )

    assert (
        target.Target((device(2), device(5)), None, (), {}, GiB, None).free_memory(GiB) == 9 * GiB
    )


def test_auto_leaves_room_for_gradients_and_absent_arguments(monkeypatch):
    monkeypatch.setattr(hardware, "available_host_memory", lambda: 10 * GiB)
    weights = jax.ShapeDtypeStruct((GiB // 4,), np.float32)
    assert 7.75 * GiB <= jaxckpt.plan(square, weights, budget="auto").budget <= 8 * GiB


@pytest.mark.eight_devices
def test_auto_reserves_only_a_devices_share_of_the_gradients():
    leaves = jax.tree.leaves(sharded("fsdp")[1])
    gradients = sum(leaf.nbytes for leaf in leaves[:2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "available_host_memory", lambda: 8 * gradients)
        free = target.target_of(leaves, None, arguments=3).free_memory(gradients, 2)
    assert free == gradients - gradients // 8


@pytest.mark.eight_devices
def test_a_chosen_device_is_compiled_for():
    args = jax.device_get(sharded("data")[1])
    device = jax.devices()[5]
    assert target.target_of([args[1]], device, arguments=1).hardware == (device,)
    assert jaxckpt.plan(loss, *args, budget="100%", device=device).memory > 0


@pytest.mark.eight_devices
def test_jaxs_error_for_two_sets_of_devices_is_told_by_its_text():
    x, y = (jax.device_put(1.0, device) for device in jax.devices()[:2])
    with pytest.raises(ValueError, match="device") as raised:
        jax.jit(jax.lax.add).lower(x, y)
    assert messages.is_about_devices(raised.value)
