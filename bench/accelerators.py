"""Plain, per-block and planned memory from the GPU and TPU compilers. Nothing is run.

Needs the `gpu` and `tpu` extras: `JAX_PLATFORMS=cpu python -m bench.accelerators`.
"""

import argparse
import dataclasses

import jax
from jax import numpy as jnp

import jaxckpt
from bench import zoo
from jaxckpt._base.costs import flops
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices.target import target_of

WORKLOADS = {
    "mlp": lambda: zoo.mlp(batch=16384, width=512, layers=6),
    "gpt2": lambda: zoo.decoder(
        batch=8, length=1024, width=768, layers=12, heads=12, vocab=50304, scanned=True
    ),
    "llama-1.3b": lambda: zoo.decoder(
        batch=8, length=1024, width=2048, layers=24, heads=16, vocab=32000, llama=True, scanned=True
    ),
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One workload on one device. The plan's budget is what a checkpoint per block needs."""

    parameters: int
    per_block: int
    per_block_flops: float
    plan: jaxckpt.Plan

    def __str__(self):
        plan = self.plan
        return (
            f"{self.parameters / 1e6:,.0f}M | {plan.device} | {format_size(plan.baseline_memory)} "
            f"| {format_size(self.per_block)}, {self.per_block_flops:.1%} "
            f"| {format_size(plan.memory)}, {plan.extra_flops:.1%}"
        )


def in_bfloat16(shapes):
    return jax.tree.map(
        lambda s: s.update(dtype=jnp.bfloat16) if s.dtype == jnp.float32 else s, shapes
    )


def measure(workload, device):
    shapes = in_bfloat16(workload.shapes)
    leaves, tree = jax.tree.flatten(shapes)
    by_hand = jax.value_and_grad(workload.wrapped(jax.checkpoint))
    target = target_of(leaves, device, arguments=len(leaves))
    per_block, jaxpr, *_ = target.compile(lambda *xs: by_hand(*tree.unflatten(xs)))
    plain = flops(jax.make_jaxpr(jax.value_and_grad(workload.loss))(*shapes).jaxpr)
    plan = jaxckpt.plan(workload.loss, *shapes, budget=per_block, device=device)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes[0]))
    return Row(parameters, per_block, flops(jaxpr) / plain - 1, plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--devices", nargs="+", default=["h100", "tpu-v5e"])
    args = parser.parse_args()
    print("Compiled, not run. Working memory, and extra FLOPs.\n")
    print("| Model | Parameters | Device | Plain | Per block | Planned |\n" + "|---" * 6 + "|")
    for name in args.models:
        for device in args.devices:
            print(f"| {name} | {measure(WORKLOADS[name](), device)} |", flush=True)


if __name__ == "__main__":
    main()
