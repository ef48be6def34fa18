"""How a table's rows are shared by default, and which of them give its test error."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pacbayes as pb
from pacbayes.app.cli.hydra_app import CONF, HydraApp, as_dict
from pacbayes.app.config import Config
from pacbayes.app.sweeps.results import read_sweep
from pacbayes.runs.migration import migrated_config
from pacbayes.runs.wording.summary import summary
from tests.support import QUICK, blobs, quick_fit

TABLE = ("data=table", "data.path=rows.csv", "data.label=y")
ANY_PRIOR = tuple(setting for setting in QUICK if not setting.startswith("prior."))
MISSES = "risk=class_error risk.positive=1 risk.max_miss=0.3"


@pytest.fixture(autouse=True)
def rows(cli):
    x, y = (each.numpy() for each in blobs(500, spread=2).tensors)
    frame = pd.DataFrame(x, columns=list("abcd")).assign(y=y)
    frame.assign(site=np.arange(500) % 100).to_csv("sites.csv", index=False)
    frame.to_csv("rows.csv", index=False)
    frame[:50].assign(a=lambda f: f.a + 0.01).to_csv("test.csv", index=False)
    return frame


def config_of(*overrides):
    composed = HydraApp.open(CONF, "config", None).compose([*TABLE, *overrides])
    return {k: v for k, v in as_dict(composed, resolve=False).items() if k != "hydra"}


def shares(config):
    split = Config(**config).split()
    return len(split.prior_rows), len(split.bound_rows), len(split.test or ())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (300, 200, 0)),
        ("risk=class_error", (300, 200, 0)),
        ("risk=absolute_error data.label=a", (300, 200, 0)),
        ("data.path=sites.csv data.group=site", (300, 200, 0)),
        ("data.test_path=test.csv", (300, 200, 50)),
        ("prior.fraction=0.5", (250, 250, 0)),
        ("data.test_fraction=0.2", (200, 200, 100)),
        # In these, the bound rows shape the deployed network or are not the latest.
        ("data.time=true", (200, 200, 100)),
        (MISSES, (200, 200, 100)),
        ("risk=class_error risk.positive=1 risk.min_precision=0.5", (200, 200, 100)),
        ("risk=selective risk.max_error=0.3", (200, 200, 100)),
        ("risk=coverage risk.max_miss=0.3", (200, 200, 100)),
        ("prior=random", (100, 300, 100)),
        ("prior=private model=linear", (100, 300, 100)),
        ("method=pick_to_learn", (100, 300, 100)),
        ("method=pick_to_learn prior=split", (200, 200, 100)),
    ],
)
def test_test_rows_are_set_aside_only_where_the_bound_rows_cannot_serve(overrides, expected):
    assert shares(config_of(*overrides.split())) == expected


def test_the_default_test_error_is_the_priors_on_the_bound_rows(cli, rows, whole_runs):
    done = cli("train", *TABLE, *QUICK, "hydra.run.dir=run")
    assert done.returncode == 0, done.stderr
    c, metrics = pb.verify("run").certificate, json.loads(Path("run/metrics.json").read_text())
    errors = c.claim("prior", "holdout").evidence["errors"]
    assert errors and metrics["test_error"] == {"prior": pytest.approx(errors / 200)}
    assert metrics["test_rows"] == 0 and c.digests.test_rows is None
    assert not {"test_set", "disagreement"} & {claim.theorem for claim in c.claims}
    assert f"{errors / 200:.2%}" in done.stdout
    assert "measured on the held-out bound rows" in done.stdout
    assert "on the held-out bound rows" in Path("run/report.html").read_text()
    assert "test rows" not in done.stdout
    assert cli("verify", "run", "--recount").returncode == 0


def test_the_priors_error_is_not_passed_off_as_a_deployed_draws():
    result = quick_fit()
    c = result.certificate
    drawn = replace(c, deployed=replace(c.deployed, predictor="draw", theorem="disintegrated"))
    text = summary(drawn, result.metrics, {})
    (line,) = (line for line in text.splitlines() if line.startswith("Deployed network"))
    assert line.count("%") == 1  # Its bound, and no test error.
    assert "held-out bound rows" not in text


@pytest.mark.parametrize(
    "options", [{"kind": "random"}, {"risk": pb.risks.Coverage(max_miss=0.3)}], ids=str
)
def test_bound_rows_give_no_test_error_of_what_they_shaped(options):
    assert quick_fit(**options).metrics["test_error"] == {}


def test_an_earlier_config_keeps_its_split_and_its_training():
    earlier = migrated_config(config_of("prior.fraction=0.5"))
    assert shares(earlier) == (200, 200, 100)
    assert (earlier["model"]["dropout"], earlier["prior"]["label_smoothing"]) == (0.3, 0)
    plain = migrated_config(config_of("model.width=8"))
    assert (plain["model"]["dropout"], plain["prior"]["label_smoothing"]) == (None, None)


def test_a_sweep_lists_no_test_error_from_the_rows_that_rank_its_jobs(cli):
    for folder, more in (("kept", ()), ("none", ("data.test_fraction=0",))):
        done = cli("train", "-m", *TABLE, *QUICK, *more, "seed=0,1", f"hydra.sweep.dir={folder}")
        assert done.returncode == 0, done.stderr
    for job in read_sweep(Path("kept")).jobs:
        assert job.metrics["test_rows"] == 100
        assert job.test_error == job.metrics["test_error"]["randomized"]
    assert [job.test_error for job in read_sweep(Path("none")).jobs] == [None, None]


def test_a_late_job_does_not_take_the_share_of_another_kind_of_prior(cli):
    command = ("train", "-m", *TABLE, *ANY_PRIOR, "prior=split,random", "hydra.sweep.dir=out")
    assert cli(*command).returncode == 0
    n, config = pb.verify("out/1").certificate.n, Path("out/0/config.yaml")
    shutil.rmtree("out/1")
    earlier = config.read_text().replace("  fraction: null", "  fraction: 0.5")
    assert earlier != config.read_text()
    config.write_text(earlier)
    assert cli(*command).returncode == 0
    assert pb.verify("out/1").certificate.n == n == 300


def test_no_trial_of_a_search_certifies_on_anothers_test_rows(cli):
    pytest.importorskip("optuna", reason="needs the optuna extra")
    search = ("sweep=optuna", "hydra/sweeper/sampler=grid", "posterior.lr=choice(1)")
    search += ("prior=split,random",)
    done = cli("train", *TABLE, *ANY_PRIOR, *search, "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stderr
    first, second = (job.certificate for job in read_sweep(Path("out")).jobs)
    assert first.prior.kind != second.prior.kind
    assert first.digests.test_rows == second.digests.test_rows is not None


def test_the_summary_and_the_report_name_the_column_of_subjects(cli, whole_runs):
    done = cli("train", *TABLE, *QUICK, "data.path=sites.csv", "data.group=site", "hydra.run.dir=r")
    assert "A subject is one value of the column 'site'." in " ".join(done.stdout.split())
    assert "A subject is one value of the column &#39;site" in Path("r/report.html").read_text()
