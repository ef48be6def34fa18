import errno
import os
import re
from pathlib import Path

import pytest

from pacbayes import result
from pacbayes.certificate import verify
from pacbayes.cli.folder import locked
from tests.support import QUICK

RUN = Path("run")
TRAIN = ("train", *QUICK, "hydra.run.dir=run")


def test_a_full_disk_leaves_no_half_written_file_and_no_certificate(cli, monkeypatch):
    monkeypatch.setattr(result, "EXPORTS", {})  # They are slow, and are written like the rest.
    write = Path.write_bytes

    def filling_at(ending):
        def write_bytes(path, content):
            if not path.name.endswith(ending):
                return write(path, content)
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return write_bytes

    for ending in ("config.yaml", ".ckpt", "posterior.safetensors", "certificate.json", ".html"):
        monkeypatch.setattr(Path, "write_bytes", filling_at(ending))
        done = cli(*TRAIN)
        assert done.returncode == 1
        assert "No space left" in done.stderr.splitlines()[-1]
        for pattern in (f"*{ending}", ".partial-*", "certificate.json"):
            assert not list(RUN.rglob(pattern))

    assert "other settings (seed)" in cli(*TRAIN, "seed=1").stderr
    monkeypatch.setattr(Path, "write_bytes", write)
    assert cli(*TRAIN).returncode == 0
    assert "already holds a finished run" in cli(*TRAIN).stderr
    assert "holds a single run" in cli(*TRAIN, "-m", "hydra.sweep.dir=run").stderr
    verify(RUN)


@pytest.mark.parametrize(
    "place", ["hydra.run.dir=file/run", "prior_cache=file/priors", "-m hydra.sweep.dir=file/sweep"]
)
def test_a_folder_that_cannot_be_made_is_named(cli, place):
    Path("file").touch()
    done = cli(*TRAIN, *place.split())
    assert done.returncode == 1
    assert re.match("error: .*file/", done.stderr.splitlines()[-1])
    assert not list(Path().rglob("certificate.json"))


def test_a_folder_in_use_is_left_alone(cli):
    with locked(RUN):
        (line,) = cli(*TRAIN).stderr.splitlines()
    assert line.startswith("error: Another run is using")
    assert not list(RUN.iterdir())


def test_a_damaged_checkpoint_is_named(cli):
    assert "diverged" in cli(*TRAIN, "posterior.lr=1e30").stderr
    for cached in RUN.glob("checkpoints/*.safetensors"):
        cached.unlink()
    (checkpoint,) = RUN.glob("checkpoints/*.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:100])
    assert f"{checkpoint.name} is damaged" in cli(*TRAIN, "posterior.lr=1e30").stderr
