"""Textbook formulas at 60 digits, and the inputs on which the bounds are compared with them."""

from hypothesis import settings
from hypothesis import strategies as st
from mpmath import MPContext

mp = MPContext()
mp.dps = 60

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=60)

risks = st.sampled_from([0.0, 1.0]) | st.floats(1e-12, 1)
nats = st.just(0.0) | st.floats(1e-9, 100) | st.floats(100, 1e7)
sizes = st.integers(2, 100) | st.integers(100, 10**9)
deltas = st.floats(1e-12, 0.99)


def binary_kl(q, p):
    q, p = mp.mpf(q), mp.mpf(p)
    pairs = [(a, b) for a, b in ((q, p), (1 - q, 1 - p)) if a]
    return sum(a * mp.log(a / b) if b else mp.inf for a, b in pairs)


def assert_rounded_up(result, exact):
    assert exact <= result <= exact * (1 + mp.mpf(1e-11))


def assert_just_above_root(result, increasing, level, *, low=0.0):
    """``result`` is at or just above where ``increasing`` reaches ``level`` in [low, 1]."""
    assert low <= result <= 1
    assert result == 1 or increasing(mp.mpf(result)) >= level
    lower = mp.mpf(result) * (1 - mp.mpf(1e-9))
    assert lower <= low or increasing(lower) < level


def assert_inverts_kl(result, q, c):
    assert_just_above_root(result, lambda p: binary_kl(q, p), c, low=float(q))
