"""Attention that never stores its scores: the layer, and the kernels that plans fuse.

`kernel` says what a call computes, and `passes` makes its forward and backward passes primitives.
They run in `tiles` on any device, or as `cudnn`'s kernel on a card. `layer` is the public function.
"""

from jaxckpt.layers._attention.layer import attention

__all__ = ["attention"]
