"""The allowance for another machine's rounding and noise must not cover a false limit."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import pacbayes as pb
from pacbayes.certificate.record import Stratum, Trials
from pacbayes.certifier.recount import recount_claims
from tests.support import reissued


def masked_classifier():
    layer = nn.Linear(2, 3)
    layer.weight.data, layer.bias.data = torch.eye(3, 2), torch.tensor([0, 0, -1e6])
    return layer


@pytest.fixture(scope="module")
def run():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1000, 2, generator=generator)
    split = pb.Split((x, x.argmax(1) ^ (torch.rand(1000, generator=generator) < 0.1)))
    settings = pb.PriorSettings(epochs=0, std=0.01, statement="Written by hand.")
    posterior = pb.Posterior(pb.learn_prior(masked_classifier, split, settings))
    return pb.certify(posterior, split, trials=200_000), posterior, split


def recount_elsewhere(run, strata, *, fewer_errors=0):
    """Recount the record that follows from these counts, and that names another device."""
    old, posterior, split = run
    fewer = dict.fromkeys(("draw", "prior"), fewer_errors)
    record = reissued(old, Trials.of(strata), fewer_errors=fewer)
    record = replace(record, versions=old.versions | {"device": "cuda"})
    return recount_claims(pb.verify(record), pb.Result(posterior, old).predictors(), split)


def test_honest_strata_with_other_noise_pass(run):
    right, wrong = run[0].strata
    other = replace(wrong, histogram={0: wrong.histogram[0] + 3, 1: wrong.histogram[1] - 3})
    assert "statistically" in " ".join(recount_elsewhere(run, [right, other]).checked)


def test_many_trials_in_one_stratum_do_not_hide_the_few_of_the_other(run):
    right, wrong = run[0].strata
    assert right.trials > 100_000
    with pytest.raises(pb.PACBayesError, match="fresh trials"):
        recount_elsewhere(run, [right, Stratum(n=wrong.n, histogram={0: 5})])


def test_a_masked_class_does_not_make_every_row_a_near_tie(run):
    right, wrong = run[0].strata
    with pytest.raises(pb.PACBayesError, match=r"strata\[1\].n is"):
        recount_elsewhere(run, [replace(right, n=right.n + 30), replace(wrong, n=wrong.n - 30)])
    with pytest.raises(pb.PACBayesError, match=r"evidence\.errors"):
        recount_elsewhere(run, [right, wrong], fewer_errors=30)
