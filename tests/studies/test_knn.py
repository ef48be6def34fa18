import csv

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from pacbayes.data.synthetic import MarginDistribution
from pacbayes.studies import knn
from pacbayes.studies.knn import Curve, Estimate, excess_risks
from pacbayes.support.errors import PACBayesError

SIZES = np.array([40, 60, 100, 160, 240, 320, 400])


@pytest.mark.parametrize(("k", "bag_count"), [(1, 1), (7, 1), (21, 1), (1, 3), (5, 5)])
def test_excess_risks_match_scikit_learn(k, bag_count):
    law, rng = MarginDistribution(), np.random.default_rng(0)
    x = law.quantile(np.sort(rng.random((4, 21))))
    y = rng.random(x.shape) < x
    bags = np.sort(rng.integers(21, size=(4, bag_count, 21)))
    if bag_count == 1:
        bags[:] = np.arange(21)
    for xs, ys, sample_bags, excess in zip(
        x, y, bags, excess_risks(law, x, y, k=k, bags=bags), strict=True
    ):
        voters = [KNeighborsClassifier(k).fit(xs[bag, None], ys[bag]) for bag in sample_bags]

        def majority(inputs, voters=voters):
            votes = np.mean([voter.predict(inputs.numpy()) for voter in voters], axis=0)
            return torch.from_numpy(votes > 0.5)

        risk = law.true_risk(majority, points=4096)
        assert law.bayes_risk + excess == pytest.approx(risk, abs=1e-3)


def noisy(means):
    return means * np.random.default_rng(0).exponential(size=(4000, len(SIZES)))


@pytest.mark.parametrize("exponent", [0.25, 0.5, 1])
def test_fit_recovers_a_known_exponent(exponent):
    fitted = Curve(SIZES, noisy(np.exp(-8 * (SIZES / 400) ** exponent)), seed=0).exponent
    assert 0 < fitted.error < 0.03
    assert fitted.value == pytest.approx(exponent, abs=3 * fitted.error)


def test_a_power_law_has_exponent_zero():
    decay = Curve(SIZES, noisy(SIZES**-1.5), seed=0)
    assert decay.exponent.value == pytest.approx(0, abs=3 * decay.exponent.error)
    assert decay.power.value == pytest.approx(-1.5, abs=3 * decay.power.error)


def test_a_poor_fit_widens_the_error():
    smooth, jagged = (noisy((1 + wobble * (-1) ** np.arange(7)) / SIZES) for wobble in (0, 0.1))
    narrow, wide = (Curve(SIZES, excess, seed=0).exponent for excess in (smooth, jagged))
    assert wide.error > 3 * narrow.error


def test_means_that_rest_on_a_few_repeats_are_not_fitted():
    excess = noisy(1 / SIZES)
    excess[3:, 3:] = 0
    assert str(Curve(SIZES, excess, seed=0).exponent) == "unresolved"


def test_verdicts_follow_the_evidence():
    clear, noise, unknown = (Estimate(np.array([value, 0.9, 1.1])) for value in (1, 0.1, np.nan))
    assert knn.verdict([clear, clear]).startswith("appears (")
    assert knn.verdict([clear, noise]).startswith("appears in part")
    assert knn.verdict([noise, noise - clear]).startswith("does not appear")
    assert knn.verdict([clear, unknown]).startswith("too few repeats")


def test_prescribed_k_is_the_nearest_odd_integer():
    # ½·400^(2/3) = 27.1, ½·400^(5/7) = 36.1, ½·400^(3/4) = 44.7 and ½·400^(4/5) = 60.3.
    names = ("Tsybakov", *knn.BETA_SERIES)
    assert [knn.prescribed_k(knn.SETTINGS[name], 400) for name in names] == [27, 37, 45, 61]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("repeats", [2, 100])
def test_run_writes_its_figure_and_table(tmp_path, repeats):
    summary = knn.run(tmp_path, repeats=repeats, bags=3, max_rows=200)
    assert ("too few repeats" in summary) or repeats > 2
    assert (tmp_path / "knn.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((tmp_path / "knn.csv").read_text().splitlines()))
    assert len(rows) == len(knn.SETTINGS) * 2 * 7
    assert float(rows[0]["mean_excess"]) > float(rows[6]["mean_excess"]) > 0


@pytest.mark.parametrize("bad", [{"bags": 4}, {"repeats": 1}, {"max_rows": 5}, {"seed": -1}])
def test_bad_options_are_refused_by_name(tmp_path, bad):
    with pytest.raises(PACBayesError, match=next(iter(bad))):
        knn.run(tmp_path, **bad)
