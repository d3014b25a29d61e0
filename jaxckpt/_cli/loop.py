"""The training loop: steps, held-out losses, progress, checkpoints and stopping."""

import argparse
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxckpt import precision
from jaxckpt._cli import processes
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt._cli.data import Batch, Data
from jaxckpt._cli.interrupts import Interrupted
from jaxckpt._cli.steps import Stepper


@dataclasses.dataclass
class Loop:
    """A run in progress.

    Attributes:
        inputs: From a batch, a step's number and a loss scale, to the loss's other arguments.
        checkpoints: None if there is nowhere to save.
        scaled: Whether the state holds a loss scale.
        done: How many steps `params` and `state` have had.
    """

    args: argparse.Namespace
    data: Data
    stepper: Stepper
    inputs: Callable[[Batch, int, float], tuple[Any, ...]]
    checkpoints: Checkpoints | None
    scaled: bool
    params: Any
    state: Any
    done: int

    def run(self, received: Callable[[], int]) -> None:
        """Takes the remaining steps, unless `received` gives a signal first."""
        args, seconds = self.args, []
        tokens = args.batch_size * self.data.length
        every, first = args.log_every or math.ceil(args.steps / 10), self.done + 1
        self._evaluate()
        silent = jax.process_index() > 0
        bar = tqdm(total=args.steps, initial=self.done, unit="step", leave=False, disable=silent)
        with bar:
            while self.done < args.steps:
                self._stop_if_asked(received())
                start = time.perf_counter()
                loss = self._step()
                seconds.append(time.perf_counter() - start)
                speed = f"{tokens / np.mean(seconds[1:][-20:] or seconds):,.0f} tokens/s"
                bar.set_postfix_str(f"loss {loss:.3f}, {speed}", refresh=False)
                bar.update()
                if self.done in (first, args.steps) or self.done % every == 0:
                    self._say(f"loss {loss:.5f}")
                if self.checkpoints and self._is_due(args.save_every):
                    self._save(self.checkpoints)
                if self.done == args.steps or self._is_due(args.eval_every):
                    self._evaluate()
        if seconds:
            # The first step also compiles, and touches its memory for the first time.
            print(f"Speed: {tokens / np.mean(seconds[1:] or seconds):,.1f} tokens/s")
        if self.scaled:
            print(f"Steps skipped for overflow: {precision.loss_scale_state(self.state).skipped}")

    def _step(self) -> float:
        step = self.done + 1
        scale = float(precision.loss_scale_state(self.state).scale) if self.scaled else 1.0
        inputs = self.inputs(self.data.batch(step, self.args.batch_size), step, scale)
        self.params, self.state, loss = self.stepper.step(self.params, self.state, *inputs)
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss} at step {step}. Lower --learning-rate, or use a wider "
                "--dtype. The model was not saved."
            )
        self.done = step
        return loss

    def _evaluate(self) -> None:
        if self.data.held_out:
            loss = sum(
                share * self.stepper.evaluate(self.params, *self.inputs(batch, 0, 1.0))
                for batch, share in self.data.held_out_batches(self.args.batch_size)
            )
            self._say(f"held-out loss {loss:.5f}")

    def _stop_if_asked(self, number: int) -> None:
        # All processes stop at the same step, whichever of them got the signal.
        if not (number := processes.greatest(number)):
            return
        if not self.checkpoints:
            fix = "Nothing was saved: that takes an --output, the same in all processes."
        else:
            self._save(self.checkpoints)
            fix = f"It is saved in {self.checkpoints.folder}. Add --resume to go on."
        raise Interrupted(number, f"after step {self.done}. {fix}")

    def _save(self, checkpoints: Checkpoints) -> None:
        checkpoints.save(self.done, {"params": self.params, "state": self.state})

    def _is_due(self, every: int | None) -> bool:
        return bool(every) and self.done % every == 0 and self.done < self.args.steps

    def _say(self, text: str) -> None:
        tqdm.write(f"step {self.done:>{len(str(self.args.steps))}}  {text}")
        sys.stdout.flush()
