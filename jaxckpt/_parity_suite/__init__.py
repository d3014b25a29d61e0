"""Every part of jaxckpt beside a PyTorch reference that shares no code with it."""

from jaxckpt._parity_suite import (
    attention,
    checkpoints,
    convnets,
    layers,
    llama,
    plans,
    transformers,
)
from jaxckpt._parity_suite.case import Case

__all__ = ["CASES", "Case"]

CASES: dict[str, Case] = {
    f"{group}/{name}": case
    for group, module in [
        ("checkpoint", checkpoints),
        ("layer", layers),
        ("attention", attention),
        ("model", transformers),
        ("model", llama),
        ("model", convnets),
        ("plan", plans),
    ]
    for name, case in module.CASES.items()
}
