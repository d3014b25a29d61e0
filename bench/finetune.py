"""A LoRA fine-tune of SmolLM2-135M-Instruct by `jaxckpt train`, and by transformers with PEFT.

Run `python -m bench.finetune`. Other options go to `jaxckpt train`, as in `--bits 8`.
`--peer-python` names an interpreter with PyTorch, if this one has none.

Both sides compute in f32, from the same adapter, on the same batches, with the same optimizer. The
peer has gradient checkpointing on, and PyTorch's fused attention. Each side runs in a process of
its own, and is measured from outside: the peak is the kernel's figure for the whole process, and
the time is that from its first step's line to its last one's.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RATE, HELD_OUT = 16, 1e-3, 1


def prepare(args):
    """Writes the batches, rates and first adapter of `jaxckpt train`, for the peer."""
    import jax
    import numpy as np

    from jaxckpt._cli.data import of_text
    from jaxckpt._cli.optimizer import schedule
    from jaxckpt._cli.text import builtin_text
    from jaxckpt._cli.tokens import Tokenizer
    from jaxckpt.models import Llama, LlamaConfig, LoRA
    from jaxckpt.models._files import Origin

    model = Llama(LlamaConfig.from_pretrained(MODEL), lora=LoRA(rank=RANK))
    model.save_adapter(model.init_adapter(jax.random.key(0)), args.folder, base=MODEL)
    origin = Origin(MODEL)
    origin.weights()  # Neither side's time includes the download.
    tokens = Tokenizer(origin, model.config.vocab_size).encode(builtin_text())
    data = of_text(tokens, length=args.seq_len, held_out=HELD_OUT, seed=0)
    np.savez(
        args.folder / "run.npz",
        batches=[data.batch(step + 1, 1).tokens for step in range(args.steps)],
        held_out=[batch.tokens for batch, _ in data.held_out_batches(1)],
        rates=schedule(RATE, args.steps)(np.arange(args.steps)),
    )


def peer(args):
    """The same run in PyTorch, which prints the same lines."""
    import numpy as np
    import peft
    import torch
    import transformers

    run = np.load(args.folder / "run.npz")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.PeftModel.from_pretrained(base, args.folder, is_trainable=True).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, betas=(0.9, 0.95), weight_decay=0.01)

    def loss_of(batch):
        tokens = torch.tensor(batch).long()
        inputs, targets = tokens[:, :-1], tokens[:, 1:].contiguous()
        return model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss

    @torch.no_grad()
    def evaluate(step):
        mean = np.mean([loss_of(batch).item() for batch in run["held_out"]])
        print(f"step {step}  held-out loss {mean:.5f}", flush=True)

    evaluate(0)
    for step, (batch, rate) in enumerate(zip(run["batches"], run["rates"], strict=True), 1):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.5f}", flush=True)
    evaluate(args.steps)


def measure(command, tokens):
    """Runs one side. This process stays small, as a child inherits its parent's peak."""
    losses, held_out, marks, start = [], [], [], time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        watched = psutil.Process(process.pid)
        for line in process.stdout:
            print(f"  {line}", end="", flush=True)
            if found := re.match(r"step +\d+  (held-out )?loss (\S+)", line):
                (held_out if found[1] else losses).append(float(found[2]))
                if not found[1]:
                    marks.append((time.perf_counter(), sum(watched.cpu_times()[:2])))
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(errors.read())
    wall, busy = ((b - a) / (len(marks) - 1) for a, b in zip(marks[0], marks[-1], strict=True))
    return losses + held_out, {
        "Peak memory, MiB": usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10),
        "Tokens a second": tokens / wall,
        "Processor seconds a step": busy,
        "Seconds in all": time.perf_counter() - start,
        "Processor seconds in all": usage.ru_utime + usage.ru_stime,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 1000), metavar="N")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--memory", default="600MiB")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--part", choices=("prepare", "peer"), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args, options = parser.parse_known_args()
    if args.part:
        return {"prepare": prepare, "peer": peer}[args.part](args)

    sizes = [f"--steps={args.steps}", f"--seq-len={args.seq_len}"]
    with tempfile.TemporaryDirectory() as folder:
        part = [sys.executable, "-m", "bench.finetune", *sizes, "--folder", folder, "--part"]
        subprocess.run([*part, "prepare"], check=True)
        train = [sys.executable, "-m", "jaxckpt", "train", f"--pretrained={MODEL}", *sizes]
        train += [f"--lora-rank={RANK}", f"--learning-rate={RATE}", f"--held-out={HELD_OUT}"]
        train += ["--batch-size=1", "--log-every=1", f"--output={folder}/tuned"]
        train += [] if "--budget" in options else [f"--memory={args.memory}"]
        print("jaxckpt train")
        our_losses, ours = measure([*train, *options], args.seq_len)
        print("transformers with PEFT")
        their_losses, theirs = measure([args.peer_python, *part[1:], "peer"], args.seq_len)

    print("\n| | `jaxckpt train` | transformers with PEFT | Ratio |\n|---|--:|--:|--:|")
    for name, value in ours.items():
        print(f"| {name} | {value:,.1f} | {theirs[name]:,.1f} | {value / theirs[name]:.2f} |")
    gap = max(abs(a - b) for a, b in zip(our_losses, their_losses, strict=True))
    print(f"\nThe losses, held-out ones included, differ by at most {gap:.5f}.")


if __name__ == "__main__":
    main()
