"""Runs in format 2. Every later version must open them: never regenerate the fixture."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pacbayes as pb
from tests.support import save_without_exports

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2"


def holds_all(now, stored):
    if not isinstance(stored, dict):
        return now == stored
    return all(key in now and holds_all(now[key], value) for key, value in stored.items())


@pytest.mark.parametrize(
    ("name", "table"), [("misses", "misses"), ("subjects", "subjects"), ("laplace", "misses")]
)
def test_it_loads_whole_predicts_the_same_and_recounts(name, table, cli):
    shutil.copytree(FIXTURE / name, "run")
    record, result = json.loads(Path("run/certificate.json").read_text()), pb.load("run")
    assert holds_all(json.loads(result.certificate.to_json()), record)
    save_without_exports(result, "copy")
    assert pb.verify("copy").certificate == result.certificate
    expected = json.loads((FIXTURE / "predictions.json").read_text())[name]
    rows = FIXTURE / f"{table}.csv"
    assert result.predict(pd.read_csv(rows)[:20]).tolist() == pytest.approx(expected, abs=1e-3)
    for command in (("verify", "run", "--recount", "--data", rows), ("report", "run")):
        done = cli(*command)
        assert done.returncode == 0, done.stderr
