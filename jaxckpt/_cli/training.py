"""The run behind `jaxckpt train`: check, plan, load, step, save."""

import argparse
import contextlib
import functools
import io
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxckpt
from jaxckpt._base.sizes import format_size, nbytes
from jaxckpt._cli import interrupts, processes, saving
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt._cli.data import Batch, Data, longest
from jaxckpt._cli.divergence import JUDGED_BATCHES
from jaxckpt._cli.layout import Layout, put, shaped
from jaxckpt._cli.learners import GPT2Learner, Learner, count_parameters, learner_of, loss_of
from jaxckpt._cli.loop import TrainingLoop
from jaxckpt._cli.optimizer import adamw, initial_state
from jaxckpt._cli.options import dtype_policy
from jaxckpt._cli.reading import TEXT_HASH, read_data
from jaxckpt._cli.steps import Stepper, Task, WithinBudget, WithinMemory
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin

# The options that decide the weights, which a resumed run must keep.
_DECISIVE = ("steps", "batch_size", "learning_rate", "seed", "lora_rank", "lora_alpha", "bits")
_DECISIVE += ("layers", "width", "held_out")
# The others on which processes must agree. Their paths may differ.
_SHARED = ("budget", "memory", "host_memory", "sharding", "save_every", "eval_every", "resume")
# On the disk, for headers, configs and Orbax's own files.
_SMALL_FILES = 1 << 18


class _Run(NamedTuple):
    """All that can be read and checked before anything is compiled.

    Attributes:
        weights: The shapes of the trained weights, and of the frozen ones.
        notes: What to say about the data and the options.
    """

    dtypes: Any
    learner: Learner
    weights: tuple[Any, tuple[Any, ...]]
    tokenizer: Tokenizer
    data: Data
    notes: list[str]
    plan: Any
    checkpoints: Checkpoints | None


def train(args: argparse.Namespace, default_batch_size: int) -> None:
    """Trains with the options of `jaxckpt train`. Only the first process prints and saves."""
    layout = Layout.over(processes.join(args), args.sharding)
    args.batch_size = layout.batch_size(args.batch_size, default_batch_size)
    args.output = args.output and args.output.expanduser()
    with contextlib.ExitStack() as stack:
        if jax.process_index() > 0:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        with processes.in_agreement():
            if args.output and jax.process_index() == 0:
                stack.enter_context(saving.reserved(args.output))
        run = _check(args)
        if run.checkpoints and run.checkpoints.record.finished:
            run.checkpoints.finish()
            print(f"The run in {args.output} has finished. There is nothing to resume.")
            return
        _describe(args, run, layout)
        loop = _start(args, run, layout)
        with interrupts.deferred() as received:
            if run.checkpoints and (args.save_every or args.resume):
                run.checkpoints.begin()
            loop.run(received)
            loop.state = None
            if args.output:
                _save(args, run, loop.params)
        _print_peak()


def _check(args: argparse.Namespace) -> _Run:
    with processes.in_agreement() as shared:
        dtypes = dtype_policy(args.dtype)
        checkpoints = args.output and _checkpoints(args)
        plan = args.plan and jaxckpt.Plan.load(args.plan.expanduser())
        learner = learner_of(args, dtypes.compute_dtype)
        origin = None if args.pretrained is None else Origin(args.pretrained, args.revision)
        tokenizer = Tokenizer(origin, learner.model.config.vocab_size)
        data, notes = read_data(args, tokenizer, learner.limit, checkpoints and checkpoints.record)
        if args.epochs:
            args.steps = data.steps_for(args.epochs, args.batch_size)

        options = _flags(args, _DECISIVE) | {"--seq-len": data.length}
        options |= {"--dtype": str(dtypes.compute_dtype), TEXT_HASH: data.digest()}
        options["the hash of --pretrained"] = origin and origin.weights().digest()
        if checkpoints:
            notes += checkpoints.claim(options)
        run = _Run(dtypes, learner, learner.shapes(), tokenizer, data, notes, plan, checkpoints)
        if checkpoints and not checkpoints.record.finished and jax.process_index() == 0:
            _check_space(args, run, checkpoints)
        shared |= options | _flags(args, _SHARED) | {"the model": learner.model.config}
        shared |= {"--output": bool(args.output), "--plan": bool(plan)}
        if args.save_every or args.resume:
            shared["--output"] = checkpoints and checkpoints.folder
    # Each process writes its own shards of a checkpoint, so they must share the folder.
    if not processes.all_have(checkpoints and checkpoints.folder):
        return run._replace(checkpoints=None)
    return run


