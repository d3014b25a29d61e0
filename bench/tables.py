"""Printing a benchmark's table as it grows, and writing it into docs/benchmarks.md.

Each case's figures are kept in bench/measured/ as soon as they are known, and the page is written
from all that is there. So a run may cover a few cases, or be stopped.

Those figures are also a net under the planner. A run that records nothing fails if a figure that
the compiler settles, in bytes or modelled seconds, has become more than 2% worse.
"""

import argparse
import dataclasses
import json
import os
import re
import statistics
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import jax

from jaxckpt._base.files import replacing

DOCS = Path(__file__).resolve().parent.parent / "docs"
MEASURED = Path(__file__).resolve().with_name("measured")
MOST_LOST = 0.02


class Section:
    """The lines under one heading of a page."""

    def __init__(self, title, *, quiet=False):
        self.title, self.lines, self._quiet = title, [], quiet

    def add(self, *lines):
        self.lines += lines
        if lines and not self._quiet:
            print(*lines, sep="\n", flush=True)

    def header(self, *columns, left=1):
        """Starts a table, whose columns after the first `left` hold figures."""
        self.add("")
        self.row(*columns)
        self.add("|---" * left + "|--:" * (len(columns) - left) + "|")

    def row(self, *cells):
        self.add(f"| {' | '.join(map(str, cells))} |")

    def write(self):
        """Replaces what the page has under this title, up to its next heading."""
        path, heading = DOCS / "benchmarks.md", f"### {self.title}"
        parts = [p.rstrip() for p in re.split(r"(?m)^(?=##+ )", path.read_text(encoding="utf-8"))]
        place = [part.partition("\n")[0] for part in parts].index(heading)
        parts[place] = "\n".join([heading, "", *self.lines]).rstrip()
        with replacing(path) as scratch:
            scratch.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


@dataclasses.dataclass(frozen=True)
class Table:
    """One table of the results.

    Attributes:
        name: What the command line and bench/measured/ call it.
        title: Its heading.
        cases: The names of all its cases.
        columns: Its columns, of which the first `left` hold words.
        measure: From a case's name and the command's options to its figures, as a JSON object.
        rows: From a case's name and its figures to its rows.
        summary: From the figures by case to the lines under the table.
        command: What writes it.
        settled: From a case's figures to those that no timing bears on, by name. Less is better.
    """

    name: str
    title: str
    cases: Collection[str]
    columns: Sequence[str]
    measure: Callable[..., dict]
    rows: Callable[[str, dict], Iterable[Sequence[object]]]
    summary: Callable[[dict], Iterable[str]] = lambda results: ()
    command: str = "make bench"
    left: int = 2
    settled: Callable[[dict], dict[str, float]] = lambda figures: {}

    def run(self, names, options):
        """Measures some cases, and with `options.write` records each. Returns those that failed."""
        section, results = Section(self.title), {}
        print(f"\n## {self.title}")
        section.header(*self.columns, left=self.left)
        for name in names:
            try:
                figures = self.measure(name, options)
            except Exception as error:  # One model's failure is a result, and the others go on.
                traceback.print_exc()
                figures = {"failure": f"`{type(error).__name__}`"}
            results[name] = {"setting": f"jax {jax.__version__}, {os.cpu_count()} cores"} | figures
            self._add_rows(section, {name: results[name]})
            losses = [] if getattr(options, "layers", None) else self._losses(name, results[name])
            if options.write:
                section.add(*(f"- {name}: {loss}." for loss in losses))
                self.record(name, results[name])
            elif losses:
                results[name].setdefault("failure", "; ".join(losses))
        self._add_summary(section, results)
        return [name for name, figures in results.items() if "failure" in figures]

    def _losses(self, name, figures):
        """What has become worse than it was recorded to be, with the same JAX."""
        both = whole({"old": self.stored().get(name, {}), "new": figures})
        if len(both) < 2 or len({each["setting"].partition(",")[0] for each in both.values()}) > 1:
            return []
        old, new = map(self.settled, both.values())
        ratios = {key: new[key] / old[key] for key in new if key in old}
        return [f"{key} is {r:.2f}x the record" for key, r in ratios.items() if r > 1 + MOST_LOST]

    def stored(self):
        """The figures that have been recorded, by case."""
        path = MEASURED / f"{self.name}.json"
        found = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: found[name] for name in self.cases if name in found}

    def record(self, name, figures):
        results = self.stored() | {name: figures}
        lines = (f"{json.dumps(case)}: {json.dumps(each)}" for case, each in results.items())
        with replacing(MEASURED / f"{self.name}.json") as scratch:
            scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        self.write()

    def write(self):
        """Writes the table's section of the page."""
        section, results = Section(self.title, quiet=True), self.stored()
        if not results:
            return
        settings = "; ".join(sorted({figures["setting"] for figures in results.values()}))
        section.add(f"Written by `{self.command}`, with {settings}.")
        if missing := [name for name in self.cases if name not in results]:
            section.add(f"Not measured: {', '.join(missing)}.")
        section.header(*self.columns, left=self.left)
        self._add_rows(section, results)
        self._add_summary(section, results)
        section.write()

    def _add_rows(self, section, results):
        for name, figures in whole(results).items():
            for row in self.rows(name, figures):
                section.row(*row)

    def _add_summary(self, section, results):
        failures = [f"- {n} failed: {f['failure']}." for n, f in results.items() if "failure" in f]
        section.add("", *failures, *(self.summary(whole(results)) if whole(results) else ()))


def parser_of(tables, description):
    """The command line that all benchmarks share: some cases, and whether to record them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(_cases(tables))}")
    parser.add_argument("--write", action="store_true", help="record each in docs/benchmarks.md")
    return parser


def _cases(tables):
    return list(dict.fromkeys(name for table in tables for name in table.cases))


def run_tables(tables, parser, options):
    """Measures the cases that were asked for, and exits with a message if any fails."""
    known, failures = _cases(tables), []
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"{', '.join(unknown)} is not one of: {', '.join(known)}")
    if options.write and getattr(options, "layers", None):
        parser.error("--write records whole models, so leave out --layers")
    os.environ["JAXCKPT_CACHE_DIR"] = ""
    for table in tables:
        if names := [name for name in options.cases or known if name in table.cases]:
            failures += [f"{name} ({table.name})" for name in table.run(names, options)]
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}.")


def whole(results):
    """The results of the cases that have figures, which one that missed its target still has."""
    return {name: f for name, f in results.items() if f.keys() - {"setting", "failure"}}


def method_of(steps, start):
    """The figures of the method whose name starts so, or None."""
    return next((step for method, step in steps.items() if method.startswith(start)), None)


def spread(ratios):
    """The geometric mean of some ratios by name, and the worst of them."""
    worst = max(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    return f"{mean:.2f}x as a geometric mean, and at most {ratios[worst]:.2f}x ({worst})"
