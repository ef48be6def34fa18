"""The betting bound and the exact tail, against worked values and exact enumeration."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from pacbayes import bounds
from pacbayes.bounds.betting import GRID, Bet, sampled_betting_bound
from pacbayes.bounds.binomial import allowed_misses, exact_tail_level, positives_needed
from tests.bounds.oracle import deltas, mp, repeatable

histograms = st.dictionaries(st.integers(0, 100), st.integers(1, 10**6), min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("errors", "n", "log_ratio", "delta", "level", "bound"),
    [
        (11, 719, -0.1, 0.05, 0.025, 0.02720899016128203),
        (215, 30000, 0.6, 0.035, 0.005058202775384252, 0.00851643671626441),
        (0, 100, 0.0, 0.05, 0.025, 0.03621669264517642),
        (50, 1000, 20.0, 0.05, 1.63584534224622e-14, 0.12064554599349318),
    ],
)
def test_the_exact_tails_worked_values(errors, n, log_ratio, delta, level, bound):
    assert exact_tail_level(log_ratio=log_ratio, delta=delta) == pytest.approx(level, 1e-9, 0)
    found = bounds.exact_tail_bound(errors=errors, n=n, log_ratio=log_ratio, delta=delta)
    assert found == pytest.approx(bound, rel=1e-9)


def test_the_exact_tails_weight_is_a_falling_density():
    levels = [exact_tail_level(log_ratio=t, delta=0.5) for t in np.linspace(-3, 50, 500)]
    assert levels == sorted(levels, reverse=True)
    beyond = integrate.quad(
        lambda t: exact_tail_level(log_ratio=t, delta=0.5) * math.exp(t), 0, 600, limit=200
    )
    assert 0.25 + beyond[0] == pytest.approx(0.5 * (1 - 0.07 / 601))
    assert bounds.exact_tail_bound(errors=0, n=10**6, log_ratio=1e4, delta=0.05) == 1


@pytest.mark.parametrize("networks", [1, 2, 10, 100])
def test_the_exact_tail_covers_the_luckiest_of_many_networks(networks):
    """A posterior that picks the best of equally good networks has the ratio ``networks``."""
    n, risk, delta = 200, 0.3, 0.2
    ratio = {"n": n, "log_ratio": math.log(networks), "delta": delta}
    fooled = sum(bounds.exact_tail_bound(errors=k, **ratio) < risk for k in range(70))
    assert 0 < 1 - stats.binom.sf(fooled - 1, n, risk) ** networks <= delta


@pytest.mark.parametrize(
    ("kl", "n", "centre", "stake", "bound"),
    [(0.0, 1000, 0.1, 0.5, 0.0987834261512789), (25.0, 10000, 0.02, 0.25, 0.10171467319926943)],
)
def test_the_bets_worked_values(kl, n, centre, stake, bound):
    bet = Bet(centre, stake)
    mean = bet.phi(np.array([0, 0.1, 0.25, 1])) @ [0.5, 0.3, 0.19, 0.01]
    assert bet.bound(mean, nats=kl, n=n, delta=0.05) == pytest.approx(bound, rel=1e-9)


@repeatable
@given(histograms, deltas, st.floats(-20, 200))
def test_the_betting_bound_is_the_formula_rounded_up(histogram, delta, log_ratio):
    n, nats = sum(histogram.values()), max(0, log_ratio + mp.log(18 / mp.mpf(delta)))

    def formula(m, stake):
        logs = sum(c * mp.log(1 + stake * (m - mp.mpf(k) / 100)) for k, c in histogram.items())
        return m + (nats - logs) / (stake * n)

    exact = min(1, *(formula(mp.mpf(m), mp.mpf(stake)) for m, stake in GRID))
    found = bounds.betting_bound(histogram=histogram, levels=100, delta=delta, log_ratio=log_ratio)
    assert exact <= found <= exact + 1e-10


@pytest.mark.parametrize("risk", [0.02, 0.1, 0.5])
def test_the_betting_bound_covers_a_coin(risk):
    n, delta = 300, 0.2
    below = [
        k
        for k in range(n + 1)
        if bounds.betting_bound(histogram={0: n - k, 1: k}, levels=1, delta=delta) < risk
    ]
    assert stats.binom.pmf(below, n, risk).sum() <= delta


def test_betting_gains_from_a_small_variance():
    histogram = {5: 800, 15: 800}
    betting = bounds.betting_bound(histogram=histogram, levels=100, delta=0.05)
    assert 0.1 < betting < 0.11 < 0.125 < bounds.kl_bound(risk=0.1, kl=0, n=1600, delta=0.05)


@repeatable
@given(histograms, st.floats(0, 100))
def test_sampling_only_ever_adds_to_the_betting_bound(histogram, kl):
    n, scale = sum(histogram.values()) + 1, {"levels": 100, "delta": 0.05}
    histogram[50] = histogram.get(50, 0) + 1
    exact = bounds.betting_bound(histogram=histogram, log_ratio=kl, **scale)
    many = {loss: 10**6 * count for loss, count in histogram.items()}
    sampled = sampled_betting_bound(histogram=many, kl=kl, n=n, delta_sampling=0.01, **scale)
    assert exact <= sampled <= exact + 0.02


@pytest.mark.parametrize("positives", [0, 16, 17, 60, 130, 5000])
def test_the_allowed_misses_are_the_order_statistics(positives):
    """The miss rate at the (k + 1)-th lowest score has the law Beta(k + 1, n − k)."""
    misses = allowed_misses(positives=positives, limit=0.2, delta=0.025)
    safe = [k for k in range(positives) if stats.beta.sf(0.2, k + 1, positives - k) <= 0.025]
    assert misses == max(safe, default=None)
    assert (misses is None) == (positives < positives_needed(limit=0.2, delta=0.025))
