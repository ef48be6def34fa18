"""A sweep's results, as read from its folder: its jobs, their means, and the best of them.

A *setting* is one combination of the swept values. It has one job, or one for each replicate.
This module needs no torch.
"""

import json
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pacbayes.app.sweeps.counting import ranked_bound
from pacbayes.app.sweeps.folder import job_folders, read_field
from pacbayes.app.sweeps.quantities import LABELS, quantities
from pacbayes.certificate import Certificate, verify
from pacbayes.certificate.search import check_counted, mean_bound, run_to_quote
from pacbayes.runs.config import dotted, target_keys
from pacbayes.runs.folder import JOB_FILE, SWEEP_FILE, read_config, read_metrics
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import read_json

# These data keys choose the inputs, or a sample of the same population. Every other counts as
# changing what a claim is about, so a key added later is safe by default.
SAME_CLAIM = re.compile(
    r"drop|kinds|text|size|channels|max_length|rows|root|subgroups|(test|unlabelled)_\w+"
)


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
        """How the job read its rows, as stored in ``inputs.json``."""
        return read_json(self.folder / "inputs.json")

    @property
    def test_error(self) -> float | None:
        """The test error of the randomised predictor or, where there is none, of the network."""
        errors = self.metrics.get("test_error", {}) if self.metrics.get("test_rows") else {}
        return errors.get("randomized", errors.get("prior"))

    @cached_property
    def quantities(self) -> dict[str, float]:
        """The numbers that tables show of this job, by name."""
        return quantities(self.certificate, self.metrics) if self.certificate else {}

    @property
    def caveats(self) -> list[str]:
        """The kinds of caveat that its certificate has."""
        caveats = self.certificate.caveats if self.certificate else ()
        return list(dict.fromkeys(caveat.kind for caveat in caveats))

    @property
    def ranked_bound(self) -> float | None:
        """The bound by which it is ranked, or None if it failed or is contradicted."""
        if self.certificate is None or self.certificate.contradicted:
            return None
        return ranked_bound(self.certificate)


@dataclass(frozen=True)
class Setting:
    """One combination of the swept values.

    Attributes:
        values: the swept values, without the seeds of the replicates.
        replicates: each replicate's job in the declared order, or None if it never started.
    """

    values: dict[str, object]
    replicates: tuple[Job | None, ...]

    @property
    def jobs(self) -> list[Job]:
        """The jobs that were started."""
        return [job for job in self.replicates if job]

    @property
    def sound_jobs(self) -> list[Job]:
        """The jobs that gave a certificate which is not contradicted."""
        return [job for job in self.jobs if job.ranked_bound is not None]

    @property
    def bounds(self) -> list[float | None]:
        """Each replicate's bound, if it has one."""
        return [job.ranked_bound if job else None for job in self.replicates]

    @property
    def left_out(self) -> dict[str, int]:
        """How many replicates are left out of the means, by the reason."""
        finished = sum(job.certificate is not None for job in self.jobs)
        failed = len(self.replicates) - finished
        return {"failed": failed, "contradicted": finished - len(self.sound_jobs)}

    def mean(self, name: str) -> float | None:
        """Return the mean of a quantity over the replicates, if any has it."""
        values = self._measured(name)
        return statistics.fmean(values) if values else None

    def std(self, name: str) -> float | None:
        """Return the sample standard deviation of a quantity, if two replicates have it."""
        values = self._measured(name)
        return statistics.stdev(values) if len(values) > 1 else None

    def _measured(self, name: str) -> list[float]:
        return [job.quantities[name] for job in self.sound_jobs if name in job.quantities]


