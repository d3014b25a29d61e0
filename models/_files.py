"""A model's files: found in a folder or on the hub, read a tensor at a time, and written whole."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

Source = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# A shard is held in memory while it is written.
SHARD_SIZE = 4 * 10**9
SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
# How the name of a folder begins while files are written into it.
SCRATCH = ".jaxckpt-saving-"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclasses.dataclass(frozen=True)
class Origin:
    """A local folder, or a model on the hub at some branch, tag or commit."""

    source: Source
    revision: str | None = None

    def locate(self, filename: str) -> Path:
        """Finds one of the model's files, downloading it if need be."""
        folder = Path(self.source).expanduser()
        if folder.is_dir():
            if self.revision is not None:
                raise ValueError(
                    f"{folder} is a folder, so it has no revision {self.revision!r}. "
                    "Drop the revision, or name a hub model."
                )
            if not (folder / filename).is_file():
                raise FileNotFoundError(
                    f"{folder} has no {filename}. Name a folder written by save_pretrained."
                )
            return folder / filename
        if folder.exists():
            raise NotADirectoryError(f"{folder} is a file. Name the folder that holds {filename}.")
        if not (isinstance(self.source, str) and _HUB_NAME.fullmatch(self.source)):
            raise FileNotFoundError(
                f'There is no folder {folder}. Name a folder, or a hub model as "owner/name".'
            )
        return self._download(self.source, filename)

    def _download(self, name: str, filename: str) -> Path:
        try:
            import huggingface_hub
        except ImportError as error:
            raise ImportError(
                f"There is no folder {name}, and downloading it needs huggingface_hub. "
                'Run `pip install ".[hub]"` in the jaxckpt checkout.'
            ) from error
        try:
            return Path(huggingface_hub.hf_hub_download(name, filename, revision=self.revision))
        except Exception as error:  # The client's errors share no base class.
            reason = str(error).strip().partition("\n")[0]
            at = f" at revision {self.revision!r}" if self.revision else ""
            raise FileNotFoundError(
                f"There is no folder {name}, and the hub gave no {filename} for that name{at}. "
                f"Check the name and the connection. ({reason})"
            ) from error

    def weights(self) -> "Tensors":
        """The tensors of model.safetensors, or else of the shards that its index lists."""
        try:
            return Tensors([self.locate(WEIGHTS)])
        except FileNotFoundError as error:
            try:
                index = self.locate(INDEX)
            except FileNotFoundError:
                raise error from None
        listed = read_json(index).get("weight_map")
        names = list(listed.values()) if isinstance(listed, dict) else []
        if not names or not all(isinstance(n, str) and Path(n).name == n for n in names):
            raise ValueError(f"{index} has no weight_map to files beside it. Save the model again.")
        return Tensors([self.locate(name) for name in sorted(set(names))])


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Save it again.") from error
    if not isinstance(stored, dict):
        raise ValueError(f"{path} doesn't hold a JSON object. Save it again.")
    return stored


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes a JSON object, in which NumPy's numbers become Python's."""
    path.write_text(json.dumps(content, indent=2, default=lambda number: number.item()) + "\n")


class Tensors:
    """The tensors of some safetensors files, of which only the headers have been read.

    Attributes:
        shapes: Each tensor's shape, by name.
        dtypes: Its dtype as safetensors spells it, such as "BF16".
    """

    def __init__(self, paths: list[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        self._label = str(paths[0]) if len(paths) == 1 else f"The weights in {paths[0].parent}"
        for path in paths:
            with _opened(path) as file:
                for name in file.offset_keys():
                    if name in self._paths:
                        raise ValueError(
                            f"{name} is in both {self._paths[name]} and {path.name}. "
                            "Take all shards from the same model."
                        )
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self.dtypes[name], self._paths[name] = header.get_dtype(), path

    def __str__(self) -> str:
        return self._label

    def read(self, name: str) -> np.ndarray:
        """One tensor. Its file is mapped only meanwhile, so the pages don't stay in the process."""
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name)

    def digest(self) -> str:
        """A hash of each matrix's first row, which tells two models apart without reading them."""
        total = hashlib.sha256()
        for name in sorted(name for name, shape in self.shapes.items() if len(shape) == 2):
            with _opened(self._paths[name]) as file:
                total.update(file.get_slice(name)[:1].tobytes())
        return total.hexdigest()[:16]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short or is not a safetensors file ({error}). "
            "Download or save it again."
        ) from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes one safetensors file."""
    try:
        safetensors.numpy.save_file(dict(tensors), path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Can't write {path}: {error}") from error


def write_weights(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], limit: int) -> None:
    """Writes model.safetensors, or shards of at most `limit` bytes and their index."""
    groups: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(groups)}.part", held)
        groups.append(list(held))
        held.clear()

    for name, array in tensors:
        if held and array.nbytes + sum(other.nbytes for other in held.values()) > limit:
            flush()
        held[name] = np.ascontiguousarray(array)
        total += array.nbytes
    flush()
    count = len(groups)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for i, name in enumerate(names):
        (folder / f"{i}.part").replace(folder / (name if count > 1 else WEIGHTS))
    if count > 1:
        listed = {key: name for name, group in zip(names, groups, strict=True) for key in group}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": listed})


@contextlib.contextmanager
def staged(folder: Source) -> Iterator[Path]:
    """Yields a scratch folder, whose files move into `folder` only if the block succeeds."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as name:
        scratch = Path(name)
        yield scratch
        written = {path.name: path for path in scratch.iterdir()}
        (usual := scratch / ".mode").touch()
        for path in written.values():
            # safetensors makes files that only their owner can read.
            shutil.copymode(usual, path)
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in written.values():
            path.replace(folder / path.name)
    if WEIGHTS in written or INDEX in written:
        # An earlier model's weights would be read in place of these.
        for path in folder.iterdir():
            is_weights = path.name in (WEIGHTS, INDEX) or SHARD.fullmatch(path.name)
            if is_weights and path.name not in written:
                path.unlink()
