"""Curves, loss curves and pair plots: data in, a figure out."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from fmlab.codecs import as_array
from fmlab.viz.colours import REFERENCE, assign_colours
from fmlab.viz.theme import TEMPLATE, Figure, escape_markup


def curves(
    series: Mapping[str, tuple[Any, Any]],
    x: str,
    y: str,
    *,
    log: str = "",
    levels: Mapping[str, float] | None = None,
    bands: Mapping[str, tuple[Any, Any]] | None = None,
) -> Figure:
    """`{name: (xs, ys)}` as lines.

    Args:
        x, y: The axes' labels.
        log: Which axes are logarithmic: "x", "y" or "xy".
        levels: Dotted horizontal lines, by name.
        bands: `{name: (low, high)}`, shaded around that series.
    """
    figure, colours = Figure(), assign_colours(series)
    dashes = {colour: cycle(["solid", "dash", "dot", "dashdot"]) for colour in colours.values()}
    for name, points in series.items():
        (xs, ys), colour = map(as_array, points), colours[name]
        if bands and name in bands:
            low, high = map(as_array, bands[name])
            outline = {"x": np.r_[xs, xs[::-1]], "y": np.r_[low, high[::-1]]}
            figure.add_scatter(**outline, fill="toself", fillcolor=colour, opacity=0.2, mode="none", showlegend=False)
        line: dict[str, Any] = {"color": colour, "dash": next(dashes[colour])}
        figure.add_scatter(
            x=xs, y=ys, name=escape_markup(name), line=line, mode="lines+markers" if len(xs) <= 12 else "lines"
        )
    every_x = np.concatenate([as_array(xs) for xs, _ in series.values()] or [np.empty(0)])
    for name, value in (levels or {}).items():
        ends = {"x": [every_x.min(), every_x.max()], "y": [value, value]}
        figure.add_scatter(
            **ends, name=escape_markup(name), line={"color": REFERENCE, "dash": "dot", "width": 1.5}, mode="lines"
        )
    few = np.unique(every_x) if "x" in log and len(np.unique(every_x)) <= 9 else None
    figure.update_xaxes(title=escape_markup(x), type="log" if "x" in log else "linear", tickvals=few)
    figure.update_yaxes(title=escape_markup(y))
    if "y" in log and series:
        every_y = np.concatenate([as_array(ys) for _, ys in series.values()])
        decades = np.ptp(np.log10(every_y[every_y > 0])) if (every_y > 0).any() else 0
        ticks = 1 if decades > 2.5 else "D2" if decades > 0.7 else None  # powers of ten, or 1, 2, 5, or automatic
        figure.update_yaxes(type="log", dtick=ticks, minorloglabels="complete")
    return figure.update_layout(template=TEMPLATE, width=720, height=360, margin_t=20, showlegend=True)


def loss_curves(log: Sequence[Mapping[str, Any]], floor: float | None = None) -> Figure:
    """A run's log. `floor` is the loss of a perfect network, where that is known."""
    steps = [line["step"] for line in log]
    series = {"training": (steps, [line["loss"] for line in log])}
    if log and log[0]["held_out"] is not None:
        series["held-out (averaged weights)"] = (steps, [line["held_out"] for line in log])
    return curves(series, "step", "loss", log="y", levels=None if floor is None else {"lowest possible": floor})


def pair_plot(tables: Mapping[str, Any], columns: Sequence[str]) -> Figure:
    """Each pair of columns, with histograms on the diagonal, for several DataFrames at once.

    Args:
        tables: The DataFrames, by title.
    """
    count, colours = len(columns), assign_colours(tables)
    figure = Figure(make_subplots(count, count, shared_xaxes=True, horizontal_spacing=0.03, vertical_spacing=0.03))
    for row, below in enumerate(columns, 1):
        for column, across in enumerate(columns[:row], 1):
            for name, table in tables.items():
                look = {
                    "name": escape_markup(name),
                    "legendgroup": escape_markup(name),
                    "showlegend": row == 1,
                    "opacity": 0.55,
                }
                look |= {"x": table[across].to_numpy(), "marker_color": colours[name]}
                if row == column:
                    trace = go.Histogram(histnorm="probability density", bingroup=str(row), nbinsx=25, **look)
                else:
                    trace = go.Scatter(y=table[below].to_numpy(), mode="markers", marker_size=3.5, **look)
                figure.add_trace(trace, row, column)
            title = (escape_markup(below) if row > 1 else "density") if column == 1 else None
            figure.update_yaxes(title=title, showticklabels=column == 1, row=row, col=column)
        figure.update_xaxes(title=escape_markup(below), row=count, col=row)
    side = 170 * count + 90
    return figure.update_layout(template=TEMPLATE, width=side + 20, height=side, barmode="overlay", legend={"x": 0.75})
