"""The planner's benchmark on a CPU.

python -m bench.planner [CASE ...] [--tables TABLE ...] [--quick] [--untimed] [--write]

Compiled steps are kept in build/bench/, so a run with --untimed leaves only the timing to do.
"""

import sys
from pathlib import Path

from bench.contest import BLOCKS, LEAST, MIX, PLAIN, PLAN, SPEED
from bench.depth import PLANNING
from bench.padded import PADDED
from bench.planner_cases import CASES
from bench.steps import CACHE
from bench.tables import DOCS, Table, parser_of, run_tables, whole
from bench.timing import ratio, run_torch


def _torch(name, options):
    methods = run_torch(Path(__file__).with_name("planner_torch.py"), name)
    if methods is None:
        sys.exit("The table needs PyTorch.")
    return {"setting": methods.pop("setting"), "methods": methods}


def _torch_rows(name, figures):
    for method, (memory, _, extra, slowdown) in figures["methods"].items():
        yield name, method, f"{slowdown:.2f}", f"{memory / 2**20:.1f}", f"{extra:.0%}"


TORCH = Table(
    "torch",
    "PyTorch's checkpoints",
    CASES,
    ("Model", "Method", "Time, of its plain", "MiB", "Extra FLOPs"),
    _torch,
    _torch_rows,
    command='make bench ARGS="--tables torch"',
)
TABLES = {table.name: table for table in (PADDED, SPEED, LEAST, PLANNING, TORCH)}


def plot(path):
    """Time against memory for each model, from the figures that have been recorded."""
    from matplotlib import pyplot

    styles = {
        PLAN: (PLAN, "o", "tab:blue", 4),
        MIX: ("best mix by hand", "D", "tab:orange", 3),
        BLOCKS: (BLOCKS, "s", "tab:red", 2),
        PLAIN: (PLAIN, "^", "black", 2),
        "": ("one technique", ".", "gray", 1),
    }
    results = whole(SPEED.stored())
    columns = min(5, len(results))
    rows = -(-len(results) // columns)
    figure = pyplot.figure(figsize=(max(2.8 * columns, 8), 2.4 * rows + 0.5), layout="constrained")
    legend = {}
    for place, name in enumerate(results, 1):
        ax = figure.add_subplot(rows, columns, place, title=name)
        for method, step in (steps := results[name]["steps"]).items():
            label, mark, color, z = next(v for k, v in styles.items() if method.startswith(k))
            point = step["memory"] / 2**20, *ratio(step["times"], steps[BLOCKS]["times"])
            legend[label] = ax.errorbar(*point, fmt=mark, color=color, zorder=z)
        ax.set(xlim=(0, 1.1 * ax.get_xlim()[1]), ylim=(0, 1.1 * ax.get_ylim()[1]))
    figure.supxlabel("Working memory, MiB")
    figure.supylabel("Step time, over a checkpoint per block's")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=80)


def main(argv=None):
    parser = parser_of(TABLES.values(), __doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=[*TABLES][:-1], help="by default not torch")
    add("--quick", action="store_true", help="compare only with a checkpoint per block")
    add("--untimed", action="store_true", help="compile and search, and show modelled times")
    add("--layers", type=int, help="cut each model to at most so many layers")
    add("--rounds", type=int, default=5, help="time each step so many times (default: 5)")
    add("--cache", type=Path, default=CACHE, help="the folder of compiled steps")
    add("--verbose", action="store_true", help="print what each plan does")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.write and options.untimed:
        parser.error("--write records timed models, so leave out --untimed")
    try:
        run_tables([TABLES[name] for name in options.tables], parser, options)
    finally:
        if options.write and SPEED.name in options.tables:
            plot(DOCS / "frontier.png")


if __name__ == "__main__":
    main()
