"""From the model that `jaxckpt plan` names, to a loss and its arguments at any batch size."""

import argparse
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxckpt._cli import losses
from jaxckpt._cli.layout import Layout
from jaxckpt._cli.options import dtype_policy
from jaxckpt.models import GPT2Config


class Problem(NamedTuple):
    """What to plan.

    Attributes:
        at: From a batch size to the loss, followed by its arguments.
        has_aux: Whether the loss returns a pair.
        layout: How a built-in model is spread. A user's arguments carry their own shardings.
        batched: Whether the batch size is ours to choose.
    """

    at: Callable[[int], tuple[Any, ...]]
    has_aux: bool
    layout: Layout
    batched: bool = True


def problem_of(args: argparse.Namespace) -> Problem:
    """The problem that the options of `jaxckpt plan` describe."""
    layout, folder = Layout.over(args.devices or 1, args.sharding), Path(args.model).expanduser()
    if args.model in losses.BUILT_IN:
        build = losses.BUILT_IN[args.model]
    elif folder.is_dir():
        build = functools.partial(losses.gpt2, GPT2Config.from_pretrained(folder))
    else:
        return _own(args.model, args.has_aux, layout)
    dtype = dtype_policy(args.dtype or "f32").compute_dtype
    workload = build(dtype, args.seq_len or args.image_size)
    loss = layout.pin(workload.loss)

    def spread(shapes: Any, sharding_of: Callable[[Any], Any]) -> Any:
        if layout.mesh.size == 1:
            return shapes
        return jax.tree.map(lambda s: s.update(sharding=sharding_of(s)), shapes)

    params = spread(workload.params, layout.of_weights)
    return Problem(
        lambda batch: (loss, params, *spread(workload.data(batch), layout.of_batch)), True, layout
    )


def _own(name: str, has_aux: bool, layout: Layout) -> Problem:
    function = _import(name)
    signature = inspect.signature(function)
    batched = bool(signature.parameters)
    try:
        signature.bind(*[1] * batched)
    except TypeError:
        raise ValueError(
            f"{name}{signature} must take the batch size alone, or nothing. Name a function that "
            "returns (loss, *arguments), not the loss itself."
        ) from None

    @functools.lru_cache(1)
    def at(batch: int) -> tuple[Any, ...]:
        result = function(*[batch] * batched)
        if not isinstance(result, tuple | list) or len(result) < 2 or not callable(result[0]):
            raise ValueError(
                f"{name} returned a {type(result).__name__} that is not (loss, *arguments). Return "
                "the loss function, then its parameters and its other arguments, or their shapes."
            )
        return tuple(result)

    return Problem(at, has_aux, layout, batched)


def _import(name: str) -> Callable[..., Any]:
    """The function in "package.module:function" or "path/to/file.py:function"."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {module}. Check the path in {name}.")
        folder, module = path.absolute().parent, path.stem
    if not module or module.startswith(".") or not attribute:
        raise ValueError(f"{name!r} must be module:function, such as my_model:make_loss.")
    # As when Python runs a script: the module can import its neighbours.
    sys.path.insert(0, str(folder))
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ImportError(
            f"There is no module {module} here. Run this from its folder, or name its file, as in "
            f"path/to/file.py:{attribute}."
        ) from error
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        where = getattr(sys.modules[module], "__file__", module)
        raise ValueError(f"{where} has no function {attribute}. Check the name in {name}.")
    return found