@dataclass(frozen=True)
class Sweep:
    """A sweep as it was read from its folder.

    Attributes:
        keys: the swept keys.
        replicates: the seeds of each replicate. It is empty if the sweep declared none.
        settings: the one with the lowest mean bound is first, and those without a bound are last.
    """

    keys: tuple[str, ...]
    replicates: Sequence[Mapping[str, object]]
    settings: tuple[Setting, ...]

    @property
    def setting_keys(self) -> list[str]:
        """The swept keys that tell settings apart."""
        return [key for key in self.keys if not any(key in seeds for seeds in self.replicates)]

    @property
    def jobs(self) -> tuple[Job, ...]:
        """Every job that was started, in the order of the settings and then of the replicates."""
        return tuple(job for setting in self.settings for job in setting.jobs)

    @property
    def quantities(self) -> list[str]:
        """The names of the quantities that any job has, with those of evaluators last."""
        found = dict.fromkeys(name for job in self.jobs for name in job.quantities)
        return [name for name in LABELS | found if name in found]

    @property
    def certificates(self) -> list[Certificate]:
        """The certificates of the jobs that finished."""
        return [job.certificate for job in self.jobs if job.certificate]

    @property
    def contradicted(self) -> list[Certificate]:
        """The certificates that their own test rows refute."""
        return [certificate for certificate in self.certificates if certificate.contradicted]

    def best(self) -> Job:
        """Return the best setting's first job, if every certificate allows for that choice."""
        if not self.certificates:
            raise PACBayesError("No job of the sweep gave a certificate, so none is the best.")
        if self.contradicted:
            raise PACBayesError(
                f"The test rows contradict {len(self.contradicted)} of the sweep's certificates. "
                "All its jobs make the same assumptions about the data, so none is named the best."
            )
        _check_same_question(self.jobs)
        for jobs in zip(*(setting.replicates for setting in self.settings), strict=True):
            certificates = [job.certificate for job in jobs if job and job.certificate]
            if certificates:
                check_counted(certificates)
        setting, replicate = run_to_quote([setting.bounds for setting in self.settings])
        best = self.settings[setting].replicates[replicate]
        assert best is not None
        return best


def read_sweep(folder: Path, *, verified: bool = False) -> Sweep:
    """Read every job that was started in ``folder``. ``verified`` checks their certificates too."""
    keys = read_field(folder / SWEEP_FILE, "keys", list)
    replicates = read_field(folder / SWEEP_FILE, "replicates", list | None) or []
    jobs = list(map(_read_job, job_folders(folder)))
    if verified:  # This also finds the contradictions that format 1 could not record.
        jobs = [
            replace(job, certificate=job.certificate and verify(job.folder).certificate)
            for job in jobs
        ]
    settings = _gather_settings(jobs, keys, replicates or [{}])
    settings.sort(key=lambda setting: (mean_bound(setting.bounds), setting.left_out["failed"]))
    return Sweep(tuple(keys), replicates, tuple(settings))


def _read_job(folder: Path) -> Job:
    settings = read_field(folder / JOB_FILE, "settings", dict)
    try:
        certificate, metrics = Certificate.read(folder), read_metrics(folder)
    except PACBayesError as error:
        failure = read_field(folder / JOB_FILE, "failure", str | None)
        return Job(folder, settings, None, {}, failure or str(error))
    return Job(folder, settings, certificate, metrics, None)


def _gather_settings(
    jobs: Sequence[Job], keys: Sequence[str], replicates: Sequence[Mapping[str, object]]
) -> list[Setting]:
    """Gather the jobs that differ only in the seeds of their replicates.

    A value that is swept twice gives two settings, since it was counted twice.
    """
    slots: dict[tuple[str, int], list[Job | None]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for job in jobs:
        seeds = {key: job.settings.get(key) for key in replicates[0]}
        if seeds not in replicates:
            raise PACBayesError(f"{job.folder} is not a replicate of this sweep. Move it away.")
        replicate = replicates.index(seeds)
        values = json.dumps({key: job.settings.get(key) for key in keys if key not in seeds})
        repeat = seen[values, replicate]
        seen[values, replicate] += 1
        slots.setdefault((values, repeat), [None] * len(replicates))[replicate] = job
    return [Setting(json.loads(values), tuple(found)) for (values, _), found in slots.items()]


def _check_same_question(jobs: Sequence[Job]) -> None:
    """Refuse to rank claims about different things, of which the easiest or leakiest would win."""
    first, *others = (_question(job, job.certificate) for job in jobs if job.certificate)
    for other in others:
        keys = [key for key in first | other if first.get(key) != other.get(key)]
        if keys:
            raise PACBayesError(
                f"The sweep's jobs differ in {' and '.join(keys)}, so their claims are about "
                "different things and none is the best. Use the run that matches how the model "
                "will be used, or sweep again with the same for every job."
            )


def _question(job: Job, certificate: Certificate) -> dict[str, Any]:
    """Describe what a job's claim is about: its data, as it was set or detected, and its risk."""
    data = (read_config(job.folder) or {}).get("data", {})
    found = {key: job.inputs.get(key) or data.get(key) or None for key in ("group", "time")}
    users_keys = target_keys(dotted({"data": data}))  # They may mean anything.
    settings = {
        f"data.{key}": value
        for key, value in (data | found).items()
        if f"data.{key}" in users_keys or not SAME_CLAIM.fullmatch(key)
    }
    risk = {"risk.name": certificate.risk.name, "risk.cap": certificate.risk.ceiling}
    return settings | risk | {"the held-out period": certificate.split.period}
