"""`run.json`: which run a folder of checkpoints belongs to, and which files that run wrote."""

import dataclasses
import datetime
import json
import re
from pathlib import Path
from typing import Any

from jaxckpt._base.files import replacing

FORMAT = 2
# Format 1 listed no files. These are the ones that Orbax wrote for it, whole or half written.
_FILE_OF_FORMAT_1 = re.compile(
    r"(?P<step>\d+)(?P<unfinished>\.orbax-checkpoint-tmp[^/]*)?/"
    r"(_CHECKPOINT_METADATA|commit_success\.txt|default[^/]*/(_METADATA|_sharding"
    r"|commit_success\.txt|manifest\.ocdbt|(array_metadatas|d|ocdbt\.process_\d+)/.+))"
)


@dataclasses.dataclass
class RunRecord:
    """A field's name is its key in the file, and so never changes.

    Attributes:
        date: The day on which the run began, which some chat templates print.
        options: All that decides the weights.
        finished: Whether its model is saved.
        step: The step of its checkpoint, or 0 if it has none.
        parts: For each array of that checkpoint, the folder that holds it, if not "default".
        files: All that the run has written in `steps`. Nothing else there is ever removed.
        first_loss: The loss of its first step.
        may_replace: Whether a model in the output is its own, or is one that it may overwrite.
        may_have_diverged: Whether to accept a lower learning rate on resuming.
        skips_bad_records: Whether it began with records that are refused now.
        format: The format that it was read from.
    """

    date: datetime.date
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    finished: bool = False
    step: int = 0
    parts: dict[str, str] = dataclasses.field(default_factory=dict)
    files: list[str] = dataclasses.field(default_factory=list)
    first_loss: float | None = None
    may_replace: bool = False
    may_have_diverged: bool = False
    skips_bad_records: bool = False
    format: int = FORMAT

    def write(self, path: Path) -> None:
        """Writes the record, whole or not at all."""
        stored = vars(self) | {"format": FORMAT, "date": self.date.isoformat()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(stored, indent=2) + "\n")


def read_record(path: Path, present: list[str]) -> RunRecord:
    """The record at `path`, in any format. `present` are the files in `steps`."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] in (1, FORMAT):
            record = RunRecord(**stored | {"date": datetime.date.fromisoformat(stored["date"])})
            return _migrated(record, present) if record.format == 1 else record
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged, or is not jaxckpt's ({error!r}). Move {path.parent} away, or "
            "name another --output."
        ) from error
    raise ValueError(
        f"{path} has format {stored['format']!r}, and this jaxckpt reads formats up to {FORMAT}. "
        "Resume it with the version that wrote it, or name another --output."
    )


def _migrated(record: RunRecord, present: list[str]) -> RunRecord:
    """Works out from the files what format 1 didn't record."""
    found = [match for name in present if (match := _FILE_OF_FORMAT_1.fullmatch(name))]
    found = [match for match in found if int(match["step"]) <= record.options["--steps"]]
    steps = [int(match["step"]) for match in found if not match["unfinished"]]
    return dataclasses.replace(
        record,
        step=max(steps, default=0),
        files=[match[0] for match in found],
        may_replace=True,
        may_have_diverged=True,
    )
