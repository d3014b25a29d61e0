"""Saving a trained model whole or not at all."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxckpt._cli import tokens
from jaxckpt.models._files import INDEX, WEIGHTS, staged

_MODEL = (WEIGHTS, INDEX, "config.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")


def check_output(folder: Path, *, overwrite: bool, adapter: bool = False) -> None:
    """Fails now, rather than after training, if saving to `folder` would fail or lose a model."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"--output {folder}: {existing} is a file. Name a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"--output {folder}: {existing} is read-only. Name another folder.")
    for name in (*_MODEL, *_ADAPTER, *tokens.FILES):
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
