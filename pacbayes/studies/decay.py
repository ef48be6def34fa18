"""Fitting the form of a decay: ln(mean excess risk) = a − b·n^p."""

from dataclasses import dataclass

import numpy as np

# The even count keeps 0 off the grid: there n^p/p turns into ln n, a power law.
EXPONENTS = np.linspace(-1.0025, 2.0025, 602)
RESAMPLES = 200
FEWEST_EFFECTIVE_REPEATS = 10


@dataclass(frozen=True)
class Estimate:
    """A statistic, followed by its bootstrap replicates. NaN where it could not be measured."""

    replicates: np.ndarray

    @property
    def value(self) -> float:
        return float(self.replicates[0])

    @property
    def error(self) -> float:
        return float(self.replicates[1:].std(ddof=1))

    @property
    def clearly_positive(self) -> bool:
        return self.value > 2 * self.error

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.replicates - other.replicates)

    def __abs__(self) -> "Estimate":
        return Estimate(np.abs(self.replicates))

    def __str__(self) -> str:
        return "unresolved" if np.isnan(self.value) else f"{self.value:.2f} ± {self.error:.2f}"


@dataclass(frozen=True, kw_only=True)
class Decay:
    """``exponent`` is p: 1 is a straight line of log risk against n, and 0 is a power law.

    ``power`` is the slope of log risk against log n: the speed of the decay, whatever its form.
    """

    exponent: Estimate
    power: Estimate


def resolved(excess: np.ndarray) -> np.ndarray:
    """Which columns of repeats × sizes have a mean that rests on more than a few repeats."""
    return excess.sum(axis=0) ** 2 > FEWEST_EFFECTIVE_REPEATS * np.square(excess).sum(axis=0)


def fit_decay(sizes: np.ndarray, excess: np.ndarray, *, seed: int) -> Decay:
    """Fit the resolved means of ``excess``, which is repeats × sizes.

    Fits with one seed resample alike, so a difference between two on the same samples is paired.
    """
    keep = resolved(excess)
    if keep.sum() < 4:  # The form has three parameters.
        unknown = Estimate(np.full(1 + RESAMPLES, np.nan))
        return Decay(exponent=unknown, power=unknown)
    sizes, excess = sizes[keep], excess[:, keep]
    # Exponential weights (the Bayesian bootstrap) never drop the rare repeats that carry a mean.
    rng = np.random.default_rng(seed)
    means = [np.average(excess, 0, rng.exponential(size=len(excess))) for _ in range(RESAMPLES)]
    logs = np.log([excess.mean(axis=0), *means])

    # Weighted least squares: the best p is the one whose n^p correlates best with the logs.
    weights = 1 / logs[1:].var(axis=0)
    shapes = sizes ** EXPONENTS[:, None]
    shapes -= np.average(shapes, 1, weights)[:, None]
    explained = ((logs * weights) @ shapes.T) ** 2 / (shapes**2 @ weights)
    exponents = EXPONENTS[explained.argmax(axis=1)]

    # The means stray from the form by more than their noise (k moves in steps of 2), so the error
    # is widened by the square root of the misfit per degree of freedom.
    total = (logs[0] - np.average(logs[0], weights=weights)) ** 2 @ weights
    widening = max(1.0, (total - explained[0].max()) / (len(sizes) - 3)) ** 0.5
    return Decay(
        exponent=Estimate(exponents[0] + widening * (exponents - exponents[0])),
        power=Estimate(np.polyfit(np.log(sizes), logs.T, 1)[0]),
    )
