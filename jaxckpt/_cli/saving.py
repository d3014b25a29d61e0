"""A run's output folder: keeping it to one run, checking it early, and saving a model there."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock

from jaxckpt._base.sizes import format_size
from jaxckpt._cli import tokens
from jaxckpt.models._files import INDEX, SCRATCH, SHARD, WEIGHTS, staged

_MODEL = (WEIGHTS, INDEX, "config.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
_LOCK = ".jaxckpt.lock"


@contextlib.contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keeps other runs out of `folder`. A folder that is made here goes again if it stays empty."""
    paths = (folder, *folder.absolute().parents)
    existing = next(path for path in paths if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"--output {folder}: {existing} is a file. Name a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"--output {folder}: {existing} is read-only. Name another folder.")
    created = paths[: paths.index(existing)]
    folder.mkdir(parents=True, exist_ok=True)
    # The system releases it if the process is killed.
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another run is using --output {folder}. Name another folder, or wait until it ends."
        ) from None
    try:
        for left_by_a_kill in folder.glob(f"{SCRATCH}*"):
            shutil.rmtree(left_by_a_kill)
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()


def check_space(folder: Path, *, model: int, checkpoint: int, saves: int, freed: int) -> None:
    """Fails now, rather than after training, if the disk can't hold what the run will write.

    Args:
        folder: The output.
        model: The bytes of the model's files.
        checkpoint: Those of one checkpoint.
        saves: How many checkpoints the run has in all.
        freed: The bytes of an earlier checkpoint, which the run removes.
    """
    # A checkpoint stays until the next one, or the model, is complete.
    needed = model + checkpoint if saves else model
    if saves > 1:
        needed = max(needed, 2 * checkpoint)
    needed, free = needed - freed, shutil.disk_usage(folder).free
    if needed > free:
        what = "the model and its checkpoints need" if saves else "the model needs"
        raise OSError(
            f"--output {folder} has {format_size(free)} of free disk space, and {what} "
            f"{format_size(needed)}. Free some space, or name a folder on another disk."
        )


def check_output(folder: Path, *, overwrite: bool, adapter: bool = False) -> None:
    """Fails now, rather than after training, if saving to `folder` would lose a model."""
    shards = sorted(path.name for path in folder.iterdir() if SHARD.fullmatch(path.name))
    for name in (*_MODEL, *shards, *_ADAPTER, *tokens.FILES):
        if not (folder / name).exists():
            continue
        if adapter and name in _MODEL:
            raise FileExistsError(
                f"{folder} holds a whole model, which transformers would take for the adapter's "
                "base. Name another --output."
            )
        if not overwrite:
            raise FileExistsError(
                f"{folder} already holds {name}. Name another --output, or pass --overwrite."
            )


def save(folder: Path, write: Callable[[Path], None], tokenizer: Mapping[str, Path]) -> None:
    """Saves what `write` does, and a tokenizer. `folder` is unchanged until all is written."""
    with staged(folder) as scratch:
        write(scratch)
        for name, path in tokenizer.items():
            shutil.copyfile(path, scratch / name)
        written = {path.name for path in scratch.iterdir()}
    # The tokenizer or the adapter of a model that was here before would be taken for this one's.
    for name in {*tokens.FILES, *_ADAPTER} - written:
        (folder / name).unlink(missing_ok=True)
