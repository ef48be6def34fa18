"""How fast the excess risk of kNN and bagged kNN falls under three margin conditions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pacbayes.bounds.checks import check_count, require
from pacbayes.data.synthetic import MarginDistribution
from pacbayes.report.figures import (
    BLUE,
    GREY,
    ORANGE,
    PALETTE,
    new_figure,
    save_figure,
    save_table,
)
from pacbayes.studies.decay import Decay, Estimate, fit_decay, resolved
from pacbayes.studies.margins import estimate_margin
from pacbayes.studies.neighbours import simulate

QUANTILE = 0.95
ESTIMATOR_ROWS = 100_000


def _scaled(factor: float) -> MarginDistribution:
    standard = MarginDistribution(beta=1)
    return replace(standard, gamma=factor * standard.effective_gamma)


SETTINGS = {
    "Tsybakov": MarginDistribution("tsybakov"),
    "β = ½": MarginDistribution(beta=0.5),
    "β = 1": MarginDistribution(beta=1),
    "β = 2": MarginDistribution(beta=2),
    "Massart": MarginDistribution("massart"),
    "β = 1, γ halved": _scaled(0.5),
    "β = 1, γ doubled": _scaled(2),
}
# Each series spans a factor of 4, which makes their effects on the form comparable.
BETA_SERIES = ("β = ½", "β = 1", "β = 2")
GAMMA_SERIES = ("β = 1, γ halved", "β = 1", "β = 1, γ doubled")


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One classifier on one distribution. ``excess`` is repeats × sizes."""

    sizes: np.ndarray
    excess: np.ndarray
    decay: Decay

    @property
    def mean(self) -> np.ndarray:
        return self.excess.mean(axis=0)

    @property
    def error(self) -> np.ndarray:
        return self.excess.std(axis=0, ddof=1) / math.sqrt(len(self.excess))

    @property
    def upper(self) -> np.ndarray:
        return np.quantile(self.excess, QUANTILE, axis=0)


Curves = dict[str, Curve]


def run(
    out: Path, *, seed: int = 0, repeats: int = 10_000, bags: int = 15, max_rows: int = 400
) -> str:
    """Write knn.png and knn.csv in ``out``, for n up to ``max_rows``, and return the findings."""
    check_count("seed", seed, least=0)
    check_count("repeats", repeats, least=2)
    check_count("max_rows", max_rows, least=40)
    check_count("bags", bags, least=1)
    require(bags % 2 == 1, "bags", bags, "odd, so that their vote cannot tie")
    sizes = np.rint(max_rows * np.array([0.1, 0.15, 0.25, 0.4, 0.6, 0.8, 1])).astype(int)

    plain: Curves = {}
    bagged: Curves = {}
    streams = np.random.default_rng(seed).spawn(len(SETTINGS))
    for (name, law), rng in zip(SETTINGS.items(), streams, strict=True):
        pairs = [
            simulate(law, rng, n=n, k=prescribed_k(law, n), bags=bags, repeats=repeats)
            for n in sizes
        ]
        for curves, excess in zip((plain, bagged), np.stack(pairs, axis=2), strict=True):
            decay = fit_decay(sizes, excess, seed=seed)
            curves[name] = Curve(sizes=sizes, excess=excess, decay=decay)

    save_table([*_records("knn", plain), *_records("bagged", bagged)], out / "knn.csv")
    save_figure(_figure(plain, bagged), out / "knn.png")
    title = f"Exact excess risk for n = {sizes[0]} to {max_rows}: {repeats} repeats, {bags} bags."
    sections = (_table(plain, bagged), _observations(plain, bagged), _estimates(seed))
    return "\n\n".join([title, *("\n".join(lines) for lines in sections)])


def theory_exponent(distribution: MarginDistribution) -> float:
    """The p in exp(−C·n^p): β/(β + 3) on a line, of which the other two margins are the limits."""
    boltzmann = distribution.beta / (distribution.beta + 3)
    return {"tsybakov": 0.0, "boltzmann": boltzmann, "massart": 1.0}[distribution.margin]


def prescribed_k(distribution: MarginDistribution, n: int) -> int:
    """The odd integer nearest to ½·n^((β + 2)/(β + 3))."""
    return 2 * math.floor(n ** ((2 + theory_exponent(distribution)) / 3) / 4) + 1


def _records(classifier: str, curves: Curves) -> Iterator[dict[str, object]]:
    for name, curve in curves.items():
        law = SETTINGS[name]
        boltzmann = law.margin == "boltzmann"
        columns = (curve.sizes, curve.mean, curve.error, curve.upper, resolved(curve.excess))
        for n, mean, error, upper, is_resolved in zip(*columns, strict=True):
            yield {
                "margin": law.margin,
                "beta": law.beta if boltzmann else None,
                "gamma": law.effective_gamma if boltzmann else None,
                "classifier": classifier,
                "n": n,
                "k": prescribed_k(law, n),
                "mean_excess": mean,
                "standard_error": error,
                "quantile_95": upper,
                "resolved": is_resolved,
                "exponent": curve.decay.exponent.value,
                "exponent_error": curve.decay.exponent.error,
                "theory_exponent": theory_exponent(law),
                "power": curve.decay.power.value,
            }


