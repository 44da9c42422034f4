"""Figures (data in, plotly or a picture out) and the widgets around them."""

from fmlab.viz.charts import curves, loss_curves, pair_plot
from fmlab.viz.globe import draw_density
from fmlab.viz.monitor import Monitor
from fmlab.viz.planes import arrows, density, dots, over_time, plane, trails
from fmlab.viz.strips import gallery, noise_to_image

__all__ = [
    "Monitor",
    "arrows",
    "curves",
    "density",
    "dots",
    "draw_density",
    "gallery",
    "loss_curves",
    "noise_to_image",
    "over_time",
    "pair_plot",
    "plane",
    "trails",
]
