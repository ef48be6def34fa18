"""A sweep's charts: its bounds and test errors against each swept key."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

from pacbayes.app.report.figures import PALE_BLUE, WIDTH, literal, new_figure
from pacbayes.app.sweeps.quantities import label
from pacbayes.app.sweeps.results import Setting, Sweep
from pacbayes.support.figure_style import BLUE, GREY, ORANGE, PURPLE, RED

# The markers differ too, so that the lines can be told apart in black and white.
LINES = {
    "bound_before": (GREY, "v--"),
    "bound": (BLUE, "o-"),
    "deployed_bound": (PALE_BLUE, "s-"),
    "unanswered_bound": (PURPLE, "P-"),
    "test_error_randomized": (RED, "^:"),
    "test_error_mean": (ORANGE, "D-"),
    "test_error_deployed": (ORANGE, "D-"),
}
LOG_RATIO = 8
"""An axis is logarithmic if its values are positive, and span at least this factor."""


def setting_chart(sweep: Sweep, key: str) -> Figure:
    """Draw every setting against one key. Lines with error bars join the best at each value."""
    figure, (panel,) = new_figure(1.1 * WIDTH / 2, 4.0)
    places = _places(panel, [setting.values[key] for setting in sweep.settings])
    best_at: dict[float, Setting] = {}
    for place, setting in zip(places, sweep.settings, strict=True):
        best_at.setdefault(place, setting)  # The settings come best first.
    drawn = []
    for name in filter(sweep.quantities.__contains__, LINES):
        colour, style = LINES[name]
        means = _means(sweep.settings, name)
        panel.plot(places, means, ".", c=colour, alpha=0.35)
        _draw_line(panel, best_at, name, fmt=style, color=colour)
        drawn += [mean for mean in means if not math.isnan(mean)]
    if _calls_for_log(drawn):
        panel.set_yscale("log")
        has_few_decades = max(drawn) < 1000 * min(drawn)
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if has_few_decades else (1,)))
        panel.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.yaxis.set_minor_locator(NullLocator())
    else:
        panel.set_ylim(bottom=0)
    risk = sweep.certificates[0].risk
    panel.set(xlabel=literal(key, width=48), ylabel=literal(risk.description, width=48))
    panel.set_title(_title(sweep), fontsize="small")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return figure


def _draw_line(panel: Axes, settings: dict[float, Setting], name: str, **style: Any) -> None:
    """Join the settings' means of a quantity. The bars reach one standard deviation each way."""
    places = sorted(settings)
    means = _means([settings[place] for place in places], name)
    stds = [settings[place].std(name) or math.nan for place in places]
    panel.errorbar(places, means, stds, label=label(name), markersize=4, capsize=2, **style)


def _means(settings: Sequence[Setting], name: str) -> list[float]:
    """Return each setting's mean of a quantity, or NaN, which leaves a gap in a line."""
    means = [setting.mean(name) for setting in settings]
    return [math.nan if mean is None else mean for mean in means]


def _title(sweep: Sweep) -> str:
    """Say what the error bars are, and how many jobs the chart leaves out."""
    parts = []
    if sweep.replicates:
        parts.append(f"Mean and standard deviation over {len(sweep.replicates)} replicates")
    for why in ("failed", "contradicted"):
        count = sum(setting.left_out[why] for setting in sweep.settings)
        if count:
            parts.append(f"{count} job(s) {why}")
    return "; ".join(parts)


def _calls_for_log(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) >= LOG_RATIO * min(values)


def _places(panel: Axes, settings: Sequence[Any]) -> list[float]:
    """Place the values along the axis: to scale if all are numbers, or else side by side."""
    if not all(type(value) in (int, float) and math.isfinite(value) for value in settings):
        names = sorted(set(map(str, settings)))
        labels = [literal(name, width=18) for name in names]
        tilt: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 30 else {}
        panel.set_xticks(range(len(names)), labels, **tilt)
        panel.set_xlim(-0.5, len(names) - 0.5)
        return [names.index(str(value)) for value in settings]
    values = sorted(set(settings))
    # Values such as 0.1, 0.3, …, 0.9 span a large factor too, but in even steps.
    is_skewed = len(values) < 3 or values[len(values) // 2] < 0.4 * values[-1]
    if is_skewed and _calls_for_log(values):
        panel.set_xscale("log")
    if len(values) <= 10:
        panel.set_xticks(values, [f"{value:.4g}" for value in values])
        panel.xaxis.set_minor_locator(NullLocator())
    return list(settings)
