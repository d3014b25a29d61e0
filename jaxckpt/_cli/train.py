"""Train or fine-tune a language model on texts or conversations, within a memory limit."""

import argparse
import codecs
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxckpt._cli.options import (
    add_memory,
    add_pretrained,
    add_sharding,
    check_pairs,
    count,
    number,
    whole,
)
from jaxckpt._cli.plan_sizes import take_sizes

# The defaults that depend on whether the model is new or pretrained.
_NEW: dict[str, Any] = {
    "steps": 200,
    "batch_size": 16,
    "learning_rate": 3e-3,
    "layers": 4,
    "width": 96,
}
_PRETRAINED = {"steps": 100, "batch_size": 2, "learning_rate": 5e-5, "output": Path("finetuned")}
_LORA = {"learning_rate": 2e-4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `jaxckpt train`."""

    def add(flag: str, kind: Callable[[str], Any], metavar: str, text: str, **more: Any) -> None:
        name = flag.removeprefix("--").replace("-", "_")
        if name in _NEW:
            other = f", or {_PRETRAINED[name]} with --pretrained" if name in _PRETRAINED else ""
            other += f", or {_LORA[name]} with --lora-rank" if name in _LORA else ""
            text += f" (default: {_NEW[name]}{other})"
        parser.add_argument(flag, type=kind, metavar=metavar, help=text, **more)

    add_memory(parser)
    add(
        "--budget",
        str,
        "SIZE",
        "the gradient step's working memory: a size (2GiB), a share of the plain step's (25%%), "
        "min, auto, or none to train without a plan (default for a GPT-2: 50%%, or min if "
        "that is more)",
    )
    add("--plan", Path, "FILE", "a plan that `jaxckpt plan` saved, in place of a limit and sizes")
    add(
        "--text",
        Path,
        "PATH",
        "plain text; texts or conversations in JSON Lines, JSON, CSV or Parquet, perhaps in gzip; "
        "or a folder of such files (default: Python's language reference)",
    )
    add("--encoding", _encoding, "NAME", "the text's encoding, if not UTF-8, UTF-16 or UTF-32")
    text = "how to read --text (default: by its suffix, or by how it begins)"
    parser.add_argument("--format", choices=("text", "json", "csv", "parquet"), help=text)
    add("--pretrained", str, "MODEL", "a hub name or a folder (default: a new byte-level model)")
    add_pretrained(parser)
    positive = number(float, "a positive number", lambda x: 0 < x < math.inf)
    add("--lora-alpha", positive, "X", "the adapter counts X / rank times (default: the rank)")
    add("--output", Path, "FOLDER", "where to save the model (with --pretrained: finetuned)")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in --output")
    add("--save-every", count, "N", "save a checkpoint in --output every N steps")
    text = "go on from the checkpoint in --output, or start if there is none"
    parser.add_argument("--resume", action="store_true", help=text)
    add("--held-out", whole, "N", "sequences to hold out (default: a twentieth, at most 32)")
    add("--eval-every", count, "N", "also print the held-out loss every N steps")
    add("--steps", count, "N", "optimizer steps")
    add("--epochs", positive, "X", "in place of --steps, how often to go through the data")
    add("--batch-size", count, "N", "sequences in a step, on all devices together")
    add(
        "--seq-len",
        count,
        "N",
        "tokens in a sequence (default: 128, or up to 512 with --pretrained, or the "
        "longest conversation up to 2048)",
    )
    add("--learning-rate", positive, "RATE", "AdamW's peak rate")
    add("--dtype", str, "DTYPE", "compute in f32, bf16 or fp16 (default: f32)")
    add("--layers", count, "N", "blocks of a new model")
    width = number(int, "a positive multiple of 32", lambda n: n > 0 and n % 32 == 0)
    add("--width", width, "N", "features of a new model, 32 to a head")
    seed = number(int, "a whole number from 0 to 2**31 - 1", lambda n: 0 <= n < 2**31)
    add("--seed", seed, "N", "fixes the weights, batches and dropout (default: 0)", default=0)
    add("--log-every", count, "N", "print the loss every N steps (default: ten times in all)")
    add_sharding(parser, default="all")
    add("--coordinator", str, "HOST:PORT", "where process 0 listens, if there are several")
    add("--processes", count, "N", "how many processes there are")
    add("--process-id", whole, "N", "which of them this is, from 0")


def run(args: argparse.Namespace) -> None:
    """Fills in the defaults and trains."""
    if args.pretrained is not None and (args.layers or args.width):
        raise ValueError("--layers and --width size a new model. Drop them, or drop --pretrained.")
    if args.epochs and args.steps:
        raise ValueError("--epochs doesn't go with --steps. Drop one of them.")
    if args.plan and not (args.budget or args.memory or args.host_memory):
        take_sizes(args.plan.expanduser(), args)
    args.dtype = args.dtype or "f32"
    defaults = dict(_NEW if args.pretrained is None else _PRETRAINED)
    defaults |= _LORA if args.lora_rank else {}
    batch_size = defaults.pop("batch_size")
    for name, default in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, default)
    check_pairs(
        args,
        needs=(
            ("--format", "--text"),
            ("--revision", "--pretrained"),
            ("--lora-alpha", "--lora-rank"),
            ("--save-every", "--output"),
            ("--resume", "--output"),
        ),
        excludes=(("--plan", "--budget"), ("--plan", "--memory"), ("--plan", "--host-memory")),
    )
    # Flax and optax take seconds to import, which --help shouldn't wait for.
    from jaxckpt._cli.training import train

    train(args, batch_size)


def _encoding(name: str) -> str:
    try:
        # A byte-order mark is dropped in any case.
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is unknown. Try utf-8 or cp1252.") from None
