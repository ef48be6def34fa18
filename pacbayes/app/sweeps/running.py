"""Holding a folder for a new sweep, or for one that is being resumed.

Each job's bound is corrected for the sweep's *counts*, which are the numbers of priors and runs
that it declared. So a folder must never take jobs from another sweep.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from pacbayes.app.config import Config, checked, leaves_test_share_open
from pacbayes.app.resuming import conflicts, stored_settings
from pacbayes.app.sweeps.counting import Search
from pacbayes.app.sweeps.folder import files_to_reserve, job_folders, read_field
from pacbayes.certificate import Certificate
from pacbayes.certificate.digests import digest
from pacbayes.certificate.migration import FORMAT
from pacbayes.certificate.search import COUNTS
from pacbayes.data.shares import DEFAULT_TEST_SHARE
from pacbayes.runs.config import dotted, nested
from pacbayes.runs.folder import (
    CONFIG_FILE,
    JOB_FILE,
    LEADERBOARD_FILE,
    PRIORS,
    REPORT_FILE,
    SWEEP_FILE,
    is_finished,
    is_resumable,
    locked,
    read_config,
)
from pacbayes.support.errors import PACBayesError, first_line
from pacbayes.support.files import check_absent, read_file, read_json, write_json

# What Hydra's grid sweeper and its Optuna sweeper write.
GRID_FILE = "multirun.yaml"
STUDY_FILE = "optuna.db"
STUDY_RESULTS = "optimization_results.yaml"


@dataclass(frozen=True)
class RunningSweep:
    """A sweep that holds its folder. If it is resumed, ``earlier`` is a job that it had begun."""

    folder: Path
    search: Search
    earlier: Path | None

    @property
    def name(self) -> str:
        """The name of its jobs' group on a dashboard."""
        return f"{self.folder.name}-{digest(str(self.folder))[:6]}"

    def job_config(self, job: Path, values: Mapping[str, Any], chosen: Collection[str]) -> Config:
        """Return the config of the job whose command gives ``values``, with the sweep's counts.

        In a resumed sweep, a job has the settings that it or the other jobs began with.
        """
        cache = values.get("prior_cache") or str(self.folder / PRIORS)
        config = self.search.with_counts(checked({**values, "prior_cache": cache}).model_dump())
        data = config["data"]
        if leaves_test_share_open(data) and not data.get("test_path"):
            # The bound rows choose the best job, so they cannot test it.
            data["test_fraction"] = DEFAULT_TEST_SHARE
        if _has_begun(job):
            return checked(stored_settings(job, config, chosen))
        if self.earlier:
            own = {*self.search.varying, *COUNTS}
            if "prior.kind" in own:
                own.add("prior.fraction")  # Each kind of prior has its own.
            config = stored_settings(self.earlier, config, chosen, own=own)
        return checked(config)


@contextmanager
def claimed_sweep(folder: Path, search: Search) -> Iterator[RunningSweep]:
    """Hold ``folder`` for a new sweep, or for the very sweep that it already holds."""
    priors, runs = search.counts
    record: dict[str, Any] = {"keys": search.keys, "priors_tried": priors, "runs_tried": runs}
    record["replicates"] = search.replicates or None
    with locked(folder):
        if (folder / CONFIG_FILE).exists():
            raise PACBayesError(
                f"{folder} holds a single run. Choose another folder for the sweep."
            )
        begun = list(filter(_has_begun, job_folders(folder)))
        if not (folder / SWEEP_FILE).exists():
            written = GRID_FILE if search.adaptive_trials is None else STUDY_RESULTS
            check_absent(folder, (LEADERBOARD_FILE, REPORT_FILE, written))
            others = job_folders(folder)
            if others:
                raise PACBayesError(
                    f"{others[0] / JOB_FILE} would be taken for a job of this sweep. Choose "
                    "another folder."
                )
        elif not (_declares(folder, search, record) and all(_fits(job, search) for job in begun)):
            raise PACBayesError(
                f"{folder} holds another sweep, whose bounds are not corrected for this one. "
                "Repeat its command to resume it, or choose another folder."
            )
        _check_finished_jobs(folder)
        record |= {"declaration": search.digest, "files": files_to_reserve(folder, search.keys)}
        write_json(folder / SWEEP_FILE, {"format": FORMAT, **record})
        try:
            yield RunningSweep(folder, search, begun[0] if begun else None)
        except BaseException:
            if not job_folders(folder):  # Nothing ran, so a corrected command may use it.
                (folder / SWEEP_FILE).unlink()
                if search.adaptive_trials is None:
                    (folder / GRID_FILE).unlink(missing_ok=True)
            raise


