"""Replicates, and the tables and figures that a sweep writes."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pacbayes.app.report import sweep_tables
from pacbayes.app.report.sweep_figures import setting_chart
from pacbayes.app.sweeps.results import Job, Setting, Sweep, read_sweep
from pacbayes.certificate import Certificate
from pacbayes.certificate.search import run_to_quote
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import read_json, write_json
from tests.conftest import ROOT

FOLDER = Path("sweep")
SWEEP = (
    *("train", "-m", "model=linear", "prior.epochs=1", "posterior.epochs=1"),
    *("certificate.trials=200", "hydra.sweep.dir=sweep", "certificate.replicates=[seed]"),
)


def table(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


def test_a_sweep_with_replicates_from_the_command_to_the_report(cli):
    command = (*SWEEP, "seed=7,3", "prior.fraction=0,0.5")
    done = cli(*command)
    assert done.returncode == 0, done.stderr
    runs = [Certificate.read(FOLDER / str(job)) for job in range(4)]
    assert {(run.priors_tried, run.runs_tried) for run in runs} == {(2, 2)}
    assert [(run.prior.kind, run.seed) for run in runs[:2]] == [("random", 7), ("split", 7)]
    lines = done.stdout.splitlines()
    assert [line[:5] for line in lines[1:6]] == ["Job 0", "Job 1", "Job 2", "Job 3", ""]

    bounds = np.array([run.bound for run in runs]).reshape(2, 2)
    winner = bounds.mean(axis=0).argmin()
    assert lines[-1] == f"Best run: {FOLDER.resolve() / str(winner)}"
    best, _ = table("table.csv")
    assert ("seed" in best, best["replicates"]) == (False, "2")
    assert float(best["bound_mean"]) == pytest.approx(bounds[:, winner].mean())
    assert float(best["bound_std"]) == pytest.approx(bounds[:, winner].std(ddof=1))
    assert [row["seed"] for row in table("leaderboard.csv")] == ["7", "3", "7", "3"]
    (figure,) = FOLDER.glob("figures/*")
    assert (figure.name, figure.read_bytes()[:4]) == ("prior.fraction.pdf", b"%PDF")

    # Without its first replicate, the best setting names no run until the sweep is resumed.
    shutil.rmtree(FOLDER / str(winner))
    assert cli("report", FOLDER).returncode == 0
    assert (table("table.csv")[0]["replicates"], table("table.csv")[0]["failed"]) == ("1", "1")
    assert "1 of 2 failed" in (FOLDER / "table.tex").read_text()
    with pytest.raises(PACBayesError, match="no run is named"):
        read_sweep(FOLDER).best()
    for other in ("seed=3,7", "certificate.replicates=null"):
        assert "holds another sweep" in cli(*command, other).stderr
    assert cli(*command).stdout.splitlines()[-1] == lines[-1]
    assert table("table.csv")[0] == best


def test_seeds_that_are_counted_are_mentioned(cli, monkeypatch):
    monkeypatch.setattr("pacbayes.app.cli.sweep.launch", lambda *_, **__: None)
    done = cli(*SWEEP, "certificate.replicates=null", "seed=0,1")
    assert "among 2 prior(s)" in done.stdout
    assert "add 'certificate.replicates=[seed]'" in done.stdout


def test_the_run_to_quote_is_the_first_replicate_of_the_best_mean():
    assert run_to_quote([[0.1, 0.9], [0.5, 0.2], [None, None]]) == (1, 0)
    with pytest.raises(PACBayesError, match="no run is named"):
        run_to_quote([[0.3, 0.3], [None, 0.2]])


def test_a_report_on_an_older_sweep_keeps_the_users_own_table(cli):
    write_json(FOLDER / "sweep.json", {"keys": ["seed"]})
    (FOLDER / "table.tex").write_text("mine")
    assert "already holds table.tex" in cli("report", FOLDER).stderr
    assert (FOLDER / "table.tex").read_text() == "mine"
    (FOLDER / "table.tex").unlink()
    assert [cli("report", FOLDER).returncode for _ in range(2)] == [0, 0]
    assert read_json(FOLDER / "sweep.json")["keys"] == ["seed"]


def made_up(rows):
    """A sweep of two replicates, from each setting's values and its bounds. None is a failure."""
    stored = next(ROOT.glob("tests/fixtures/format-1/**/certificate.json")).parent
    certificate = Certificate.read(stored)

    def job(bound):
        if bound is None:
            return Job(Path("0"), {}, None, {}, "diverged")
        metrics = {
            "test_error": {"mean": bound / 2},
            "training": {"bound_before": 0.9},
            "evaluators": {"my_ece": {"50%": 10 * bound}},
        }
        return Job(Path("0"), {}, replace(certificate, bound=bound), metrics, None)

    settings = [Setting(values, tuple(map(job, bounds))) for values, bounds in rows]
    return Sweep((*rows[0][0], "seed"), [{"seed": 0}, {"seed": 1}], tuple(settings))


def test_the_tables_mark_evaluators_round_bounds_up_and_escape_text():
    sweep = made_up([({"data.drop": "[a_b] & 5% \\input{x} ~^<#$"}, (0.10001, 0.30001))])
    (row,) = csv.DictReader(sweep_tables.table_csv(sweep).splitlines())
    assert json.loads(row["unverified/my_ece.50%_mean"]) == pytest.approx(2.0001)
    header, cells = sweep_tables.printed_table(sweep)
    assert header[1:5] == ["PAC-Bayes bound", "derandomised test error", "deployed claim", "KL"]
    assert "my_ece.50% (unverified)" in header
    # The mean bound, 0.20001, is rounded up. Its standard deviation, 0.14142, is not.
    assert cells[1:3] == ["0.2001 ± 0.1414", "0.1000 ± 0.0707"]
    escaped = (
        r"{[}a\_b] \& 5\% \textbackslash{}input\{x\} "
        r"\textasciitilde{}\textasciicircum{}\textless{}\#\$ & 0.2001$\pm$0.1414"
    )
    assert escaped in sweep_tables.table_tex(sweep)


def test_a_chart_joins_the_best_setting_at_each_value_with_error_bars():
    rows = [(64, (0.1, 0.3)), (8, (0.4, None)), (64, (0.5, 0.7))]
    sweep = made_up([({"model.width": width}, bounds) for width, bounds in rows])
    (panel,) = setting_chart(sweep, "model.width").axes
    lines = {line.get_label(): line for line in panel.containers}
    means, _, (bars,) = lines["PAC-Bayes bound"]
    assert means.get_xydata().tolist() == [[8, 0.4], [64, 0.2]]
    assert bars.get_segments()[1][:, 1] == pytest.approx([0.2 - 0.02**0.5, 0.2 + 0.02**0.5])
    assert {"bound before training (estimate)", "derandomised test error"} < set(lines)
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")
    assert "1 job(s) failed" in panel.get_title()


def test_evenly_spaced_values_keep_a_linear_axis():
    sweep = made_up([({"prior.fraction": share}, (0.4, 0.5)) for share in (0.1, 0.5, 0.9)])
    assert setting_chart(sweep, "prior.fraction").axes[0].get_xscale() == "linear"
