import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import wandb

from pacbayes.app.sweeps.results import read_sweep
from pacbayes.bounds.checks import format_up
from pacbayes.certificate import verify
from pacbayes.support.errors import PACBayesError
from pacbayes.training import methods
from pacbayes.training.prior_module import PriorModule
from tests.support import QUICK

FOLDER = Path("sweep")
SWEEP = ("train", *QUICK, "certificate.trials=200", "hydra.sweep.dir=sweep")


@pytest.fixture
def wandb_runs(monkeypatch):
    """Each real offline run, as it stood when it was finished."""
    runs, finish = [], wandb.Run.finish

    def finishing(run, exit_code=None, **options):
        runs.append({"id": run.id, "group": run.group, "config": dict(run.config)})
        runs[-1]["failed"] = bool(exit_code)
        finish(run, exit_code, **options)

    monkeypatch.setattr(wandb.Run, "finish", finishing)
    return runs


def test_two_priors_by_three_learning_rates(cli, monkeypatch, wandb_runs):
    trained = []
    monkeypatch.setattr(PriorModule, "on_fit_start", lambda module: trained.append(module))
    done = cli(*SWEEP, "-m", "prior.relative_std=0.01,0.03", "posterior.lr=1,2,3", "logger=wandb")

    assert done.returncode == 0, done.stderr
    certificates = [verify(FOLDER / str(number)).certificate for number in range(6)]
    assert len(trained) == len({c.digests.prior for c in certificates}) == 2
    assert {(c.priors_tried, c.runs_tried) for c in certificates} == {(2, 6)}
    assert certificates[0].delta_bound * 2 + certificates[0].delta_sampling * 6 == pytest.approx(
        0.05
    )

    assert len({run["id"] for run in wandb_runs}) == len(list(FOLDER.rglob("*.wandb"))) == 6 + 1
    assert [run["config"]["posterior"]["lr"] for run in wandb_runs[:6]] == [1, 2, 3] * 2
    (group,) = {run["group"] for run in wandb_runs}
    assert group.startswith("sweep")

    rows = list(csv.DictReader((FOLDER / "leaderboard.csv").read_text().splitlines()))
    assert [float(row["bound"]) for row in rows] == sorted(c.bound for c in certificates)
    for row in rows:
        deployed = certificates[int(row["job"])].deployed
        assert (float(row["deployed_bound"]), row["deployed_file"]) == (
            deployed.bound,
            deployed.file,
        )
        assert format_up(deployed.bound) in done.stdout.rpartition("derandomised test error  ")[2]
    assert done.stdout.endswith(f"Best run: {FOLDER.resolve() / rows[0]['job']}\n")
    assert read_sweep(FOLDER).keys == ("prior.relative_std", "posterior.lr")
    assert (FOLDER / "report.html").exists()


@pytest.mark.slow
def test_failed_jobs_are_marked_and_a_rerun_runs_only_them(cli, monkeypatch, wandb_runs):
    command = (*SWEEP, "-m", "posterior.lr=1,nan,1e30,2", "logger=wandb")
    run = methods.train

    def crashing(module, *arguments, **options):
        if module.settings.lr == 1:
            raise RuntimeError("out of\nmemory")
        return run(module, *arguments, **options)

    monkeypatch.setattr(methods, "train", crashing)
    assert cli(*command).returncode == 0
    best, crashed, refused, diverged = read_sweep(FOLDER).jobs
    assert best.settings == {"posterior.lr": 2}
    assert crashed.failure == "RuntimeError: out of memory"
    assert "not allowed" in refused.failure
    assert "diverged" in diverged.failure
    assert [run["failed"] for run in wandb_runs] == [
        True,
        True,
        False,
        False,
    ]  # The last is the table.

    monkeypatch.setattr(methods, "train", run)
    written = (best.folder / "certificate.json").stat().st_mtime_ns
    assert cli(*command, "logger=csv").returncode == 0
    assert [bool(each.certificate) for each in read_sweep(FOLDER).jobs] == [
        True,
        True,
        False,
        False,
    ]
    assert (best.folder / "certificate.json").stat().st_mtime_ns == written

    for other in (("posterior.lr=1,2,3,4",), ("seed=1",)):
        assert "holds another sweep" in cli(*command, *other).stderr
    assert (
        "holds a sweep"
        in cli("train", *QUICK, "certificate.trials=200", "hydra.run.dir=sweep").stderr
    )


