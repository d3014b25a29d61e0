import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxckpt
from jaxckpt._cli import processes as cli_processes
from jaxckpt._planner.devices import hardware
from tests.cli.running import TINY, assert_same_weights, losses, train, trained_alone
from tests.planner.checks import assert_close, compiled_step, memory
from tests.sharding import layouts


def in_two_processes(command):
    """The output of `python *command(address, index)`, twice at once over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [sys.executable, *command(address, str(index))],
            cwd=Path(__file__).parents[2],
            env=environment | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one_device(tmp_path):
    """One test for the library and the command, as starting the processes is most of its cost."""
    module = ["-m", "tests.sharding.test_processes"]
    outputs = in_two_processes(lambda *who: [*module, *who, str(tmp_path)])

    plan, other = (json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2))
    # Each host corrects the times by its own speeds.
    assert {key for key in plan if plan[key] != other[key]} <= {
        "seconds",
        "baseline_seconds",
        "overlapped_seconds",
        "checksum",
    }
    assert plan["budget"] == pytest.approx(2 << 20, rel=0.1)
    assert plan["memory"] <= plan["budget"] < plan["baseline_memory"]

    curve, weights = trained_alone()
    assert "Spread over 2 devices, FSDP, in 2 processes" in outputs[0]
    assert "loss" not in outputs[1]
    np.testing.assert_allclose(losses(0, outputs[0]), curve, atol=1e-4)
    assert_same_weights(tmp_path / "model0", weights)
    assert not (tmp_path / "model1").exists()


def check_training(address, index, folder):
    who = ["--coordinator", address, "--processes", 2, "--process-id", index]
    output = ["--output", folder / f"model{index}"]
    status, printed = train(*TINY, *who, *output, "--sharding", "fsdp", "--budget", "none")
    print(printed)
    assert status == 0
    # From here on, the processes have already met.
    status, printed = train(*TINY, "--steps", 2 + index)
    assert status == 1 and "Processes 0 and 1 differ in --steps" in printed, printed
    status, printed = train(*TINY, *["--text", "absent"] * index)
    assert status == 1 and ("Process 1 could not start", "absent can't")[index] in printed, printed


def check_gathering(index):
    """Weights that are on the host, in pieces that don't divide a shard."""
    whole = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    place = NamedSharding(layouts.mesh_of((2, 1)), P(None, "data"), memory_kind="pinned_host")
    cli_processes._GATHERED = 40
    found = cli_processes.fetch(jax.make_array_from_callback(whole.shape, place, whole.__getitem__))
    np.testing.assert_array_equal(found, whole if index == 0 else None)


def check_planning(index, folder):
    mesh = layouts.mesh_of((2, 1))

    def put(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    args = jax.tree.map(put, layouts.arguments(), ((P(), P()), P("data")))
    # The second process has plenty free, and must still plan for the first.
    hardware.available_host_memory = lambda: (4, 400)[index] << 20
    plan = jaxckpt.plan(layouts.loss, *args, budget="auto")
    plan.save(folder / f"{index}.json")
    step = compiled_step(plan.apply(layouts.loss), *args)
    assert memory(step) == plan.memory
    assert not layouts.moved_shapes(step)
    assert_close(jax.tree.map(np.asarray, step(*args)), layouts.on_one_device())

    # A whole step, where only the first host has too little free for the weights.
    gradient = jaxckpt.value_and_grad(layouts.loss)
    whole = jaxckpt.jit(lambda *args: gradient(*args)[1], memory="1GiB", offload=True)
    hardware.available_host_memory = lambda: (0, 400)[index] << 20
    with pytest.raises(jaxckpt.BudgetError, match='host_memory="auto" of 0 B'):
        whole(*args)
    hardware.available_host_memory = lambda: 400 << 20
    assert_close(jax.tree.map(np.asarray, whole(*args)), layouts.on_one_device()[1])


if __name__ == "__main__":
    check_training(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    check_gathering(int(sys.argv[2]))
    check_planning(int(sys.argv[2]), Path(sys.argv[3]))
