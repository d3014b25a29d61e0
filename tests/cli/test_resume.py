import json
import shutil
import signal
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

from jaxckpt._cli.data import Data
from jaxckpt._cli.steps import WithinBudget
from tests.cli.running import NEW, losses, signal_at, train

pytestmark = pytest.mark.usefixtures("compiled_once")
RUN = [*NEW, "--steps", "6", "--budget", "none"]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory, compiled_once):
    folder = tmp_path_factory.mktemp("whole")
    return losses(*train(*RUN, "--output", folder)), weights(folder)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, compiled_once):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as monkeypatch:
        signal_at(monkeypatch, 2, signal.SIGINT)
        status, printed = train(*RUN, "--output", folder)
    assert status == 130 and "interrupted after step 2. It is saved" in printed, printed
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_ctrl_c_and_sigterm_save_first(never_stopped, stopped, monkeypatch):
    curve, expected = never_stopped
    signal_at(monkeypatch, 4, signal.SIGTERM)
    status, printed = train(*RUN, "--output", stopped, "--resume")
    assert status == 143 and losses(0, printed) == curve[2:4]
    assert [path.name for path in (stopped / "checkpoints/steps").iterdir()] == ["4"]
    assert losses(*train(*RUN, "--output", stopped, "--resume")) == curve[4:]
    assert weights(stopped) == expected
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["run.json"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    status, printed = train(*RUN, "--output", stopped, "--resume")
    assert status == 0 and "has finished" in printed
    assert weights(stopped) == expected


@pytest.mark.slow
def test_a_run_killed_while_it_saves_ends_as_one_never_stopped(never_stopped, tmp_path):
    options = [*RUN, "--output", str(tmp_path), "--save-every", "1", "--resume"]
    command = [sys.executable, "-m", "jaxckpt", "train", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.glob("checkpoints/steps/[2-5]*tmp*")):
            pass
        process.kill()
    assert process.returncode == -signal.SIGKILL
    curve = losses(*train(*options))
    assert 0 < len(curve) < 6 and curve == never_stopped[0][-len(curve) :]
    assert weights(tmp_path) == never_stopped[1]


def test_a_second_ctrl_c_stops_at_once(tmp_path, monkeypatch):
    signal_at(monkeypatch, 2, signal.SIGINT, signal.SIGINT)
    assert train(*RUN, "--output", tmp_path)[0] == 130
    assert not list(tmp_path.iterdir())


def test_resuming_with_other_options_names_them(stopped, tmp_path):
    (tmp_path / "other").write_text("Some other words. " * 20)
    changes = ["--seed", "1", "--learning-rate", "0.1", "--text", tmp_path / "other"]
    status, printed = train(*RUN, "--output", stopped, "--resume", *changes)
    assert status == 1
    assert "--learning-rate was 0.003, and is now 0.1; --seed was 0, and is now 1;" in printed
    assert "--text was" in printed and "--steps" not in printed
    status, printed = train(*RUN, "--output", stopped, "--resume", "--learning-rate", "0.001")
    assert status == 1 and "--learning-rate was 0.003" in printed


def test_an_unfinished_run_is_not_lost_by_forgetting_to_resume(stopped):
    status, printed = train(*RUN, "--output", stopped)
    assert status == 1 and "Pass --resume" in printed


def test_a_checkpoint_that_cant_be_read_is_explained(stopped):
    for path in (stopped / "checkpoints/steps").rglob("d/*"):
        path.write_bytes(b"")
    status, printed = train(*RUN, "--output", stopped, "--resume")
    assert status == 1 and "Step 2 in" in printed and "can't be read" in printed
    record = stopped / "checkpoints/run.json"
    for content, message in ((json.dumps({"format": 3}), "has format 3"), ("{", "is damaged")):
        record.write_text(content)
        status, printed = train(*RUN, "--output", stopped, "--resume")
        assert status == 1 and message in printed


def test_resuming_replaces_no_model_but_its_own(stopped):
    (stopped / "config.json").write_text("mine")
    status, printed = train(*RUN, "--output", stopped, "--resume")
    assert status == 1 and "already holds config.json" in printed


@pytest.mark.parametrize("name", ["steps/1000/notes.txt", "steps/2/default/notes.txt", "run.json"])
@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_a_file_of_the_users_among_the_checkpoints_is_a_refusal(stopped, name, flag):
    path = stopped / "checkpoints" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"mine": 1}')
    before = sorted(stopped.rglob("*"))
    status, printed = train(*RUN, "--output", stopped, "--save-every", "2", flag)
    assert status == 1 and f"{path} is " in printed and "Model:" not in printed
    assert sorted(stopped.rglob("*")) == before and path.read_text() == '{"mine": 1}'


def test_a_second_run_is_refused_while_the_first_trains(never_stopped, tmp_path, monkeypatch):
    second, batch = [], Data.batch

    def start_another(self, step, size):
        if step == 5:
            second.append(train(*RUN, "--output", tmp_path, "--overwrite"))
        return batch(self, step, size)

    monkeypatch.setattr(Data, "batch", start_another)
    assert train(*RUN, "--output", tmp_path)[0] == 0
    ((status, printed),) = second
    assert status == 1 and "Another run is using --output" in printed
    assert weights(tmp_path) == never_stopped[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_a_full_disk_is_one_line_before_anything_is_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    status, printed = train(*RUN, "--output", tmp_path / "model")
    assert status == 1 and printed.count("\n") == 1 and "of free disk space" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rate", ["1e20", "30"])
def test_a_last_step_that_diverges_is_not_saved(tmp_path, rate):
    status, printed = train(*RUN, "--steps", "1", "--learning-rate", rate, "--output", tmp_path)
    assert status == 1 and "diverged at step 1" in printed and "Lower --learning-rate" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("spoiled", "advice"), [(1, "a wider --dtype"), (4, "go on after step 2")])
def test_the_advice_after_a_nan_works(tmp_path, monkeypatch, spoiled, advice):
    options, step, taken = [*RUN, "--output", tmp_path, "--save-every", "2"], WithinBudget.step, []

    def spoil(self, *args):
        params, state, loss = step(self, *args)
        taken.append(loss)
        if len(taken) == spoiled:
            params = jax.tree.map(
                lambda x: jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding), params
            )
        return params, state, loss

    monkeypatch.setattr(WithinBudget, "step", spoil)
    status, printed = train(*options)
    assert status == 1 and advice in printed, printed
    done = train(*options, "--resume", "--learning-rate", "0.001")
    assert len(losses(*done)) == (6 if spoiled == 1 else 4) and "Saved to" in done[1]
