"""Draw the first case of each row in a page of benchmark tables, against its target."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

_LINE = re.compile(
    r"\| (?P<row>[\w-]+) \| (?P<case>[^|]+) \|[^|]+\| (?P<peer>[^|]+?) [\d.]+ \w+ ±[^|]+"
    r"\| (?P<ratio>[\d.]+)x \| (?P<target>[\d.]+)x \|"
)
_MET, _MISSED = "#2b6cb0", "#dd8a3c"


def draw(page: str) -> Figure:
    first_cases: dict[str, str] = {}
    bars = [
        (f"{line['row']}: {line['peer']}", float(line["ratio"]), float(line["target"]))
        for line in _LINE.finditer(page)
        if first_cases.setdefault(line["row"], line["case"]) == line["case"]
    ]
    labels, ratios, targets = zip(*reversed(bars), strict=True)
    figure = Figure(figsize=(8, 0.26 * len(bars) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(bars))
    colours = [_MET if r >= t else _MISSED for r, t in zip(ratios, targets, strict=True)]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours, tick_label=labels)
    axes.scatter(targets, places, marker="|", color="black", s=120, zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("peer's time over ours; a tick marks the target, and orange a miss")
    axes.margins(y=0.01)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    draw(options.page.read_text(encoding="utf-8")).savefig(options.image)
