"""Accuracy against speed: a point for the fitted tasks, and one for each peer's prompt."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from loadtest.accuracy.speed import Tally
from loadtest.chart import COLOURS


def draw(tallies: Sequence[Tally], path: Path) -> None:
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for each in tallies:
        axes.scatter(each.rate, each.f1, 60, COLOURS[not each.is_fitted])
        point = each.rate, each.f1
        axes.annotate(each.name, point, (0, 7), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel="Wholly right documents a second", ylabel="F1 on SNIPS", ylim=(0, 1))
    axes.set(xscale="log", xmargin=0.2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
