"""A user's own loss."""

import math
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import pacbayes as pb
from pacbayes.certificate.evidence import mean_loss
from pacbayes.certifier import sampler
from pacbayes.risks import Custom
from tests.support import blobs, quick_fit, save_without_exports, small_mlp

QUICK = {"trials": 200, "progress": False}
UNTRAINED = {"posterior": pb.PosteriorSettings(epochs=0)}


def tags(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=generator)
    return x, ((x[:, :3] > 0) ^ (torch.rand(rows, 3, generator=generator) < 0.1)).float()


def hamming(outputs, targets):
    return ((outputs > 0) != targets).float().mean(dim=1)


def logistic(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(dim=1)


def tagger():
    return nn.Linear(8, 3)


HAMMING = Custom(loss=hamming, ceiling=1, surrogate=logistic)


@pytest.fixture(scope="module")
def tagged():
    return pb.fit(tagger, tags(6000), tags(500, 1), risk=HAMMING, trials=3000, progress=False)


def test_several_labels_a_row(tagged):
    c, (x, y) = tagged.certificate, tags(50_000, 2)
    assert 0.10 < hamming(tagged.predict(x), y).mean() < c.deployed.bound < 0.13
    assert (c.theorem, c.claim("vote", "factor_two")) == ("betting", None)
    assert "mean loss (" in repr(tagged) and "hamming) of at most 0.1" in repr(tagged)


def test_verify_needs_no_code_and_a_recount_needs_it_named(tagged, tmp_path):
    tagged.save(tmp_path)
    assert pb.verify(tmp_path).certificate.risk.loss.endswith("test_custom.hamming")
    assert pb.load(tmp_path, tagger).predict(tags(5)[0]).shape == (5, 3)
    rows = tagger, tags(6000), tags(500, 1)
    with pytest.raises(pb.PACBayesError, match="imported only when you name it"):
        pb.recount(tmp_path, *rows)
    with pytest.raises(pb.PACBayesError, match="does not verify"):
        pb.recount(tmp_path, *rows, loss=lambda outputs, targets: hamming(outputs, targets) / 2)
    assert "replayed exactly" in str(pb.recount(tmp_path, *rows, loss=hamming).checked)


def test_row_losses_are_those_behind_the_claims(tagged):
    c, fixed = tagged.certificate, pb.row_losses(tagged, tags(6000), "prior")
    assert (fixed.losses.shape, fixed.n, fixed.kl) == ((1, 3000), 3000, c.kl)
    assert fixed.losses.mean() == pytest.approx(
        mean_loss(c.claim("prior", "holdout").evidence), abs=1e-4
    )
    drawn = pb.row_losses(tagged, tags(6000), "randomized", draws=30).losses
    assert len(np.unique(drawn, axis=0)) == 30
    assert drawn.mean() == pytest.approx(c.empirical_risk, abs=0.01)
    with pytest.raises(pb.PACBayesError, match="not the data that was certified"):
        pb.row_losses(tagged, tags(6000, 1))


def test_row_losses_of_a_built_in_risk():
    result = quick_fit(small_mlp, blobs())
    errors = result.certificate.claim("draw", "disintegrated").evidence["errors"]
    assert pb.row_losses(result, blobs(), "draw").losses.sum() == errors


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda o, y: hamming(o, y) + 0.5, "gave 1.*but must give 0 to risk.ceiling=1"),
        (lambda o, y: hamming(o, y) - 0.5, "gave -0"),
        (lambda o, y: hamming(o, y) * math.nan, "gave nan"),
        (lambda o, y: hamming(o, y).mean(), r"gave shape \(\)"),
        (lambda o, y: 1.0 * ((o > 0) != y), r"gave shape \(7, 3\)"),
        (lambda o, y: hamming(o, y).tolist(), "gave list"),
        (lambda o, y: torch.rand(len(o)), "differs between two calls"),
        (lambda o, y: hamming(o - o.mean(dim=0), y), "mixes the rows of a batch"),
        (lambda o, y: hamming(o, y) * (len(o) < 50), "mixes the rows of a batch"),
        (lambda o, y: hamming(o, y).sort().values, "mixes the rows of a batch"),
        (lambda o, y: o @ y, "failed at .*test_custom.py"),
    ],
)
def test_a_bad_loss_is_named_and_gives_no_certificate(loss, message):
    risk, prior = Custom(loss=loss, ceiling=1), pb.PriorSettings(epochs=0)
    with pytest.raises(pb.PACBayesError, match=message):
        pb.fit(tagger, tags(200), risk=risk, prior=prior, **UNTRAINED, **QUICK)


