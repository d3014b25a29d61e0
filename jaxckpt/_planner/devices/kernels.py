"""The work of each kernel of a compiled program: its bytes, products and transcendentals.

A fusion reads only what its result needs. So demand is followed from its root back to its
parameters, as a share of each value: a slice asks for its own size, and an update in place asks for
none of the array that it updates.
"""

import math
import re
from typing import NamedTuple

from jaxckpt._planner.costs.attention import attention_work
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices.hlo import Array, Computation, Instruction, Module

_COSTLY = frozenset({
    "acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosh", "cosine", "erf",
    "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "power", "sine",
    "sinh", "tan", "tanh",
})  # fmt: skip
_SLICES = frozenset(["slice", "dynamic-slice", "gather"])
_UPDATES = frozenset(["dynamic-update-slice", "scatter"])
_DOTS = frozenset(["dot", "scaled-dot", "ragged-dot"])


class Product(NamedTuple):
    """A call of the method of `Speeds` that `kind` names, with all but its traffic."""

    kind: str
    sizes: tuple[int, ...]
    dtype: str


class KernelWork(NamedTuple):
    """One kernel, or one copy between the card and the host.

    Attributes:
        cycles: The compiler's own estimate, if it makes one.
        blocks: Whether it reads or writes the host's memory from the cores, which then wait for the
            link. A true copy is made by an engine of its own.
        strided: The arguments of `Speeds.wasted`, for each slice that it takes or fills.
    """

    traffic: float
    costly: float = 0
    products: tuple[Product, ...] = ()
    to_host: float = 0
    to_device: float = 0
    cycles: int = 0
    blocks: bool = False
    strided: tuple[tuple[float, int, int], ...] = ()

    def seconds(self, speeds: Speeds) -> float:
        """Its time, unless it is a copy to or from the host."""
        if self.cycles:
            return self.cycles / speeds.clock
        traffic = self.traffic + sum(speeds.wasted(*each) for each in self.strided)
        if not self.products:
            return speeds.fusion(traffic, self.costly)
        share = traffic / len(self.products)
        return self.costly / speeds.costly + sum(
            getattr(speeds, kind)(*sizes, traffic=share, dtype=dtype)
            for kind, sizes, dtype in self.products
        )


def kernel_of(module: Module, within: Computation, instruction: Instruction) -> KernelWork:
    """The work of an instruction that is neither control flow nor a collective."""
    operands = within.operands(instruction)
    fused = instruction.op == "fusion"
    body = module[instruction.callee("calls")] if fused else _alone(instruction, operands)
    demand = _Demand(module, body)
    reads = [
        (demand.reads.get(i, 0.0) * array.size, array.on_host)
        for i, operand in enumerate(operands)
        for array in operand.arrays
    ]
    fetched = sum(size for size, on_host in reads if on_host)
    traffic = demand.written + sum(size for size, _ in reads)
    if instruction.op == "sort":
        # A sorting network passes over its operands many times.
        length = instruction.arrays[0].shape[instruction.numbers(r"dimensions=\{(\d+)")[0]]
        traffic *= max(math.log2(length or 1), 1)
    offloaded = any(array.on_host for array in instruction.arrays)
    return KernelWork(
        traffic,
        demand.costly,
        tuple(demand.products),
        strided=tuple(demand.strided),
        to_host=demand.written if offloaded else 0,
        to_device=0 if offloaded else fetched,
        cycles=int(instruction.find(r'"estimated_cycles":"(\d+)"') or 0),
        blocks=fused and (offloaded or fetched > 0) and not _is_copy(body),
    )


