"""The sizes that `jaxckpt plan` saves with a plan, so that `jaxckpt train` needn't be told them."""

import argparse
from pathlib import Path
from typing import Any

from jaxckpt._cli.options import dtype_policy
from jaxckpt._planner.store import planfile

_KEY = "sizes"
# The plan is for no other values of these.
_FIXED = ("batch_size", "seq_len", "dtype", "lora_rank", "bits")
# With other values of these, it is verified again.
_SUGGESTED = ("devices", "sharding")


def save_with_sizes(plan: Any, path: Path, args: argparse.Namespace) -> None:
    """Saves the plan of a language model, with the options that it was made for."""
    sizes = vars(args) | {"dtype": args.dtype or "f32", "devices": args.devices or 1}
    plan.save(path)
    pairs = tuple((name, sizes[name]) for name in (*_FIXED, *_SUGGESTED))
    planfile.write(path, planfile.read(path) | {_KEY: pairs})


def take_sizes(path: Path, args: argparse.Namespace) -> None:
    """Fills in the options that are not given from a plan's sizes, if it has any."""
    for name, planned in planfile.read(path).get(_KEY, ()):
        given = getattr(args, name)
        if given is None:
            setattr(args, name, planned)
        elif name in _FIXED and _meaning(name, given) != _meaning(name, planned):
            flag = f"--{name.replace('_', '-')}"
            theirs = f"no {flag}" if planned is None else f"{flag} {planned}"
            raise ValueError(
                f"--plan was made for another step: one with {theirs}. Drop {flag} {given}, or "
                "make the plan again."
            )


def _meaning(name: str, value: Any) -> Any:
    """A dtype has several spellings."""
    return dtype_policy(value).compute_dtype if name == "dtype" else value
