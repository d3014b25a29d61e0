"""The training loop: steps, held-out losses, progress, checkpoints and stopping."""

import argparse
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from tqdm import tqdm

from jaxckpt import precision
from jaxckpt._cli import processes
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt._cli.data import Batch, Data
from jaxckpt._cli.divergence import JUDGED_BATCHES, Fault, find_fault
from jaxckpt._cli.interrupts import Interrupted
from jaxckpt._cli.steps import Stepper, shortest_for


@dataclasses.dataclass
class TrainingLoop:
    """A run in progress.

    Attributes:
        inputs: From a batch, a step's number and a loss scale, to the loss's other arguments.
        checkpoints: None if there is nowhere to save.
        scaled: Whether the state holds a loss scale.
        vocab: The size of the model's vocabulary.
        done: How many steps `params` and `state` have had.
        first_loss: The loss of the first step, once it is known.
    """

    args: argparse.Namespace
    data: Data
    stepper: Stepper
    inputs: Callable[[Batch, int, float], tuple[Any, ...]]
    checkpoints: Checkpoints | None
    scaled: bool
    vocab: int
    params: Any
    state: Any
    done: int
    first_loss: float | None

    def run(self, received: Callable[[], int]) -> None:
        """Takes the remaining steps, unless `received` gives a signal first.

        Raises:
            FloatingPointError: The weights have diverged.
        """
        args = self.args
        every, first = args.log_every or math.ceil(args.steps / 10), self.done + 1
        self._check_resumed()
        self._evaluate()
        # For each step, its tokens and its seconds.
        timed: list[tuple[int, float]] = []
        silent = jax.process_index() > 0
        bar = tqdm(total=args.steps, initial=self.done, unit="step", leave=False, disable=silent)
        with bar:
            while self.done < args.steps:
                self._stop_if_asked(received())
                start = time.perf_counter()
                batch = self.data.batch(self.done + 1, args.batch_size)
                loss = self._step(batch)
                timed.append((batch.lengths.sum(), time.perf_counter() - start))
                speed = f"{_speed(timed[-21:]):,.0f} tokens/s"
                bar.set_postfix_str(f"loss {loss:.3f}, {speed}", refresh=False)
                bar.update()
                if self.done in (first, args.steps) or self.done % every == 0:
                    self._say(f"loss {loss:.5f}")
                if self.checkpoints and self._is_due(args.save_every):
                    self._save(self.checkpoints)
                if self.done == args.steps or self._is_due(args.eval_every):
                    self._evaluate()
        if args.output and (fault := self._fault()):
            self._diverged(fault.words)
        if timed:
            print(f"Speed: {_speed(timed):,.1f} tokens/s")
        if self.scaled:
            print(f"Steps skipped for overflow: {precision.loss_scale_state(self.state).skipped}")

    def _step(self, batch: Batch) -> float:
        scale = float(precision.loss_scale_state(self.state).scale) if self.scaled else 1.0
        length = shortest_for(batch.lengths.max(), self.stepper.lengths)
        inputs = self.inputs(batch.at(length), self.done + 1, scale)
        self.params, self.state, loss = self.stepper.step(length, self.params, self.state, *inputs)
        self.done += 1
        if not math.isfinite(loss):
            self._diverged(f"the loss is {loss}")
        if self.done == 1:
            self.first_loss = loss
        return loss

    def _loss_on(self, batch: Batch) -> float:
        inputs = self.inputs(batch.at(self.stepper.evaluated_length), 0, 1.0)
        return self.stepper.evaluate(self.params, *inputs)

    def _evaluate(self) -> None:
        if self.data.held_out:
            batches = self.data.held_out_batches(self.args.batch_size)
            loss = sum(share * self._loss_on(batch) for batch, share in batches)
            self._say(f"held-out loss {loss:.5f}")
            if not math.isfinite(loss):
                self._diverged(f"the held-out loss is {loss}")

    def _fault(self) -> Fault | None:
        batches = self.data.first_batches(min(self.done, JUDGED_BATCHES), self.args.batch_size)
        losses = map(self._loss_on, batches)
        return find_fault(self.params, losses, self.first_loss or 0.0, self.vocab)

    def _check_resumed(self) -> None:
        """Format 1 kept a checkpoint whatever its weights were, and no rate can mend those."""
        if not (self.checkpoints and self.done and self.checkpoints.record.may_have_diverged):
            return
        if (fault := self._fault()) and not fault.may_pass:
            raise FloatingPointError(
                f"The checkpoint of step {self.done} has diverged: {fault.words}. Lower "
                "--learning-rate, and start again with --overwrite and no --resume."
            )

    def _diverged(self, why: str) -> NoReturn:
        fix = "Lower --learning-rate, or use a wider --dtype."
        if self.checkpoints:
            self.checkpoints.note(may_have_diverged=True)
            if saved := self.checkpoints.record.step:
                fix = f"Lower --learning-rate, and pass --resume to go on after step {saved}."
        raise FloatingPointError(
            f"Training has diverged at step {self.done}: {why}. The model was not saved. {fix}"
        )

    def _stop_if_asked(self, number: int) -> None:
        # All processes stop at the same step, whichever of them got the signal.
        if not (number := processes.greatest(number)):
            return
        if not self.checkpoints:
            fix = "Nothing was saved: that takes an --output, the same in all processes."
        elif not self.done:
            fix = "There was nothing to save."
        else:
            self._save(self.checkpoints, is_last_chance=True)
            fix = f"It is saved in {self.checkpoints.folder}. Add --resume to go on."
        raise Interrupted(number, f"after step {self.done}. {fix}")

    def _save(self, checkpoints: Checkpoints, *, is_last_chance: bool = False) -> None:
        """A checkpoint replaces the one before, so diverged weights never become one."""
        fault = self._fault()
        if fault and not fault.may_pass:
            self._diverged(fault.words)
        if fault and not is_last_chance:
            self._say(f"no checkpoint is saved, as {fault.words}")
            return
        checkpoints.note(first_loss=self.first_loss, may_have_diverged=bool(fault))
        checkpoints.save(self.done, {"params": self.params, "state": self.state})

    def _is_due(self, every: int | None) -> bool:
        return bool(every) and self.done % every == 0 and self.done < self.args.steps

    def _say(self, text: str) -> None:
        tqdm.write(f"step {self.done:>{len(str(self.args.steps))}}  {text}")
        sys.stdout.flush()


def _speed(timed: list[tuple[int, float]]) -> float:
    """Tokens a second, without padding. The first step touches its memory for the first time."""
    tokens, seconds = np.sum(timed[1:] or timed, axis=0)
    return tokens / seconds
