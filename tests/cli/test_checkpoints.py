"""The folder of checkpoints, with a few numbers in place of a model."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxckpt._cli import arrays, checkpoints
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt._cli.layout import alias


def tree_at(step, memory_kind="device"):
    place = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=memory_kind)
    return jax.device_put({"a": np.full(4, step, np.float32), "b": np.full(4, -step)}, place)


def opened(folder):
    return Checkpoints(folder, resume=True, overwrite=False)


def assert_holds(folder, step, memory_kind="device"):
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
        tree_at(0, memory_kind),
    )
    found = opened(folder).restore(like)
    jax.tree.map(np.testing.assert_array_equal, found, tree_at(step))
    assert found["a"].sharding.memory_kind == memory_kind


def test_a_kill_at_any_point_of_a_save_leaves_a_step_and_no_litter(tmp_path, monkeypatch):
    run, kills = opened(tmp_path / "run"), []
    run.save(1, tree_at(1))

    def copied_first(method):
        def wrapper(*args, **kwargs):
            kills.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(kills))))
            return method(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename", "replace"):
            patch.setattr(Path, name, copied_first(getattr(Path, name)))
        run.save(2, tree_at(2))
    steps = []
    for folder in kills:
        resumed = opened(folder)
        resumed.check_nothing_in_the_way()
        resumed.begin()
        steps.append(resumed.record.step)
        assert [path.name for path in (folder / "checkpoints/steps").iterdir()] == [str(steps[-1])]
        assert_holds(folder, steps[-1])
    assert steps == sorted(steps) and set(steps) == {1, 2}


def test_files_that_appear_during_a_run_stay(tmp_path):
    run = opened(tmp_path)
    run.save(1, tree_at(1))
    steps = tmp_path / "checkpoints/steps"
    shutil.copytree(steps / "1", steps / "3")
    (steps / "1/default/notes.txt").write_text("mine")
    mine = {steps / "1/default/notes.txt", *filter(Path.is_file, (steps / "3").rglob("*"))}
    run.save(2, tree_at(2))
    with pytest.raises(OSError, match="has files that are not this run's"):
        run.save(3, tree_at(3))
    assert_holds(tmp_path, 2)
    run.finish()
    assert set(filter(Path.is_file, steps.rglob("*"))) == mine


def test_a_save_that_fails_is_one_line_and_keeps_the_step_before(tmp_path, monkeypatch):
    run = opened(tmp_path)
    run.save(1, tree_at(1))

    def fill_the_disk(folder, tree):
        folder.mkdir()
        raise ValueError("No space left on device\n[source locations]")

    monkeypatch.setattr(checkpoints, "write_arrays", fill_the_disk)
    with pytest.raises(OSError, match=r"\(No space left on device\). .* go on after step 1"):
        run.save(2, tree_at(2))
    assert [path.name for path in (tmp_path / "checkpoints/steps").iterdir()] == ["1"]
    assert_holds(tmp_path, 1)


def test_large_state_goes_in_parts_from_and_to_any_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_PART_SIZE", 16)
    opened(tmp_path).save(1, tree_at(1, "pinned_host"))
    parts = sorted(path.name for path in (tmp_path / "checkpoints/steps/1").iterdir())
    assert parts == ["default", "part-1"]
    for memory_kind in ("device", "pinned_host"):
        assert_holds(tmp_path, 1, memory_kind)


def test_an_alias_shares_the_buffer_but_not_the_object_that_keeps_a_copy():
    x = tree_at(1)["a"]
    (shard,) = alias(x).addressable_shards
    assert shard.data.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert shard.data is not x and shard.data is not x.addressable_shards[0].data
