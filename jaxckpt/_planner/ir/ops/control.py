"""What steers control flow, and the links that stand for its ports (see `linearity.relations`)."""

from collections.abc import Iterator

from jaxckpt._planner.ir.ops.record import ALL, Fusion, Rule, Site, Split, each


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


def _agreed(site: Site) -> Iterator[Split]:
    return (Split((d,), (None,)) for d in range(len(site.ins[0])))


RULES = {
    # Equinox keeps the examples of a `vmap` in step with these, and masks those that are done. So
    # an example's result is the same in any batch.
    **each("unvmap_all unvmap_any unvmap_max", Rule(_agreed, mergeable=True, steers=True)),
    # It hands a result of another form of the step over as the step's own.
    "same": Rule(_port, fusion=Fusion.ALIAS, additive=ALL),
    "carry": Rule(_port, additive=ALL),
    "stacked": Rule(_port, additive=ALL),
    "chosen": Rule(_chosen, additive=slice(1, None)),
}
