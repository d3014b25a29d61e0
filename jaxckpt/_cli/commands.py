"""Choosing a subcommand, and reporting its errors."""

import argparse
import sys
from collections.abc import Sequence

from jaxckpt._cli import parity, plan, train
from jaxckpt._cli.interrupts import Interrupted
from jaxckpt._planner.devices.running import OutOfMemoryError

# A subcommand is a module with a one-line docstring, `add_arguments(parser)` and `run(args)`.
_COMMANDS = {"train": train, "plan": plan, "parity": parity}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="jaxckpt", description="Train JAX and Flax models in less memory."
    )
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except (OSError, ValueError, ImportError, FloatingPointError, OutOfMemoryError) as error:
        if args.traceback:
            raise
        print(f"jaxckpt {args.command}: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        if args.traceback:
            raise
        print(f"jaxckpt {args.command}: error: the host is out of memory.", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(f"jaxckpt {args.command}: interrupted {stop}", file=sys.stderr)
        return stop.status
    except KeyboardInterrupt:
        print(f"jaxckpt {args.command}: interrupted", file=sys.stderr)
        return 130
    return 0
