import dataclasses
import math

import jax
import pytest

import jaxckpt
from bench import zoo
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.devices import calibration, hardware
from jaxckpt._planner.driver.planning import forget

CPU = REFERENCE["cpu"]


@pytest.fixture
def probes(monkeypatch, tmp_path):
    """The probes that have run, on a device that is twice as fast as the reference."""
    seen = []
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_speedup", lambda probe, *_: seen.append(probe) or 2.0)
    monkeypatch.setattr(calibration, "_paging", lambda: calibration._PAGING / 2)
    return seen


def in_a_new_process(reference=CPU):
    return calibration.calibrated.__wrapped__(jax.devices("cpu")[0], reference)


def test_a_device_that_is_twice_as_fast_takes_half_the_time(probes):
    found = in_a_new_process()
    assert found.paging == CPU.paging / 2
    assert found.fusion(1 << 24, 99) == pytest.approx(CPU.fusion(1 << 24, 99) / 2)
    for sizes in [(1, 4, 4, 4, "float64"), (2, 512, 512, 512, "float32")]:
        assert found.matmul(*sizes) == pytest.approx(CPU.matmul(*sizes) / 2)


def test_a_machine_is_measured_once(probes, monkeypatch):
    first, once = in_a_new_process(), len(probes)
    assert (in_a_new_process(), len(probes)) == (first, once)
    monkeypatch.setattr(calibration.platform, "node", lambda: "another that shares the folder")
    assert (in_a_new_process(), len(probes)) == (first, 2 * once)


@pytest.mark.parametrize(
    "text",
    [
        *("", "{", "[1]", "{}", pytest.param("[" * 200_000, id="deep")),
        *('{"half": 0}', '{"half": NaN}', '{"half": 1e-320}', '{"x": 1}', '{"overlap": 1e-3}'),
    ],
)
def test_a_damaged_file_is_measured_again(text, probes, tmp_path):
    first = in_a_new_process()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_text(text)
    assert in_a_new_process() == first


def test_a_folder_that_cannot_be_written_only_costs_time(probes, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert in_a_new_process().half == 2 * CPU.half


def test_every_probe_runs_and_gives_a_speed(monkeypatch):
    monkeypatch.setattr(calibration, "_SECONDS_A_PROBE", 0)
    small = [probe._replace(shape=(64, 64)) for probe in calibration._CARD_PROBES]
    for probe in (*calibration._CPU_PROBES, *small):
        assert 0 < calibration._speedup(probe, jax.devices("cpu")[0], CPU) < math.inf


def test_the_link_to_the_host_is_timed(monkeypatch):
    monkeypatch.setattr(calibration, "_SECONDS_A_PROBE", 0)
    monkeypatch.setattr(calibration, "_LINK_PROBE", 1 << 16)
    assert 0 < calibration._host_link(jax.devices("cpu")[0]) < math.inf


def test_a_device_with_no_room_for_the_probes_keeps_the_reference_speeds(probes, monkeypatch):
    def full(*args):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(calibration, "_speedup", full)
        assert in_a_new_process() == CPU
    assert in_a_new_process().half == 2 * CPU.half


@pytest.mark.slow
def test_hosts_that_measure_other_speeds_reach_the_same_plan(monkeypatch):
    model, plans = zoo.mlp(batch=2048, width=16, layers=2), []
    for figures in ({"launch": 1.0}, {"single": 1e3}):
        forget()
        speeds = dataclasses.replace(CPU, **figures)
        monkeypatch.setattr(hardware, "calibrated", lambda *_, speeds=speeds: speeds)
        plans.append(jaxckpt.plan(model.loss, *model.shapes, budget="40%"))
    forget()
    assert plans[0]._schedule == plans[1]._schedule is not None
    assert plans[0].seconds != plans[1].seconds
