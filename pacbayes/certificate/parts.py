"""Which theorem bounds one part of a risk: the whole population, or one class of it.

Everything here is on the scale [0, 1]. Which theorem applies depends on ``Terms`` alone, never on
a count, so no choice among them has to be paid for.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pacbayes.bounds.betting import betting_bound, sampled_betting_bound
from pacbayes.bounds.binomial import (
    allowed_misses,
    clopper_pearson,
    exact_tail_bound,
    sampling_limit,
)
from pacbayes.bounds.checks import check_count, clip_up, require
from pacbayes.bounds.theorems import Theorem, disintegrated_bound, randomized_bound
from pacbayes.certificate.budget import Budget
from pacbayes.certificate.record import (
    FORMAT,
    LEARNT_KINDS,
    ClaimTheorem,
    Evidence,
    Predictor,
    PriorKind,
    RecordedTheorem,
    Stratum,
)
from pacbayes.certificate.risks import LEVELS, ClassError, Risk, class_names

LEAST_UNITS = 2
"""A class with fewer rows, or subjects, has the bound 1."""


@dataclass(frozen=True)
class Trials:
    """``histogram`` maps a total loss to how many trials on these ``n`` units had it.

    With ``strata``, the rows on which the mean network is right and then those on which it errs,
    it merely pools theirs: no estimate or limit may come from it.
    """

    n: int
    histogram: Mapping[int, int]
    strata: tuple[Stratum, ...] = ()

    @classmethod
    def of(cls, pieces: Sequence[Stratum]) -> "Trials":
        histogram = pooled(piece.histogram for piece in pieces)
        return cls(sum(piece.n for piece in pieces), histogram, tuple(pieces) if pieces[1:] else ())

    @property
    def pieces(self) -> tuple[Stratum, ...]:
        """The strata, or all the units as one."""
        return self.strata or (Stratum(n=self.n, histogram=dict(self.histogram)),)


def pooled(histograms: Iterable[Mapping[int, int]]) -> dict[int, int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return dict(sorted(total.items()))


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What is settled before any loss is counted."""

    format: int = FORMAT
    risk: Risk
    grouped: bool
    prior_kind: PriorKind
    epsilon: float | None
    theorem: RecordedTheorem
    kl: float
    block_size: int
    budget: Budget

    @property
    def learnt(self) -> bool:
        return self.prior_kind in LEARNT_KINDS

    @property
    def part_count(self) -> int:
        return len(class_names(self.risk)) or 1

    @property
    def share(self) -> Budget:
        """One part's budget. The parts' bounds then hold together."""
        return replace(self.budget, delta=self.budget.delta / self.part_count)

    @property
    def levels(self) -> int:
        """Of a unit's loss. A subject's is a mean over rows, and so is never just 0 or 1."""
        return LEVELS if self.grouped else self.risk.levels

    @property
    def can_bet(self) -> bool:
        """Whether a trial is a whole unit's loss, which the betting theorem needs."""
        return self.learnt and not self.grouped and self.levels > 1 and self.block_size == 1

    @property
    def can_stratify(self) -> bool:
        """Whether a trial is one row's loss of 0 or 1, and the rows weigh the same."""
        return self.levels == 1 and self.block_size == 1

    @property
    def tested(self) -> tuple[Predictor, ...]:
        """The networks that get a claim on the test rows, if there are any."""
        return ("draw", "mean", "prior") if self.learnt and self.format > 1 else ("draw", "mean")

    def allows(self, theorem: ClaimTheorem) -> bool:
        if theorem == "holdout":
            return self.epsilon is None  # A private prior saw the bound rows.
        if theorem == "factor_two":
            return self.risk.name == "error"
        return theorem != "disagreement" or (self.risk.name == "error" and not self.grouped)

    def estimate(self, trials: Trials) -> float:
        if trials.n < LEAST_UNITS:
            return 1.0
        estimate = 0.0
        for piece in trials.pieces:
            total = sum(loss * count for loss, count in piece.histogram.items())
            estimate += piece.n / trials.n * total / max(piece.trials * self.most_a_trial, 1)
        return estimate

    def upper_limit(self, trials: Trials) -> float:
        """The strata share δ, so their limits hold together, and add up by the strata's sizes."""
        if trials.n < LEAST_UNITS:
            return 1.0
        size, delta = self.most_a_trial, self.share.sampling / len(trials.pieces)
        limits = [
            piece.n
            / trials.n
            * sampling_limit(histogram=piece.histogram, block_size=size, delta=delta)
            for piece in trials.pieces
        ]
        return clip_up(sum(limits)) if trials.strata else limits[0]

    def randomized(self, trials: Trials, delta: float | None = None) -> float:
        n, delta = trials.n, delta or self.share.bound
        if n < LEAST_UNITS:
            return 1.0
        if self.theorem == "betting":
            require(self.can_bet, "theorem", "betting", "one that suits these trials")
            return sampled_betting_bound(
                histogram=trials.histogram,
                levels=self.levels,
                kl=self.kl,
                n=n,
                delta=delta,
                delta_sampling=self.share.sampling,
            )
        risk, epsilon = self.upper_limit(trials), self.epsilon
        return randomized_bound(
            self.theorem, risk=risk, kl=self.kl, n=n, delta=delta, epsilon=epsilon
        )

    def draw(self, n: int, counts: Mapping[str, Any]) -> tuple[float, Evidence]:
        """Near a learnt prior the density ratio is about 1, where the exact tail is tightest."""
        evidence, delta = self._losses(counts, n), self.share.draw
        log_ratio, histogram = _given(counts, "log_ratio"), self.histogram_of(evidence)
        evidence |= {"log_ratio": log_ratio, "rows": n, "delta_spent": delta}
        if n < LEAST_UNITS:
            return 1.0, evidence
        if not self.learnt or self.format == 1:
            risk = sum(loss * count for loss, count in histogram.items()) / (n * self.levels)
            form: Theorem = "catoni" if self.theorem == "catoni" else "kl"
            bound = disintegrated_bound(
                form, risk=risk, log_ratio=log_ratio, n=n, delta=delta, epsilon=self.epsilon
            )
        elif self.levels == 1:
            bound = exact_tail_bound(errors=histogram[1], n=n, log_ratio=log_ratio, delta=delta)
        else:
            bound = betting_bound(
                histogram=histogram, levels=self.levels, log_ratio=log_ratio, delta=delta
            )
        return bound, evidence

    def holdout(self, n: int, counts: Mapping[str, Any], label: int) -> tuple[float, Evidence]:
        bound, evidence = self._unseen(counts, n, self.share.holdout)
        risk = self.risk
        if isinstance(risk, ClassError) and risk.max_miss and label == risk.positive_label:
            # The threshold is an order statistic, so the count was fixed before the scores.
            misses = misses_within(risk, n, self.budget)
            require(
                evidence["errors"] == misses, "evidence.errors", evidence["errors"], str(misses)
            )
            evidence["threshold"] = _given(counts, "threshold")
        return bound, evidence

    def test_set(self, counts: Mapping[str, Any]) -> tuple[float, Evidence]:
        return self._unseen(counts, _given(counts, "rows"), self.share.test_rows)

    def disagreement(self, trials: Trials, counts: Mapping[str, Any]) -> tuple[float, Evidence]:
        """Three shares make up δ: the theorem, the trials, and the count of disagreements."""
        differ, rows = _given(counts, "disagreements"), _given(counts, "rows")
        randomized = self.randomized(trials, self.share.bound_beside_disagreement)
        limit = clopper_pearson(errors=differ, n=rows, delta=self.share.sampling)
        derived = {"randomized_bound": randomized, "delta_spent": self.share.sampling}
        return min(randomized + limit, 1.0), {"disagreements": differ, "rows": rows} | derived

    def histogram_of(self, evidence: Mapping[str, Any]) -> dict[int, int]:
        """How many units had each loss under a fixed network."""
        if self.levels > 1:
            return evidence["losses"]
        return {0: evidence["rows"] - evidence["errors"], 1: evidence["errors"]}

    @property
    def most_a_trial(self) -> int:
        return self.block_size * self.risk.levels

    def _unseen(self, counts: Mapping[str, Any], n: int, delta: float) -> tuple[float, Evidence]:
        """For a fixed network on units that it never saw."""
        evidence = self._losses(counts, n)
        evidence["delta_spent"] = delta
        if n == 0:
            return 1.0, evidence
        if self.levels == 1:
            return clopper_pearson(errors=evidence["errors"], n=n, delta=delta), evidence
        bound = betting_bound(histogram=evidence["losses"], levels=self.levels, delta=delta)
        return bound, evidence

    def _losses(self, counts: Mapping[str, Any], n: int) -> Evidence:
        check_count("rows", n, least=0)
        if self.levels == 1:
            errors = _given(counts, "errors")
            check_count("errors", errors, least=0)
            require(errors <= n, "errors", errors, f"at most {n}")
            return {"errors": errors, "rows": n}
        losses = counts.get("losses")
        whole = isinstance(losses, dict) and sum(losses.values()) == n
        require(whole, "evidence.losses", "this", f"a histogram of {n} losses")
        return {"losses": losses, "rows": n}


def misses_within(risk: ClassError, positives: int, budget: Budget) -> int | None:
    """How many positive bound rows a threshold may miss. The other class has half of δ."""
    assert risk.max_miss
    return allowed_misses(positives=positives, limit=risk.max_miss, delta=budget.holdout / 2)


def _given(counts: Mapping[str, Any], key: str) -> Any:
    require(isinstance(counts.get(key), int | float), f"evidence.{key}", None, "a number")
    return counts[key]
