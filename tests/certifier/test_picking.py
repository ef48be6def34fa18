"""Pick-to-Learn: its bound, what its learner sees, and what it counts."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import pacbayes as pb
from pacbayes.bounds import clopper_pearson, compression_bound
from tests.support import blobs, save_without_exports, small_mlp


class Memory(nn.Module):
    """The label of the nearest row that it holds."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.full((400, 4), 1e3))
        self.votes = nn.Parameter(torch.zeros(400, 2))

    def forward(self, x):
        distance, nearest = (x[:, None] - self.rows).square().sum(-1).min(1)
        return self.votes[nearest] / (1 + distance[:, None])


@torch.no_grad()
def memorise(network, rows):
    network.rows[: len(rows)] = rows.inputs[:]
    network.votes[: len(rows)] = nn.functional.one_hot(rows.labels, 2).float()


def picked_fit(rows, learner=memorise, *, rounds=30, picks=10, order="random", **options):
    method = pb.PickToLearn(rounds=rounds, picks=picks, learner=learner, order=order)
    return pb.fit(Memory, rows, method=method, progress=False, **options)


def coin_flips(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(
        2, (count,), generator=generator
    )


def counts(result):
    return [
        [(c["errors"], c["rows"]) for c in each] for each in result.certificate.claims[0].readings
    ]


@pytest.mark.parametrize(
    ("k", "n", "delta", "expected"),
    [
        (0, 100, 0.05, 0.04386477817352658),
        (10, 500, 0.05, 0.04306595773263195),
        (862, 60_000, 0.035, 0.01610492670639128),
        (6477, 60_000, 0.035, 0.11272389673947003),
        (49, 50, 0.01, 0.999996),
        (50, 50, 0.01, 1.0),
    ],
)
def test_reference_values(k, n, delta, expected):
    assert expected - 1e-15 <= compression_bound(k=k, n=n, delta=delta) <= expected + 1e-8


def test_the_bound_is_just_above_the_root_in_exact_arithmetic():
    rng = np.random.default_rng(0)
    for n in rng.integers(1, 80, 25).tolist():
        k, delta = int(rng.integers(n)), float(rng.uniform(1e-4, 0.5))

        def equation(risk, k=k, n=n, delta=delta):
            ratios = {m: Fraction(math.comb(m, k), math.comb(n, k)) for m in range(k, n)}
            return delta / n * sum(r / (1 - Fraction(risk)) ** (n - m) for m, r in ratios.items())

        bound = compression_bound(k=k, n=n, delta=delta)
        assert equation(bound - 1e-7) < 1 <= equation(bound)
        assert bound >= clopper_pearson(errors=k, n=n, delta=delta)


@pytest.mark.parametrize("seed", range(3))
def test_a_learner_that_memorises_coin_flips_gets_no_claim_below_a_half(seed):
    assert picked_fit(coin_flips(200, seed), seed=seed).certificate.deployed.bound > 0.5


@pytest.mark.parametrize("together", ["copies", "groups"])
def test_nor_does_it_when_one_pick_gives_away_ten_rows(together):
    x, y = (part.repeat_interleave(10, 0) for part in coin_flips(60))
    options = {}
    if together == "groups":
        x, options = x + 1e-3 * torch.randn_like(x), {"groups": np.arange(600) // 10}
    result = picked_fit((x, y), picks=1, rounds=60, **options)
    assert counts(result)[-1][0][1] == 60
    assert result.certificate.deployed.bound > 0.5


@pytest.mark.parametrize("order", ["random", "worst"])
def test_the_learner_gets_wrong_rows_only_and_every_one_is_counted(order):
    x, y = blobs(300).tensors
    handed = []

    def learner(network, rows):
        old = len(handed[-1]) if handed else 0
        assert (network(rows.inputs[old:]).argmax(1) != rows.labels[old:]).all()
        assert rows.inputs.untyped_storage().nbytes() == rows.inputs.nbytes
        handed.append(rows.inputs.clone())
        memorise(network, rows)

    result = picked_fit((x, y), learner, rounds=4, picks=3, order=order)
    c = result.certificate
    kept = handed[c.prior.picking.round - 1]
    used = (x[:, None] == kept).all(-1).any(1) | (result.predict(x) != y)
    assert counts(result) == [[(int(used.sum()), 300)]]
    delta = 0.05 / 2 if c.prior.picking.round == 4 else 0.05 / 8
    assert c.deployed.bound == compression_bound(k=int(used.sum()), n=300, delta=delta) < 0.5
    assert c.bound is None


def test_a_learner_cannot_change_the_rows_or_the_kept_network():
    students = []

    def hostile(network, rows):
        memorise(network, rows)
        students.append(network)
        rows.labels.zero_()
        rows.inputs.zero_()

    honest, result = picked_fit(blobs()), picked_fit(blobs(), hostile)
    students[-1].votes.data.zero_()
    assert counts(result) == counts(honest)
    assert torch.equal(result.network().votes, honest.network().votes)


def test_each_class_counts_its_own_rows_and_each_run_pays():
    x, y = blobs(300).tensors
    result = picked_fit((x, y), risk="class_error", runs_tried=5, rounds=40)
    assert [rows for _, rows in counts(result)[0]] == y.bincount().tolist()
    delta = 0.05 / 5 / 2 / (2 if result.certificate.prior.picking.round == 40 else 80)
    limits = [compression_bound(k=k, n=n, delta=delta) for k, n in counts(result)[0]]
    assert [part.bound for part in result.certificate.claims[0].parts] == pytest.approx(limits)


def wrong(outputs, labels):
    return (outputs.argmax(1) != labels).float()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"risk": pb.risks.CrossEntropy()}, "graded"),
        ({"risk": pb.risks.ClassError(positive="1", max_miss=0.2)}, "threshold"),
        ({"risk": pb.risks.Custom(loss=wrong, ceiling=1, zero_one=True)}, "custom"),
        ({"prior": "private"}, "prior=private"),
        ({"subgroups": {"side": np.arange(200) % 2}}, "subgroups"),
        ({"posterior": pb.PosteriorSettings(epochs=3)}, "does nothing"),
        ({"trials": 100}, "does nothing"),
    ],
)
def test_what_the_bound_does_not_cover_is_refused_before_training(options, cause):
    with pytest.raises(pb.PACBayesError, match=cause):
        picked_fit(blobs(), lambda *_: pytest.fail("It trained."), **options)


