"""From trials and KL to the bound of the randomised predictor.

Each function takes a certificate for what was fixed before any trial: the risk, theorem, KL and δ.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pacbayes.bounds.betting import sampled_betting_bound
from pacbayes.bounds.binomial import sampling_limit
from pacbayes.bounds.checks import clip_up, require
from pacbayes.bounds.theorems import catoni_bound, catoni_grid, randomized_bound
from pacbayes.certificate.budget import Budget
from pacbayes.certificate.digests import second_risk_digest
from pacbayes.certificate.record import Certificate, RandomizedPart, SecondClaim, Trials, pooled

LEAST_UNITS = 2
"""A class with fewer rows, or subjects, has the bound 1."""

Counted = Sequence[Sequence[Trials]]
"""The trials of each of the risk's rates, under each reading of repeated rows."""


def trials_of(c: Certificate) -> Counted:
    whole = Trials(n=c.n, histogram=c.histogram or {}, strata=c.strata)
    parts = c.parts or [whole]
    return [parts, c.distinct] if c.distinct else [parts]


def with_trials(c: Certificate, counted: Counted) -> Certificate:
    """``c`` with these trials and all that follows from them."""
    rates, readings = c.risk.rates, 1 + (c.split.distinct is not None)
    require(len(counted) == readings, "distinct", len(counted) - 1, "given if rows repeat")
    for reading in counted:
        require(len(reading) == len(rates), "parts", len(reading), "one for each class")
        for trials in reading:
            _check_strata(c, trials)
    first, *others = ([Trials.of(t.pieces) for t in reading] for reading in counted)
    bounds = [max(bound(c, trials) for trials in part) for part in zip(*counted, strict=True)]
    named = [each for each in zip(rates, bounds, first, strict=True) if each[0].name]
    one_grid = c.theorem == "catoni" and (not named or c.split.in_time)
    return replace(
        c,
        predictor="randomized",
        bound=mean_in_units(c, bounds),
        parts=tuple(RandomizedPart(name=r.name, bound=b, **vars(t)) for r, b, t in named),
        empirical_risk=mean_in_units(c, [estimate(c, trials) for trials in first]),
        empirical_risk_upper=mean_in_units(c, [upper_limit(c, trials) for trials in first]),
        trials=sum(trials.trials for trials in first),
        histogram=pooled(first),
        strata=() if named else first[0].strata,
        distinct=tuple(others[0]) if others else (),
        delta_bound=_share(c).bound,
        delta_sampling=_share(c).sampling,
        catoni_grid=catoni_grid(c.n) if one_grid else (),
    )


def under_second_risk(c: Certificate) -> Certificate:
    """``c`` with the risk, theorem and trials of ``c.also`` in place of its own."""
    names = ("risk", "theorem", "histogram", "distinct")
    return replace(c, **{name: getattr(c.also, name) for name in names}, parts=(), strata=())


def second_claim(second: Certificate, counted: Counted) -> SecondClaim:
    """``second`` is the certificate with the second risk and its theorem in place of the first."""
    c = with_trials(second, counted)
    names = ("risk", "theorem", "bound", "empirical_risk", "histogram", "distinct")
    tie = second_risk_digest(noise=str(c.digests.noise), risk=c.risk)
    return SecondClaim(**{name: getattr(c, name) for name in names}, digest=tie)


def mean_in_units(c: Certificate, scaled: Sequence[float]) -> float:
    mean = scaled[0] if len(scaled) == 1 else clip_up(math.fsum(scaled) / len(scaled))
    return c.risk.in_units(mean)


def can_bet(c: Certificate) -> bool:
    """Whether a trial is a whole unit's graded loss, which the betting theorem needs."""
    return c.prior.learnt and c.unit == "row" and c.risk.levels > 1 and c.block_size == 1


def can_stratify(c: Certificate) -> bool:
    """Whether a trial is one row's loss of 0 or 1, and the rows weigh the same."""
    return c.unit == "row" and largest_loss(c) == 1


def largest_loss(c: Certificate) -> int:
    """Of one trial."""
    return (c.block_size or 1) * c.risk.levels


def estimate(c: Certificate, trials: Trials) -> float:
    if trials.n < LEAST_UNITS:
        return 1.0
    risk = 0.0
    for piece in trials.pieces:
        total = sum(loss * count for loss, count in piece.histogram.items())
        risk += piece.n / trials.n * total / max(piece.trials * largest_loss(c), 1)
    return risk


def upper_limit(c: Certificate, trials: Trials) -> float:
    """The strata share δ, so their limits hold together, and add up by the strata's sizes."""
    if trials.n < LEAST_UNITS:
        return 1.0
    size, delta = largest_loss(c), _share(c).sampling / len(trials.pieces)
    limits = [
        p.n / trials.n * sampling_limit(histogram=p.histogram, block_size=size, delta=delta)
        for p in trials.pieces
    ]
    return clip_up(sum(limits)) if trials.strata else limits[0]


def bound(c: Certificate, trials: Trials, delta: float | None = None) -> float:
    """On the scale [0, 1], for one rate under one reading."""
    assert c.kl is not None and c.theorem
    n, delta, epsilon = trials.n, delta or _share(c).bound, c.prior.epsilon
    if n < LEAST_UNITS:
        return 1.0
    if c.theorem == "betting":
        require(can_bet(c), "theorem", "betting", "one that suits these trials")
        return sampled_betting_bound(
            histogram=trials.histogram,
            levels=c.risk.levels,
            kl=c.kl,
            n=n,
            delta=delta,
            delta_sampling=_share(c).sampling,
        )
    risk = upper_limit(c, trials)
    if c.theorem == "catoni" and c.split.in_time and not epsilon:
        # In time order a class's size is not known beforehand, so the grid may not read it.
        grid = catoni_grid(c.n)
        return min(
            catoni_bound(risk=risk, kl=c.kl, n=n, delta=delta / len(grid), c=x) for x in grid
        )
    return randomized_bound(c.theorem, risk=risk, kl=c.kl, n=n, delta=delta, epsilon=epsilon)


def _share(c: Certificate) -> Budget:
    """One rate's budget. Their bounds then hold together."""
    return replace(c.budget, delta=c.delta / len(c.risk.rates))


def _check_strata(c: Certificate, trials: Trials) -> None:
    if sizes := [stratum.n for stratum in trials.strata]:
        require(can_stratify(c), "strata", sizes, "empty but for losses of 0 or 1 on single rows")
        two = len(sizes) == 2 and all(sizes) and sum(sizes) == trials.n
        require(two, "strata", sizes, f"two, whose sizes make up n = {trials.n}")
