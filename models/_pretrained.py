"""Between Flax's parameters and the tensors of a model in the Hugging Face format."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax import numpy as jnp
from jax.sharding import Sharding

from jaxckpt.models._files import SHARD_SIZE, Source, Tensors, staged, write_json, write_weights
from jaxckpt.models._quantized import Quantized, quantize

Params = dict[str, Any]
_Key = tuple[str, ...]

# Narrower floats, such as FP8, come with scales that belong to a scheme of quantization.
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """How one architecture's tensors are stored.

    Attributes:
        prefix: What transformers puts before the names of the base model's tensors.
        transposed: Whether dense kernels are stored as (outputs, inputs).
        tied: The names of the token embedding, ours first. A file may have any of them.
        constants: A pattern for tensors that some files hold, but that are not weights.
        head: Tensors that are stored without the prefix.
        optional: Tensors that are zero if absent.
        stacked: The module whose parameters have a leading axis of layers.
        config_file: The file that describes the tensors.
    """

    prefix: str
    transposed: bool
    tied: tuple[str, ...] = ()
    constants: str = "(?!)"
    head: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    stacked: str | None = None
    config_file: str = "config.json"

    def read(self, tensors: Tensors, shapes: Params, shardings: Any = None) -> Params:
        """Reads parameters like `shapes`. Each is in its place before the next is read.

        Args:
            tensors: The stored tensors.
            shapes: The parameters' shapes and dtypes.
            shardings: Where they go, as in `jax.device_put`.
        """
        try:
            stored = self._match(tensors, shapes)
        except ValueError as error:
            raise ValueError(
                f"{tensors} doesn't fit the model in its {self.config_file}: {error}. "
                "Take all files from the same model."
            ) from error
        self._check_tied(tensors)
        places = _flatten(_for_each_array(shardings, shapes))

        def tensor(key: _Key, name: str) -> np.ndarray:
            array = tensors.read(stored[name])
            return array.T if self._is_transposed(key) else array

        params = {}
        for key, like in _flatten(shapes).items():
            value = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), like)
            for layer, name in self._names(key, like):
                if name in stored:
                    _fill(value, layer, tensor(key, name))
            params[key] = jax.block_until_ready(jax.tree.map(_place, value, places[key]))
        return traverse_util.unflatten_dict(params)

    def named(self, params: Params, shapes: Params) -> Iterator[tuple[str, np.ndarray]]:
        """Checks `params` against `shapes` at once, and gives the tensors to store one by one."""
        given, wanted = _flatten(params), _flatten(shapes)
        for key in [*wanted, *given]:
            have, need = (np.shape(t[key]) if key in t else "nothing" for t in (given, wanted))
            if have != need:
                raise ValueError(
                    f"The parameters have {have} at {'/'.join(key)}, where the model has {need}. "
                    'Pass the "params" collection of this model, or for an adapter its "lora".'
                )

        def tensors() -> Iterator[tuple[str, np.ndarray]]:
            for key, value in given.items():
                whole = np.asarray(value, wanted[key].dtype)
                for layer, name in self._names(key, whole):
                    array = whole[layer].T if self._is_transposed(key) else whole[layer]
                    yield (name if name in self.head else self.prefix + name), array

        return tensors()

    def write(
        self,
        folder: Source,
        config: Mapping[str, Any],
        params: Params,
        shapes: Params,
        shard_size: int = SHARD_SIZE,
    ) -> None:
        """Writes the config and the weights, whole or not at all, creating `folder` if need be."""
        tensors = self.named(params, shapes)
        with staged(folder) as scratch:
            write_weights(scratch, tensors, shard_size)
            write_json(scratch / self.config_file, config)

    def _is_transposed(self, key: _Key) -> bool:
        return self.transposed and key[-1] == "kernel"

    def _names(self, key: _Key, like: Any) -> list[tuple[Any, str]]:
        """The tensors of a parameter, each with its index there: "h.0.ln_1.weight" for a scale."""
        name = re.sub(r"\b(h|layers)_(\d+)", r"\1.\2", ".".join(key))
        name = re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)
        if key[0] != self.stacked:
            return [(..., name)]
        return [(i, name.replace(".", f".{i}.", 1)) for i in range(like.shape[0])]

    def _match(self, tensors: Tensors, shapes: Params) -> dict[str, str]:
        """From our names to the stored ones, having checked every header."""
        unread = {name.removeprefix(self.prefix): name for name in tensors.shapes}
        if len(unread) < len(tensors.shapes):
            twice = min(tensors.shapes.keys() - unread.values())
            raise ValueError(f"{twice} is there both with and without the prefix {self.prefix}")
        if tied := [unread.pop(name) for name in self.tied if name in unread]:
            unread[self.tied[0]] = tied[0]
        stored = {}
        for key, like in _flatten(shapes).items():
            shape = like.shape[key[0] == self.stacked :][:: -1 if self._is_transposed(key) else 1]
            for _, name in self._names(key, like):
                if name not in unread:
                    if name in self.optional:
                        continue
                    raise ValueError(f"{name} is missing")
                stored[name] = found = unread.pop(name)
                if tensors.shapes[found] != shape:
                    raise ValueError(f"{name} has shape {tensors.shapes[found]}, not {shape}")
                if tensors.dtypes[found] not in _FLOATS:
                    dtype = tensors.dtypes[found]
                    raise ValueError(f"{name} is {dtype}, not floating point of 16 bits or more")
        if extra := sorted(name for name in unread if not re.fullmatch(self.constants, name)):
            raise ValueError(f"the model has no place for {extra[0]} ({len(extra)} such tensors)")
        return stored

    def _check_tied(self, tensors: Tensors) -> None:
        """transformers unties copies that differ, so keeping only one would change the logits."""
        copies = [name for name in tensors.shapes if name.removeprefix(self.prefix) in self.tied]
        for name in copies[1:]:
            if not np.array_equal(tensors.read(name), tensors.read(copies[0])):
                raise ValueError(
                    f"{tensors}: {name} differs from {copies[0]}, though config.json ties them. "
                    "Remove one of them. A Llama can keep both, with tie_word_embeddings false."
                )


def _flatten(tree: Params) -> Any:
    return traverse_util.flatten_dict(tree)


def _for_each_array(shardings: Any, shapes: Params) -> Params:
    """Spreads a prefix of the tree over all of it."""

    def spread(where: Any, part: Any) -> Any:
        place: Callable[[Any], Any] = where if callable(where) else lambda _: where
        return jax.tree.map(place, part)

    try:
        return jax.tree.map(spread, shardings, shapes, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(
            "shardings must be a sharding, a function from a parameter's shape to one, or a tree "
            f"of them like the parameters. ({error})"
        ) from error


def _fill(value: np.ndarray | Quantized, index: Any, tensor: np.ndarray) -> None:
    if isinstance(value, Quantized):
        rounded = quantize(tensor, value.bits)
        value.codes[index], value.scales[index] = rounded.codes, rounded.scales
    else:
        value[index] = tensor


def _place(array: np.ndarray, where: Any) -> jax.Array:
    if isinstance(where, Sharding):
        # Unlike device_put, this sends nothing between processes.
        return jax.make_array_from_callback(array.shape, where, array.__getitem__)
    return jnp.asarray(array) if where is None else jax.device_put(array, where)
