"""Runs that a release with checkpoints of format 1 began. The hashes are the ones that it wrote."""

import json
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxckpt._cli import arrays, training
from jaxckpt._cli.checkpoints import Checkpoints
from tests.cli.chatting import SUMS, lines, save_model, turns
from tests.cli.running import NEW, losses, signal_at, train

pytestmark = pytest.mark.usefixtures("compiled_once")
TABLE = "text\n" + "".join(f'"row {i}, and words"\n' for i in range(60))
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {}}]}
OPTIONS = {"--steps": 4, "--batch-size": 2, "--learning-rate": 2e-4, "--seed": 0, "--lora-rank": 2}
OPTIONS |= {"--seq-len": 64, "--dtype": "float32", "the hash of --pretrained": "cf9f0afa048297e1"}
SAYS_SO = "goes on with the right reading"


def write_record(output, options):
    stored = {"format": 1, "date": "2027-01-01", "finished": False, "options": options}
    (output / "checkpoints").mkdir(parents=True)
    (output / "checkpoints/run.json").write_text(json.dumps(stored))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_model(folder)
    return folder


@pytest.mark.parametrize(
    ("records", "digest", "said"),
    [
        (SUMS, "32fbaf1acd8048b4", []),
        ([r | {"system": "be good"} for r in SUMS], "32fbaf1acd8048b4", [SAYS_SO]),
        (
            [*SUMS, {"messages": [*turns("a"), CALL]}],
            "159f6ddb29a96301",
            [SAYS_SO, "Records left out, as"],
        ),
        (SUMS[1:], "32fbaf1acd8048b4", ["the hash of --text was 32fbaf1acd8048b4"]),
    ],
)
def test_the_same_file_is_accepted_however_it_is_read_now(
    base, tmp_path, monkeypatch, records, digest, said
):
    def begin_and_stop(args, run, layout):
        run.checkpoints.begin()
        raise ValueError("it would train now")

    monkeypatch.setattr(training, "_start", begin_and_stop)
    (tmp_path / "chat.jsonl").write_text(lines(*records))
    write_record(tmp_path / "run", OPTIONS | {"the hash of --text": digest})
    for name in ("_CHECKPOINT_METADATA", "../3.orbax-checkpoint-tmp/default/d/0a"):
        (path := tmp_path / "run/checkpoints/steps/2" / name).parent.mkdir(parents=True)
        path.touch()
    options = ["--pretrained", base, "--text", tmp_path / "chat.jsonl", "--lora-rank", 2]
    options += ["--steps", 4, "--output", tmp_path / "run", "--resume"]
    _, printed = train(*options)
    assert all(words in printed for words in said), printed
    assert (SAYS_SO in printed) == (SAYS_SO in said)
    if len(records) < len(SUMS):
        assert "it would train now" not in printed
        return
    _, again = train(*options)
    assert "it would train now" in printed and "it would train now" in again
    assert SAYS_SO not in again
    assert [path.name for path in (tmp_path / "run/checkpoints/steps").iterdir()] == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", [False, True])
def test_its_arrays_are_resumed_unless_they_have_diverged(tmp_path, monkeypatch, spoiled):
    (tmp_path / "t.csv").write_text(TABLE)
    options = [*NEW, "--steps", 6, "--budget", "none", "--text", tmp_path / "t.csv"]
    saved = {}

    def save_as_then(self, step, tree):
        saved.update(jax.tree.map(np.array, arrays._by_name(tree)))
        write_record(
            tmp_path / "run", self.record.options | {"the hash of --text": "751aa1673ac525a2"}
        )

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_as_then)
        signal_at(patch, 2, signal.SIGINT)
        assert train(*options, "--format", "text", "--output", tmp_path / "run")[0] == 130
    if spoiled:
        saved["params-wte-embedding"] *= 1e20
    with ocp.CheckpointManager(tmp_path / "run/checkpoints/steps") as manager:
        manager.save(2, args=ocp.args.StandardSave(jax.device_put(saved)))

    options += ["--output", tmp_path / "run", "--resume", "--learning-rate", "0.002"]
    status, printed = train(*options)
    assert SAYS_SO in printed and "Resumed after step 2" in printed
    if spoiled:
        assert status == 1 and "start again with --overwrite" in printed
    else:
        assert len(losses(status, printed)) == 4 and losses(status, printed)[0] < np.log(256) - 0.2
        assert not (tmp_path / "run/checkpoints/steps").exists()
