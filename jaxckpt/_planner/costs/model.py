"""The cost of one kernel: in seconds on a device, or in FLOPs."""

import dataclasses
from typing import Protocol

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.attention import work_of
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Chunk


class CostModel(Protocol):
    """What the solver minimizes. Costs add up, and only their ratios matter."""

    @property
    def fuses_reductions(self) -> bool:
        """Whether the compiler computes a reduction's operand on the fly, and exp for each use."""
        ...

    @property
    def offloaded(self) -> bool:
        """Whether residuals wait on the host, and so cost `exposed` time instead of memory."""
        ...

    @property
    def noise(self) -> float:
        """The share of a cost that is not worth any memory."""
        ...

    def kernel(self, graph: Graph, node: Node, traffic: int, costly: int) -> float:
        """A node with all that is fused into it: `traffic` bytes, `costly` calls of exp or log."""
        ...

    def repeat(self, graph: Graph, node: Node) -> float:
        """What running a node once more adds, wherever it is fused."""
        ...

    def iteration(self, traffic: int, kernels: int) -> float:
        """One iteration of a loop, besides its body: `kernels` copies of `traffic` bytes in all."""
        ...

    def wasted(self, size: int, run: int, stride: int) -> int:
        """The bytes moved in vain for a slice of `size`, which has `run` bytes in each `stride`."""
        ...

    def gathering(self, graph: Graph, chunk: Chunk) -> float:
        """What each slice pays to fetch the sharded arguments that it reads whole."""
        ...

    def exposed(self, size: int, work: float) -> float:
        """What moving `size` bytes to or from the host adds to `work` that runs meanwhile."""
        ...

    def holding(self, size: int) -> float:
        """What a step pays for having `size` bytes of working memory at all."""
        ...


@dataclasses.dataclass(frozen=True)
class Flops:
    """Counts matmul and convolution FLOPs. Memory traffic only breaks ties."""

    fuses_reductions: bool = False
    offloaded: bool = False
    noise: float = 0.0

    def kernel(self, graph: Graph, node: Node, traffic: int, costly: int) -> float:
        return node.flops + tuning.TRAFFIC_WEIGHT * (tuning.LAUNCH_BYTES + traffic)

    def repeat(self, graph: Graph, node: Node) -> float:
        factor = 1 if node.op in ops.FUSIBLE else tuning.UNFUSED_TRAFFIC
        return node.flops + tuning.TRAFFIC_WEIGHT * factor * sum(graph.sizes[v] for v in node.outs)

    def iteration(self, traffic: int, kernels: int) -> float:
        return tuning.TRAFFIC_WEIGHT * traffic

    def wasted(self, size: int, run: int, stride: int) -> int:
        return 0

    def gathering(self, graph: Graph, chunk: Chunk) -> float:
        return 0.0

    def exposed(self, size: int, work: float) -> float:
        return tuning.TRAFFIC_WEIGHT * size

    def holding(self, size: int) -> float:
        return 0.0


FLOPS = Flops()


@dataclasses.dataclass(frozen=True)
class Roofline:
    """Counts seconds on one device.

    A graph's shapes are global, and under automatic sharding it doesn't say which are divided. So
    each kernel is taken to be shared evenly, as it is when the batch is.

    Attributes:
        speeds: The device's.
        devices: How many share the step.
        sharded: The weights that each of them holds only a part of, and must gather to use.
    """

    speeds: Speeds
    devices: int = 1
    sharded: frozenset[int] = frozenset()
    fuses_reductions: bool = False
    offloaded: bool = False
    noise: float = tuning.WORTH_MEMORY

    def kernel(self, graph: Graph, node: Node, traffic: int, costly: int) -> float:
        speeds, share = self.speeds, 1 / self.devices
        if node.op == "psum_invariant":
            # A slice that passes through a `shard_map` sums its own gradients over the devices.
            size = graph.sizes[node.outs[0]]
            return speeds.fusion(traffic) + speeds.collective("all-reduce", size, self.devices)
        if not node.flops:
            return speeds.fusion(traffic * share, costly * share)
        rule = ops.rule(node.op)
        floats = (graph.values[v] for v in node.ends if graph.values[v].is_float)
        dtype = next((value.dtype for value in floats), "float32")
        if rule.dimensions:
            sides = list(rule.dimensions(ops.Site.of(node, graph.values)))
            longest = sides.index(max(sides))
            sides[longest] = -(-sides[longest] // self.devices)
            batch, m, n, k = sides
            return speeds.matmul(batch, m, n, k, dtype, traffic * share)
        if node.op == "conv_general_dilated":
            kernel, axes = graph.values[node.ins[1]], node.params["dimension_numbers"][1]
            outputs, inputs = (kernel.shape[d] for d in axes[:2])
            return speeds.convolution_of(
                node.flops * share, inputs, outputs, traffic * share, dtype
            )
        if rule.unit == "attention":
            return speeds.attention(work_of(graph, node) * share, traffic * share, dtype)
        return speeds.convolution(node.flops * share, traffic * share, dtype)

    def repeat(self, graph: Graph, node: Node) -> float:
        written = sum(graph.sizes[v] for v in node.outs)
        if node.op not in ops.FUSIBLE:
            return self.kernel(graph, node, written + sum(graph.sizes[v] for v in node.ins), 0)
        costly = graph.values[node.outs[0]].elements if node.op in ops.COSTLY else 0
        return self.kernel(graph, node, int(tuning.FUSED_TRAFFIC * written), costly) - (
            self.speeds.launch
        )

    def iteration(self, traffic: int, kernels: int) -> float:
        each = self.speeds.fusion(traffic / self.devices / kernels) if kernels else 0.0
        return self.speeds.trip + kernels * each

    def wasted(self, size: int, run: int, stride: int) -> int:
        return int(self.speeds.wasted(size, run, stride))

    def gathering(self, graph: Graph, chunk: Chunk) -> float:
        whole = self.sharded.intersection(chunk.reads(graph)).difference(dict(chunk.axes))
        shapes = {graph.values[v].shape for v in whole}
        gradients = [v for v in chunk.sums if graph.values[v].shape in shapes]
        # A slice with a backward half fetches the weights for that too, and scatters its gradients.
        moves = [("all-gather", v) for v in whole] * (2 if gradients else 1)
        moves += [("reduce-scatter", v) for v in gradients]
        return sum(self.speeds.collective(kind, graph.sizes[v], self.devices) for kind, v in moves)

    def exposed(self, size: int, work: float) -> float:
        return max(self.speeds.transfer(size / self.devices) - work, 0.0)

    def holding(self, size: int) -> float:
        return self.speeds.mapping(size / self.devices)