def _table(plain: Curves, bagged: Curves) -> Iterator[str]:
    row = "{:<18}{:>10}{:>10}{:>15}{:>10}{:>15}{:>15}".format
    yield "Mean excess at the largest n, p in the fit ln(excess) = a − b·n^p, and log-log slope:"
    yield row("margin", "kNN", "bagged", "slope", "theory p", "p", "bagged p")
    for name, law in SETTINGS.items():
        curves = (plain[name], bagged[name])
        last = (f"{c.mean[-1]:.1e}" if resolved(c.excess)[-1] else "too rare" for c in curves)
        fitted = (str(curve.decay.exponent) for curve in curves)
        yield row(name, *last, str(plain[name].decay.power), f"{theory_exponent(law):.2f}", *fitted)


def verdict(effects: list[Estimate]) -> str:
    """Whether a claim that all these effects are positive holds, at two standard errors."""
    clear = sum(effect.clearly_positive for effect in effects)
    if any(math.isnan(effect.value) for effect in effects):
        word = "too few repeats to tell"
    elif clear == len(effects):
        word = "appears"
    else:
        word = "appears in part" if clear else "does not appear"
    return f"{word} ({', '.join(map(str, effects))})"


def _observations(plain: Curves, bagged: Curves) -> Iterator[str]:
    p = {name: curve.decay.exponent for name, curve in plain.items()}
    straighter = [p[b] - p[a] for a, b in pairwise(BETA_SERIES)]
    faster = [plain[a].decay.power - plain[b].decay.power for a, b in pairwise(GAMMA_SERIES)]
    by_beta, by_gamma = (p[series[-1]] - p[series[0]] for series in (BETA_SERIES, GAMMA_SERIES))
    bagging = [bagged[name].decay.exponent - p[name] for name in BETA_SERIES]
    yield "The paper's observations. An effect counts when it is two standard errors above 0."
    yield f"1. Each doubling of β straightens the curve (raises p): {verdict(straighter)}."
    yield f"   The two doublings together do: {verdict([by_beta])}."
    yield f"2. Each doubling of γ speeds the decay (steepens the slope): {verdict(faster)}."
    yield f"   It changes p less than β does: {verdict([abs(by_beta) - abs(by_gamma)])}."
    yield f"3. Bagging raises p at each β: {verdict(bagging)}."


def _estimates(seed: int) -> Iterator[str]:
    yield f"The margin, estimated from {ESTIMATOR_ROWS} values of η:"
    levels = np.random.default_rng(seed).random(ESTIMATOR_ROWS)
    for name, law in SETTINGS.items():
        truth = f"; true γ = {law.effective_gamma:.3g}" if law.margin == "boltzmann" else ""
        yield f"{name:<18}{estimate_margin(law.quantile(levels))}{truth}"


def _figure(plain: Curves, bagged: Curves) -> Figure:
    figure, (by_margin, by_gamma, upper, exponents) = new_figure(rows=2, columns=2)
    colours = dict(zip(SETTINGS, PALETTE, strict=True))
    margins = ("Tsybakov", *BETA_SERIES, "Massart")
    for panel, names in ((by_margin, margins), (by_gamma, GAMMA_SERIES)):
        for name in names:
            _draw_mean(panel, plain[name], fmt="-", color=colours[name], label=name)
            _draw_mean(panel, bagged[name], fmt="--", color=colours[name])
    for name in margins:
        for curve, line, label in ((plain[name], "-", name), (bagged[name], "--", None)):
            upper.plot(curve.sizes, curve.upper, line, color=colours[name], label=label)
    # Once nearly every sample's classifier is almost perfect, its quantile plunges off any scale.
    upper.set_ylim(1e-4, 0.5)
    for panel, title in (
        (by_margin, "Mean by margin, ± 2 standard errors"),
        (by_gamma, "Mean by γ, ± 2 standard errors"),
        (upper, f"{QUANTILE:.0%} quantile over samples"),
    ):
        panel.plot([], [], "--", color=GREY, label="bagged")
        panel.set(title=title, xlabel="rows n", ylabel="excess risk", yscale="log")
        panel.legend(frameon=False, fontsize="small", loc="lower left")
    _draw_exponents(exponents, plain, bagged)
    return figure


def _draw_mean(panel: Axes, curve: Curve, *, fmt: str, color: str, label: str = "") -> None:
    shown = resolved(curve.excess)
    sizes, mean, bars = curve.sizes[shown], curve.mean[shown], 2 * curve.error[shown]
    panel.errorbar(sizes, mean, bars, fmt=fmt, color=color, label=label, capsize=2)


def _draw_exponents(panel: Axes, plain: Curves, bagged: Curves) -> None:
    places = np.arange(len(SETTINGS))
    for curves, shift, colour, label in (
        (plain, -0.12, BLUE, "kNN"),
        (bagged, 0.12, ORANGE, "bagged"),
    ):
        fits = [curve.decay.exponent for curve in curves.values()]
        values, bars = [fit.value for fit in fits], [2 * fit.error for fit in fits]
        panel.errorbar(places + shift, values, bars, fmt="o", color=colour, label=label, capsize=2)
    theory = [theory_exponent(law) for law in SETTINGS.values()]
    panel.hlines(theory, places - 0.35, places + 0.35, color=GREY, label="theory, for large n")
    panel.set_xticks(places, [name.replace(", ", "\n") for name in SETTINGS], fontsize="small")
    panel.set(title="Fitted p in exp(−C·nᵖ), ± 2 standard errors", ylabel="exponent p")
    panel.legend(frameon=False, fontsize="small", loc="upper left")
