from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.linalg import null_space

from pacbayes.data.synthetic import MarginDistribution
from pacbayes.studies.enumeration import best_hyperplane, check_searchable
from pacbayes.support.errors import PACBayesError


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
