"""The limits of a card and its host, and the README's steps replayed against their allocators."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

import jaxckpt
from jaxckpt._planner.devices import capacity, pinned, processes, runtime
from jaxckpt._planner.devices.target import Target, target_of
from tests.card.stand_in import GiB, MiB, StandIn

ROOT = Path(__file__).resolve().parents[2]
RTX, H100, L4 = "NVIDIA GeForce RTX 4090", "NVIDIA H100 80GB HBM3", "NVIDIA L4"
OLD, NEW = (0, 11, 2), (0, 12, 1)


def attached():
    return target_of((), None, arguments=0)


class Step(NamedTuple):
    """A plan's allocations in GiB: each argument and then the temporaries, on both sides."""

    title: str
    memory: int
    card: list[float]
    pinned: list[float]
    host: int


def llama(table, wide, square, narrow):
    return [table, table, wide, wide, narrow, square, square, wide, narrow]


SMALL, LARGE = llama(0.98, 3.5, 1, 0.25), llama(1.96, 35, 10, 1.25)
F32 = [2 * size for size in SMALL]
README = (ROOT / "README.md").read_text("utf-8")
RECORDED = json.loads((ROOT / "bench/measured/steps.json").read_text("utf-8"))


def readmes_step(name, row, title, card, pinned):
    """A row's limit and host, with these arguments. Its other recorded bytes are temporaries."""
    (line,) = (line for line in README.splitlines() if line.startswith("|") and row in line)
    _, memory, host = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) GiB", line))
    total = {side: size / GiB for side, size in RECORDED[name]["bytes"].items()}
    card, pinned = [*card, total["card"] - sum(card)], [*pinned, total["host"] - sum(pinned)]
    return Step(title, memory, card, pinned, host)


STEPS = {
    name: readmes_step(name, *others)
    for name, *others in [
        ("8B", "| 8B, all weights |", RTX, [*SMALL[:5], 1], [*SMALL[5:], *SMALL * 2]),
        ("8B-f32", "f32 master weights", RTX, F32[:2], [*F32[2:], *F32 * 2]),
        ("70B", "| 70B", H100, [1.96, 1.96, 10, 10], [35, 35, 35, *LARGE * 2]),
        ("8B-lora-131k", "131,072", RTX, [0.98, 0.25], SMALL[1:8]),
        ("8B-lora-512k", "512,000", H100, [0.98, 0.98], SMALL[2:]),
    ]
}


def replay(step, patch, version=NEW, **options):
    """What `jit` asks of the target, and then what loading the state and two calls allocate."""
    card = StandIn(patch, step.title, version, host=step.host * GiB, **options)
    target, needed = attached(), int(sum(step.pinned) * GiB)
    target.check_memory(step.memory * GiB, f'memory="{step.memory}GiB"')
    limit = target.host_limit(None, 0)
    if needed > limit.size:
        raise jaxckpt.BudgetError(limit.advice, needed)
    target.reserve_host(needed, 0)
    for kind, sizes in ((runtime.CARD, step.card), (runtime.HOST, step.pinned)):
        for size in sizes[:-1]:
            card.hold(int(size * GiB), kind)
    target.reserve_host(needed, 0)
    for _ in range(2):
        card.launch(int(step.card[-1] * GiB))
        card.borrow(int(step.pinned[-1] * GiB), kind=runtime.HOST)
    return card


@pytest.mark.parametrize("name", STEPS)
def test_the_readmes_steps_run_with_default_settings(name, monkeypatch):
    card = replay(STEPS[name], monkeypatch)
    assert len(card.pinned.regions) == 1
    assert card.host_free >= STEPS[name].host * GiB // 8


@pytest.mark.parametrize("name", STEPS)
def test_older_jax_is_told_the_setting_with_which_they_run(name, monkeypatch):
    with pytest.raises(ValueError, match=r"more than NVIDIA.*only 75%") as refusal:
        replay(STEPS[name], monkeypatch, OLD)
    share = str(refusal.value).partition("XLA_CLIENT_MEM_FRACTION=")[2].split()[0]
    assert replay(STEPS[name], monkeypatch, OLD, XLA_CLIENT_MEM_FRACTION=share).card.in_use


def test_a_late_import_is_told_the_cap_with_which_they_run(monkeypatch):
    with pytest.raises(jaxckpt.BudgetError, match="at most 64") as refusal:
        replay(STEPS["8B"], monkeypatch, late=True)
    assert pinned.CAP not in os.environ
    cap = str(refusal.value).partition(f"{pinned.CAP}=")[2].split()[0]
    assert replay(STEPS["8B"], monkeypatch, late=True, **{pinned.CAP: cap}).pinned.in_use


def test_the_users_own_cap_is_kept_and_its_rounding_is_planned_for(monkeypatch):
    """Under a cap that the host can't give, 80 GiB would pin 128."""
    with pytest.raises(jaxckpt.BudgetError, match="powers of two"):
        replay(STEPS["8B"], monkeypatch, **{pinned.CAP: "500"})
    assert os.environ[pinned.CAP] == "500"
    assert 63 * GiB < attached().host_limit(None, 0).size <= 64 * GiB