def test_a_saved_run_recounts_and_predicts_the_same(tmp_path):
    method = pb.PickToLearn(rounds=3, steps=20)
    result = pb.fit(small_mlp, blobs(), blobs(seed=1), method=method, progress=False)
    save_without_exports(result, tmp_path)
    x = blobs(seed=2).tensors[0]
    assert torch.equal(pb.load(tmp_path, small_mlp).predict(x), result.predict(x))
    assert pb.recount(tmp_path, small_mlp, blobs(), blobs(seed=1)).checked
    assert set(result.metrics["test_error"]) == {"prior"}
    with pytest.raises(pb.PACBayesError):
        result.predict(x, "draw")


@pytest.mark.slow
def test_a_sweep_with_a_kernel_head_pays_for_each_job_and_gets_a_report(cli, tmp_path):
    kernel = ("model=scattering", "model.basis=none", "model.centres=120", "model.ridge=0.01,0.1")
    method = ("method=pick_to_learn", "method.picks=4", "method.rounds=30", "method.order=worst")
    done = cli("train", "-m", *kernel, *method, "hydra.sweep.dir=sweep")
    assert done.returncode == 0, done.stderr
    c = json.loads((tmp_path / "sweep/0/certificate.json").read_text())
    assert c["runs_tried"] == 2
    assert c["deployed"]["bound"] < 0.3
    for command in (("verify", "sweep/0", "--recount"), ("report", "sweep/0"), ("report", "sweep")):
        assert cli(*command).returncode == 0