def _is_copy(body: Computation) -> bool:
    """Whether XLA runs a fusion as a copy. See `dynamic_slice_copy.cc` in its GPU backend.

    It does if the fusion only moves one unbroken range of bytes, whose place the host can work out:
    a constant, or an affine function of a loop's counter. Such a dynamic slice is marked.
    """
    value = body.root
    while value.op != "parameter":
        operands = body.operands(value)
        if value.op in ("dynamic-slice", "dynamic-update-slice"):
            if "dynamic_slice_config" not in value.attributes:
                return False
        elif value.op == "slice":
            # All axes before the last one that is cut must be of one element.
            sizes = value.arrays[0].shape
            cut = [d for d, whole in enumerate(operands[0].arrays[0].shape) if sizes[d] != whole]
            if math.prod(sizes[: max(cut, default=0)]) > 1:
                return False
        elif value.op not in ("bitcast", "reshape", "copy"):
            return False
        value = operands[1 if value.op == "dynamic-update-slice" else 0]
    return True


def _alone(instruction: Instruction, operands: list[Instruction]) -> Computation:
    """An instruction as the body of a fusion."""
    parameters = {
        str(i): Instruction(str(i), "parameter", operand.arrays, [], str(i), "")
        for i, operand in enumerate(operands)
    }
    root = instruction._replace(operands=list(parameters))
    return Computation(parameters | {root.name: root}, root)


class _Demand:
    """What a fusion's body does. `reads` has the share of each parameter that it needs."""

    def __init__(self, module: Module, body: Computation) -> None:
        self.reads: dict[int, float] = {}
        self.written = 0.0
        self.costly = 0.0
        self.products: list[Product] = []
        self.strided: list[tuple[float, int, int]] = []
        self._module, self._body = module, body
        self._shares: dict[str, float] = {}
        self._write(body.root)
        for instruction in reversed(body.instructions.values()):
            if share := min(self._shares.get(instruction.name, 0.0), 1.0):
                self._follow(instruction, share)

    def _need(self, name: str, share: float) -> None:
        self._shares[name] = self._shares.get(name, 0.0) + share

    def _write(self, result: Instruction) -> None:
        operands = self._body.operands(result)
        if result.op in ("tuple", "bitcast"):
            for operand in operands:
                self._write(operand)
        elif result.op in _UPDATES and len(result.arrays) == 1:
            update = operands[1 if result.op == "dynamic-update-slice" else 2].size
            self.written += 2 * update if result.op == "scatter" else update
            if result.op == "dynamic-update-slice":
                self.strided += _runs(result.arrays[0], operands[1].arrays[0], 1.0)
            for name in result.operands[1:]:
                self._need(name, 1.0)
            if self._source(operands[0]).op != "parameter":
                self._write(operands[0])
        else:
            self.written += result.size - _workspace(result)
            self._need(result.name, 1.0)

    def _source(self, value: Instruction) -> Instruction:
        while value.op == "bitcast":
            value = self._body.instructions[value.operands[0]]
        return value

    def _follow(self, instruction: Instruction, share: float) -> None:
        op, names = instruction.op, instruction.operands
        if op == "parameter":
            self.reads[int(instruction.inside)] = share
            return
        if op == "fusion":
            inner = _Demand(self._module, self._module[instruction.callee("calls")])
            self.costly += share * inner.costly
            self.products += inner.products
            for i, read in inner.reads.items():
                self._need(names[i], share * read)
            return
        if op == "dynamic-slice":
            whole = self._body.instructions[names[0]].arrays[0]
            self.strided += _runs(whole, instruction.arrays[0], share)
        if op == "reduce-window" and instruction.arrays[1:]:
            # As in XLA's gradient of a max-pool. It isn't vectorized: each step is like two of exp.
            steps = math.prod(instruction.numbers(r"window=\{size=([\dx]+)"))
            self.costly += 2 * share * steps * sum(array.elements for array in instruction.arrays)
        if op in _SLICES:
            whole = self._body.instructions[names[0]].arrays[0].elements
            self._need(names[0], share * instruction.arrays[0].elements / max(whole, 1))
            names = names[1:]
        elif op in _COSTLY:
            self.costly += share * instruction.arrays[0].elements
        elif op in _DOTS or op in ("convolution", "custom-call"):
            operands = [x.arrays[0] for x in self._body.operands(instruction) if x.arrays]
            self.products += _products(instruction, operands)
        for name in names:
            self._need(name, share)