@pytest.mark.parametrize("host", [6, 20, 60, 100, 250])
@pytest.mark.parametrize("held", [[], [0.25, 1, 0.25], [3.5, 1, 3.5, 3.5, 0.25]])
@pytest.mark.parametrize("late", [False, True])
def test_all_of_the_hosts_limit_can_be_had(host, held, late, monkeypatch):
    card = StandIn(monkeypatch, host=(host + 4 * int(sum(held))) * GiB, late=late)
    for size in held:
        card.hold(int(size * GiB), runtime.HOST)
    present = card.pinned.in_use
    most = attached().host_limit(10_000 * GiB, present).size
    assert most - present > min(card.host_free, card.pinned.limit - sum(card.pinned.regions)) / 2.2
    attached().reserve_host(most, present)
    card.borrow(most - present, kind=runtime.HOST)


@pytest.mark.parametrize("title", [RTX, L4, H100])
@pytest.mark.parametrize("version", [(0, 10, 2), OLD, NEW])
@pytest.mark.parametrize("others", [0, 9 * GiB])
def test_all_that_auto_finds_can_be_had(title, version, others, monkeypatch):
    card = StandIn(monkeypatch, title, version, others=others)
    card.hold(GiB)
    free = attached().free_memory(0)
    card.launch(free)
    assert free > 0.8 * (min(card.card.limit, card.total - others) - GiB)


@pytest.mark.parametrize(
    ("options", "size", "advice"),
    [
        ({}, 60, "larger device"),
        ({"title": L4}, 22, "larger device"),
        ({"others": 9 * GiB}, 20, "Other processes"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 20, "raise XLA_CLIENT_MEM_FRACTION to 0.86"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused_with_the_cure(options, size, advice, monkeypatch):
    StandIn(monkeypatch, **options)
    with pytest.raises(ValueError, match=rf"{size}GiB.* can get \d+\.\d+ GiB.*{advice}"):
        jaxckpt.jit(lambda x: x, memory=f"{size}GiB").plan(jax.ShapeDtypeStruct((), "float32"))


def test_a_cap_that_a_parent_set_is_worked_out_again(monkeypatch):
    StandIn(monkeypatch, host=16 * GiB)
    inherited = {name: os.environ[name] for name in (pinned.CAP, pinned._OURS)}
    assert StandIn(monkeypatch, host=160 * GiB, **inherited).pinned.limit == 140 * GiB


@pytest.mark.slow
def test_importing_sets_the_cap_and_starts_no_backend():
    program = f"""
import os, jax, jaxckpt
from jaxckpt._planner.devices import runtime
assert int(os.environ["{pinned.CAP}"]) > 0 and not runtime.has_started()
assert jax.device_count() == 3 and runtime.has_started()
"""
    environment = {name: value for name, value in os.environ.items() if name != pinned.CAP}
    environment |= {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_processes_on_one_host_share_its_memory(monkeypatch):
    StandIn(monkeypatch, host=256 * GiB, **{pinned.CAP: "56"})
    here = jax.devices()[0]
    others = [types.SimpleNamespace(process_index=i) for i in range(1, 6)]
    monkeypatch.setattr(processes, "hosts", lambda: [7, 7, 7, 7, 9, 9])
    monkeypatch.setattr(processes, "least", lambda size: size)
    job = Target((here, *others), None, (), {}, 0, None)
    assert job.per_host == 4
    assert 220 * GiB < job.host_limit(None, 0).size <= 4 * 56 * GiB


def test_cudas_driver_is_asked_in_the_cards_context_which_is_then_given_back():
    calls = []

    class Cuda:
        def __getattr__(self, name):
            def call(*arguments):
                calls.append(name)
                if name == "cuMemGetInfo_v2":
                    arguments[0].contents.value, arguments[1].contents.value = 5 * GiB, 24 * GiB
                return 0

            return call

    assert runtime._ask_cuda(Cuda(), 0) == (5 * GiB, 24 * GiB)
    assert [name[2:] for name in calls[2:]] == [
        "CtxPushCurrent_v2",
        "MemGetInfo_v2",
        "CtxPopCurrent_v2",
        "DevicePrimaryCtxRelease_v2",
    ]


@pytest.mark.parametrize("kind", [runtime.CARD, runtime.HOST])
def test_a_real_block_is_freed(kind):
    device = jax.devices()[0]
    before = sum(runtime.live_arrays(device, kind))
    block = runtime.block_maker(device, MiB + 1, kind)()
    assert MiB < sum(runtime.live_arrays(device, kind)) - before == block.nbytes < 2 * MiB
    runtime.touch(device, MiB, kind)
    assert sum(runtime.live_arrays(device, kind)) - before <= block.nbytes


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (pinned, "raise_cap", lambda: None),
        (pinned, "reserve", lambda *_: None),
    ],
)
def test_the_replay_fails_without_the_pinned_pools_care(module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises((jaxckpt.BudgetError, jax.errors.JaxRuntimeError), match=r"host|pins"):
        replay(STEPS["8B"], monkeypatch)


def test_the_replay_fails_if_the_allocators_limit_is_trusted(monkeypatch):
    monkeypatch.setattr(capacity, "capacity", lambda d: runtime.statistics(d)["bytes_limit"])
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        test_all_that_auto_finds_can_be_had(RTX, NEW, 9 * GiB, monkeypatch)
    monkeypatch.setattr(Target, "check_memory", lambda *_: None)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        replay(STEPS["8B"], monkeypatch, OLD)
