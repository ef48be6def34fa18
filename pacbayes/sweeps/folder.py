"""A sweep's folder: taking charge of it, and reading its jobs back. No torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pacbayes.certificate import Certificate
from pacbayes.runs.config import Config
from pacbayes.runs.folder import (
    CONFIG_FILE,
    JOB_FILE,
    LEADERBOARD_FILE,
    REPORT_FILE,
    SWEEP_FILE,
    is_finished,
    locked,
    read_config,
    read_metrics,
)
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import check_absent, read_json, write_json
from pacbayes.sweeps.counting import check_paid_for


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """``sweep.json``: the swept keys, what is paid for, and a digest of what was declared."""

    keys: list[str]
    priors_tried: int
    runs_tried: int
    declaration: str

    def is_in(self, folder: Path) -> bool:
        return (folder / SWEEP_FILE).exists() and read_json(folder / SWEEP_FILE) == asdict(self)

    def charged(self, config: Config) -> Config:
        """``config`` with its own counts, of a search made before this one, times the sweep's."""
        own = config.settings()[2].budget
        counts = {
            "priors_tried": own.priors_tried * self.priors_tried,
            "runs_tried": own.runs_tried * self.runs_tried,
        }
        return config.model_copy(update={"certificate": config.certificate | counts})


@dataclass(frozen=True)
class Job:
    """One job and its swept settings. It has either a certificate or a failure."""

    folder: Path
    settings: dict[str, object]
    certificate: Certificate | None
    metrics: dict[str, Any]
    failure: str | None

    @property
    def inputs(self) -> dict[str, Any]:
        return read_json(self.folder / "inputs.json")

    @property
    def test_error(self) -> float | None:
        return self.metrics.get("test_error", {}).get("randomized")


@dataclass(frozen=True)
class Sweep:
    """``keys`` are the swept settings. ``jobs`` has the best certificate first, failures last."""

    keys: tuple[str, ...]
    jobs: tuple[Job, ...]

    def best(self) -> Job:
        """The job with the lowest bound, provided that every certificate paid for that choice."""
        certificates = [job.certificate for job in self.jobs if job.certificate]
        if not certificates:
            raise PACBayesError("No job of the sweep gave a certificate, so none is the best.")
        check_paid_for(certificates)
        return self.jobs[0]


@contextmanager
def claimed_sweep(folder: Path, record: SweepRecord) -> Iterator[None]:
    """Hold ``folder`` for a new sweep, or for the very sweep that it already holds."""
    with locked(folder):
        if (folder / CONFIG_FILE).exists():
            raise PACBayesError(
                f"{folder} holds a single run. Choose another folder for the sweep."
            )
        if not (folder / SWEEP_FILE).exists():
            check_absent(folder, (LEADERBOARD_FILE, REPORT_FILE))
            if others := job_folders(folder):
                raise PACBayesError(
                    f"{others[0] / JOB_FILE} would be taken for a job of this sweep. Choose "
                    "another folder."
                )
        elif not record.is_in(folder):
            raise PACBayesError(
                f"{folder} holds another sweep, whose bounds did not pay for this one. Repeat its "
                "command to resume it, or choose another folder."
            )
        _check_finished_jobs(folder)
        write_json(folder / SWEEP_FILE, asdict(record))
        try:
            yield
        except BaseException:
            if not job_folders(folder):  # Nothing ran, so a corrected command may use it.
                (folder / SWEEP_FILE).unlink()
            raise


def job_folders(folder: Path) -> list[Path]:
    """Every job that was started. Shorter names are first, so that job 2 precedes job 10."""
    paths = sorted(folder.rglob(JOB_FILE), key=lambda path: (len(str(path)), path))
    return [path.parent for path in paths]


def record_job(folder: Path, settings: Mapping[str, Any], failure: str | None) -> None:
    """Write a job's swept settings and outcome. A finished job is never marked as failed."""
    path = folder / JOB_FILE
    if path.exists() and _field(path, "settings", dict) != settings:
        raise PACBayesError(
            f"{folder} belongs to another job. Give each its own hydra.sweep.subdir."
        )
    if failure is None or not is_finished(folder):
        write_json(path, {"settings": settings, "failure": failure})


def read_sweep(folder: Path) -> Sweep:
    """Every job that was started in ``folder``. This does not verify their certificates."""
    keys = _field(folder / SWEEP_FILE, "keys", list)
    jobs = [_read_job(job) for job in job_folders(folder)]
    jobs.sort(key=lambda job: job.certificate.bound if job.certificate else float("inf"))
    return Sweep(tuple(keys), tuple(jobs))


def _check_finished_jobs(folder: Path) -> None:
    """Their certificates are kept and ranked, so they must be of the data as it is now."""
    checked = set()
    for job in filter(is_finished, job_folders(folder)):
        was, values = asdict(Certificate.read(job).digests), read_config(job)
        rows = tuple(digest for name, digest in was.items() if name.endswith("_rows"))
        if values is None or rows in checked:
            continue
        now = Config(**values).split_task()
        if any(was[name] not in (None, digest) for name, digest in now.digests().items()):
            raise PACBayesError(
                f"The data has changed since {job} was certified. Restore it to resume this "
                "sweep, or choose another folder."
            )
        checked.add(rows)


def _read_job(folder: Path) -> Job:
    settings = _field(folder / JOB_FILE, "settings", dict)
    try:
        certificate, metrics = Certificate.read(folder), read_metrics(folder)
    except PACBayesError as error:
        failure = _field(folder / JOB_FILE, "failure", str | None)
        return Job(folder, settings, None, {}, failure or str(error))
    return Job(folder, settings, certificate, metrics, None)


def _field(path: Path, name: str, kind: Any) -> Any:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get(name), kind):
        raise PACBayesError(f"{path} is damaged: it has no {name}. Run the sweep again.")
    return content.get(name)
