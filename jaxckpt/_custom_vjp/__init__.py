"""Layers with their own gradient rules, and a check of such rules."""

from jaxckpt._custom_vjp.gradcheck import gradcheck
from jaxckpt._custom_vjp.layer import custom_vjp

__all__ = ["custom_vjp", "gradcheck"]
