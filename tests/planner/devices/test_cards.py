import sys
import types

import jax
import pytest

from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.devices import cards, options, runtime, target, topologies

GiB = 1 << 30


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(runtime, "occupancy", lambda device: None)


def test_every_device_has_speeds_below_its_published_bandwidth():
    assert REFERENCE.keys() == {"cpu", *cards.CHIPS}
    for name, chip in cards.CHIPS.items():
        if isinstance(chip, cards.Gpu):
            assert 0.75 < REFERENCE[name].bandwidth / chip.bandwidth < 1, name


@pytest.mark.parametrize(
    ("title", "typed", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "RTX 4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 5090", "rtx5090", "rtx-5090"),
        ("NVIDIA L4", "L4", "l4"),
        ("NVIDIA L40S", "L40S", "l40s"),
        ("NVIDIA A10G", "a10g", "a10g"),
        ("NVIDIA B200", "B200", "b200"),
        ("NVIDIA H100 80GB HBM3", "H100", "h100"),
        ("NVIDIA H100 PCIe", "h100 pcie", "h100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100_40gb", "a100-40gb"),
        ("TPU v5 lite", "TPU v5e", "tpu-v5e"),
    ],
)
def test_a_device_has_one_name_whether_attached_or_typed(title, typed, name):
    assert cards.kind_of(title) == cards.chip_name(title) == cards.chip_name(typed) == name


@pytest.mark.parametrize(
    ("capability", "cores", "nearest"),
    [("8.6", 82, "a10g"), ("8.9", 60, "l4"), ("12.0", 84, "rtx-5090"), ("gfx942", 304, "h100")],
)
def test_an_unknown_card_takes_the_speeds_of_the_nearest(capability, cores, nearest):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, core_count=cores)
    assert cards.speeds_of("Another card", device) is REFERENCE[nearest]


@pytest.mark.parametrize(("version", "low", "high"), [((0, 11, 2), 59, 60), ((0, 12, 1), 75, 78)])
def test_newer_jax_can_use_nearly_all_of_a_card(version, low, high, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert low * GiB < cards.CHIPS["h100"].usable_memory < high * GiB


def card(stats, kind="NVIDIA H100 80GB HBM3"):
    device = types.SimpleNamespace(
        memory_stats=lambda: stats, device_kind=kind, platform="gpu", process_index=0, client=None
    )
    return target.Target((device,), None, (), {}, 0, None)


@pytest.mark.parametrize("stats", [None, {"bytes_limit": 0, "bytes_in_use": 8 * GiB}])
def test_an_allocator_with_no_limit_leaves_the_cards_own_memory(stats, monkeypatch):
    found = card(stats)
    monkeypatch.setattr(runtime, "live_arrays", lambda device, memory_kind: [8 * GiB])
    left = cards.CHIPS["h100"].usable_memory - 8 * GiB
    assert 0.95 * left < found.free_memory(0) <= left


def test_an_unknown_card_with_no_limit_asks_for_a_size():
    with pytest.raises(ValueError, match=r"NVIDIA T4, which its allocator does not.*Give a size"):
        card(None, "NVIDIA T4").free_memory(0)


def test_a_trial_waits_for_no_other_host_and_hides_no_recomputation(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=algsimp,cse --xla_dump_to=x")
    found = card(None).compiler_options
    assert found["xla_gpu_shard_autotuning"] is False
    assert found["xla_disable_hlo_passes"] == "algsimp,cse,rematerialization"
    theirs = options.run_options("gpu", {"xla_disable_hlo_passes": "cse,dce"})
    assert theirs == {"xla_disable_hlo_passes": "algsimp,cse,dce,rematerialization"}


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_plugin_of_the_installed_cuda_is_loaded(cuda, monkeypatch):
    loaded = []
    for version in (12, 13):
        plugin = types.SimpleNamespace(initialize=lambda version=version: loaded.append(version))
        monkeypatch.setitem(sys.modules, f"jax_plugins.xla_cuda{version}", plugin)
    installed = types.SimpleNamespace(__spec__="present") if cuda == 13 else None
    monkeypatch.setitem(sys.modules, "jax_cuda13_plugin", installed)
    topologies._load_cuda_compiler("h100")
    assert loaded == [cuda]


@pytest.mark.parametrize(
    ("refusal", "memory"),
    [
        ("Ran out of memory in memory space hbm. Used 40.00G of 15.75G hbm.", 38 * GiB),
        (f"Allocation (size={40 * GiB}) would exceed memory (size=1) :: [space=hbm]", 40 * GiB),
    ],
)
def test_a_step_that_a_tpu_refuses_still_has_figures(refusal, memory, monkeypatch):
    def refuse(*args):
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {refusal}")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    x = jax.ShapeDtypeStruct((1 << 14, 1 << 14), "float32")
    found = target.target_of([x], None, arguments=1).compile(lambda x: x @ x)
    assert (found.refused, found.memory, found.total) == (True, memory, memory + 2 * GiB)
    assert found.seconds > 2 * (1 << 42) / REFERENCE["cpu"].half