def test_declared_counts_multiply_and_unpaid_priors_leave_no_best_run(cli):
    recipes = {"a": "{priors_tried: 5}", "b": "{priors_tried: 1, runs_tried: 7}"}
    Path("mine/experiment").mkdir(parents=True)
    for name, text in recipes.items():
        Path(f"mine/experiment/{name}.yaml").write_text(f"# @package _global_\ncertificate: {text}")
    done = cli(*SWEEP, "hydra.mode=MULTIRUN", "experiment=a,b", "--config-dir", "mine")
    assert done.returncode == 0, done.stderr
    paid = {each.settings["experiment"]: each.certificate for each in read_sweep(FOLDER).jobs}
    assert (paid["a"].priors_tried, paid["a"].runs_tried) == (10, 10)
    assert (paid["b"].priors_tried, paid["b"].runs_tried) == (2, 14)

    shutil.copytree(FOLDER / "0", FOLDER / "2")
    for number in "12":
        path = FOLDER / number / "certificate.json"
        record = json.loads(path.read_text())
        record["digests"]["prior"] = number * 64
        path.write_text(json.dumps(record))
    with pytest.raises(PACBayesError, match="3 distinct priors but counted 2"):
        read_sweep(FOLDER).best()


def test_an_exit_fails_a_job_unless_it_is_the_launchers(cli, monkeypatch):
    handlers = pytest.importorskip("submitit.core.job_environment")
    monkeypatch.setattr("pacbayes.app.cli.sweep.launch", lambda *_, **__: sys.exit("mine"))
    assert cli(*SWEEP, "-m", "seed=1").returncode == 1
    assert read_sweep(FOLDER).jobs[0].failure == "SystemExit: mine"

    monkeypatch.setattr(sys, "exit", lambda code, own=sys.exit: own(code))  # As wandb wraps it.
    requeued = handlers.SignalHandler(None, None, None)._exit
    monkeypatch.setattr("pacbayes.app.cli.sweep.launch", lambda *_, **__: requeued())
    with pytest.raises(SystemExit):
        cli(*SWEEP, "-m", "seed=1")


def test_a_job_runs_in_the_folder_of_its_command(cli, monkeypatch, tmp_path):
    folders = []

    def launch(*_, **__):
        folders.append(Path.cwd())
        monkeypatch.chdir("/")  # Where the next job's worker starts.

    monkeypatch.setattr("pacbayes.app.cli.sweep.launch", launch)
    cli(*SWEEP, "-m", "seed=1,2")
    assert folders == [tmp_path.resolve()] * 2


def test_a_sweep_without_a_certificate_fails(cli):
    done = cli(*SWEEP, "-m", "posterior.lr=-1,-2")
    assert done.returncode == 1
    assert "Best run" not in done.stdout
    assert (FOLDER / "leaderboard.csv").read_text().count("not allowed") == 2


def test_jobs_that_share_a_folder_do_not_overwrite_each_other(cli):
    done = cli(*SWEEP, "-m", "seed=1,2", "hydra.sweep.subdir=same")
    assert done.returncode == 1
    assert "belongs to another job" in done.stderr
    assert verify(FOLDER / "same").certificate.seed == 1


def test_the_keys_that_a_search_may_vary_leave_the_default_split_alone(cli):
    lines = [f"{i % 7},{i % 5},{i % 3},{(1, 2, 10)[i * i % 11 % 3]}" for i in range(200)]
    Path("t.csv").write_text("\n".join(["a,b,c,y", *lines]))
    table = ("data=table", "data.path=t.csv", "data.label=y", "certificate.trials=20")
    done = cli(*SWEEP, *table, "-m", "data.drop=[],[c]", "data.kinds=null,{a:category}")
    assert "failed" not in done.stderr
    (seed,) = {each.certificate.split.seed for each in read_sweep(FOLDER).jobs}
    assert seed != 0
