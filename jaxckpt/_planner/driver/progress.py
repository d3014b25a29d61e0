"""What surrounds a long search: a line that shows its stage, and a quieter cycle collector."""

import contextlib
import contextvars
import gc
import sys
from collections.abc import Iterator

from tqdm.auto import tqdm

from jaxckpt._planner import tuning
from jaxckpt._planner.driver.faults import log

_bar = contextvars.ContextVar[tqdm | None]("progress", default=None)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Shows each stage on stderr, once planning has taken a while."""
    if _bar.get() is not None:
        yield
        return
    layout, delay = "jaxckpt: {desc} [{elapsed}]", tuning.PATIENCE
    with tqdm(delay=delay, bar_format=layout, file=sys.stderr, leave=False, mininterval=0) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Runs Python's cycle collector less often inside the block.

    Planning makes millions of small objects that stay alive, and each full collection visits all.
    """
    young, *older = before = gc.get_threshold()
    gc.set_threshold(young and max(young, tuning.OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def say(stage: str) -> None:
    """Logs a stage of planning, and shows it if `progress` does."""
    log.info("%s", stage)
    if (bar := _bar.get()) is not None:
        bar.set_description_str(stage, refresh=False)
        bar.update()