def _runs(whole: Array, part: Array, share: float) -> list[tuple[float, int, int]]:
    """The bytes of a slice, of each of its runs, and from one run to the next."""
    cut = [d for d, extent in enumerate(part.shape) if extent != whole.shape[d]]
    if not cut or math.prod(part.shape[: cut[-1]]) < 2:
        return []
    run = part.size // math.prod(part.shape[: cut[-1]])
    return [(share * part.size, run, run * whole.shape[cut[-1]] // max(part.shape[cut[-1]], 1))]


def _target(instruction: Instruction) -> str:
    return instruction.find(r'custom_call_target="([^"]*)"') if instruction.op[0] == "c" else ""


def _workspace(instruction: Instruction) -> int:
    """The scratch memory that a library call has as its last result."""
    if len(instruction.arrays) < 2 or not _target(instruction).startswith("__cu"):
        return 0
    *_, last = instruction.arrays
    return last.size if last.dtype.endswith("int8") and len(last.shape) == 1 else 0


def _products(instruction: Instruction, operands: list[Array]) -> list[Product]:
    target = _target(instruction)
    if instruction.op in _DOTS or "lhs_contracting_dimensions" in instruction.attributes:
        if "fmha" in target:
            return [_attention(instruction, operands, backward="Backward" in target)]
        return [_matmul(instruction, *operands[:2])]
    if "dim_labels=" in instruction.attributes:
        image, kernel, result = *operands[:2], instruction.arrays[0]
        if "BackwardInput" in target:
            image, result = result, image
        elif "BackwardFilter" in target:
            kernel, result = result, kernel
        return [_convolution(instruction, kernel, result, image.dtype)]
    # Pallas kernels may declare their cost.
    flops = int(instruction.find(r'"flops": ?"?(\d+)') or 0)
    return [Product("attention", (flops,), operands[0].dtype)] if flops and operands else []


def _matmul(instruction: Instruction, left: Array, right: Array) -> Product:
    def extent(role: str) -> int:
        axes = instruction.numbers(rf'lhs_{role}_dim(?:s=\{{|ensions":\[)([^\]}}]*)')
        return math.prod(left.shape[axis] for axis in axes)

    batch, k = extent("batch"), extent("contracting")
    m, n = (side.elements // max(batch * k, 1) for side in (left, right))
    if instruction.op == "ragged-dot":
        # Each row meets the weights of only one group.
        groups = instruction.numbers(r"rhs_group_dims=\{([^}]*)")
        n //= math.prod(right.shape[axis] for axis in groups)
    dtype = max(left, right, key=lambda side: side.size / max(side.elements, 1)).dtype
    return Product("matmul", (batch, m, n, k), dtype)


def _convolution(instruction: Instruction, kernel: Array, result: Array, dtype: str) -> Product:
    labels = instruction.find(r"dim_labels=\w+_(\w+)->")
    features = kernel.shape[labels.index("o")]
    # Dilating the input inserts zeros, which no backend multiplies.
    zeros = math.prod(instruction.numbers(r"lhs_dilate=([\dx]+)"))
    flops = 2 * result.elements * kernel.elements // max(features * zeros, 1)
    return Product("convolution_of", (flops, kernel.shape[labels.index("i")], features), dtype)


def _attention(instruction: Instruction, operands: list[Array], *, backward: bool) -> Product:
    *heads, queries, keys = instruction.numbers(
        r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[([^\]]*)'
    )
    pairs = queries * keys
    if re.search(r'"mask_type": ?"\w*CAUSAL', instruction.attributes):
        window = int(instruction.find(r'"sliding_window_length": ?"?(\d+)') or 0)
        reach = min(window or keys, keys, queries)
        pairs = reach * queries - reach * reach // 2
    # The backward pass makes the scores again, and then four gradients.
    matmuls = 5 if backward else 2
    flops = 2 * matmuls * math.prod(heads) * pairs * operands[0].shape[-1]
    biased = "Bias" in _target(instruction)
    work = attention_work(flops, operands[0].shape[-1], backward=backward, biased=biased)
    return Product("attention", (round(work),), operands[0].dtype)