def open_study(folder: Path, storage: str, name: str) -> None:
    """Tie an Optuna study to the sweep in ``folder``.

    Its certificates allow for a fixed number of trials, so no other sweep may add to it.
    """
    import optuna
    from sqlalchemy.exc import SQLAlchemyError

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(storage, study_name=name, load_if_exists=True)
    except (SQLAlchemyError, ImportError) as error:
        raise PACBayesError(f"Cannot open hydra.sweeper.storage: {first_line(error)}") from error
    owner = study.user_attrs.get("sweep")
    completed = sum(trial.value is not None for trial in study.trials)
    if (study.trials and owner != str(folder)) or completed > len(job_folders(folder)):
        elsewhere = owner and owner != str(folder)
        resume = f", or resume it with hydra.sweep.dir={owner}" if elsewhere else ""
        raise PACBayesError(
            f"The study {name} already holds {len(study.trials)} trials, whose bounds are not "
            f"corrected for any more. Choose another hydra.sweeper.study_name{resume}."
        )
    study.set_user_attr("sweep", str(folder))


def _has_begun(job: Path) -> bool:
    """Whether a job has got far enough to have stored settings that it must keep."""
    return is_resumable(job) or (is_finished(job) and (job / CONFIG_FILE).exists())


def _declares(folder: Path, search: Search, record: Mapping[str, Any]) -> bool:
    """Whether the sweep in ``folder`` has the same counts and tries the same values."""
    if any(read_field(folder / SWEEP_FILE, key, object) != value for key, value in record.items()):
        return False
    if read_field(folder / SWEEP_FILE, "format", object):
        return read_field(folder / SWEEP_FILE, "declaration", str) == search.digest
    # Before format 3 the digest covered the defaults too, so Hydra's own record is compared.
    if not (folder / GRID_FILE).exists():
        return True
    hydra = yaml.safe_load(read_file(folder / GRID_FILE))["hydra"]
    params = [f"{key}={value}" for key, value in (hydra["sweeper"]["params"] or {}).items()]
    return {axis.written for axis in search.axes} <= {*params, *hydra["overrides"]["task"]}


def _fits(job: Path, search: Search) -> bool:
    """Whether a job has the settings that the command gives to all its jobs."""
    values = dotted(search.variants[0])
    counts = {key: values[key] for key in COUNTS if key in values and key not in search.varying}
    total = search.with_counts({"certificate": {}} | nested(counts))
    config = nested(values | dotted(total))
    return set(conflicts(job, config, search.chosen[0])) <= search.varying


def _check_finished_jobs(folder: Path) -> None:
    """Refuse to resume if the data has changed, since finished jobs are kept and ranked."""
    seen = []
    for job in filter(is_finished, job_folders(folder)):
        digests = asdict(Certificate.read(job).digests)
        was = {name: digest for name, digest in digests.items() if name.endswith("_rows")}
        values = read_config(job)
        if values is None or was in seen:
            continue
        # The job's own subjects and times count, even if an upgrade would detect others.
        now = asdict(Config(**values).split(read_json(job / "inputs.json")).digests())
        if any(digest not in (None, now[name]) for name, digest in was.items()):
            raise PACBayesError(
                f"The data has changed since {job} was certified. Restore it to resume this "
                "sweep, or choose another folder."
            )
        seen.append(was)
