"""What a pass of cuDNN's attention costs, in FLOPs of a forward pass with no mask.

`Speeds.attention` is fitted to such passes. The two figures here are fitted by
`bench/attention_speeds.py` to H100 times that Tokamax 0.0.18 ships (Apache-2.0).
"""

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node

# A dense mask or bias adds this many FLOPs to each score of a forward pass, besides its bytes.
BIAS_FLOPS = 400.0
# A FLOP of a backward pass takes this many times as long as one of a forward pass.
BACKWARD_SLOWDOWN = 1.45


def attention_work(
    flops: float,
    features: int,
    *,
    backward: bool,
    biased: bool,
    bias_flops: float = BIAS_FLOPS,
    slowdown: float = BACKWARD_SLOWDOWN,
) -> float:
    """The work of a pass that does so many `flops` on heads of so many `features`."""
    if biased:
        # The two matmuls of a forward pass do 4 FLOPs for each feature of each score.
        flops *= 1 + bias_flops / (4 * features)
    return flops * slowdown if backward else flops


def work_of(graph: Graph, node: Node) -> float:
    """That of a node whose unit is attention. Tiles are matmuls, and have only their FLOPs."""
    shapes = ops.Site.of(node, graph.values).ins
    if kernel := node.params.get("kernel"):
        if kernel.implementation != "cudnn":
            return node.flops
        biased = kernel.reads_dense_bias(kernel.operands(shapes))
    else:
        biased = node.params.get("variadic_args", (False,))[0]
    backward = "backward" in node.op or "bwd" in node.op
    return attention_work(node.flops, shapes[0][-1], backward=backward, biased=biased)
