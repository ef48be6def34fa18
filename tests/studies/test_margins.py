import numpy as np
import pytest

from pacbayes.data.synthetic import MarginDistribution
from pacbayes.studies.margins import estimate_margin, estimate_network_margin
from pacbayes.support.errors import PACBayesError

LEVELS = np.random.default_rng(0).random(50_000)


@pytest.mark.parametrize(("beta", "gamma"), [(0.5, 1.2), (1, 0.35), (1, 1), (2, 0.06), (4, 0.003)])
@pytest.mark.parametrize("tail", [0.5, 1])
def test_recovers_known_parameters(beta, gamma, tail):
    eta = MarginDistribution(beta=beta, gamma=gamma).quantile(LEVELS)
    estimate = estimate_margin(eta, tail=tail)
    assert estimate.beta == pytest.approx(beta, rel=0.1)
    assert estimate.gamma == pytest.approx(gamma, rel=0.25)
    assert estimate.distance < 1.5 / estimate.rows**0.5


def test_other_margins_show_as_a_power_law_or_as_a_poor_fit():
    assert estimate_margin(MarginDistribution("tsybakov").quantile(LEVELS)).beta < 0.05
    massart = estimate_margin(MarginDistribution("massart").quantile(LEVELS))
    assert massart.distance > 3 / massart.rows**0.5


def test_saturated_probabilities_do_not_move_the_fit():
    eta = MarginDistribution().quantile(LEVELS)
    assert estimate_margin(np.where(abs(eta - 0.5) > 0.4, eta.round(), eta)) == estimate_margin(eta)


def test_a_network_estimate_is_labelled_as_a_heuristic():
    eta = MarginDistribution().quantile(LEVELS)
    estimate = estimate_network_margin(np.column_stack([1 - eta, eta]))
    assert estimate.beta == estimate_margin(eta).beta
    assert str(estimate).startswith("Heuristic")
    assert not estimate_margin(eta).heuristic


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate_margin([]), "shape"),
        (lambda: estimate_margin([0.1, np.nan]), "not a probability"),
        (lambda: estimate_margin([0.1, 0.5]), "exactly 0.5"),
        (lambda: estimate_margin(np.ones(100)), "Only 0 margins"),
        (lambda: estimate_margin(LEVELS, tail=0), "tail"),
        (lambda: estimate_network_margin(np.ones((100, 3)) / 3), "2 classes"),
        (lambda: estimate_network_margin(np.ones((100, 2))), "softmax"),
    ],
)
def test_bad_values_are_refused(call, message):
    with pytest.raises(PACBayesError, match=message):
        call()
