"""Serving, gating and reviewing a run, and doing so where there is no torch."""

import json
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pacbayes as pb
from tests.runs.test_checking import FIXTURES, flipped, people, trained
from tests.support import quick_fit, small_mlp

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    folder = tmp_path_factory.mktemp("served")
    run = trained(folder, people(1500, 0), "risk=selective", "risk.max_error=0.08")
    pb.export_onnx(run)
    return run


def test_a_dict_a_frame_and_a_file_get_the_certified_decision(run, tmp_path):
    rows, service = people(600, 1).drop(columns="y"), pb.Service(run)
    rows.loc[::7, "height"] = None
    expected = [{"prediction": name} for name in pb.load(run).predict(rows, names=True)]
    assert {each["prediction"] for each in expected} == {None, "sick", "well"}
    rows.to_csv(tmp_path / "rows.csv", index=False)
    records = json.loads(rows.to_json(orient="records"))
    for given in (rows, records, rows.to_dict("list"), tmp_path / "rows.csv"):
        assert service.predict(given) == expected
    assert [service.predict(row)[0] for row in records[:30]] == expected[:30]
    assert "of the unseen inputs that it answers" in service.statement


@pytest.mark.parametrize("rows", [{"height": 170}, [], "rows.csv", None])
def test_a_bad_request_is_refused(run, rows, monkeypatch):
    monkeypatch.chdir(run.parent)
    with pytest.raises(pb.PACBayesError):
        pb.Service(run).predict(rows)


def test_the_manuals_web_service_answers(run, monkeypatch):
    pytest.importorskip("flask")
    monkeypatch.chdir(run.parent)
    manual, names = (ROOT / "docs/deploying.md").read_text(), {"__name__": "app"}
    exec(re.findall(r'title="app.py"\n(.*?)```', manual, re.S)[0], names)
    client, row = names["app"].test_client(), people(1, 0).iloc[0].to_dict()
    assert client.post("/predict", json=row).json["answers"] == pb.Service(run).predict(row)
    assert client.post("/predict", json={"height": 170}).status_code == 400


def test_three_files_are_enough_and_must_belong_together(run, tmp_path):
    for name in ("certificate.json", "inputs.json"):
        shutil.copy(run / name, tmp_path)
    with pytest.raises(pb.PACBayesError, match="pacbayes export"):
        pb.Service(tmp_path)
    assert pb.Service(tmp_path, onnx=run / "deployed.onnx").predict(people(1, 0))
    inputs = json.loads((run / "inputs.json").read_text())
    (tmp_path / "inputs.json").write_text(json.dumps(inputs | {"classes": ["well", "sick"]}))
    with pytest.raises(pb.PACBayesError, match="not exported with"):
        pb.Service(tmp_path, onnx=run / "deployed.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("label", ["y", "height"])
def test_sets_and_intervals_are_those_of_predict(cli, tmp_path, label):
    rows = people(1000, 0).assign(y=lambda rows: rows[label])
    run = trained(tmp_path, rows, "risk=coverage", "risk.max_miss=0.05")
    assert cli("export", run, "--onnx").returncode == 0
    assert cli("predict", run, "rows.csv", "-o", "out.csv").returncode == 0
    written = pd.read_csv("out.csv", keep_default_na=False).drop(columns="row")
    served = pd.DataFrame(json.loads(json.dumps(pb.Service(run).predict(rows))))
    if label == "y":
        served["set"] = served["set"].map("|".join)
    pd.testing.assert_frame_equal(served, written, rtol=1e-5)


@pytest.mark.slow
def test_a_network_of_ones_own_is_served_by_its_columns_names(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=list("abcd"))
    result = quick_fit(train=(rows, np.where(rows.a > 0, "up", "down")), folder=tmp_path)
    pb.export_onnx(tmp_path, small_mlp)
    service = pb.Service(tmp_path)
    for given in (rows.to_numpy(), rows[list("dcba")].to_dict("records")):
        served = [each["prediction"] for each in service.predict(given)]
        assert served == result.predict(rows, names=True)
    with pytest.raises(pb.PACBayesError, match="the columns 'a'"):
        service.predict({"a": 1.0, "b": 1.0, "c": 1.0})


@pytest.mark.parametrize(("target", "status"), [(0.2, 0), (0.08, 0), (0.0799, 5), (5, 1)])
def test_the_gate(cli, run, target, status):
    done = cli("verify", run, "--max", target, "--json")
    found = json.loads(done.stdout)
    assert done.returncode == found["status"] == status
    assert status == 1 or found["bound"] == pytest.approx(0.08)
    assert ("ABOVE" in cli("verify", run, "--max", target).stdout) == (status == 5)


@pytest.mark.slow
def test_a_contradicted_run_passes_no_gate_and_no_check(cli, tmp_path):
    flipped(people(300, 1)).to_csv("test.csv", index=False)
    people(600, 0).to_csv("rows.csv", index=False)
    data = ["data=table", "data.path=rows.csv", "data.test_path=test.csv", "data.label=y"]
    assert cli("train", *data, "certificate.trials=500", "hydra.run.dir=run").returncode == 3
    found = json.loads(cli("verify", "run", "--max", 0.9, "--json").stdout)
    assert (found["status"], found["bound"]) == (3, None)
    assert pb.check("run", people(300, 2)).contradicted


@pytest.mark.parametrize("stored", [None, "format-1/run", "format-2/misses"])
def test_a_record_alone_is_checked_only_on_request_and_is_never_called_verified(cli, run, stored):
    shutil.copy((FIXTURES / stored if stored else run) / "certificate.json", "certificate.json")
    done = cli("verify", "certificate.json")
    assert done.returncode == 1
    assert "--record-only" in done.stderr
    done = cli("verify", "certificate.json", "--record-only")
    assert done.returncode == 0
    assert "verified" not in done.stdout.lower()
    assert "the weights" in done.stdout.partition("Not checked")[2]
    record = json.loads(Path("certificate.json").read_text())
    for change in ({"delta": 0.001}, {"assumptions": []})[: 1 if stored else 2]:
        Path("edited.json").write_text(json.dumps(record | change))
        assert cli("verify", "edited.json", "--record-only").returncode == 1


@pytest.mark.slow
def test_the_documented_install_without_torch_is_enough(run, tmp_path):
    manual = (ROOT / "docs/deploying.md").read_text()
    (packages,) = re.findall(r"^pip install (numpy .*)$", manual.replace("\\\n", " "), re.M)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    install = [sys.executable, "-m", "pip", "-q", "--python", python, "install", "--no-compile"]
    if subprocess.run([*install, *packages.split()]).returncode:
        pytest.skip("the packages cannot be downloaded here")
    subprocess.run([*install, "--no-deps", ROOT], check=True)

    def output(*arguments):
        command = [python, "-I", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    rows = people(300, 1)
    rows.assign(guess=rows.y).to_csv(tmp_path / "rows.csv", index=False)
    assert "None" in output("-c", "import importlib.util as u; print(u.find_spec('torch'))")
    for command in (
        ["plan", "--target", 0.02, "--expected", 0.01],
        ["verify", run, "--max", 0.1, "--all"],
        ["verify", run, "--record-only"],
        ["certify", "rows.csv", "--label", "y", "--prediction", "guess", "--output", "scored"],
        ["verify", "scored"],
    ):
        output("-m", "pacbayes", *command)
    script = "import json, pathlib, sys, pacbayes as pb; service = pb.Service(sys.argv[1]); "
    script += "print(json.dumps(service.predict(pathlib.Path('rows.csv'))))"
    assert json.loads(output("-c", script, run)) == pb.Service(run).predict(rows)
