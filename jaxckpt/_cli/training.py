"""The run behind `jaxckpt train`: check, plan, load, step, save."""

import argparse
import contextlib
import datetime
import functools
import io
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxckpt
from jaxckpt._base.sizes import format_size
from jaxckpt._cli import interrupts, processes, records
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt._cli.data import Batch, Data, of_records, of_text
from jaxckpt._cli.layout import Layout, put, shaped
from jaxckpt._cli.learners import GPT2Learner, Learner, count_parameters, learner_of, loss_of
from jaxckpt._cli.loop import Loop
from jaxckpt._cli.optimizer import adamw, initial_state
from jaxckpt._cli.options import dtype_policy
from jaxckpt._cli.saving import check_output, save
from jaxckpt._cli.steps import Stepper, Task, WithinBudget, WithinMemory
from jaxckpt._cli.text import builtin_text, read_text
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models._files import Origin

# The options that decide the weights, which a resumed run must keep.
_DECISIVE = ("steps", "batch_size", "learning_rate", "seed", "lora_rank", "lora_alpha", "bits")
_DECISIVE += ("layers", "width", "held_out")
# The others on which processes must agree. Their paths may differ.
_SHARED = ("budget", "memory", "host_memory", "sharding", "save_every", "eval_every", "resume")
_USUAL_LENGTH, _LONGEST_CHAT = 512, 2048


class _Run(NamedTuple):
    """All that can be read and checked before anything is compiled."""

    dtypes: Any
    learner: Learner
    tokenizer: Tokenizer
    data: Data
    plan: Any
    output: Path | None
    checkpoints: Checkpoints | None


def train(args: argparse.Namespace, default_batch_size: int) -> None:
    """Trains with the options of `jaxckpt train`. Only the first process prints and saves."""
    layout = Layout.over(processes.join(args), args.sharding)
    args.batch_size = layout.batch_size(args.batch_size, default_batch_size)
    with contextlib.redirect_stdout(io.StringIO() if jax.process_index() else sys.stdout):
        run = _check(args)
        if run.checkpoints and run.checkpoints.finished:
            run.checkpoints.finish()
            print(f"The run in {run.output} has finished. There is nothing to resume.")
            return
        _describe(args, run, layout)
        loop = _start(args, run, layout)
        with interrupts.deferred() as received:
            if run.checkpoints and (args.save_every or args.resume):
                run.checkpoints.begin()
            loop.run(received)
            loop.state = None
            _save(run, loop.params)
        _print_peak()


def _check(args: argparse.Namespace) -> _Run:
    with processes.in_agreement() as shared:
        dtypes = dtype_policy(args.dtype)
        output, checkpoints = args.output and args.output.expanduser(), None
        if output:
            checkpoints = Checkpoints(output, resume=args.resume, overwrite=args.overwrite)
            if jax.process_index() == 0:
                overwrite = args.overwrite or checkpoints.resuming
                check_output(output, overwrite=overwrite, adapter=bool(args.lora_rank))
        plan = args.plan and jaxckpt.Plan.load(args.plan.expanduser())
        text = builtin_text() if args.text is None else read_text(args.text, encoding=args.encoding)
        learner = learner_of(args, dtypes.compute_dtype)
        origin = None if args.pretrained is None else Origin(args.pretrained, args.revision)
        tokenizer = Tokenizer(origin, learner.model.config.vocab_size)
        today = checkpoints.date if checkpoints else datetime.date.today()
        data = _data(args, text, tokenizer, learner.limit, today)

        options = _flags(args, _DECISIVE) | {"--seq-len": data.length}
        options |= {"--dtype": str(dtypes.compute_dtype), "the hash of --text": data.digest()}
        options["the hash of --pretrained"] = origin and origin.weights().digest()
        if checkpoints:
            checkpoints.claim(options)
        shared |= options | _flags(args, _SHARED) | {"the model": learner.model.config}
        shared |= {"--output": bool(output), "--plan": bool(plan)}
        if args.save_every or args.resume:
            shared["--output"] = checkpoints and checkpoints.folder
    # Each process writes its own shards of a checkpoint, so they must share the folder.
    if not processes.all_have(checkpoints and checkpoints.folder):
        checkpoints = None
    return _Run(dtypes, learner, tokenizer, data, plan, output, checkpoints)


