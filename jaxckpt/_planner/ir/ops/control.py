"""The links that stand for the ports of control flow. See `linearity.relations`."""

from collections.abc import Iterator

from jaxckpt._planner.ir.ops.record import ALL, Rule, Site, Split


def _port(site: Site) -> list[Split]:
    """A stacked value has the steps as its first axis, and is otherwise like one step's."""
    ranks = [len(shape) for shape in (*site.ins, *site.outs)]
    axes = [[d + rank - min(ranks) for rank in ranks] for d in range(min(ranks))]
    return [Split(tuple(row[:-1]), (row[-1],)) for row in axes]


def _chosen(site: Site) -> Iterator[Split]:
    """The first operand chooses among the others. Under `vmap` it has their leading axes."""
    control, *cases = site.ins
    for d in range(len(site.outs[0])):
        yield Split((d if d < len(control) else None, *[d] * len(cases)), (d,))


RULES = {
    "carry": Rule(_port, additive=ALL),
    "stacked": Rule(_port, additive=ALL),
    "chosen": Rule(_chosen, additive=slice(1, None)),
}
