import pytest
from hypothesis import given
from hypothesis import strategies as st

from pacbayes.certificate.budget import Budget
from pacbayes.support.errors import PACBayesError
from tests.bounds.oracle import deltas, repeatable


@repeatable
@given(deltas, st.integers(1, 1000), st.integers(1, 1000))
def test_every_claim_spends_delta_over_the_whole_search(delta, priors, runs):
    budget = Budget(delta=delta, priors_tried=priors, runs_tried=runs)
    spent = [
        priors * budget.bound + runs * budget.sampling,
        priors * budget.bound_beside_disagreement + 2 * runs * budget.sampling,
        priors * runs * budget.draw,
        priors * budget.holdout,
        runs * budget.test_rows,
    ]
    assert spent == pytest.approx([delta] * 5, rel=1e-14, abs=0)


@pytest.mark.parametrize("bad", [{"delta": 0}, {"priors_tried": 0}, {"runs_tried": 1.5}])
def test_bad_arguments_are_refused_by_name(bad):
    with pytest.raises(PACBayesError, match=next(iter(bad))):
        Budget(**{"delta": 0.05} | bad)
