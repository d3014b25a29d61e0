"""What a checkpoint keeps from the forward pass, besides its inputs.

Policies are frozen values that combine with `|`, `&` and `~`, with each other and with JAX's own.

Examples:
    >>> from jaxckpt import policies
    >>> (policies.dots & policies.smaller_than("1MiB")) | policies.offload(policies.names("attn_*"))
    ((dots & smaller_than('1MiB')) | offload(names('attn_*')))

Attributes:
    nothing: Recomputes everything. The default.
    everything: Recomputes nothing, as without a checkpoint.
    dots: Keeps the results of matmuls and convolutions.
    dots_no_batch: Keeps the results of matmuls without batch dimensions: a transformer's
        projections, but not its attention scores.
"""

from jaxckpt._checkpoint.policy import (
    Policy,
    dots,
    dots_no_batch,
    everything,
    names,
    nothing,
    offload,
    smaller_than,
)

__all__ = [
    "Policy",
    "dots",
    "dots_no_batch",
    "everything",
    "names",
    "nothing",
    "offload",
    "smaller_than",
]
