"""Reading the text of a compiled program. JAX has no public API for its instructions."""

import functools
import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"^(ENTRY )?%([\w.\-]+) .*\{$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^ +(ROOT )?%([\w.\-]+) = (.+?) ([a-z][a-z0-9\-]*)\(([^)\n]*)(.*)", re.MULTILINE
)
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"([a-z]\w*)\[([^\]]*)\](\{[^}]*\})?")
_FAMILIES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
_HOST_SPACE = "S(5)"


class Array(NamedTuple):
    """An array's type: `dtype` as NumPy starts to spell it, `size` in bytes."""

    dtype: str
    shape: tuple[int, ...]
    elements: int
    size: int
    on_host: bool


class Instruction(NamedTuple):
    """One line. `arrays` are its results, with tuples flattened.

    `inside` is the text between its brackets, and `attributes` is all that follows.
    """

    name: str
    op: str
    arrays: tuple[Array, ...]
    operands: list[str]
    inside: str
    attributes: str

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    def find(self, pattern: str) -> str:
        """The first group of a pattern in the attributes, or "" if it is not there."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, pattern: str) -> list[int]:
        """The integers in what `find` gives."""
        return [int(digits) for digits in re.findall(r"\d+", self.find(pattern))]

    def callee(self, key: str) -> str:
        """The name of the computation under `key`, or ""."""
        return self.find(key + r"=%([\w.\-]+)")


class Computation(NamedTuple):
    """Instructions by name, in the order in which they run."""

    instructions: dict[str, Instruction]
    root: Instruction

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]


class Module:
    """A program, whose computations are parsed when they are first asked for."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._starts: dict[str, int] = {}
        self._parsed: dict[str, Computation] = {}
        self.entry = ""
        for header in _HEADER.finditer(text):
            self._starts[header[2]] = header.end()
            if header[1]:
                self.entry = header[2]
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text[: text.find("\n")])
        self.devices = math.prod(map(int, counts))

    def __getitem__(self, name: str) -> Computation:
        if name not in self._parsed:
            self._parsed[name] = self._parse(self._starts[name])
        return self._parsed[name]

    def _parse(self, start: int) -> Computation:
        lines = _INSTRUCTION.findall(self._text, start, self._end(start))
        instructions, root = {}, lines[-1][1]
        for is_root, name, types, op, inside, attributes in lines:
            operands = _NAME.findall(inside)
            instructions[name] = Instruction(name, op, _arrays(types), operands, inside, attributes)
            if is_root:
                root = name
        return Computation(instructions, instructions[root])

    def _end(self, start: int) -> int:
        # A kernel's source, quoted in an attribute, can have closing braces of its own.
        return self._text.index("\n}", self._text.index("\n  ROOT %", start))


@functools.lru_cache(maxsize=4096)
def _arrays(types: str) -> tuple[Array, ...]:
    arrays = []
    for element, dimensions, layout in _ARRAY.findall(types):
        shape = tuple(map(int, re.findall(r"\d+", dimensions)))
        found = re.match(r"([a-z]+)(\d+)", element)
        if found:
            bits = int(found[2])
            dtype = f"{_FAMILIES.get(found[1], found[1])}{bits}"
        else:
            bits, dtype = 8 if element == "pred" else 0, "bool"  # A token takes no memory.
        count = math.prod(shape)
        arrays.append(Array(dtype, shape, count, count * bits // 8, _HOST_SPACE in layout))
    return tuple(arrays)
