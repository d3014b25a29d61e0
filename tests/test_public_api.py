"""No released name, parameter or flag goes away. Additions are free.

After a release, pin it: `python -m tests.test_public_api > tests/public_api.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest

from jaxckpt._cli import main

MODULES = ("", ".layers", ".linen", ".models", ".nnx", ".parity", ".policies", ".precision")
# Their constructors take private types.
ONLY_RETURNED = ("jaxckpt.Plan", "jaxckpt.Report", "jaxckpt.StepPlan")
PINNED = Path(__file__).with_name("public_api.json")


def parameters(value):
    """A signature as text, without its types and the values of its defaults."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxckpt")]
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    found = {}
    for name in sorted({*fields, *(name for base in ours for name in vars(base))}):
        # An NNX module's metaclass hides the parameters of its constructor.
        if name[0] != "_" or name == "__call__" or (name == "__init__" and not fields):
            method = None if name in fields else getattr(cls, name)
            found[name] = parameters(method) if inspect.isroutine(method) else None
    return found


def names():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"jaxckpt{suffix}")
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = None if path in ONLY_RETURNED else parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": text for member, text in members(value).items()}
    return found


def flags():
    """Each command's flags and positional arguments, and their choices."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        pytest.raises(SystemExit),
    ):
        parse.side_effect = SystemExit
        main([])

    def walk(command, parser):
        for action in parser._actions:
            if isinstance(action.choices, dict) and not action.option_strings:
                for name, subparser in action.choices.items():
                    yield from walk(f"{command} {name}", subparser)
                continue
            for flag in action.option_strings or [action.dest]:
                yield f"{command} {flag}"
                yield from (f"{command} {flag}={choice}" for choice in action.choices or ())

    return list(walk("jaxckpt", parse.call_args.args[0]))


def signature(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def breaks(old, new):
    """Why some call that fits the signature `old` does not fit `new`, or means something else."""
    before, after = (list(signature(text).parameters.values()) for text in (old, new))
    kinds, by_name = {p.kind for p in after}, {p.name: p for p in after}
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for position, p in enumerate(before):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            if p.kind not in kinds:
                yield f"{p} is gone"
        elif p.kind == p.KEYWORD_ONLY:
            if p.name not in by_name and p.VAR_KEYWORD not in kinds:
                yield f"{p.name} is gone"
        elif position >= len(after) or after[position].kind not in (p.kind, either):
            yield f"{p.name} is no longer at position {position}"
        elif p.kind != p.POSITIONAL_ONLY and after[position].name != p.name:
            yield f"{after[position].name} has taken the place of {p.name}"
    required = {p.name for p in before if p.default is p.empty}
    for p in after:
        optional = p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if not optional and p.name not in required and p.kind != p.POSITIONAL_ONLY:
            yield f"{p.name} is now required"


def test_released_names_and_parameters_remain():
    now, problems = names(), []
    for path, old in json.loads(PINNED.read_text())["names"].items():
        if path not in now or (old and not now[path]):
            problems.append(f"{path} is gone")
        elif old:
            problems += [f"{path}: {reason}" for reason in breaks(old, now[path])]
    assert not problems


def test_released_flags_remain():
    assert not set(json.loads(PINNED.read_text())["flags"]) - set(flags())


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=..., *, c=...)", False),
        ("(a, b=..., c=..., *, d=...)", False),
        ("(a=..., b=..., **more)", False),
        ("(a, b=...)", True),
        ("(a, *, b=..., c=...)", True),
        ("(a, c=..., b=...)", True),
        ("(x, b=..., *, c=...)", True),
        ("(a, /, b=..., *, c=...)", True),
        ("(a, b, *, c=...)", True),
        ("(a, b=..., *, c=..., d)", True),
    ],
)
def test_which_changes_break_a_caller(new, broken):
    assert any(breaks("(a, b=..., *, c=...)", new)) == broken


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags()}, indent=1))
