import csv
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.linalg import null_space

from pacbayes.certifier.noise import Gaussians
from pacbayes.data.synthetic import MarginDistribution
from pacbayes.studies import hyperplanes
from pacbayes.studies.hyperplanes import best_hyperplane, check_searchable
from pacbayes.support.errors import PACBayesError


def test_run_sets_the_true_risk_below_every_bound(tmp_path):
    summary = hyperplanes.run(tmp_path, repeats=2, max_rows=60)
    assert "in 0 of 4 samples" in summary
    assert (tmp_path / "hyperplanes.png").read_bytes().startswith(b"\x89PNG")
    lines = (tmp_path / "hyperplanes.csv").read_text().splitlines()
    rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]
    assert [(row["n"], row["classifiers"]) for row in rows] == [(30, 870), (60, 3540)]
    for row in rows:
        assert 0 < row["excess"] <= row["largest_excess"] < row["hyperplane_excess"]
        assert row["bayes_risk"] < row["risk"] < min(row["counting"], row["vc"])
        assert row["bayes_risk"] < row["pac_bayes_risk"] < row["pac_bayes"] <= 1


def test_the_closed_form_matches_drawn_weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (2, 3), "bias": (2,)}
    means, stds = ({k: torch.rand(s, generator=generator) for k, s in shapes.items()} for _ in "ms")
    weight, bias = (
        means[k] + stds[k] * torch.randn(40_000, *s, generator=generator) for k, s in shapes.items()
    )
    inputs = 3 * torch.randn(5, 3, generator=generator)
    drawn = (inputs @ weight.mT + bias[:, None]).argmax(dim=2).float().mean(dim=0)
    exact = hyperplanes.probability_of_one(Gaussians(means, stds), inputs)
    assert exact.tolist() == pytest.approx(drawn.tolist(), abs=0.01)


def test_the_counting_bound_leaves_out_the_rows_that_define_the_plane():
    bound = hyperplanes.counting_bound(errors=49, n=100, d=2, delta=0.05)
    assert bound == pytest.approx(0.5 + math.sqrt(math.log(9900 * 40) / 196))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimension": 3}, "at most 311 rows"),
        ({"dimension": 0}, "dimension"),
        ({"max_rows": 5}, "max_rows"),
        ({"delta": 1}, "delta"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(PACBayesError, match=message):
        hyperplanes.run(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def error_counts(x, y):
    points = np.column_stack([x, np.ones(len(x))])
    for through in combinations(points, x.shape[1]):
        scores = points @ null_space(np.array(through))[:, 0]
        yield from (((sign * scores > 1e-12) != y).sum() for sign in (1, -1))


@pytest.mark.parametrize(("n", "d"), [(30, 1), (25, 2), (14, 3), (10, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_the_search_agrees_with_a_plain_loop(n, d, seed):
    rows = MarginDistribution(noise_dimensions=d - 1).sample(n, seed)
    x, y = rows.inputs.numpy(), rows.labels.numpy()
    winner = best_hyperplane(x, y)
    assert winner.errors == min(error_counts(x, y))
    scores = x @ winner.normal + winner.offset
    assert (abs(scores) < 1e-12).sum() == d
    assert ((scores > 1e-12) != y).sum() == winner.errors


@pytest.mark.parametrize("sign", [1, -1])
def test_separable_rows_are_separated_to_within_d_errors(sign):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = (sign * (x @ [1, -2] + 0.3) > 0).astype(int)
    winner = best_hyperplane(x, y)
    assert winner.errors <= 2
    assert (winner(torch.from_numpy(x)).numpy() != y).sum() <= 2


def test_rows_that_coincide_define_no_hyperplane():
    with pytest.raises(PACBayesError, match="density"):
        best_hyperplane(np.ones((5, 2)), np.ones(5, int))


def test_the_refusal_names_the_largest_size_that_is_accepted():
    check_searchable(n=311, d=3)
    with pytest.raises(PACBayesError, match=r"10\^7\.0 classifiers.*at most 311 rows"):
        check_searchable(n=312, d=3)
    with pytest.raises(PACBayesError, match="too many"):
        check_searchable(n=60_000, d=784)