def _checkpoints(args: argparse.Namespace) -> Checkpoints:
    checkpoints = Checkpoints(args.output, resume=args.resume, overwrite=args.overwrite)
    if jax.process_index() == 0 and not checkpoints.record.finished:
        overwrite = checkpoints.record.may_replace
        saving.check_output(args.output, overwrite=overwrite, adapter=bool(args.lora_rank))
        if args.save_every or args.resume:
            checkpoints.check_nothing_in_the_way()
    return checkpoints


def _check_space(args: argparse.Namespace, run: _Run, checkpoints: Checkpoints) -> None:
    trained = sum(map(nbytes, jax.tree.leaves(run.weights[0])))
    copied = sum(path.stat().st_size for path in run.tokenizer.files.values())
    done = checkpoints.record.step
    saves = (args.steps - 1) // args.save_every - done // args.save_every if args.save_every else 0
    saving.check_space(
        args.output,
        model=trained + copied + _SMALL_FILES,
        checkpoint=3 * trained + _SMALL_FILES,  # With AdamW's two moments.
        saves=saves + 1 if done else saves,
        # A run that keeps no checkpoints removes an earlier one only at its end.
        freed=checkpoints.reclaimable_bytes() if args.save_every or args.resume else 0,
    )


def _flags(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": getattr(args, name) for name in names}


def _describe(args: argparse.Namespace, run: _Run, layout: Layout) -> None:
    trained, frozen = map(count_parameters, run.weights)
    size, data = f"{trained:,} parameters", run.data
    if frozen:
        size += f" in an adapter, beside {frozen:,} frozen ones"
    if args.bits:
        size += f" in {args.bits} bits"
    print(f"Model: {args.pretrained or 'new GPT-2'}, {size}, {run.dtypes.compute_dtype}")
    held = f", and {len(data.held_out):,} more sequences held out" if data.held_out else ""
    print(f"Text: {data}, in batches of {args.batch_size} x {data.length}{held}")
    print(data.coverage(args.steps, args.batch_size))
    for note in run.notes:
        print(note)
    if layout.mesh.size > 1:
        hosts = f", in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        print(f"Spread over {layout}{hosts}")
    sys.stdout.flush()


def _start(args: argparse.Namespace, run: _Run, layout: Layout) -> TrainingLoop:
    """Plans the step, and puts the weights and the optimizer's state where it wants them."""
    learner, data, scaled = run.learner, run.data, run.dtypes.needs_loss_scaling
    optimizer = adamw(args.learning_rate, args.steps, scaled=scaled)
    key_at = jax.jit(
        lambda step: jax.random.fold_in(jax.random.key(args.seed), step),
        out_shardings=layout.of_batch(np.float32(1)),
    )

    def fresh(batch: Batch, step: int, scale: float) -> tuple[Any, ...]:
        # `jaxckpt plan` gives a GPT-2 tokens alone, and its plans must fit.
        alone = isinstance(learner, GPT2Learner) and data.is_prose
        given = batch.tokens if alone else (batch.tokens, batch.weights)
        return put(given, layout.of_batch), key_at(step), put(np.float32(scale), layout.of_batch)

    trained, frozen_shapes = shaped(run.weights, layout.of_weights)
    state_shapes = shaped(jax.eval_shape(optimizer.init, trained), layout.of_weights)
    first = data.batch(1, args.batch_size)

    def shapes_at(length: int) -> tuple[Any, ...]:
        given = shaped(fresh(first.at(length), 0, 1), layout.of_batch)
        return trained, state_shapes, *given, *frozen_shapes

    loss, lengths = layout.pin(loss_of(learner)), data.lengths(args.steps, args.batch_size)
    held_out_loss = _held_out_loss(run, layout, loss)
    task = Task(loss, held_out_loss, optimizer, shapes_at, lengths, _longest_evaluated(args, data))
    stepper = _stepper(args, run, task)

    places, record = stepper.places(), run.checkpoints and run.checkpoints.record
    done, params, state = record.step if record else 0, None, None
    with processes.in_agreement() as shared:
        shared["the step to resume from"] = done
        frozen = learner.load_frozen(places[5:])
        if not done:
            params = learner.load_trained(places[0], args.seed)
            state = initial_state(optimizer, trained, places[1])
    if run.checkpoints and done:
        like = jax.tree.map(
            lambda s, at: s.update(sharding=at), (trained, state_shapes), places[:2]
        )
        restored = run.checkpoints.restore({"params": like[0], "state": like[1]})
        params, state = restored["params"], restored["state"]
        print(f"Resumed after step {done}")

    def inputs(batch: Batch, step: int, scale: float) -> tuple[Any, ...]:
        return *fresh(batch, step, scale), *frozen

    stepper.prepare(params, lambda length: inputs(first.at(length), 0, 1))
    if len(stepper.lengths) > 1:
        listed = ", ".join(map(str, stepper.lengths))
        print(f"Each batch is padded to the first of these lengths that holds it: {listed}")
    return TrainingLoop(
        args=args,
        data=data,
        stepper=stepper,
        inputs=inputs,
        checkpoints=run.checkpoints,
        scaled=scaled,
        vocab=learner.model.config.vocab_size,
        params=params,
        state=state,
        done=done,
        first_loss=record.first_loss if record else None,
    )


def _held_out_loss(run: _Run, layout: Layout, loss: Any) -> Any:
    if not run.data.held_out:
        return None
    config: Any = run.learner.model.config
    is_gpt2 = isinstance(run.learner, GPT2Learner)
    if is_gpt2 and (config.embd_pdrop or config.attn_pdrop or config.resid_pdrop):
        return layout.pin(loss_of(run.learner, train=False))
    return loss


def _longest_evaluated(args: argparse.Namespace, data: Data) -> int:
    """Of the held-out sequences, and of those by which weights are judged before they are saved."""
    judged = data.first_batches(JUDGED_BATCHES if args.output else 0, args.batch_size)
    return max([longest(data.held_out), *(int(batch.lengths.max()) for batch in judged)])


def _stepper(args: argparse.Namespace, run: _Run, task: Task) -> Stepper:
    plan, is_gpt2 = run.plan, isinstance(run.learner, GPT2Learner)
    is_whole = plan and not isinstance(plan, jaxckpt.Plan)
    if plan and is_gpt2 and not run.data.is_prose:
        print("--plan is for a GPT-2 on plain text, so these records are planned in its memory.")
        if is_whole:
            return WithinMemory(task, memory=plan.budget)
        return WithinBudget(task, plan.budget, None)
    if is_whole:
        return WithinMemory(task, plan=plan)
    if args.memory or args.host_memory or not (is_gpt2 or args.budget or plan):
        limits = {"memory": args.memory or "auto", "host_memory": args.host_memory or "auto"}
        return WithinMemory(task, **limits)
    return WithinBudget(task, args.budget, plan)


def _save(args: argparse.Namespace, run: _Run, params: Any) -> None:
    if jax.process_count() > 1:
        params = processes.fetch(params)
    if run.checkpoints:
        # If the process is killed from here on, the files that it leaves are the run's own.
        run.checkpoints.note(may_replace=True)
    if jax.process_index() == 0:
        saving.save(args.output, functools.partial(run.learner.save, params), run.tokenizer.files)
    if run.checkpoints:
        run.checkpoints.finish()
    print(f"Saved to {args.output}")


def _print_peak() -> None:
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"Process peak: {format_size(peak if sys.platform == 'darwin' else 1024 * peak)}")
