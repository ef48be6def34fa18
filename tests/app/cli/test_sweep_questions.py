"""A sweep names a best run only among claims about the same thing."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pacbayes.app.sweeps.results import read_sweep
from pacbayes.extras.tables import structure
from pacbayes.support.errors import PACBayesError

SWEEP = (
    *("train", "-m", "data=table", "data.path=a/t.csv", "data.label=y", "hydra.sweep.dir=sweep"),
    *("model=linear", "prior.epochs=1", "posterior.epochs=0", "certificate.trials=20"),
)


@pytest.fixture(autouse=True)
def tables(cli):
    for seed, folder in enumerate("ab"):
        random = np.random.default_rng(seed)
        x = random.normal(size=200).round(4)
        columns = {"x": x, "y": x > 0, "z": x > 0.5, "noise": random.normal(size=200).round(4)}
        columns["patient_id"] = random.permutation(np.arange(200) % 50) + 1000
        Path(folder).mkdir()
        pd.DataFrame(columns).to_csv(f"{folder}/t.csv", index=False)


@pytest.mark.parametrize(
    ("swept", "named"),
    [
        ("data.group=patient_id,false", "data.group"),
        ("data.group=false data.time=true,false", "data.time"),
        ("data.duplicates=natural,copies", "data.duplicates"),
        ("data.label=y,z", "data.label"),
        ("data.path=a/t.csv,b/t.csv", "data.path"),
        ("data.kinds=null,{patient_id:category}", "data.group"),
        ("data.group=false data.time=true prior.fraction=0.3,0.6", "the held-out period"),
    ],
)
def test_claims_about_different_things_have_no_best(cli, swept, named):
    done = cli(*SWEEP, *swept.split())
    assert (done.returncode, "Best run" in done.stdout) == (1, False)
    assert f"differ in {named}" in done.stderr
    assert "about different things" in Path("sweep/report.html").read_text(encoding="utf-8")
    for folder in "ab":
        shutil.rmtree(folder)
    sweep = read_sweep(Path("sweep"))
    assert [job.failure for job in sweep.jobs] == [None, None]
    with pytest.raises(PACBayesError, match="none is the best"):
        sweep.best()


@pytest.mark.parametrize("swept", ["data.group=null,patient_id", "data.rows=30,40"])
def test_claims_about_the_same_thing_have_a_best(cli, swept):
    done = cli(*SWEEP, swept)
    assert (done.returncode, "Best run" in done.stdout) == (0, True), done.stderr


def test_a_sweep_that_began_with_other_subjects_resumes_and_has_no_best(cli, monkeypatch):
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(structure, "_decisions", lambda *_: {})
        assert cli(*SWEEP, "seed=0,1").returncode == 0
    shutil.rmtree("sweep/1")
    assert "differ in data.group" in cli(*SWEEP, "seed=0,1").stderr
    assert {job.certificate.unit for job in read_sweep(Path("sweep")).jobs} == {"row", "group"}

    Path("b/t.csv").replace("a/t.csv")
    assert "data has changed" in cli(*SWEEP, "seed=0,1").stderr
