"""What a report's figures mean, and what to try next."""

from collections.abc import Iterator

from jaxckpt._base.quirks import Quirks
from jaxckpt._base.sizes import format_size
from jaxckpt._report.reports import NUMBER, Report, grouped, total

# A checkpoint that lowers memory by less than this share is not worth its recomputation.
_NOTHING = 0.05


def warnings(report: Report, devices: int, quirks: Quirks) -> Iterator[str]:
    """The checkpoints that save nothing, and the reasons to doubt the estimates."""
    for checkpoint in report.checkpoints:
        without = checkpoint.memory_without
        if without is not None and report.memory > (1 - _NOTHING) * without:
            near = " to speak of" if report.memory < without else ""
            yield (
                f"The checkpoint at {checkpoint.source} saves nothing{near}: the step needs "
                f"{format_size(report.memory)} with it and {format_size(without)} without. "
                + _cause(report, checkpoint.calls, quirks)
            )
    estimate = total(report.peak)
    if devices > 1:
        yield f"The compiler's figures are for one of {devices} devices; estimates are for all."
    elif max(estimate, report.memory) > max(2 * min(estimate, report.memory), 2**20):
        yield (
            "The estimates are far from the compiler's figure, so trust only their order. They "
            "leave out padding, scratch space, and the insides of conditionals, while loops and "
            "the loops of custom derivative rules."
        )


def _cause(report: Report, calls: int, quirks: Quirks) -> str:
    again = total(a for a in report.peak if a.role == "recomputed")
    if not report.recomputed and not report.extra_flops:
        return "It recomputes no array that takes memory. Use a policy that keeps less."
    if not report.recomputed:
        cure = "Leave prevent_cse on." if quirks.barriers_hold else "Use jaxckpt.checkpoint."
        return f"XLA merges the recomputation with the forward pass. {cure}"
    if calls == 1 and again > total(report.peak) / 4:
        return (
            "All that a checkpoint drops comes back at once in the backward pass. Checkpoint each "
            "block, or the body of a scan, and not the whole."
        )
    return "The peak is set by other arrays, which are listed below."


def advice(report: Report) -> Iterator[str]:
    """The next steps, most promising first."""
    if report.memory <= report.parameters:
        yield (
            f"The parameters ({format_size(report.parameters)}), their gradients and the "
            "optimizer's state outweigh the working memory. Shard them, or use a lighter optimizer."
        )
    if report.label == "planned step":
        yield 'jaxckpt.frontier lists the other plans, and budget="min" gives the smallest.'
        return
    yield (
        'Name a budget: replace jax.value_and_grad(loss) with jaxckpt.value_and_grad(loss, budget="'
        '50%"). jaxckpt.frontier shows what each budget costs.'
    )
    largest = max(report.peak, key=lambda a: a.size // a.copies, default=None)
    if largest and (share := largest.size / largest.copies / total(report.peak)) >= 0.2:
        yield (
            f"One array, {largest.type} from {largest.source}, is {share:.0%} of the peak. No "
            "checkpoint can shrink it, but a budget can compute it in slices."
        )
    blocks = grouped(report.kept, lambda a: _block(a.module))
    if blocks and not report.checkpoints and (block := _block(blocks[0][0].module)):
        linen = "jaxckpt.linen.checkpoint"
        others = "jaxckpt.nnx.checkpoint, or their calls in jaxckpt.checkpoint"
        yield (
            f"Or by hand: the modules {block} keep about {format_size(total(blocks[0]))}. "
            f"Wrap their class in {linen if block.endswith('_*') else others}."
        )


def _block(module: str) -> str:
    """The outermost numbered module of a path, such as "GPT2/h_*"."""
    number = NUMBER.search(module)
    return f"{module[: number.start()]}*" if number else ""
