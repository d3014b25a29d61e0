import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cli.running import NEW, losses, signal_at, train

RUN = [*NEW, "--steps", "6", "--budget", "none"]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return losses(*train(*RUN, "--output", folder)), weights(folder)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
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


def test_an_unfinished_run_is_not_lost_by_forgetting_to_resume(stopped):
    status, printed = train(*RUN, "--output", stopped)
    assert status == 1 and "Pass --resume" in printed


def test_a_checkpoint_that_cant_be_read_is_explained(stopped):
    for path in (stopped / "checkpoints/steps").rglob("d/*"):
        path.write_bytes(b"")
    status, printed = train(*RUN, "--output", stopped, "--resume")
    assert status == 1 and "Step 2 in" in printed and "can't be read" in printed
    record = stopped / "checkpoints/run.json"
    for content, message in ((json.dumps({"format": 2}), "has format 2"), ("{", "is damaged")):
        record.write_text(content)
        status, printed = train(*RUN, "--output", stopped, "--resume")
        assert status == 1 and message in printed
