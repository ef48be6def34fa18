from pathlib import Path

import pytest

from pacbayes.app.cli import job
from pacbayes.app.sweeps.results import read_sweep
from pacbayes.certificate import verify
from tests.support import QUICK

optuna = pytest.importorskip("optuna", reason="needs the optuna extra")

SEARCH = ("train", *QUICK, "sweep=optuna", "hydra.sweep.dir=search")


def test_a_search_goes_on_after_a_diverged_trial(cli):
    done = cli(*SEARCH, "hydra/sweeper/sampler=grid", "posterior.lr=1e30,1e31,1")
    assert done.returncode == 0, done.stderr
    best, *failed = read_sweep(Path("search")).jobs
    assert best.settings == {"posterior.lr": 1}
    assert ["diverged" in each.failure for each in failed] == [True, True]


@pytest.mark.slow
def test_a_stored_study_is_continued_only_up_to_what_it_paid_for(cli, monkeypatch, tmp_path):
    storage = f"sqlite:///{tmp_path}/studies.db"
    study = (f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=mine")
    command = (*SEARCH, *study, "hydra.sweeper.n_trials=3", "prior.relative_std=.01,.02,.03,.04")
    run, calls = job.fit, []

    def interrupted_once(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    monkeypatch.setattr(job, "fit", interrupted_once)
    assert [cli(*command).returncode for _ in range(3)] == [130, 0, 0]
    assert len(calls) == 3
    first, second, lost = read_sweep(Path("search")).jobs
    assert first.settings != second.settings
    assert lost.certificate is None
    certificate = verify(first.folder).certificate
    assert (certificate.priors_tried, certificate.runs_tried) == (4, 3)
    assert optuna.load_study("mine", storage).best_value == certificate.bound

    assert "holds another sweep" in cli(*command, "hydra.sweeper.n_trials=9").stderr
    assert "already holds 3 trials" in cli(*command, "hydra.sweep.dir=other").stderr
    assert len(calls) == 3


def test_a_continuum_of_priors_is_refused_before_anything_is_written(cli):
    done = cli(*SEARCH, "prior.relative_std=interval(0.01,0.1)")
    assert done.returncode == 1
    assert "prior.relative_std=choice(" in done.stderr
    assert not Path("search").exists()
