"""The checkpoints of a run, in the folder `checkpoints` of its output.

`run.json` says which run they belong to, and beside it Orbax keeps the latest step. A kill at any
moment leaves a folder that can be resumed:

- `run.json` is written whole, before any step, and only once an earlier run's steps are gone.
- Orbax renames a step into place when it is complete, and only then deletes the one before.
- The run is marked as finished after its model is saved, and before its last step is deleted.
"""

import datetime
import functools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxckpt._base.files import replacing
from jaxckpt._cli import processes

FORMAT = 1


class Checkpoints:
    """Where a run saves its progress.

    Attributes:
        date: The day on which the run began, which some chat templates print.
        finished: Whether the run that is resumed has already saved its model.
    """

    def __init__(self, output: Path, *, resume: bool, overwrite: bool) -> None:
        self.folder = output.absolute() / "checkpoints"
        self._record, self._steps = self.folder / "run.json", self.folder / "steps"
        stored = self._read() if self._record.exists() and (resume or not overwrite) else None
        if stored and not resume and not stored["finished"] and self._has_a_step():
            raise FileExistsError(
                f"{output} holds the checkpoint of an unfinished run. Pass --resume to go on with "
                "it, or --overwrite to start again."
            )
        self._resumed = stored if resume else None
        self._options: dict[str, Any] = {}
        self._begun = self.resuming
        self.finished = bool(self._resumed and self._resumed["finished"])
        self.date = self._resumed["date"] if self._resumed else datetime.date.today()

    @property
    def resuming(self) -> bool:
        """Whether there is a run to go on with, so that what is in the output is its own."""
        return self._resumed is not None

    def claim(self, options: Mapping[str, Any]) -> None:
        """Takes the options that decide the weights, which must be those of a resumed run."""
        self._options = dict(options)
        before = self._resumed["options"] if self._resumed else self._options
        changes = [
            f"{name} was {_shown(before.get(name))}, and is now {_shown(value)}"
            for name, value in options.items()
            if before.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"--resume needs the options of the run in {self.folder.parent}: "
                f"{'; '.join(changes)}. Use those, or start again with --overwrite and no --resume."
            )

    def begin(self) -> None:
        """Makes the folder this run's, unless it already is."""
        if not self._begun:
            self._begun = True
            if jax.process_index() == 0:
                self._record.unlink(missing_ok=True)
                self._delete_steps()
                self._write(finished=False)
            processes.wait_for_all()

    def save(self, step: int, tree: Any) -> None:
        """Saves arrays from wherever they live, in place of the step before."""
        self.begin()
        if step != self._manager.latest_step():
            self._manager.save(step, args=_orbax().args.StandardSave(_by_name(tree)), force=True)

    def latest(self) -> int:
        """The step to go on from, which is 0 if none was saved."""
        return (self._manager.latest_step() or 0) if self.resuming and self._has_a_step() else 0

    def restore(self, step: int, like: Any) -> Any:
        """Reads a step's arrays straight into the shardings of `like`."""
        wanted = _by_name(like)
        try:
            found = self._manager.restore(step, args=_orbax().args.StandardRestore(wanted))
        except Exception as error:  # Orbax and TensorStore share no base class.
            reason = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"Step {step} in {self.folder} can't be read ({reason}). Restore the folder from "
                "a copy, or start again with --overwrite and no --resume."
            ) from error
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def finish(self) -> None:
        """Once the model is saved: frees the disk, and leaves a record that --resume accepts."""
        if jax.process_index() > 0:
            return
        if self._begun:
            self._write(finished=True)
            for scratch in self.folder.parent.glob(".saving-*"):
                shutil.rmtree(scratch)
        elif self._record.exists():
            self._record.unlink()
        else:
            return
        self._delete_steps()

    @functools.cached_property
    def _manager(self) -> Any:
        # Saving in the background would hold a second copy of the state.
        options = _orbax().CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        return _orbax().CheckpointManager(self._steps, options=options)

    def _has_a_step(self) -> bool:
        return any(path.name.isdigit() for path in self._steps.glob("*"))

    def _delete_steps(self) -> None:
        if self._steps.exists():
            shutil.rmtree(self._steps)

    def _read(self) -> dict[str, Any]:
        fix = "Start again with --overwrite and no --resume."
        try:
            stored = json.loads(self._record.read_bytes())
            if stored["format"] == FORMAT:
                date = datetime.date.fromisoformat(stored["date"])
                return {
                    "date": date,
                    "finished": stored["finished"],
                    "options": {**stored["options"]},
                }
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._record} is damaged ({error!r}). {fix}") from error
        raise ValueError(
            f"{self._record} has format {stored['format']!r}, and this jaxckpt reads format "
            f"{FORMAT}. Resume it with the version that wrote it."
        )

    def _write(self, *, finished: bool) -> None:
        stored = {"format": FORMAT, "date": self.date.isoformat(), "finished": finished}
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._record) as scratch:
            scratch.write_text(json.dumps(stored | {"options": self._options}, indent=2) + "\n")


def _orbax() -> Any:
    # It takes seconds and memory to import, which a run that never saves shouldn't spend.
    import orbax.checkpoint

    return orbax.checkpoint


def _by_name(tree: Any) -> dict[str, Any]:
    """The leaves by their paths, so that the files don't depend on optax's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}


def _shown(value: Any) -> str:
    return "not given" if value is None else str(value)