def test_without_a_gradient_it_takes_a_surrogate_or_a_learner():
    def learner(network, rows):
        network.weight.data = torch.linalg.lstsq(rows.inputs, rows.labels - 0.5).solution.T.clone()
        network.bias.data.zero_()

    risk = Custom(loss=hamming, ceiling=1)
    with pytest.raises(pb.PACBayesError, match=r"no gradient\. Give risk\.surrogate"):
        pb.fit(tagger, tags(200), risk=risk, **QUICK)
    prior = pb.PriorSettings(learner=learner)
    result = pb.fit(tagger, tags(2000), risk=risk, prior=prior, **UNTRAINED, **QUICK)
    assert result.certificate.deployed.bound < 0.18


def test_a_loss_declared_to_be_zero_or_one_gets_the_exact_limit():
    def any_wrong(outputs, targets):
        return hamming(outputs, targets) > 0

    network, (x, y) = tagger(), tags(300)
    risk, errors = Custom(loss=any_wrong, ceiling=1, zero_one=True), any_wrong(network(x), y).sum()
    bound = pb.certify_fixed(network, (x, y), risk=risk).certificate.deployed.bound
    assert bound == pytest.approx(stats.beta.isf(0.05, errors + 1, 300 - errors))
    with pytest.raises(pb.PACBayesError, match=r"must give 0 or risk\.ceiling"):
        pb.certify_fixed(network, (x, y), risk=Custom(loss=hamming, ceiling=1, zero_one=True))


