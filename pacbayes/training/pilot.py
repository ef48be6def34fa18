"""Choosing how many trials to run, and on which rows, from trials that are then thrown away."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from pacbayes.certificate.budget import CertificateSettings
from pacbayes.certificate.randomized import bound, estimate, upper_limit
from pacbayes.certificate.record import Certificate, Stratum, Trials
from pacbayes.certifier.trials import MonteCarlo

PILOT_ROWS, PILOT_BLOCKS = 30_000, 400
PILOT_SHARES = (1 / 3, 1 / 15)
"""Of a plain pilot's size, for the right rows and the wrong ones."""
FEWEST_ROW_TRIALS, FEWEST_BLOCK_TRIALS = 100_000, 200
MOST_ROW_TRIALS, MOST_BLOCK_TRIALS = 50_000_000, 200_000


def plan_trials(
    c: Certificate, settings: CertificateSettings, whole: MonteCarlo, strata: Sequence[MonteCarlo]
) -> list[int]:
    """The trials for each of the ``strata`` or, where plain trials do better, for the ``whole``.

    They add up to this rate's share of ``settings.trials``, or else should bring sampling slack to
    ``settings.slack`` of the bound. Any plan is valid, as it is fixed before a trial is scored.
    """
    trials = settings.trials and max(settings.trials // len(c.risk.rates), 1)
    if trials and (not strata or trials < len(strata)):
        return [trials]
    per_row, n = c.block_size == 1, len(whole.population)
    size = min(PILOT_ROWS, 20 * len(whole.population.positions)) if per_row else PILOT_BLOCKS
    pilots = [
        part.stratum(math.ceil(share * min(size, trials or size)), "pilot")
        for part, share in (zip(strata, PILOT_SHARES, strict=True) if strata else [(whole, 1)])
    ]
    slack = settings.slack or (0.03 if per_row else 0.04)
    most = trials or (MOST_ROW_TRIALS if per_row else MOST_BLOCK_TRIALS)
    total = trials or (min(n, FEWEST_ROW_TRIALS) if per_row else FEWEST_BLOCK_TRIALS)
    while True:
        options = [
            (upper_limit(c, forecast) - estimate(c, forecast), plan, forecast)
            for plan, forecast in _forecasts(pilots, total, c)
        ]
        excess, plan, forecast = min(options, key=lambda option: option[0])
        if total == most or excess <= slack * bound(c, forecast):
            break
        total = min(math.ceil(total * 1.15), most)
    in_passes = per_row and len(plan) == 1 and not trials and total >= n
    return [math.ceil(total / n) * n] if in_passes else plan


def _forecasts(
    pilots: Sequence[Stratum], total: int, c: Certificate
) -> Iterator[tuple[list[int], Trials]]:
    """Each way to spend ``total`` trials, with the counts that the pilots lead one to expect."""

    def expected(sources: Sequence[Stratum], trials: int) -> Stratum:
        n, counts = sum(source.n for source in sources), defaultdict[int, float](float)
        for source in sources:
            for loss, count in source.histogram.items():
                counts[loss] += source.n / n * count * trials / source.trials
        # Tails are rounded, since rounding each count of a long histogram would change their sum.
        losses = sorted(counts, reverse=True)
        tails = [
            0,
            *(min(math.ceil(t), trials) for t in accumulate(map(counts.__getitem__, losses))),
        ]
        return Stratum(n=n, histogram={x: tails[i + 1] - tails[i] for i, x in enumerate(losses)})

    yield [total], Trials.of([expected(pilots, total)])
    if len(pilots) == 2:
        right, wrong = map(_allocation, pilots)
        first = min(max(round(total * right / (right + wrong)), 1), total - 1)
        forecast = [expected(pilots[:1], first), expected(pilots[1:], total - first)]
        yield [first, total - first], Trials.of(forecast)


def _allocation(pilot: Stratum) -> float:
    """A sum of n·σ/√trials is least with trials in this proportion. Smoothing keeps σ above 0."""
    rate = (pilot.histogram.get(1, 0) + 2) / (pilot.trials + 4)
    return (pilot.n**2 * rate * (1 - rate)) ** (1 / 3)
