"""Draws a saved run: each row's speed and its fastest peer's, as shares of the floor's."""

from itertools import groupby
from pathlib import Path

import msgspec
import typer
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.result import Run

_OURS, _AHEAD, _BEHIND = "#1f5fa8", "#9a9a9a", "#c8402f"
_INCHES_FOR_A_ROW = 0.21
_BAR = 0.38


def draw(run: Run) -> Figure:
    suite = (x for x in run.results if not x.row.is_everyday)
    families = [(name, list(x)) for name, x in groupby(suite, lambda x: x.row.family)]
    heights = [len(results) + 0.5 for _, results in families]
    figure = Figure((8, sum(heights) * _INCHES_FOR_A_ROW + 1.4), layout="constrained")
    panels = figure.subplots(len(families), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, results) in zip(panels, families, strict=True):
        places = range(len(results))
        ours = [x.floor / x.seconds for x in results]
        theirs = [share / x.speed for share, x in zip(ours, results, strict=True)]
        panel.barh([x - _BAR / 2 for x in places], ours, _BAR, color=_OURS, label="gemmgen")
        panel.barh([x + _BAR / 2 for x in places], theirs, _BAR, color=_AHEAD, label="fastest peer")
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--", label="floor")
        for place, result in zip(places, results, strict=True):
            colour = _BEHIND if round(result.speed, 2) < 1 else "black"
            beside = panel.get_yaxis_transform()
            panel.text(1.01, place, f"{result.speed:.2f}", c=colour, va="center", transform=beside)
        panel.set_yticks(places, [x.row.name for x in results])
        panel.set(ylabel=name, ylim=(len(results) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("The floor's time over each contender's. At the right, speed.")
    figure.align_ylabels()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(run.machine)
    return figure


def main(saved: Path, chart: Path) -> None:
    """Draw what `python -m benchmarks --save` wrote."""
    # Text stays text, and the file is the same every time.
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "gemmgen"}):
        draw(msgspec.json.decode(saved.read_bytes(), type=Run)).savefig(
            chart, metadata={"Date": None}
        )


if __name__ == "__main__":
    typer.run(main)