@pytest.mark.parametrize("structure", [{"groups": np.arange(600) // 3}, {"time": True}, {}])
def test_subjects_time_and_repeats(structure, tmp_path):
    x, y = tags(600)
    x[300:], y[300:] = x[:300], y[:300]
    result = pb.fit(tagger, (x, y), risk=HAMMING, **structure, **UNTRAINED, **QUICK)
    split = result.certificate.split
    assert bool(split.groups) + split.in_time + bool(split.distinct) == 1
    save_without_exports(result, tmp_path)
    pb.recount(tmp_path, tagger, (x, y), loss=hamming, **structure)


def test_a_segmenter_from_a_dataset(tmp_path):
    def dice(outputs, masks):
        guess = outputs.sigmoid()
        return 1 - 2 * (guess * masks).sum((1, 2, 3)) / (guess + masks).sum((1, 2, 3))

    def make():
        return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))

    masks = (torch.rand(700, 1, 20, 20, generator=torch.Generator().manual_seed(0)) < 0.4).float()
    x = masks + 0.2 * torch.randn(masks.shape, generator=torch.Generator().manual_seed(1))
    rows, test = list(TensorDataset(x[:600], masks[:600])), (x[600:], masks[600:])
    prior, posterior = pb.PriorSettings(epochs=10), pb.PosteriorSettings(epochs=1)
    risk = Custom(loss=dice, ceiling=1)
    result = pb.fit(make, rows, test, risk=risk, prior=prior, posterior=posterior, trials=20)
    tested = dice(result.predict(test[0]), test[1]).mean().item()
    assert result.metrics["test_error"]["prior"] == pytest.approx(tested, abs=1e-5)
    assert tested < result.certificate.deployed.bound < min(tested + 0.05, 0.2)
    result.save(tmp_path)
    pb.recount(tmp_path, make, rows, test, loss=dice)


@pytest.mark.parametrize("trained", [True, False])
def test_a_language_model_s_logits_are_not_kept_beyond_their_loss(trained, monkeypatch):
    monkeypatch.setattr(sampler, "MOST_OUTPUTS", 20_000)
    alive, most, words = [], [0], 1000

    class Watched(nn.Linear):
        def forward(self, x):
            alive[:] = [each for each in alive if each() is not None]
            most[0] = max(most[0], len(x) + sum(len(each()) for each in alive))
            alive.append(weakref.ref(logits := super().forward(x)))
            return logits

    def bits(logits, targets):
        own = logits.softmax(dim=2).gather(2, targets[..., None])[..., 0]
        return -(0.9 * own + 0.1 / words).log2().mean(dim=1)

    def make():
        return nn.Sequential(nn.Embedding(words, 8), Watched(8, words))

    tokens = torch.randint(40, (1200, 6), generator=torch.Generator().manual_seed(0))
    rows, risk = (tokens, (tokens + 1) % 40), Custom(loss=bits, ceiling=math.log2(10 * words))
    if trained:
        prior = pb.PriorSettings(epochs=4, batch_size=32, lr=0.05, validation_fraction=0)
        result = pb.fit(make, rows, rows, risk=risk, prior=prior, trials=10, **UNTRAINED)
    else:
        result = pb.certify_fixed(make(), rows, risk=risk)
    assert (result.certificate.deployed.bound < 5) == trained
    assert most[0] <= 70


def test_from_the_command_line(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "losses_of_mine", raising=False)
    code = (
        "def brier(outputs, targets):\n    return (outputs.sigmoid() - targets).square().mean(1)\n"
    )
    Path("losses_of_mine.py").write_text(code)
    x, y = tags(400)
    np.savez("tags.npz", x=x, y=y)
    data = ("data=arrays", "data.path=tags.npz", "model=linear", "certificate.trials=200")
    assert "use risk=custom" in cli("train", *data).stderr
    risk = ("risk=custom", "risk.loss=losses_of_mine.brier", "risk.ceiling=1")
    done = cli("train", *data, *risk, "hydra.run.dir=run")
    assert done.returncode == 0, done.stderr
    del sys.modules["losses_of_mine"]
    assert cli("predict", "run", "tags.npz").stdout.startswith("row,output_0,output_1,output_2\n")
    assert "--loss losses_of_mine.brier" in cli("verify", "run", "--recount").stderr
    assert "losses_of_mine" not in sys.modules
    assert cli("verify", "run", "--recount", "--loss", "losses_of_mine.brier").returncode == 0
    assert pb.row_losses("run", loss="losses_of_mine.brier").losses.shape == (1, 160)


def distance(outputs, targets):
    return (outputs[:, 0] - targets).abs().clamp(max=50)


def test_labels_that_are_a_few_numbers_are_not_renumbered_in_silence(cli):
    lines = [f"{row / 7:.3f},{30 + 10 * (row * row % 7)}" for row in range(200)]
    Path("t.csv").write_text("\n".join(["x,y", *lines]))
    command = (
        f"train data=table data.path=t.csv data.label=y risk=custom risk.loss={__name__}.distance "
        "risk.ceiling=50 prior.epochs=2 posterior.epochs=0 certificate.trials=100"
    ).split()
    assert "may be numbers or classes" in cli(*command).stderr
    assert cli(*command, "risk.numeric=true", "hydra.run.dir=run").returncode == 0
    assert set(pb.row_losses("run", loss=distance).labels) == {30, 40, 50, 70}


def test_the_estimators_refuse_it_before_training():
    with pytest.raises(pb.PACBayesError, match=r"Use pb\.fit"):
        pb.PACBayesClassifier(risk=HAMMING).fit(np.eye(20), np.arange(20) % 2)
