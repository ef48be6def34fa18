"""Counting a fixed predictor's losses, and what such counts show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pacbayes.bounds.binomial import block_limit, clopper_pearson
from pacbayes.certificate.record import Certificate, Evidence
from pacbayes.certificate.split import Sample, number_groups
from pacbayes.risks.base import LEVELS, NOT_FINITE, Decision, Risk
from pacbayes.support.errors import PACBayesError

Readings = list[list[Evidence]]
"""The counts of each rate, under each reading of repeated rows."""


@dataclass(frozen=True)
class Population:
    """The rows that one bound speaks of, unit after unit. ``sizes`` are the subjects', if any."""

    positions: np.ndarray
    sizes: np.ndarray | None = None

    @classmethod
    def of(cls, mask: np.ndarray, groups: np.ndarray | None) -> "Population":
        positions = np.flatnonzero(mask)
        if groups is None:
            return cls(positions)
        subjects = number_groups(groups[positions])
        return cls(positions[subjects.argsort(kind="stable")], np.bincount(subjects))

    def __len__(self) -> int:
        return len(self.positions if self.sizes is None else self.sizes)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From a value for every row, in or out of this population, to a sum for each unit."""
        own = values[self.positions]
        if self.sizes is None or not len(own):
            return own
        return np.add.reduceat(own, self.sizes.cumsum() - self.sizes)

    def counts(self, losses: np.ndarray, levels: int) -> Evidence:
        """Whole ``losses`` as evidence. A subject's loss is its rows' mean, rounded up."""
        totals = self.totals(losses)
        if self.sizes is None and levels == 1:
            return {"errors": int(totals.sum()), "rows": len(self)}
        if self.sizes is not None:
            totals = -(-totals * (LEVELS // levels) // self.sizes)
        values, counts = (found.tolist() for found in np.unique(totals, return_counts=True))
        return {"losses": dict(zip(values, counts, strict=True)), "rows": len(self)}


@dataclass(frozen=True)
class Scored:
    """Rows, and each fixed predictor's outputs on them, before any threshold."""

    sample: Sample
    outputs: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        # argmax would quietly pick a class for NaN.
        if not all(np.isfinite(outputs).all() for outputs in self.outputs.values()):
            raise PACBayesError(NOT_FINITE)

    def thresholds(self, c: Certificate) -> tuple[float, ...]:
        if (decision := c.risk.decision) is None:
            return ()
        outputs, labels = self.outputs["prior"], self.sample.labels
        masks = self._sample(c, decision).masks
        return decision.choose([(outputs[m], labels[m]) for m in masks], c.budget.holdout)

    def counts(
        self, c: Certificate, predictor: str, claim: str = "holdout", among: Sequence[Any] = (True,)
    ) -> Readings:
        """For the rates of that claim, within each of the sets of rows that ``among`` marks."""
        risk, outputs = c.risk.of(predictor), self.outputs[predictor]
        if isinstance(risk, Decision):
            outputs = risk.decide(outputs, c.thresholds)
        sample = self._sample(c, risk)
        counted = zip(risk.rates, risk.counted(outputs, sample.labels), strict=True)
        own = [pair for rate, pair in counted if rate.claim == claim]
        return [
            [
                Population.of(mask & reading & rows, sample.groups).counts(losses, risk.levels)
                for rows in among
                for mask, losses in own
            ]
            for reading in sample.masks
        ]

    def compressed(self, c: Certificate, picked: np.ndarray) -> Readings:
        """For each rate, the units that have a row at ``picked`` or a wrong one, or its copy."""
        rows = self.sample
        used = c.risk.losses(self.outputs["prior"], rows.labels) > 0
        used[picked] = True
        readings, copies = [], rows.identities()
        for reading, marked in zip(rows.masks, (used, np.isin(copies, copies[used])), strict=False):
            if rows.groups is not None:
                marked = np.isin(rows.groups, rows.groups[marked])
            units = [Population.of(m & reading, rows.groups) for m in c.risk.masks(rows.labels)]
            readings.append(
                [{"errors": int((u.totals(marked * 1) > 0).sum()), "rows": len(u)} for u in units]
            )
        return readings

    def _sample(self, c: Certificate, risk: Risk) -> Sample:
        """A threshold needs independent rows."""
        decides = isinstance(risk, Decision)
        return self.sample.one_row_a_subject(c.split.seed) if decides else self.sample


@dataclass(frozen=True)
class Findings:
    """All that claims about fixed predictors are made from.

    ``seen`` says that the test rows repeat training rows more than chance explains, and
    ``head_only`` that the last linear layer alone is Gaussian. ``picked`` is the places among the
    bound rows of those that Pick-to-Learn trained on.
    """

    bound: Scored
    test: Scored | None = None
    seen: bool = False
    log_ratio: float = 0.0
    head_only: bool = False
    disagreement: Evidence | None = None
    picked: Any = None


def histogram_of(evidence: Evidence) -> tuple[dict[int, int], int]:
    """How many units had each loss, and the whole number that stands for a loss of 1."""
    if "losses" in evidence:
        return evidence["losses"], LEVELS
    return {0: evidence["rows"] - evidence["errors"], 1: evidence["errors"]}, 1


def mean_loss(evidence: Evidence) -> float:
    histogram, levels = histogram_of(evidence)
    return sum(loss * count for loss, count in histogram.items()) / (levels * evidence["rows"])


def lower_limit(evidence: Evidence, level: float) -> float:
    """On the risk: one minus an upper limit on one minus the loss."""
    (histogram, levels), n = histogram_of(evidence), evidence["rows"]
    if n == 0:
        return 0.0
    if levels == 1:
        return 1 - clopper_pearson(errors=histogram[0], n=n, delta=level)
    # Losses were rounded up, for each row and again for a subject.
    flipped = {levels - loss: count for loss, count in histogram.items()}
    return max(1 - block_limit(histogram=flipped, block_size=levels, delta=level) - 2 / levels, 0.0)
