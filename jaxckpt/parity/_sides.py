"""Running one call, forward and backward, in each framework."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._base.errors import import_extra
from jaxckpt.parity._results import is_float
from jaxckpt.parity._trees import is_array, join, output_leaves, to_host

# From an output's path and shape to its cotangent, which is the same each time.
Cotangents = Callable[[str, tuple[int, ...]], np.ndarray]


class Results(NamedTuple):
    """One side's leaves by path, on the host."""

    outputs: dict[str, Any]
    gradients: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class NeutralCall:
    """Arguments that belong to neither framework.

    Attributes:
        tree: The structure of `(args, kwargs)`.
        leaves: Its leaves, with each array on the host and already rounded.
        arrays: The positions of the arrays among them.
        paths: For each array that is differentiated, its position and its gradient's path.
    """

    tree: Any
    leaves: list[Any]
    arrays: list[int]
    paths: dict[int, str]

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Sequence[int], dtype: Any
    ) -> Self:
        keyed, tree = jax.tree.flatten_with_path((args, dict(kwargs)))
        leaves, arrays, paths = [], [], {}
        for i, ((group, *keys), leaf) in enumerate(keyed):
            if is_array(leaf):
                arrays.append(i)
                leaf = to_host(leaf, join("kwargs" if group.idx else "args", keys))
            if is_float(leaf):
                leaf = rounded(leaf, dtype)
                if group.idx == 0 and keys[0].idx in argnums:
                    paths[i] = join("grad", keys)
            leaves.append(leaf)
        return cls(tree, leaves, arrays, paths)

    def outputs(self, fun: Callable[..., Any], arrays: Mapping[int, Any]) -> dict[str, Any]:
        """Calls `fun` with one framework's arrays in place of ours."""
        args, kwargs = self.tree.unflatten(arrays.get(i, x) for i, x in enumerate(self.leaves))
        return output_leaves(fun(*args, **kwargs))


def rounded(array: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest values that `dtype` holds, in float64."""
    return np.asarray(array).astype(dtype).astype(np.float64)


def load_torch() -> Any:
    """Imports PyTorch, or says how to install it."""
    return import_extra("torch", extra="torch", needed_by="jaxckpt.parity")


def run_torch(
    fun: Callable[..., Any], call: NeutralCall, cotangents: Cotangents, dtype: str
) -> Results:
    """Runs `fun` on new CPU tensors."""
    torch = load_torch()

    def tensor(array: np.ndarray) -> Any:
        if is_float(array):
            return torch.tensor(array.copy(), dtype=getattr(torch, dtype))
        # PyTorch wants labels and indices in 64 bits.
        return torch.tensor(array.astype(np.int64) if array.dtype.kind == "i" else array.copy())

    with torch.inference_mode(False), torch.enable_grad(), _full_precision(torch):
        tensors = {i: tensor(call.leaves[i]) for i in call.arrays}
        inputs = [tensors[i].requires_grad_() for i in call.paths]
        # Autograd forbids writing to its leaves, but a function may write to its arguments.
        outputs = call.outputs(fun, {i: x.clone() for i, x in tensors.items()})
        host = _on_host(outputs)
        live = {path: y for path, y in outputs.items() if getattr(y, "requires_grad", False)}
        if live and inputs:
            seeds = [torch.tensor(cotangents(p, tuple(y.shape))).to(y) for p, y in live.items()]
            found = torch.autograd.grad(list(live.values()), inputs, seeds, materialize_grads=True)
        else:
            found = [torch.zeros_like(x) for x in inputs]
    return Results(host, _on_host(dict(zip(call.paths.values(), found, strict=True))))


def run_jax(
    fun: Callable[..., Any],
    call: NeutralCall,
    cotangents: Mapping[str, np.ndarray],
    dtype: str,
    device: Any,
    jit: bool,
) -> Results:
    """Runs `fun` and its vjp on `device`, in one program if `jit`."""
    constants = {}

    def forward(inputs: dict[int, Any], others: dict[int, Any]) -> tuple[Any, Any]:
        floats, rest = {}, {}
        for path, y in call.outputs(fun, inputs | others).items():
            if not isinstance(y, jax.Array):
                constants[path] = y
            else:
                (floats if jnp.issubdtype(y.dtype, jnp.floating) else rest)[path] = y
        return floats, rest

    def step(inputs: dict[int, Any], others: dict[int, Any], given: Any) -> tuple[Any, Any]:
        if not inputs:
            floats, rest = forward(inputs, others)
            return floats | rest, {}
        floats, backward, rest = jax.vjp(lambda x: forward(x, others), inputs, has_aux=True)
        # An output that PyTorch lacks fails by itself, and needn't spoil the gradients too.
        seeds = {
            path: given[path].astype(y.dtype)
            if path in given and given[path].shape == y.shape
            else jnp.zeros_like(y)
            for path, y in floats.items()
        }
        return floats | rest, backward(seeds)[0]

    def put(array: np.ndarray) -> jax.Array:
        return jax.device_put(array.astype(jnp.dtype(dtype)) if is_float(array) else array, device)

    with jax.default_device(device), jax.default_matmul_precision("highest"):
        others = {i: put(call.leaves[i]) for i in call.arrays}
        inputs = {i: others.pop(i) for i in call.paths}
        given = {path: put(cotangent) for path, cotangent in cotangents.items()}
        outputs, found = (jax.jit(step) if jit else step)(inputs, others, given)
    gradients = {path: found[i] for i, path in call.paths.items()}
    return Results(_on_host(outputs | constants), _on_host(gradients))


def _on_host(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {path: to_host(leaf, path) for path, leaf in leaves.items()}


@contextlib.contextmanager
def _full_precision(torch: Any) -> Iterator[None]:
    """Keeps float32 products out of TF32 and bfloat16, whose error would widen our limit."""
    cpu, gpu = torch.backends.mkldnn, torch.backends.cudnn
    settings = [cpu.matmul, cpu.conv, cpu.rnn, torch.backends.cuda.matmul, gpu.conv, gpu.rnn]
    lowered = [(s, s.fp32_precision) for s in settings if s.fp32_precision not in ("none", "ieee")]
    try:
        for setting, _ in lowered:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in lowered:
            setting.fp32_precision = precision
