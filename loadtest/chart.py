"""The headline figures as bars: a panel for each workload, and a colour for each server."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from loadtest.scoring import Figures

COLOURS = ("#1769aa", "#9aa5b1", "#e08a1e", "#3d9970")


def draw(results: Sequence[Figures], path: Path) -> None:
    units = {each.workload: each.unit for each in results}
    loads = list(dict.fromkeys(each.load for each in results))
    servers = list(dict.fromkeys(each.server for each in results))
    figure = Figure(
        (4.4 * len(units), 1.2 + 0.35 * len(loads) * len(servers)), layout="constrained"
    )
    panels = figure.subplots(1, len(units), squeeze=False)[0]
    for panel, (workload, unit) in zip(panels, units.items(), strict=True):
        for index, server in enumerate(servers):
            values = [r.headline for r in results if (r.workload, r.server) == (workload, server)]
            offset = (index - (len(servers) - 1) / 2) * 0.8 / len(servers)
            places = [row + offset for row in range(len(values))]
            colour = COLOURS[index % len(COLOURS)]
            bars = panel.barh(places, values, 0.75 / len(servers), label=server, color=colour)
            panel.bar_label(bars, fmt="{:,.1f}" if max(values) < 30 else "{:,.0f}", padding=3)
        panel.set(title=f"{workload}: {unit}", xticks=[], xmargin=0.15)
        panel.set_yticks(range(len(loads)), loads)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
