import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxckpt._cli.saving import check_output, check_space, reserved, save
from jaxckpt.models import GPT2, GPT2Config

MODEL = GPT2(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))


def filled(value):
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), np.zeros((1, 1), int))["params"]
    return jax.tree.map(lambda s: np.full(s.shape, value, s.dtype), shapes)


def writer_of(value):
    return lambda folder: MODEL.save_pretrained(filled(value), folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("writer", [(safetensors.numpy, "save_file"), (shutil, "copyfile")])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_save_changes_nothing(tmp_path, monkeypatch, writer, error):
    old, new = tmp_path / "old", tmp_path / "new"
    save(old, writer_of(1), {})
    before = contents(old)

    def fail_midway(_, path, **options):
        Path(path).write_bytes(b"half")
        raise error

    monkeypatch.setattr(*writer, fail_midway)
    for folder in (old, new):
        with pytest.raises(error):
            save(folder, writer_of(2), {"tokenizer.json": Path(__file__)})
    assert contents(old) == before
    assert contents(new) == {}


def test_overwriting_replaces_the_model_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    check_output(tmp_path, overwrite=False)
    save(tmp_path, writer_of(1), {"tokenizer.json": tmp_path / "notes.txt"})
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    with pytest.raises(FileExistsError, match="--overwrite"):
        check_output(tmp_path, overwrite=False)
    check_output(tmp_path, overwrite=True)
    save(tmp_path, writer_of(2), {})
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors", "notes.txt"]
    jax.tree.map(np.testing.assert_array_equal, GPT2.from_pretrained(tmp_path)[1], filled(2))


def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path):
    save(tmp_path, lambda folder: (folder / "adapter_config.json").touch(), {})
    save(tmp_path, writer_of(1), {})
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]
    with pytest.raises(FileExistsError, match="holds a whole model"):
        check_output(tmp_path, overwrite=True, adapter=True)


def test_an_output_under_a_file(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(NotADirectoryError, match="is a file"),
        reserved(tmp_path / "file" / "model"),
    ):
        pass


def test_reserving_a_folder_removes_only_what_a_killed_save_left(tmp_path):
    for name in (".jaxckpt-saving-x1y2z3", ".saving-mine"):
        (tmp_path / name).mkdir()
    (tmp_path / ".jaxckpt.lock").touch()
    with reserved(tmp_path), reserved(tmp_path / "a" / "b"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".saving-mine"]


def test_shards_without_their_index_are_a_model_too(tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(FileExistsError, match="--overwrite"):
        check_output(tmp_path, overwrite=False)


@pytest.mark.parametrize(
    ("saves", "freed", "needed"), [(0, 0, 10), (1, 0, 40), (5, 0, 60), (5, 30, 30)]
)
def test_the_disk_must_hold_a_checkpoint_beside_the_next(
    tmp_path, monkeypatch, saves, freed, needed
):
    usage = types.SimpleNamespace(free=needed)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    check_space(tmp_path, model=10, checkpoint=30, saves=saves, freed=freed)
    usage.free -= 1
    with pytest.raises(OSError, match=f"has {needed - 1} B of free disk space"):
        check_space(tmp_path, model=10, checkpoint=30, saves=saves, freed=freed)
