"""Find out from shapes alone whether a model fits a device, and save the plan."""

import argparse
from pathlib import Path

from jaxckpt._cli.options import add_sharding, count, whole
from jaxckpt._planner.devices.cards import CHIPS

TEXT_MODELS = ("distilgpt2", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "bart-base")
IMAGE_MODELS = ("densenet121", "fcn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `jaxckpt plan`."""
    add = parser.add_argument
    add(
        "model",
        help=f"one of {', '.join(TEXT_MODELS + IMAGE_MODELS)}; a folder with a GPT-2's "
        "config.json; or module:function, where function(batch_size) returns (loss, *arguments)",
    )
    add(
        "--device",
        metavar="NAME",
        help=f"the device to compile for: {', '.join(CHIPS)} (default: the attached one)",
    )
    add(
        "--budget",
        metavar="SIZE",
        default="auto",
        help="the gradient step's working memory: a size (2GiB), a share of the plain step's "
        "(25%%), min, or auto for what the model and the optimizer leave free (default: auto)",
    )
    add(
        "--optimizer-copies",
        type=whole,
        default=2,
        metavar="N",
        help="the copies of the parameters that auto leaves room for (default: 2, as for Adam)",
    )
    batch = parser.add_mutually_exclusive_group().add_argument
    batch("--batch-size", type=count, metavar="N", help="examples in a step (default: 8)")
    batch(
        "--largest-batch",
        type=count,
        nargs="?",
        const=1024,
        metavar="LIMIT",
        help="find the largest batch that fits, up to LIMIT (default: 1024)",
    )
    add("--output", type=Path, metavar="FILE", help="save the plan to this file")
    add("--has-aux", action="store_true", help="module:function's loss returns a pair")
    add("--dtype", metavar="DTYPE", help="compute in f32, bf16 or fp16 (default: f32)")
    add("--seq-len", type=count, metavar="N", help="tokens in a sequence (default: the model's)")
    add("--image-size", type=count, metavar="N", help="an image's side (default: 224, or fcn 512)")
    add_sharding(parser, default="1")


def run(args: argparse.Namespace) -> None:
    """Checks that the options suit the model, and plans."""
    if args.model in IMAGE_MODELS:
        foreign = ["has_aux", "seq_len"]
    elif args.model in TEXT_MODELS or Path(args.model).expanduser().is_dir():
        foreign = ["has_aux", "image_size"]
    elif ":" in args.model:
        foreign = ["dtype", "seq_len", "image_size", "devices", "sharding"]
    else:
        raise ValueError(
            f"{args.model!r} is not a known model. Name a folder with a GPT-2's config.json, your "
            f"own as module:function, or one of: {', '.join(TEXT_MODELS + IMAGE_MODELS)}."
        )
    for name in foreign:
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} doesn't apply to {args.model}. Drop it.")
    # Flax takes seconds to import, which --help shouldn't wait for.
    from jaxckpt._cli.sizing import size_up

    size_up(args)
