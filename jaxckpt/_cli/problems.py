"""From the model that `jaxckpt plan` names, to a loss and its arguments at any batch size."""

import argparse
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxckpt._cli import losses
from jaxckpt._cli.layout import Layout, shaped
from jaxckpt._cli.learners import LlamaLearner, check_whole, count_parameters, llama_of, read_config
from jaxckpt._cli.options import dtype_policy
from jaxckpt._cli.published import DECODERS
from jaxckpt.models import GPT2Config, LlamaConfig
from jaxckpt.models._files import Origin, read_json

_DECODER_LENGTH = 2048
# The positions of every built-in GPT-2 and BART.
_POSITIONS = 1024


class Problem(NamedTuple):
    """What to plan.

    Attributes:
        at: From a batch size and a length, if any, to the loss, followed by its arguments.
        has_aux: Whether the loss returns a pair.
        layout: How a built-in model is spread. A user's arguments carry their own shardings.
        batched: Whether the batch size is ours to choose.
        length: The tokens in a sequence, if it is a language model.
        limit: The most that it reads.
        frozen: The shapes of the weights that are not trained, which are its last arguments.
        whole: Whether the whole step is planned unless the user gives a budget.
    """

    at: Callable[[int, int | None], tuple[Any, ...]]
    has_aux: bool
    layout: Layout
    batched: bool = True
    length: int | None = None
    limit: int | None = None
    frozen: tuple[Any, ...] = ()
    whole: bool = False

    def like_weights(self, shapes: Any) -> Any:
        """Shapes with the shardings that weights have."""
        return _spread(shapes, self.layout, self.layout.of_weights)


def problem_of(args: argparse.Namespace, kind: str) -> Problem:
    """The problem that the options of `jaxckpt plan` describe, for a model of that kind."""
    layout = Layout.over(args.devices or 1, args.sharding)
    if kind == "own":
        return _own(args.model, args.has_aux, layout)
    dtype = dtype_policy(args.dtype or "f32").compute_dtype
    if args.model in losses.BUILT_IN:
        check_whole(args, args.model)
        build = functools.partial(losses.BUILT_IN[args.model], dtype)
        if kind == "image":
            return _ours(lambda _: build(args.image_size), layout)
        return _ours(build, layout, length=args.seq_len or _POSITIONS, limit=_POSITIONS)
    origin = Origin(args.model, args.revision)
    if args.model in DECODERS:
        config, stored_dtype = LlamaConfig(**DECODERS[args.model]), "bfloat16"
    else:
        config, stored = read_config(origin), read_json(origin.locate("config.json"))
        stored_dtype = stored.get("dtype") or stored.get("torch_dtype")
    if isinstance(config, GPT2Config):
        check_whole(args, "a GPT-2")
        build, limit = functools.partial(losses.gpt2, config, dtype), config.n_positions
        return _ours(build, layout, length=args.seq_len or limit, limit=limit)
    learner = LlamaLearner(llama_of(config, args, dtype, stored_dtype=stored_dtype), origin)
    return _ours(
        functools.partial(losses.llama, learner),
        layout,
        length=args.seq_len or min(learner.limit, _DECODER_LENGTH),
        limit=learner.limit,
        frozen=_spread(learner.shapes()[1], layout, layout.of_weights),
        whole=True,
    )


def describe(name: str, problem: Problem, batch: int, length: int | None) -> str:
    """A line that says what is planned."""
    params = problem.at(batch, length)[1]
    details = [f"{count_parameters(params):,} parameters"]
    if problem.frozen:
        details.append(f"{count_parameters(problem.frozen):,} more frozen")
    if problem.batched:
        details.append(f"batch {batch}" + (f" x {length:,} tokens" if length else ""))
    if problem.layout.mesh.size > 1:
        details.append(str(problem.layout))
    return f"Model: {name}, {', '.join(details)}"


def _ours(build: Callable[[Any], losses.LossAndShapes], layout: Layout, **fields: Any) -> Problem:
    @functools.lru_cache(1)
    def at_length(length: int | None) -> tuple[Any, Any, Callable[[int], tuple[Any, ...]]]:
        loss, params, data = build(length)
        return layout.pin(loss), _spread(params, layout, layout.of_weights), data

    def at(batch: int, length: int | None) -> tuple[Any, ...]:
        loss, params, data = at_length(length)
        frozen = fields.get("frozen", ())
        return loss, params, *_spread(data(batch), layout, layout.of_batch), *frozen

    return Problem(at, True, layout, **fields)


def _spread(shapes: Any, layout: Layout, sharding_of: Callable[[Any], Any]) -> Any:
    return shapes if layout.mesh.size == 1 else shaped(shapes, sharding_of)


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
    def at(batch: int, length: int | None) -> tuple[Any, ...]:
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
