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
        offset, side = ((-8, 0), "right") if each.is_fitted else ((8, 0), "left")
        point = each.rate, each.f1
        axes.annotate(each.name, point, offset, textcoords="offset points", ha=side, va="center")
    axes.set(xlabel="Wholly right documents a second", ylabel="F1 on SNIPS", ylim=(0, 1))
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
