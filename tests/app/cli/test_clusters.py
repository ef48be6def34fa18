"""Ray, SLURM and torchrun, each with a worker that is killed. ``make test-clusters`` runs these.

Each test has namespaces of its own: its network is loopback, and its processes end with it.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import wraps
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from pacbayes.app.sweeps.results import read_sweep
from pacbayes.certificate import verify
from tests.app.cli import test_launchers
from tests.conftest import ROOT
from tests.support import blobs

# SLURM resolves no name while 127.0.0.1 is the only address.
NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
MOUNTS = "mount --bind /dev/null /etc/resolv.conf && mount -t tmpfs tmpfs /dev/shm"
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += [] if os.getuid() == 0 else ["--map-root-user"]
ISOLATED += ["sh", "-c", f'{NETWORK} && {MOUNTS} && INSIDE_NAMESPACES=1 "$@"; exit $?', "sh"]

# The file "stop" makes one process wait in the function that it names, once a job has finished.
CODE = """
import os, pathlib, time
from torch import nn

def pause(place):
    here = pathlib.Path(__file__).parents[1]
    stop = here / "stop"
    due = os.environ.get("RANK") == "1" or list(here.glob("out/*/certificate.json"))
    if due and stop.exists() and stop.read_text() == place:
        stop.write_text(str(os.getpid()))
        stop.rename(here / "stopped")
        time.sleep(600)

def network():
    pause("network")
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

def objective(*, risk, kl, n, delta):
    pause("objective")
    return risk + kl / n
"""
JOB = """-m pacbayes train data=arrays data.path=rows.npz model=custom model.factory=mine.network
    objective=mine.objective prior.epochs=2 posterior.epochs=2 certificate.trials=200""".split()  # noqa: SIM905
SWEEP = [sys.executable, *JOB, "-m", "posterior.lr=0.1,0.3,1"]

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

SLURM = """
ClusterName=test
SlurmctldHost=localhost
AuthInfo=socket={here}/munge,cred_expire=10
StateSaveLocation={here}/state
SlurmdSpoolDir={here}/spool
SlurmctldPidFile={here}/slurmctld.pid
SlurmdPidFile={here}/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName=localhost CPUs=1
PartitionName=main Nodes=localhost Default=YES
"""


def isolated(test):
    """Start pytest again in new namespaces, for this test alone."""

    @wraps(test)
    def run(tmp_path, monkeypatch):
        if "INSIDE_NAMESPACES" in os.environ:
            monkeypatch.chdir(tmp_path)
            monkeypatch.setenv("PYTHONPATH", str(ROOT))
            monkeypatch.setenv("RAY_TMPDIR", "/dev/shm")
            # Without this file Ray asks the clouds' metadata services where it runs.
            monkeypatch.setenv("HOME", str(tmp_path))
            Path("ray_bootstrap_config.yaml").write_text("{}")
            Path("mine.py").write_text(CODE)
            np.savez("rows.npz", **dict(zip("xy", blobs().tensors, strict=True)))
            return test(tmp_path, monkeypatch)
        if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
            pytest.skip("needs unshare, ip and the right to make namespaces")
        again = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{test.__name__}"]
        assert subprocess.run([*ISOLATED, *again], timeout=1800).returncode == 0

    return run


def wait_for(condition, *running):
    """``running`` are processes that should not end first."""
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in running)
        time.sleep(0.5)


def stopped_in(place, *commands):
    """Start the commands, and return the id of the process that waits in ``place``, and them."""
    Path("stopped").unlink(missing_ok=True)
    Path("stop").write_text(place)
    processes = [subprocess.Popen(command) for command in commands]
    wait_for(Path("stopped").exists, *processes)
    return int(Path("stopped").read_text()), *processes


def written():
    """When each of the sweep's certificates was written."""
    return {path: path.stat().st_mtime_ns for path in Path().glob("out/*/certificate.json")}


