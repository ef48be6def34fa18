import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from pacbayes.app.sweeps.results import read_sweep
from pacbayes.certificate import verify
from tests.conftest import ROOT
from tests.support import QUICK


def sweep(folder, plugin, *options):
    """Run a job that succeeds and one that is refused, and check what is left."""
    if find_spec(f"hydra_plugins.hydra_{plugin}_launcher") is None:
        pytest.skip(f"needs the {plugin} extra")
    jobs = ("-m", *QUICK, "posterior.lr=-1,1", "hydra.sweep.dir=sweep")
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", *jobs, *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    best, failed = read_sweep(folder / "sweep").jobs
    certificate = verify(best.folder).certificate
    assert (certificate.n, certificate.priors_tried, certificate.runs_tried) == (719, 1, 2)
    assert list(folder.rglob("certificate.json")) == [best.folder / "certificate.json"]
    assert "posterior.lr=-1 is not allowed" in failed.failure
    assert f"Best run: {best.folder}" in done.stdout
    assert len(list(folder.glob("sweep/priors/*/*.safetensors"))) == 1


@pytest.mark.slow
def test_joblib_with_two_ranks_in_each_job(tmp_path):
    options = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "trainer.devices=2")
    sweep(tmp_path, "joblib", *options)


@pytest.mark.slow
def test_submitit(tmp_path):
    sweep(tmp_path, "submitit", "hydra/launcher=submitit_local")
