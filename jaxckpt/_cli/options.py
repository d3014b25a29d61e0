"""Options that several subcommands take."""

import argparse
from collections.abc import Callable
from typing import Any

Pairs = tuple[tuple[str, str], ...]


def number(kind: type, wanted: str, valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    """A parser for an option's value, whose error says what is `wanted`."""

    def parse(text: str) -> Any:
        try:
            if valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = number(int, "a whole number of at least 1", lambda n: n >= 1)
whole = number(int, "a whole number of at least 0", lambda n: n >= 0)


def add_sharding(parser: argparse.ArgumentParser, *, default: str) -> None:
    """Declares `--devices`, whose `default` is given in words, and `--sharding`."""
    text = f"how many devices share each batch (default: {default})"
    parser.add_argument("--devices", type=count, metavar="N", help=text)
    text = "data copies the model to each device, and fsdp divides it among them (default: data)"
    parser.add_argument("--sharding", choices=("data", "fsdp"), help=text)


def add_pretrained(parser: argparse.ArgumentParser) -> None:
    """Declares `--revision`, `--lora-rank` and `--bits`."""
    add = parser.add_argument
    add("--revision", metavar="NAME", help="a hub model's branch, tag or commit (default: main)")
    text = "freeze the weights, and train a LoRA adapter of this rank on every projection"
    add("--lora-rank", type=count, metavar="N", help=text)
    add("--bits", type=int, choices=(8, 4), help="keep the layers' frozen weights in so many bits")


def add_memory(parser: argparse.ArgumentParser) -> None:
    """Declares `--memory` and `--host-memory`."""
    text = (
        "all that the step may hold on a device, weights and optimizer included: a size (22GiB), a "
        "share of the plain step's (25%%), min, or auto for what the device has (default for "
        "Llama-style models: auto)"
    )
    parser.add_argument("--memory", metavar="SIZE", help=text)
    text = "with --memory, what may be kept on the host (default: auto)"
    parser.add_argument("--host-memory", metavar="SIZE", help=text)


def check_pairs(args: argparse.Namespace, *, needs: Pairs, excludes: Pairs) -> None:
    """Refuses an option without one that it needs, or with one that it excludes."""

    def given(flag: str) -> bool:
        value = getattr(args, flag.removeprefix("--").replace("-", "_"))
        return value is not None and value is not False

    for flag, other in (*needs, ("--bits", "--lora-rank")):
        if given(flag) and not given(other):
            raise ValueError(f"{flag} needs {other}. Add that, or drop {flag}.")
    for flag, other in (*excludes, ("--memory", "--budget"), ("--host-memory", "--budget")):
        if given(flag) and given(other):
            raise ValueError(f"{flag} doesn't go with {other}. Drop {other}, or drop {flag}.")


def dtype_policy(name: str) -> Any:
    """The `precision` policy for `--dtype`."""
    # It imports optax, which --help shouldn't wait for.
    from jaxckpt import precision

    try:
        policy = precision.policy(name)
    except ValueError:
        policy = None
    if policy is None or policy.compute_dtype.itemsize > 4:
        raise ValueError(f"--dtype {name} is not supported. Use f32, bf16 or fp16.")
    return policy
