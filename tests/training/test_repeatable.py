"""One seed gives one result, whatever else runs and however early the prior stops."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import pacbayes as pb
from pacbayes.training import prior_module
from tests.support import blobs, quick_fit


def with_dropout():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 2))


def test_fits_in_threads_give_the_result_of_a_fit_alone():
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(quick_fit, [with_dropout] * 3))
    alone = quick_fit(with_dropout).certificate
    assert [result.certificate for result in results] == [alone] * 3


@pytest.mark.parametrize("kind", ["split", "random", "private", "pretrained"])
def test_no_step_takes_numbers_from_the_generators_that_threads_share(kind):
    def states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()

    before = states()
    quick_fit(with_dropout, test=blobs(20, seed=1), kind=kind).predict(blobs(5).tensors[0])
    np.testing.assert_equal(states(), before)


def test_an_overfitted_prior_stops_early_with_the_same_weights(monkeypatch):
    def fit(epochs):
        result = quick_fit(
            lambda: nn.Sequential(nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 2)),
            blobs(400, shape=(50,), spread=8),
            prior=pb.PriorSettings(epochs=epochs, batch_size=64, lr=0.02),
        )
        return result.certificate, sum("prior/epoch" in row for row in result.metrics["curves"])

    monkeypatch.setattr(prior_module, "MAX_PASSES", 30)
    (stopped, epochs), full = fit(None), fit(30)
    assert epochs < 20
    assert full == (stopped, 30)
