"""A kernel whose axes its author has declared, with `jaxckpt.sliceable`."""

from typing import Any

from jaxckpt._planner.ir.ops.record import SUM, Rule, Site, Split


def _declared(site: Site) -> dict[Split, Any]:
    """Each split, with the number that the extent of a slice must be a multiple of."""
    return {
        Split(ins, tuple(SUM if d is None else d for d in outs)): multiple
        for ins, outs, multiple in site.params["axes"]
    }


def _pieces(site: Site, split: Split) -> int:
    extent = next(x[d] for x, d in zip(site.ins, split.ins, strict=True) if d is not None)
    count, rest = divmod(extent, _declared(site)[split])
    return 1 if rest else count


RULES = {
    "sliceable": Rule(_declared, pieces=_pieces, opaque=True).taking("kernel axes results jaxpr")
}