def check_sweep(kept):
    """Finished jobs were not run again, and every certificate is that of a plain sweep."""
    assert kept and kept.items() < written().items()
    subprocess.run([*SWEEP, "hydra.sweep.dir=plain"], check=True)
    jobs = read_sweep(Path("out")).jobs
    assert len(jobs) == 3
    for job in jobs:
        c = verify(job.folder).certificate
        assert (c.priors_tried, c.runs_tried) == (1, 3)
        assert c == verify(Path("plain", job.folder.name)).certificate
    assert len(list(Path().glob("out/priors/*/*.safetensors"))) == 1
    assert "did not finish" not in Path("out/leaderboard.csv").read_text()


@needs_ray
@isolated
def test_ray(tmp_path, monkeypatch):
    # Ray then takes the loopback address, and does not look for an outward one.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    def node(cpus):
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("/")
            return cluster.add_node(num_cpus=cpus, include_dashboard=False)

    cluster = Cluster()
    node(0)  # The head runs no job.
    first = node(1)
    command = [*SWEEP, "hydra.sweep.dir=out", "hydra/launcher=ray"]
    command += ["hydra.launcher.ray.init.address=auto"]
    _, sweep = stopped_in("objective", [*command, "+hydra.launcher.ray.remote.max_retries=0"])
    kept = written()
    cluster.remove_node(first, allow_graceful=False)
    node(1)
    assert sweep.wait() == 1

    # By default Ray itself repeats a job whose worker is stopped.
    worker, sweep = stopped_in("network", command)
    os.kill(worker, signal.SIGTERM)
    assert sweep.wait() == 0
    check_sweep(kept)


@needs_ray
@isolated
def test_a_private_ray(tmp_path, monkeypatch):
    options = ("hydra/launcher=ray_local", "+hydra.launcher.ray.init.num_cpus=1")
    test_launchers.sweep(tmp_path, "ray", *options)


@pytest.mark.skipif(
    os.getuid() != 0 or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))),
    reason="needs root, and Debian's slurmctld, slurmd and slurm-client",
)
@isolated
def test_slurm(tmp_path, monkeypatch):
    def output(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout

    Path("slurm.conf").write_text(SLURM.format(here=tmp_path))
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # Version 2 would call systemd.
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    Path("key-file").write_bytes(os.urandom(32))
    files = [f"--{name}-file={tmp_path}/{name}-file" for name in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={tmp_path}/munge", *files], check=True)
    daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
    wait_for(lambda: "idle" in output("sinfo"), *daemons)

    command = [*SWEEP, "hydra.sweep.dir=out", "hydra/launcher=submitit_slurm"]
    worker, sweep = stopped_in("objective", command)
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: not output("squeue", "--noheader"))
    kept = written()
    # This cluster has no accounting, from which alone submitit would learn that the job is dead.
    sweep.terminate()
    assert sweep.wait() == 130

    # A job that is warned of pre-emption goes back into the queue, and the sweep waits for it.
    worker, sweep = stopped_in("network", command)
    os.kill(worker, signal.SIGUSR2)
    assert sweep.wait() == 0
    check_sweep(kept)


@isolated
def test_torchrun(tmp_path, monkeypatch):
    launcher = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --rdzv-backend c10d"
    node = [sys.executable, *launcher.split(), "--rdzv-endpoint", "localhost:29400", *JOB]
    node += ["trainer.devices=1", "trainer.num_nodes=2", "hydra.run.dir=out"]
    worker, *nodes = stopped_in("objective", node, node)
    os.kill(worker, signal.SIGKILL)
    assert all(process.wait() != 0 for process in nodes)
    assert not Path("out/certificate.json").exists()

    nodes = [subprocess.Popen(node) for _ in range(2)]
    assert [process.wait() for process in nodes] == [0, 0]
    subprocess.run([sys.executable, *JOB, "trainer.devices=2", "hydra.run.dir=plain"], check=True)
    assert verify(Path("out")).certificate == verify(Path("plain")).certificate
