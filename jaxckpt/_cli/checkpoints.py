"""The checkpoints of a run, in the folder `checkpoints` of its output.

`run.json` describes the run, and `steps/40` holds its arrays after step 40. A file is removed only
if `run.json` lists it. A kill at any moment leaves a folder that can be resumed, as step 60 is
saved in this order:

1. The arrays are written to `steps/60.jaxckpt-tmp`.
2. `run.json` lists their files too, and the folder is renamed to `steps/60`.
3. `run.json` names step 60, and then the files of step 40 are removed.

The run is marked as finished after its model is saved, and before its last step is removed.
"""

import contextlib
import datetime
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxckpt._cli import processes
from jaxckpt._cli.arrays import read_arrays, write_arrays
from jaxckpt._cli.run_record import RunRecord, read_record

_UNFINISHED = ".jaxckpt-tmp"
_RATE = "--learning-rate"


class Checkpoints:
    """Where a run saves its progress. Only the first process changes the record or removes files.

    Attributes:
        resuming: Whether there is a run to go on with.
        record: That run's record, or else a new one.
    """

    def __init__(self, output: Path, *, resume: bool, overwrite: bool) -> None:
        self.folder = output.absolute() / "checkpoints"
        self._path, self._steps = self.folder / "run.json", self.folder / "steps"
        stored = read_record(self._path, _files_in(self._steps)) if self._path.exists() else None
        if stored and stored.step and not (stored.finished or resume or overwrite):
            raise FileExistsError(
                f"{output} holds the checkpoint of an unfinished run. Pass --resume to go on with "
                "it, or --overwrite to start again."
            )
        if stored and resume:
            self.record = stored
        else:
            # The earlier run's files go once this one begins.
            self.record = RunRecord(datetime.date.today(), files=stored.files if stored else [])
        self.resuming = self._begun = self.record is stored
        self.record.may_replace |= overwrite

    def check_nothing_in_the_way(self) -> None:
        """Refuses a folder that has other files where this run may put a step."""
        found = [path for path in (self.folder, self._steps) if path.is_file()]
        for name in sorted(set(_files_in(self._steps)) - set(self.record.files)):
            if name.partition("/")[0].isdigit():
                found.append(self._steps / name)
        if found:
            raise FileExistsError(
                f"{found[0]} is not this run's, and is where it keeps its checkpoints. Move that "
                "away, or name another --output."
            )

    def claim(self, options: Mapping[str, Any]) -> list[str]:
        """Takes the options that decide the weights, and returns notes on any change.

        Those of a resumed run must stay the same, unless it has diverged.
        """
        record, before = self.record, self.record.options
        record.options = dict(options)
        diverged = record.may_have_diverged and not record.finished
        if not self.resuming or (diverged and not record.step):
            return []
        changes = {
            name: f"{name} was {_shown(before.get(name))}, and is now {_shown(value)}"
            for name, value in options.items()
            if before.get(name) != value
        }
        notes = [changes.pop(_RATE)] if diverged and options[_RATE] < before[_RATE] else []
        if changes:
            raise ValueError(
                f"--resume needs the options of the run in {self.folder.parent}: "
                f"{'; '.join(changes.values())}. Use those, or start again with --overwrite and "
                "no --resume."
            )
        return notes

    def reclaimable_bytes(self) -> int:
        """The size of the files that this run will remove."""
        names = set(_files_in(self._steps)).intersection(self.record.files)
        paths = [self._steps / name for name in names]
        for folder in self._unfinished():
            paths += folder.rglob("*")
        return sum(path.lstat().st_size for path in paths)

    def begin(self) -> None:
        """Makes the folder this run's."""
        self._begun = True
        self._prune()
        processes.wait_for_all()

    def note(self, **fields: Any) -> None:
        """Changes the record. It is written only if the run has begun to use the folder."""
        vars(self.record).update(fields)
        if self._begun and jax.process_index() == 0:
            self.record.write(self._path)

    def save(self, step: int, tree: Any) -> None:
        """Saves arrays from wherever they live, in place of the step before."""
        if step == self.record.step:
            return
        self.begin()
        scratch = self._steps / f"{step}{_UNFINISHED}"
        try:
            parts = write_arrays(scratch, tree)
            if jax.process_index() == 0:
                self._move_into_place(scratch, step)
        except Exception as error:  # Orbax and TensorStore share no base class.
            shutil.rmtree(scratch, ignore_errors=True)
            kept = f"after step {self.record.step}" if self.record.step else "from the start"
            raise OSError(
                f"Step {step} can't be saved in {self.folder} ({_reason(error)}). Make room "
                f"there, and pass --resume to go on {kept}."
            ) from error
        self.record.step, self.record.parts = step, parts
        self._prune()
        processes.wait_for_all()

    def restore(self, like: Any) -> Any:
        """Reads the checkpoint's arrays into the shardings of `like`."""
        step = self.record.step
        try:
            return read_arrays(self._steps / str(step), like, self.record.parts)
        except Exception as error:  # Orbax and TensorStore share no base class.
            raise ValueError(
                f"Step {step} in {self.folder} can't be read ({_reason(error)}). Restore the "
                "folder from a copy, or start again with --overwrite and no --resume."
            ) from error

    def finish(self) -> None:
        """Once the model is saved: frees the disk, and leaves a record that --resume accepts."""
        if self._begun or self._path.exists():
            self.record.finished, self.record.step, self.record.parts = True, 0, {}
            self._prune()

    def _move_into_place(self, scratch: Path, step: int) -> None:
        target = self._steps / str(step)
        if target.is_file() or _files_in(target):
            raise FileExistsError(f"{target} has files that are not this run's")
        self.note(files=self.record.files + [f"{step}/{name}" for name in _files_in(scratch)])
        scratch.rename(target)

    def _prune(self) -> None:
        """Writes the record, and removes the files that it lists but no longer needs."""
        if jax.process_index() > 0:
            return
        self.record.write(self._path)
        ours = set(_files_in(self._steps)).intersection(self.record.files)
        step = self.record.step
        kept = {name for name in ours if step and name.startswith(f"{step}/")}
        for name in ours - kept:
            (self._steps / name).unlink()
        for top in {name.partition("/")[0] for name in set(self.record.files) - kept}:
            _remove_empty_folders(self._steps / top)
        for folder in self._unfinished():
            shutil.rmtree(folder)
        with contextlib.suppress(OSError):
            self._steps.rmdir()
        self.record.files = sorted(kept)
        self.record.write(self._path)

    def _unfinished(self) -> list[Path]:
        return list(self._steps.glob(f"*{_UNFINISHED}"))


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in paths]


def _remove_empty_folders(top: Path) -> None:
    for path in (*sorted(top.rglob("*"), reverse=True), top):
        with contextlib.suppress(OSError):
            path.rmdir()


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _shown(value: Any) -> str:
    return "not given" if value is None else str(value)
