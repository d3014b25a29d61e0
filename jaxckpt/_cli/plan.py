"""Find out from shapes alone whether a model fits a device, and how fast it trains there."""

import argparse
from pathlib import Path

from jaxckpt._cli.options import add_memory, add_pretrained, add_sharding, check_pairs, count, whole
from jaxckpt._cli.published import DECODERS
from jaxckpt._planner.devices.cards import CHIPS

TEXT_MODELS = ("distilgpt2", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "bart-base")
IMAGE_MODELS = ("densenet121", "fcn")
_NAMES = ", ".join((*DECODERS, *TEXT_MODELS, *IMAGE_MODELS))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `jaxckpt plan`."""
    add = parser.add_argument
    add(
        "model",
        help=f"one of {_NAMES}; a hub name or a folder, of which only config.json is read; or "
        "module:function, where function(batch_size) returns (loss, *arguments)",
    )
    add(
        "--device",
        metavar="NAME",
        help=f"the device to compile for: {', '.join(CHIPS)} (default: the attached one)",
    )
    add_memory(parser)
    add(
        "--budget",
        metavar="SIZE",
        help="the gradient step's working memory: a size (2GiB), a share of the plain step's "
        "(25%%), min, or auto for what the model and the optimizer leave free (default for the "
        "other models: auto)",
    )
    add(
        "--optimizer-copies",
        type=whole,
        metavar="N",
        help="the copies of the parameters that --budget auto leaves room for (default: 2, as "
        "for Adam)",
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
    add(
        "--longest-context",
        type=count,
        nargs="?",
        const=True,
        metavar="LIMIT",
        help="find the longest sequence that fits --memory, up to LIMIT (default: the model's), "
        "by default with one on each device",
    )
    add_pretrained(parser)
    add("--output", type=Path, metavar="FILE", help="save the plan to this file")
    add("--has-aux", action="store_true", help="module:function's loss returns a pair")
    add("--dtype", metavar="DTYPE", help="compute in f32, bf16 or fp16 (default: f32)")
    add(
        "--seq-len",
        type=count,
        metavar="N",
        help="tokens in a sequence (default: the model's, up to 2048)",
    )
    add("--image-size", type=count, metavar="N", help="an image's side (default: 224, or fcn 512)")
    add_sharding(parser, default="1")


def run(args: argparse.Namespace) -> None:
    """Checks that the options suit the model, and plans."""
    language = ["seq_len", "longest_context", "lora_rank", "bits", "revision"]
    if args.model in IMAGE_MODELS:
        kind, foreign = "image", ["has_aux", *language]
    elif args.model in (*TEXT_MODELS, *DECODERS):
        kind, foreign = "text", ["has_aux", "image_size", "revision"]
    elif Path(args.model).expanduser().is_dir() or ("/" in args.model and ":" not in args.model):
        kind, foreign = "text", ["has_aux", "image_size"]
    elif ":" in args.model:
        kind, foreign = "own", ["dtype", "image_size", "devices", "sharding", *language]
    else:
        raise ValueError(
            f"{args.model!r} is not a known model. Name a folder, a hub model as owner/name, your "
            f"own as module:function, or one of: {_NAMES}."
        )
    for name in foreign:
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} doesn't apply to {args.model}. Drop it.")
    whole_step = ("--memory", "--host-memory", "--longest-context")
    check_pairs(
        args,
        needs=(),
        excludes=(
            *(
                ("--longest-context", other)
                for other in ("--budget", "--seq-len", "--largest-batch")
            ),
            *((flag, "--optimizer-copies") for flag in whole_step),
        ),
    )
    # Flax takes seconds to import, which --help shouldn't wait for.
    from jaxckpt._cli.sizing import size_up

    size_up(args, kind)
