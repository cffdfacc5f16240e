"""A result's plots as one picture. No window opens, and no global state changes."""

import io
from collections.abc import Sequence
from typing import Any

from truelap.render.axes import scales_of
from truelap.render.html.drawing import ticks_that_fit
from truelap.render.plots import Plot
from truelap.render.text import printable, wrap

_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 0.8, "marker": "_", "zorder": 3},
    "marked line": {"marker": "o", "markersize": 4},
    "guide": {"linewidth": 1, "linestyle": "--"},
    "dots": {"marker": "o", "markersize": 3, "linestyle": "none"},
    "rings": {"marker": "o", "markersize": 7, "alpha": 0.6, "linestyle": "", "fillstyle": "none"},
}


def to_picture(title: str, plots: Sequence[Plot], format: str) -> bytes:
    """The plots one above another, as "png" or "svg"."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"axes.grid": True, "grid.alpha": 0.3, "text.usetex": False}):
        figure = Figure(figsize=(9, 3.3 * len(plots)), layout="constrained")
        figure.suptitle(_plain(title))
        panels = figure.subplots(len(plots), squeeze=False)[:, 0]
        for panel, each in zip(panels, plots, strict=True):
            _draw(each, panel)
        figure.savefig(picture := io.BytesIO(), format=format, dpi=130)
    return picture.getvalue()


def _draw(plot: Plot, panel: Any) -> None:
    for series in plot.series:
        xs, ys = [dot.x for dot in series.dots], [dot.y for dot in series.dots]
        panel.plot(xs, ys, label=_plain(series.name), color=series.colour, **_STYLES[series.style])
        if spans := [(dot.x, *dot.interval) for dot in series.dots if dot.interval]:
            panel.vlines(*zip(*spans, strict=True), color=series.colour, alpha=0.5)
    for at in plot.rules:
        panel.axvline(at, color="grey", linestyle=":")
    for name, scale in zip("xy", scales_of(plot), strict=True):
        panel.set(**{f"{name}scale": "log" if scale.log else "linear"})
        fitting = {tick.label for tick in ticks_that_fit(scale)}
        labels = [_plain(t) if name == "y" or t in fitting else "" for t in scale.ticks.values()]
        getattr(panel, f"set_{name}ticks")(list(scale.ticks), labels)
        panel.set(**{f"{name}lim": (scale.low, scale.high)})
    panel.minorticks_off()
    panel.set_title(_plain(plot.title), loc="left", fontsize="medium")
    panel.set_xlabel("\n".join(map(_plain, [plot.x.label, *wrap("", plot.caption.strip())])))
    if any(series.name for series in plot.series):
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def _plain(text: str) -> str:
    """Escape for matplotlib, where `$` starts a formula and a leading `_` hides a legend entry."""
    plain = printable(text).replace("$", r"\$")
    return f" {plain}" if plain.startswith("_") else plain
