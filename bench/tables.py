"""Printing a benchmark's table as it grows, and writing it into docs/results.md."""

import re
import statistics
from pathlib import Path

from jaxckpt._base.files import replacing

DOCS = Path(__file__).resolve().parent.parent / "docs"


class Section:
    """The lines under one heading of a page."""

    def __init__(self, title):
        self.title, self.lines = title, []

    def add(self, *lines):
        self.lines += lines
        print(*lines, sep="\n", flush=True)

    def header(self, *columns, left=1):
        """Starts a table, whose columns after the first `left` hold figures."""
        self.add("")
        self.row(*columns)
        self.add("|---" * left + "|--:" * (len(columns) - left) + "|")

    def row(self, *cells):
        self.add(f"| {' | '.join(map(str, cells))} |")

    def write(self, path=DOCS / "results.md"):
        """Replaces the page's section of this title, or adds it at the end."""
        new = "\n".join([f"## {self.title}", "", *self.lines]).rstrip()
        parts = [p.rstrip() for p in re.split(r"(?m)^(?=## )", path.read_text(encoding="utf-8"))]
        ours = [part.partition("\n")[0] == f"## {self.title}" for part in parts]
        parts = [new if own else part for own, part in zip(ours, parts, strict=True)]
        with replacing(path) as scratch:
            text = "\n\n".join(parts if any(ours) else [*parts, new])
            scratch.write_text(text + "\n", encoding="utf-8")


def spread(ratios):
    """The geometric mean of some ratios by name, and the worst of them."""
    worst = max(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    return f"{mean:.2f}x as a geometric mean, and at most {ratios[worst]:.2f}x ({worst})"
