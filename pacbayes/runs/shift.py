"""Shares of rows over fixed bins, which show whether new inputs have moved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pacbayes.certificate.claims import CONTRADICTION_LEVEL
from pacbayes.certificate.record import Certificate
from pacbayes.certificate.split import Sample

LEAST_SHIFT = 0.1
"""The total variation that a shift must surely pass. Any large batch shows some smaller one."""
MOST_BINS, MOST_NUMBERS = 10, 1000
LEAST_UNITS, MOST_UNITS = 40, 100_000

Series = list[tuple[str, np.ndarray]]
"""Names, each with a number for every row. The inputs from one column share its name."""


@dataclass(frozen=True)
class Shift:
    """``share`` of the rows would have to change bins to match, and surely ``at_least`` so many."""

    name: str
    share: float
    at_least: float


def watched(
    c: Certificate, description: Mapping[str, Any], inputs: Any, scores: np.ndarray
) -> Series:
    """A table's or a vector's ``inputs``, if any, and the prior's network's ``scores``."""
    series: Series = []
    if inputs is not None and (names := _names(description, inputs[:1])):
        columns = zip(names, inputs[:].cpu().numpy().T, strict=True)
        series = [(name, values) for name, values in columns if name]
    if c.prior.epsilon:  # A private prior saw the bound rows.
        return series
    if scores.shape[1] == 1:
        return [*series, ("the prediction", scores[:, 0])]
    confidence = np.diff(np.sort(scores)[:, -2:])[:, 0]
    return [*series, ("the confidence", confidence), ("the predicted class", scores.argmax(1))]


def independent_rows(sample: Sample) -> np.ndarray:
    """The positions of every row, or of one row of each subject."""
    return np.flatnonzero(sample.one_row_a_subject(0).masks[0])


def shares_of(series: Series, sample: Sample) -> list[dict[str, Any]]:
    """A quarter of the rows fix the bins, at central quantiles, and the others are counted."""
    rows, found = independent_rows(sample)[:MOST_UNITS], []
    first, rest = rows[::4], np.delete(rows, np.s_[::4])
    levels = np.linspace(0, 1, min(len(first) // 5, MOST_BINS) + 1)[1:-1]
    for name, values in series if len(rows) >= LEAST_UNITS else ():
        cuts = np.quantile(values[first].astype(np.float64), levels, method="lower")
        # Edges lie beside the values, clear of rounding. A common value has one on either side.
        gap = 1e-4 * np.ptp(cuts) + 1e-5 * abs(cuts) + 1e-9
        edges = np.unique(np.where(np.diff(cuts, append=np.inf) > 0, cuts + gap, cuts - gap))
        counts = _counts(values[rest], edges).tolist()
        found.append({"name": name, "edges": edges.tolist(), "counts": counts})
    return found


def shifts(stored: list[dict[str, Any]], series: Series, sample: Sample) -> list[Shift]:
    """How far each series is from its stored shares. The lower limits hold together."""
    rows, found = independent_rows(sample), []
    for bins, (name, values) in zip(stored, series, strict=True):
        pair = np.array(bins["counts"]), _counts(values[rows], bins["edges"])
        share = float(abs(pair[0] / pair[0].sum() - pair[1] / len(rows)).sum() / 2)
        # Hoeffding's inequality for each set of bins, in each of the two samples.
        nats = len(pair[0]) * math.log(2) + math.log(2 * len(stored) / CONTRADICTION_LEVEL)
        margin = sum(math.sqrt(nats / (2 * counts.sum())) for counts in pair)
        found.append(Shift(name, share, share - margin))
    return found


def _names(description: Mapping[str, Any], row: Any) -> list[str]:
    """One for each input. Those that may identify a row or a subject get none."""
    if description.get("kind") == "table":
        return [f"column {entry['column']!r}" for entry in description["inputs"]]
    numbers = row.ndim == 2 and row.is_floating_point() and "layout" not in description
    if not numbers or row.numel() > MOST_NUMBERS:
        return []
    names = description.get("frame_columns") or range(row.numel())
    private = {description.get("group"), *description.get("not_compared", ())}
    return ["" if name in private else f"input {name!r}" for name in names]


def _counts(values: np.ndarray, edges: Any) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
