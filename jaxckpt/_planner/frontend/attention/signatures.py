"""A kind of call of a fused kernel: whether cuDNN takes it, and what a plan says of it."""

from typing import Any, NamedTuple

from jaxckpt._planner import tuning
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt.layers._attention.kernel import Kernel, Operands

# From Hopper on. Earlier cards take half of it.
LARGEST_HEAD = 256


class Signature(NamedTuple):
    """A kernel, with the shapes of its forward pass's operands and the dtype of its queries."""

    kernel: Kernel
    shapes: Operands
    dtype: Any

    @classmethod
    def of(cls, graph: Graph, node: Node) -> "Signature":
        """That of either pass."""
        kernel = node.params["kernel"]
        shapes = kernel.operands([graph.values[v].shape for v in node.ins])
        return cls(kernel, Operands(*shapes[:6]), graph.avals[node.ins[0]].dtype)

    @property
    def head_size(self) -> int:
        return max(self.shapes.q[3], self.shapes.v[3])

    def obstacle(self) -> str | None:
        """Why its implementation can't run it on any card, or gains nothing; or None."""
        queries, keys = self.shapes.q[1], self.shapes.k[1]
        if self.kernel.implementation == "tiles":
            return None
        if self.dtype.name not in ("bfloat16", "float16"):
            return f"cuDNN takes only bfloat16 and float16, and it is in {self.dtype.name}"
        if self.head_size > LARGEST_HEAD:
            return f"its heads are larger than {LARGEST_HEAD}"
        if min(queries, keys) < tuning.SHORTEST_FUSED:
            return "it is too short to gain"
        if (self.kernel.masks or self.kernel.reads_dense_bias(self.shapes)) and (
            queries % 2 or keys % 2
        ):
            return "cuDNN takes a mask or a bias only for even lengths"
        return None

    def __str__(self) -> str:
        kernel, words = self.kernel, []
        if self.shapes.q[2] > self.shapes.k[2]:
            words.append("grouped heads")
        if kernel.right == 0:
            words.append("causal")
        if kernel.left is not None and kernel.right is not None:
            words.append(f"a window of {kernel.left + kernel.right + 1}")
        elif kernel.left is not None or kernel.right:
            words.append("a band")
        if kernel.masks:
            words.append("a mask")
        if kernel.biases:
            words.append("a bias")
        return ", ".join(words) or "no mask"
