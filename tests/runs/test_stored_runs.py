"""Runs that version 0.2.0 left, finished or not. Never regenerate the fixtures.

Later versions may read, split and pool such data in other ways, but not for these runs.
"""

import hashlib
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import pacbayes as pb

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2"
EXTRAS = {"text": "transformers", "hf_image": "transformers", "timm": "timm"}
MARK = 1234.5


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done


def unpack(name):
    """Copy a fixture into the current folder, and return what its release made of it."""
    shutil.copytree(FIXTURE / name, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=["dates", "text", "hf_image", "timm"])
def finished(request, cli):
    if request.param in EXTRAS:
        pytest.importorskip(EXTRAS[request.param])
    expected = unpack(request.param)
    if "image_size" in expected:
        shutil.copytree(FIXTURE / "photos", "photos")
    return expected


def new_rows(expected):
    if not (size := expected.get("image_size")):
        return pd.read_csv(expected["new"])
    # From Python, images must have the network's size already.
    paths = sorted(Path(expected["new"]).iterdir())
    images = [Image.open(path).resize((size, size), Image.Resampling.NEAREST) for path in paths]
    return np.stack(images).transpose(0, 3, 1, 2)


def test_a_finished_run_predicts_the_same_from_python(finished):
    result, rows = pb.load("run"), new_rows(finished)
    assert result.predict(rows, names=True) == finished["python"]["predictions"]
    for predictor, outputs in finished["python"]["outputs"].items():
        np.testing.assert_allclose(result.outputs(rows, predictor), outputs, rtol=1e-3, atol=1e-3)


def test_a_finished_run_predicts_the_same_from_files(finished, cli):
    done = succeeds(cli("predict", "run", finished["new"], "--probabilities"))
    printed = pd.read_csv(io.StringIO(done.stdout))
    stored = finished["command_line"]
    assert printed.prediction.tolist() == stored["predictions"]
    for name, shares in stored["probabilities"].items():
        # A relative tolerance, since a small probability is what tells of the logits.
        np.testing.assert_allclose(printed[f"estimated_probability_{name}"], shares, rtol=5e-3)


def test_a_finished_run_recounts(finished, cli):
    if "image_size" in finished:  # Earlier versions resize to other pixels, which is refused.
        pytest.importorskip("PIL", minversion="13")
    succeeds(cli("verify", "run", "--recount", "--data", finished["rows"]))


def mark_checkpoints():
    """Give each stored epoch a loss that no training would, and count them by stage."""
    epochs = {}
    for path in Path("run/pacbayes-checkpoints").glob("*.ckpt"):
        stage, checkpoint = path.name.split("-")[0], torch.load(path, weights_only=True)
        for row in checkpoint["curves"]:
            row[f"{stage}/loss"] = MARK
        torch.save(checkpoint, path)
        epochs[stage] = len(checkpoint["curves"])
    return epochs


def draws_like_the_release():
    """A checkpoint is named after the first weights, whose last bits need fused multiply-add."""
    draws = torch.empty(256).uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(0))
    return hashlib.sha256(draws.numpy().tobytes()).hexdigest().startswith("2efab5661a56ccbe")


@pytest.mark.parametrize(
    ("name", "begun"),
    [("unfinished", {"prior": 12, "posterior": 2}), ("unfinished_prior", {"prior": 6})],
)
def test_an_unfinished_run_goes_on_from_its_checkpoints_with_its_split(
    name, begun, cli, monkeypatch
):
    # As where the fixture was made. With AVX-512, NumPy's own gives a bin's edge of 0 another sign.
    monkeypatch.setattr(np, "arcsinh", np.vectorize(math.asinh, otypes=[float]))
    expected, config = unpack(name), Path("run/config.yaml")
    old_path = yaml.safe_load(config.read_text())["data"]["path"]
    new_path = json.dumps(str(Path("rows.csv").resolve()))
    config.write_text(config.read_text().replace(old_path, new_path))
    # Only the very code that cached a prior finds it. Any other needs the prior's checkpoint.
    for cached in Path("run/pacbayes-checkpoints").glob("*.safetensors"):
        cached.unlink()
    assert mark_checkpoints() == begun

    succeeds(cli(*expected["command"].split(), "hydra.run.dir=run"))

    record = json.loads(Path("run/certificate.json").read_text())
    for group in ("split", "digests"):
        assert {key: record[group][key] for key in expected[group]} == expected[group]
    assert (record["n"], record["unit"]) == (expected["n"], expected["unit"])
    # Another processor may move a row or two across the boundary.
    assert record["bound"] == pytest.approx(expected["bound"], abs=0.02)
    assert record["deployed"]["bound"] == pytest.approx(expected["deployed_bound"], abs=0.02)
    succeeds(cli("verify", "run", "--recount"))

    if not draws_like_the_release():
        pytest.skip("this processor rounds the first weights otherwise, so training starts again")
    curves = json.loads(Path("run/metrics.json").read_text())["curves"]
    for stage, epochs in (("prior", 12), ("posterior", 4)):
        marked = [row.get(f"{stage}/loss") == MARK for row in curves if f"{stage}/epoch" in row]
        assert marked == [epoch < begun.get(stage, 0) for epoch in range(epochs)], stage