def _flags(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": getattr(args, name) for name in names}


def _data(
    args: argparse.Namespace, text: str, tokenizer: Tokenizer, limit: int, today: datetime.date
) -> Data:
    if args.seq_len and args.seq_len > limit:
        raise ValueError(f"--seq-len {args.seq_len} is too long. This model reads {limit}.")
    length = args.seq_len or min(_USUAL_LENGTH, limit)
    options = {"held_out": args.held_out, "seed": args.seed}
    if args.text is None or not records.holds_records(text, args.text):
        return of_text(tokenizer.encode(text), length=length, **options)
    found = records.read_records(text, args.text, tokenizer, today)
    if not args.seq_len and not found.texts:
        longest = max(len(e.tokens) - 1 for _, examples in found.conversations for e in examples)
        # Kernels are fastest at multiples of 64.
        length = min(-(-longest // 64) * 64, _LONGEST_CHAT, limit)
    return of_records(found, length=length, **options)


def _describe(args: argparse.Namespace, run: _Run, layout: Layout) -> None:
    trained, frozen = map(count_parameters, run.learner.shapes())
    size = f"{trained:,} parameters"
    if frozen:
        size = f"{size} in an adapter, beside {frozen:,} frozen ones"
        size += f" in {args.bits} bits" * bool(args.bits)
    print(f"Model: {args.pretrained or 'new GPT-2'}, {size}, {run.dtypes.compute_dtype}")
    held = f", and {len(run.data.held_out):,} more sequences held out" * bool(run.data.held_out)
    print(f"Text: {run.data}, in batches of {args.batch_size} x {run.data.length}{held}")
    for note in run.data.notes:
        print(note)
    if layout.mesh.size > 1:
        hosts = f", in {jax.process_count()} processes" * (jax.process_count() > 1)
        print(f"Spread over {layout}{hosts}")
    sys.stdout.flush()


def _start(args: argparse.Namespace, run: _Run, layout: Layout) -> Loop:
    """Plans the step, and puts the weights and the optimizer's state where it wants them."""
    learner, data, scaled = run.learner, run.data, run.dtypes.needs_loss_scaling
    is_gpt2 = isinstance(learner, GPT2Learner)
    optimizer = adamw(args.learning_rate, args.steps, scaled=scaled)
    key_at = jax.jit(
        lambda step: jax.random.fold_in(jax.random.key(args.seed), step),
        out_shardings=layout.of_batch(np.float32(1)),
    )

    def fresh(batch: Batch, step: int, scale: float) -> tuple[Any, ...]:
        # `jaxckpt plan` gives a GPT-2 tokens alone, and its plans must fit.
        given = batch.tokens if is_gpt2 and data.text is not None else tuple(batch)
        return put(given, layout.of_batch), key_at(step), put(np.float32(scale), layout.of_batch)

    trained, frozen = shaped(learner.shapes(), layout.of_weights)
    state = shaped(jax.eval_shape(optimizer.init, trained), layout.of_weights)
    first = data.batch(1, args.batch_size)
    shapes = (trained, state, *shaped(fresh(first, 0, 1), layout.of_batch), *frozen)
    loss = layout.pin(loss_of(learner))
    stepper = _stepper(args, run, Task(loss, loss, optimizer, shapes), layout)

    places = stepper.places()
    done = run.checkpoints.latest() if run.checkpoints else 0
    with processes.in_agreement() as shared:
        shared["the step to resume from"] = done
        params, frozen = learner.load((places[0], places[5:]), args.seed)
    if run.checkpoints and done:
        del params
        like = jax.tree.map(lambda s, at: s.update(sharding=at), shapes[:2], places[:2])
        restored = run.checkpoints.restore(done, {"params": like[0], "state": like[1]})
        params, state = restored["params"], restored["state"]
        print(f"Resumed after step {done}")
    else:
        state = initial_state(optimizer, trained, places[1])

    def inputs(batch: Batch, step: int, scale: float) -> tuple[Any, ...]:
        return *fresh(batch, step, scale), *frozen

    stepper.prepare(params, *inputs(first, 0, 1))
    return Loop(args, data, stepper, inputs, run.checkpoints, scaled, params, state, done)


def _stepper(args: argparse.Namespace, run: _Run, task: Task, layout: Layout) -> Stepper:
    config: Any = run.learner.model.config
    is_gpt2 = isinstance(run.learner, GPT2Learner)
    if not run.data.held_out:
        task = task._replace(held_out_loss=None)
    elif is_gpt2 and (config.embd_pdrop or config.attn_pdrop or config.resid_pdrop):
        task = task._replace(held_out_loss=layout.pin(loss_of(run.learner, train=False)))
    if run.plan and not isinstance(run.plan, jaxckpt.Plan):
        return WithinMemory(task, plan=run.plan)
    if args.memory or args.host_memory or not (is_gpt2 or args.budget or run.plan):
        limits = {"memory": args.memory or "auto", "host_memory": args.host_memory or "auto"}
        return WithinMemory(task, **limits)
    return WithinBudget(task, args.budget, run.plan)


def _save(run: _Run, params: Any) -> None:
    if not run.output:
        return
    if jax.process_count() > 1:
        params = processes.fetch(params)
    if jax.process_index() == 0:
        save(run.output, functools.partial(run.learner.save, params), run.tokenizer.files)
    if run.checkpoints:
        run.checkpoints.finish()
    print(f"Saved to {run.output}")


def _print_peak() -> None:
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"Process peak: {format_size(peak if sys.platform == 'darwin' else 1024 * peak)}")
