"""The true rates behind a decision's or a subgroup's claims, from the answers that users get."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from pacbayes.certificate import Certificate
from pacbayes.studies.audit.tallies import DEPLOYED, RANDOMIZED, Key, Outcome

TOGETHER: Key = ("deployed", "all_limits")


@dataclass(frozen=True, eq=False)
class NewRows:
    """The rows that a claim is about, each with a weight in proportion to its probability."""

    labels: np.ndarray
    weights: np.ndarray
    subgroups: Mapping[str, np.ndarray] = field(default_factory=dict)

    def share(self, event: np.ndarray, among: np.ndarray | bool = True) -> float:
        weights = self.weights * among
        return float(weights @ event / weights.sum()) if weights.any() else 0.0

    def wrong(self, answers: np.ndarray) -> np.ndarray:
        """An answer is a class, −1 for none, a mask of classes, or an interval's two ends."""
        if answers.ndim == 1:
            return (answers != self.labels) & (answers >= 0)
        if answers.dtype == bool:
            return ~answers[np.arange(len(answers)), self.labels]
        return (self.labels < answers[:, 0]) | (self.labels > answers[:, 1])

    def rates(self, c: Certificate, theorem: str, answers: np.ndarray) -> list[float]:
        """The truth of each part of a claim. The class that raises an alarm is 1."""
        wrong = self.wrong(answers)
        if theorem == "unanswered":
            return [self.share(answers < 0)]
        if theorem == "precision":
            return [self.share(wrong, answers == 1)]
        parts = [answers >= 0 if c.risk.name == "selective" else True]
        if c.risk.name == "class_error":
            parts = [self.labels == label for label in range(len(c.classes))]
        if theorem == "subgroups":
            cells = [self.subgroups[k] == v for k, values in c.subgroups.items() for v in values]
            parts = [cell & part for cell in cells for part in parts]
        rates = [self.share(wrong, part) for part in parts]
        return [float(np.mean(rates))] if theorem == "balanced" else rates

    def outcomes(self, c: Certificate, predict: Callable[[str], np.ndarray]) -> Iterator[Outcome]:
        """The claims on the bound rows. ``predict`` gives a named predictor's answers to these."""
        predict, limits = cache(predict), []
        claims = {DEPLOYED: c.deployed} | {(k.predictor, k.theorem): k for k in c.claims}
        for key, claim in (claims | ({} if c.bound is None else {RANDOMIZED: c})).items():
            if key[1].endswith(("test_set", "holdout", "factor_two", "disagreement")):
                continue
            # A threshold reads one row of each subject. A posterior's classes weigh them otherwise.
            if c.thresholds and claim.predictor != "prior":
                continue
            bounds: list[Any] = [part.bound for part in claim.parts] or [claim.bound]
            truth = self.rates(c, key[1], predict(claim.predictor))
            yield (outcome := Outcome.together(key, bounds, truth))
            limits += [outcome] * (key == DEPLOYED or key[1] in ("precision", "unanswered"))
        if len(limits) > 1:
            yield Outcome.together(TOGETHER, [o.bound for o in limits], [o.risk for o in limits])
