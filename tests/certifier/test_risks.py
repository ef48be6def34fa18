"""Each risk's claims, against losses that are worked out again with NumPy and SciPy."""

import json
import math

import numpy as np
import pytest
import torch
from pacbayes.certifier.losses import settle_risk
from pacbayes.certifier.populations import populations
from scipy import special, stats
from torch import nn

import pacbayes as pb
from pacbayes import bounds, risks
from pacbayes.certificate.record import Stratum
from pacbayes.certifier.checks import find_problems
from pacbayes.certifier.rows import Rows
from pacbayes.risks.base import LEVELS
from tests.support import blobs

CLASSES, TEST = (blobs(n, classes=3, spread=1.5, seed=n).tensors for n in (600, 150))
NUMBERS, TEST_NUMBERS = ((x, 3 * x[:, 0].double() + y - 0.5) for x, y in (CLASSES, TEST))
COSTS = np.array([[0, 1, 1], [10, 0, 1], [1, 0.5, 0]])

ORACLES = {
    "error": (risks.Error(), lambda o, y: o.argmax(1) != y),
    "top_k": (risks.TopK(k=2), lambda o, y: o[np.arange(len(y)), y] == o.min(1)),
    "cost": (risks.Cost(matrix={1: {0: 10}, 2: {1: 0.5}}), lambda o, y: COSTS[y, o.argmax(1)]),
    "cross_entropy": (
        risks.CrossEntropy(least_probability=0.2),
        lambda o, y: -np.log(np.maximum(special.softmax(o, 1)[np.arange(len(y)), y], 0.2)),
    ),
    "absolute_error": (risks.AbsoluteError(cap=2), lambda o, y: abs(o[:, 0] - y).clip(max=2)),
    "squared_error": (risks.SquaredError(cap=2), lambda o, y: ((o[:, 0] - y) ** 2).clip(max=4)),
    "within": (risks.Within(tolerance=0.5), lambda o, y: abs(o[:, 0] - y) > 0.5),
}


class Opaque(nn.Module):
    """Two layers behind a forward of their own, which get block trials."""

    def __init__(self, outputs):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, outputs)

    def forward(self, x):
        return self.second(self.first(x))


def least_squares(network, rows):
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    outputs = layers[-1].out_features
    goal = rows.labels[:, None] if outputs == 1 else 4 * nn.functional.one_hot(rows.labels, outputs)
    with torch.no_grad():
        x = rows.inputs if len(layers) == 1 else layers[0](rows.inputs)
        fitted = np.linalg.lstsq(np.c_[x.numpy(), np.ones(len(x))], goal.numpy(), rcond=None)[0]
        layers[-1].weight.copy_(torch.tensor(fitted[:-1].T))
        layers[-1].bias.copy_(torch.tensor(fitted[-1]))


def certified(risk, rows, *, make, kind="split", groups=None, std=0.02, **options):
    split = pb.Split(rows, groups=groups)
    settings = pb.PriorSettings(
        kind=kind, std=std, learner=least_squares if kind == "split" else None
    )
    posterior = pb.Posterior(pb.learn_prior(make, split, settings, risk=risk))
    return pb.Result(posterior, pb.certify(posterior, split, **options)), split


