"""Running the command in this process, and reading what it prints."""

import contextlib
import functools
import io
import re
import signal
import tempfile

import jax
import numpy as np

from jaxckpt._cli import main
from jaxckpt._cli.data import Data
from jaxckpt.models import GPT2

NEW = ["--layers", "1", "--width", "32", "--seq-len", "64", "--batch-size", "8", "--steps", "12"]
NEW += ["--held-out", "0"]
TINY = [*NEW, "--steps", "3"]


def run(*arguments):
    """Returns the exit status and everything printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return status, printed.getvalue()


def train(*options):
    return run("train", "--log-every", "1", *options)


def signal_at(monkeypatch, at, *numbers):
    batch = Data.batch

    def interrupted(self, step, size):
        for number in numbers * (step == at):
            signal.raise_signal(number)
        return batch(self, step, size)

    monkeypatch.setattr(Data, "batch", interrupted)


def losses(status, printed):
    assert status == 0, printed
    return [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", printed)]


def held_out_losses(printed):
    return [float(loss) for loss in re.findall(r"step +\d+  held-out loss (\S+)", printed)]


@functools.cache
def trained_alone():
    """The loss curve and the weights of `TINY` on one device, without a plan."""
    with tempfile.TemporaryDirectory() as folder:
        curve = losses(*train(*TINY, "--devices", "1", "--budget", "none", "--output", folder))
        return curve, GPT2.from_pretrained(folder)[1]


def assert_same_weights(folder, expected):
    """Adam turns the rounding noise of a zero gradient into a step, so a few entries may differ."""
    found = GPT2.from_pretrained(folder)[1]
    gaps = np.concatenate(jax.tree.leaves(jax.tree.map(np.subtract, found, expected)), axis=None)
    assert np.mean(np.abs(gaps) > 1e-5) < 0.01
