"""Shares of rows over fixed bins, which show whether new inputs have moved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pacbayes.certificate.claims import CONTRADICTION_LEVEL
from pacbayes.certificate.record import Certificate
from pacbayes.certificate.split import Sample
from pacbayes.risks.base import thumbnail
from pacbayes.support.errors import PACBayesError

LEAST_SHIFT = 0.1
"""The total variation that a shift must surely pass. Any large batch shows some smaller one."""
MOST_BINS, MOST_NUMBERS = 10, 1000
LEAST_UNITS, MOST_UNITS = 40, 100_000

Series = list[tuple[str, np.ndarray]]
"""Names, each with a number or NaN for every row. The inputs from one column share its name."""


@dataclass(frozen=True)
class Shift:
    """``share`` of the rows would have to change bins to match, and surely ``at_least`` so many."""

    name: str
    share: float
    at_least: float


def input_series(inputs: Any, description: Mapping[str, Any], rows: Any = slice(None)) -> Series:
    """A table's or a vector's encoded inputs, but for those that may identify a row or subject."""
    row, private = inputs[:1], {description.get("group"), *description.get("not_compared", ())}
    numbers = row.ndim == 2 and row.is_floating_point() and "layout" not in description
    if description.get("kind") == "table":
        names = [f"column {entry['column']!r}" for entry in description["inputs"]]
    elif numbers and row.numel() <= MOST_NUMBERS:
        columns = description.get("frame_columns") or range(row.numel())
        names = ["" if name in private else f"input {name!r}" for name in columns]
    else:
        return []
    return [pair for pair in zip(names, inputs[rows].cpu().numpy().T, strict=True) if pair[0]]


def output_series(scores: np.ndarray, c: Certificate) -> Series:
    """What the prior's network gave, before any threshold."""
    if c.prior.epsilon:  # A private prior saw the bound rows.
        return []
    if c.risk.any_shape:
        return [("the mean output", thumbnail(scores).mean(1))]
    if c.risk.regression:
        return [("the prediction", scores[:, 0])]
    confidence = np.diff(np.sort(scores)[:, -2:])[:, 0]
    return [("the confidence", confidence), ("the predicted class", scores.argmax(1))]


def independent_rows(sample: Sample) -> np.ndarray:
    """The positions of every row, or of one row of each subject."""
    return np.flatnonzero(sample.one_row_a_subject(0).masks[0])


def watched_rows(sample: Sample) -> np.ndarray:
    return np.random.default_rng(0).permutation(independent_rows(sample))[:MOST_UNITS]


def shares_of(series: Series, sample: Sample) -> list[dict[str, Any]]:
    """A quarter of the rows fix the bins, at central quantiles, and the others are counted."""
    rows, found = watched_rows(sample), []
    first, rest = np.split(rows, [len(rows) // 4])
    for name, values in series if len(rows) >= LEAST_UNITS else ():
        known = np.sort(values[first][~np.isnan(values[first])].astype(np.float64))
        bins = min(len(known) // 5, MOST_BINS)
        cuts = known[[at * len(known) // bins for at in range(1, bins)]]
        # Edges lie beside the values, clear of rounding. A common value has one on either side.
        gap = 1e-4 * (cuts[-1:] - cuts[:1]) + 1e-5 * abs(cuts) + 1e-9
        edges = np.unique(np.where(np.diff(cuts, append=np.inf) > 0, cuts + gap, cuts - gap))
        counts = _counts(values[rest], edges).tolist()
        found.append({"name": name, "edges": edges.tolist(), "counts": counts})
    return found


def shifts(stored: list[dict[str, Any]], series: Series, sample: Sample) -> list[Shift]:
    """How far each series is from its stored shares. The lower limits hold together."""
    if [bins["name"] for bins in stored] != [name for name, _ in series]:
        raise PACBayesError("The shares in metrics.json are of other inputs than this batch has.")
    rows, found = independent_rows(sample), []
    for bins, (name, values) in zip(stored, series, strict=True):
        pair = np.array(bins["counts"]), _counts(values[rows], bins["edges"])
        share = float(abs(pair[0] / pair[0].sum() - pair[1] / len(rows)).sum() / 2)
        # Hoeffding's inequality for each set of bins, in each of the two samples.
        nats = len(pair[0]) * math.log(2) + math.log(2 * len(stored) / CONTRADICTION_LEVEL)
        margin = sum(math.sqrt(nats / (2 * counts.sum())) for counts in pair)
        found.append(Shift(name, share, share - margin))
    return found


def _counts(values: np.ndarray, edges: Any) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