def outputs(result, predictor, rows):
    return result.network(predictor)(rows.inputs).detach().double().numpy()


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("form", ["rows", "blocks", "groups", "data-free"])
def test_each_risk_is_counted_bounded_saved_and_recounted(name, form, tmp_path):
    risk, oracle = ORACLES[name]
    rows, test = (NUMBERS, TEST_NUMBERS) if risk.regression else (CLASSES, TEST)
    width = 1 if risk.regression else 3

    def make():
        return Opaque(width) if form == "blocks" else nn.Linear(4, width)

    grouping = {}
    if form == "groups":
        grouping = {"groups": np.arange(600) ** 2 % 211, "test_groups": np.arange(150) // 2 + 500}
    kind, trials = "random" if form == "data-free" else "split", 200 if form == "blocks" else 6000
    result, split = certified(
        risk, rows, make=make, kind=kind, test_set=test, trials=trials, **grouping
    )
    c, bound_rows = result.certificate, split.bound_rows
    root = math.sqrt if name == "squared_error" else float
    ceiling = c.risk.ceiling ** (2 if name == "squared_error" else 1)

    def unit_losses(outputs):
        losses = oracle(outputs, bound_rows.labels.numpy())
        if not grouping:
            return losses
        subjects = np.unique(bound_rows.groups, return_inverse=True)[1]
        return np.bincount(subjects, losses) / np.bincount(subjects)

    for predictor, theorem in (("prior", "holdout"), ("draw", "disintegrated")):
        losses = unit_losses(outputs(result, predictor, bound_rows))
        claim = c.claim(predictor, theorem)
        counted = claim.evidence.get("losses") or {LEVELS: claim.evidence["errors"]}
        mean = sum(loss * count for loss, count in counted.items()) / (LEVELS * c.n)
        assert c.n == len(losses)
        assert -1e-6 <= mean - losses.mean() / ceiling <= 2 / LEVELS
        assert root(losses.mean()) <= claim.bound <= root(ceiling) * (1 + 1e-9)
    torch.manual_seed(0)
    draws = (result.posterior(bound_rows.inputs).detach().double().numpy() for _ in range(200))
    sampled = np.mean([unit_losses(draw).mean() for draw in draws])
    assert c.empirical_risk == pytest.approx(root(sampled), abs=0.03 * root(ceiling))
    assert c.empirical_risk <= c.empirical_risk_upper <= c.bound
    assert bool(c.claim("vote", "factor_two")) == (name == "error")
    assert bool(c.claim("mean", "disagreement")) == (name == "error" and not grouping)
    assert (c.theorem == "betting") == (form == "rows" and risk.levels > 1)
    assert pb.verify(c).certificate == c
    if form != "data-free" and name in ("cost", "squared_error", "top_k"):
        result.save(tmp_path)
        assert "replayed exactly" in str(pb.recount(tmp_path, make, rows, test, **grouping).checked)


def test_the_deployed_claim_pays_for_the_choice_between_two_networks():
    result, _ = certified(
        "error", CLASSES, make=lambda: nn.Linear(4, 3), trials=100, priors_tried=2, runs_tried=6
    )
    c = result.certificate
    holdout, draw = c.claim("prior", "holdout").evidence, c.claim("draw", "disintegrated").evidence
    options = {
        "prior": stats.beta.isf(0.9 * 0.05 / 2, holdout["errors"] + 1, c.n - holdout["errors"]),
        "draw": bounds.exact_tail_bound(
            errors=draw["errors"], n=c.n, log_ratio=draw["log_ratio"], delta=0.1 * 0.05 / 12
        ),
    }
    assert (c.deployed.predictor, c.deployed.file, c.deployed.delta) == ("prior", "prior.pt2", 0.05)
    assert c.deployed.bound == pytest.approx(min(options.values()))
    assert torch.equal(result.predict(TEST[0]), result.predict(TEST[0], "prior"))
    assert torch.equal(result.network().weight, result.network("prior").weight)


def test_a_data_free_prior_deploys_the_draw_at_the_whole_delta():
    c = certified("error", CLASSES, make=lambda: nn.Linear(4, 3), kind="random", trials=9)[
        0
    ].certificate
    assert (c.deployed.file, c.deployed.bound) == ("predictor.pt2", c.claims[0].bound)


def test_each_class_gets_its_rows_the_whole_kl_and_a_share_of_delta(tmp_path):
    risk, make = risks.ClassError(classes=("a", "b", "c", "unseen")), lambda: nn.Linear(4, 3)
    split = pb.Split(CLASSES)
    posterior = pb.Posterior(
        pb.learn_prior(make, split, pb.PriorSettings(learner=least_squares), risk=risk)
    )
    posterior.gaussians["bias"].shift.data += 2
    result = pb.Result(posterior, c := pb.certify(posterior, split, theorem="kl", test_set=TEST))
    rows = split.bound_rows
    wrong = outputs(result, "prior", rows).argmax(1) != rows.labels.numpy()
    for label, (part, held) in enumerate(
        zip(c.parts[:3], c.claim("prior", "holdout").parts, strict=False)
    ):
        n, errors = int((rows.labels == label).sum()), wrong[rows.labels == label].sum()
        assert held.bound == pytest.approx(stats.beta.isf(0.05 / 4, errors + 1, n - errors))
        pieces = part.strata or [Stratum(n=n, histogram=part.histogram)]
        share = 0.005 / 4 / len(pieces)
        limit = sum(
            s.n
            / n
            * bounds.per_row_limit(errors=s.histogram.get(1, 0), trials=s.trials, delta=share)
            for s in pieces
        )
        assert part.bound == pytest.approx(
            bounds.kl_bound(risk=limit, kl=6, n=n, delta=0.045 / 4), rel=1e-4
        )
    for claim in (c, c.deployed, *c.claims):
        assert (claim.parts[3].name, claim.parts[3].bound) == ("unseen", 1)
        assert claim.bound == pytest.approx(np.mean([part.bound for part in claim.parts]))
    result.save(tmp_path)
    pb.recount(tmp_path, make, CLASSES, TEST)


def test_a_limit_on_misses_is_met_by_a_threshold_inside_the_export(tmp_path):
    x, y = blobs(2000, spread=2).tensors
    keep = (y == 0) | (torch.arange(2000) % 5 == 0)
    rows, risk = (x[keep], y[keep]), risks.ClassError(positive=1, max_miss=0.2)
    result, split = certified(risk, rows, make=lambda: nn.Linear(4, 2), trials=100)
    result.save(tmp_path)
    bound_rows, (alarms, misses) = split.bound_rows, result.certificate.deployed.parts
    flagged = torch.export.load(tmp_path / "prior.pt2").module()(bound_rows.inputs).argmax(1) == 1
    positive = bound_rows.labels == 1
    k, n = int((~flagged[positive]).sum()), int(positive.sum())
    assert misses.bound == pytest.approx(stats.beta.isf(0.025, k + 1, n - k))
    assert misses.bound <= 0.2 < stats.beta.isf(0.025, k + 2, n - k - 1)
    k, n = int(flagged[~positive].sum()), int((~positive).sum())
    assert alarms.bound == pytest.approx(stats.beta.isf(0.025, k + 1, n - k))
    loaded = pb.load(tmp_path, lambda: nn.Linear(4, 2))
    assert torch.equal(loaded.predict(bound_rows.inputs) == 1, flagged)
    pb.recount(tmp_path, lambda: nn.Linear(4, 2), rows)


@pytest.mark.parametrize(
    ("risk", "options", "cause"),
    [
        (risks.ClassError(positive=1, max_miss=0.001), {}, "at least 3688 bound rows of the class"),
        (risks.ClassError(positive=1, max_miss=0.2), {"groups": np.arange(200) // 2}, "groups"),
        (risks.ClassError(positive=1, max_miss=0.2), {"prior": "random"}, "prior=random has none"),
        (risks.ClassError(positive="yes"), {}, "'yes', which is not one of the classes: '0', '1'"),
        (risks.Cost(matrix={"0": {"1": 0}, "1": {"0": 0}}), {}, "only zeros"),
        (risks.TopK(k=2), {}, "below the number of classes"),
        (
            risks.AbsoluteError(),
            {"prior": pb.PriorSettings(kind="random", fraction=0)},
            "Set risk.cap",
        ),
        (risks.AbsoluteError(), {}, "2 outputs, and a regression needs one"),
        (risks.Within(tolerance=1), {"prior": "private"}, "risk=within"),
        ("error", {"prior": "private", "groups": np.arange(200) // 2}, "with groups"),
        ("cross_entropy", {"unlabelled": torch.zeros(5, 4)}, "only for risk=error"),
        ("error", {"groups": range(200), "test_set": blobs(9)}, "for both"),
        (
            "error",
            {"groups": range(200), "test_set": blobs(2), "test_groups": [7, -1]},
            "1 subject",
        ),
        ("recall", {}, "not one of error, class_error"),
    ],
)
def test_what_no_theorem_covers_is_refused_before_training(risk, options, cause):
    settings = pb.PriorSettings(learner=lambda *_: pytest.fail("trained"))
    with pytest.raises(pb.PACBayesError, match=cause):
        pb.fit(lambda: nn.Linear(4, 2), blobs(), **{"risk": risk, "prior": settings} | options)


def test_the_default_cap_comes_from_the_prior_rows_alone():
    x, y = NUMBERS

    def cap(labels):
        split, settings = pb.Split((x, labels), seed=0), pb.PriorSettings(learner=least_squares)
        return pb.learn_prior(
            lambda: nn.Linear(4, 1), split, settings, risk="absolute_error"
        ).risk.cap

    bound = torch.isin(x[:, 0], pb.Split(NUMBERS, seed=0).bound_rows.inputs[:, 0])
    assert cap(y) == cap(y.where(~bound, 1e6)) == pytest.approx(float(y.max() - y.min()), rel=0.3)


def test_a_trial_picks_a_uniform_subject_and_then_a_uniform_row():
    groups = torch.tensor([7, 3, 7, 7, 9, 7, 9])
    (population,) = populations(risks.Error(), Rows(torch.zeros(7), torch.zeros(7), groups))
    picks = population.pick(24_000, torch.Generator().manual_seed(0)).bincount()
    assert stats.chisquare(picks, [2000, 8000, 2000, 2000, 4000, 2000, 4000]).pvalue > 1e-3


@pytest.mark.parametrize("risk", ["error", "class_error", "cross_entropy"])
def test_test_rows_that_refute_a_claim_are_the_first_caveat_and_stay(risk, tmp_path):
    def make():
        return nn.Linear(4, 3)

    x, y = blobs(1000, classes=3, spread=1.5, seed=1).tensors
    assert not certified(risk, CLASSES, make=make, trials=30, test_set=(x, y))[
        0
    ].certificate.caveats
    result, _ = certified(risk, CLASSES, make=make, trials=30, test_set=(x, (y + 1) % 3))
    assert result.certificate.caveats[0].kind == "contradicted"
    result.save(tmp_path)
    path = tmp_path / "certificate.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"caveats": []}))
    with pytest.raises(pb.PACBayesError, match="contradicted"):
        pb.verify(tmp_path)


def test_copied_rows_are_a_caveat_unless_each_is_one_subject():
    x, y = (part[:100].repeat_interleave(12, 0) for part in CLASSES)
    for groups, kinds in ((None, ["duplicates"]), (np.arange(1200) // 12, [])):
        result, _ = certified(
            "error", (x, y), make=lambda: nn.Linear(4, 3), groups=groups, trials=9
        )
        assert [caveat.kind for caveat in result.certificate.caveats] == kinds


@pytest.mark.parametrize(
    ("risk", "labels", "cause"),
    [
        (risks.Within(tolerance=1), torch.full((8,), math.nan), "one finite label"),
        ("error", torch.zeros(8, 1, dtype=torch.int64), "one finite label"),
        ("class_error", torch.arange(8) % 2 - 1, "the label -1"),
    ],
)
def test_a_readers_rows_get_the_same_checks_of_their_labels(risk, labels, cause):
    with pytest.raises(pb.PACBayesError, match=cause):
        settle_risk(risk, pb.Split(Rows(torch.zeros(8, 4), labels), fraction=0))


def test_a_risk_cannot_swap_the_names_of_the_datas_classes():
    risk = risks.ClassError(classes=("sick", "well"), positive="sick")
    with pytest.raises(pb.PACBayesError, match="would rename"):
        settle_risk(risk, pb.Split(blobs()), ("well", "sick"))


def test_a_limit_on_misses_refuses_a_spare_logit_before_training():
    settings = pb.PriorSettings(learner=lambda *_: pytest.fail("trained"))
    risk = risks.ClassError(positive=1, max_miss=0.2)
    with pytest.raises(pb.PACBayesError, match="3 logits"):
        pb.learn_prior(lambda: nn.Linear(4, 3), pb.Split(blobs()), settings, risk=risk)


def test_a_prediction_near_zero_is_not_mistaken_for_mixing_rows():
    """A row alone is summed in another order, and its prediction may be all rounding error."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        network, rows = nn.Linear(64, 1), torch.randn(15, 64, generator=generator)
        with torch.no_grad():
            network.weight.normal_(generator=generator)
            network.bias.copy_(-rows[0] @ network.weight[0])
        assert not find_problems(network, ["weight", "bias"], rows, classes=None)
