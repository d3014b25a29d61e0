import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxckpt._cli.saving import check_output, save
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
    with pytest.raises(NotADirectoryError, match="is a file"):
        check_output(tmp_path / "file" / "model", overwrite=True)
