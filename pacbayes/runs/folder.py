"""A run's folder: its files, and taking charge of it for a new or a resumed run."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pacbayes.certificate.record import CERTIFICATE_FILE, EXPORTS
from pacbayes.certificate.weights import WEIGHT_FILES
from pacbayes.runs.config import shaping_settings, with_former_defaults
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import check_absent, read_file, read_json, write_file

# The certificate is first, so that removing them in order never leaves it without its files.
SAVED_FILES = (CERTIFICATE_FILE, *WEIGHT_FILES, *EXPORTS.values(), "inputs.json", "metrics.json")

CONFIG_FILE, REPORT_FILE = "config.yaml", "report.html"
CURVES_FILE, SUMMARY_FILE, TENSORBOARD = "curves.csv", "summary.csv", "tensorboard"
COMPARE_FILE, CHART_FILE = "compare.csv", "compare.png"
SWEEP_FILE, JOB_FILE, LEADERBOARD_FILE = "sweep.json", "job.json", "leaderboard.csv"
PRIORS = "priors"


log = logging.getLogger(__name__)

# It is deleted whole, so it must not have a name that a user's own folder may have.
CHECKPOINTS = "pacbayes-checkpoints"
# An empty file for each name that the unfinished run has taken, and so may overwrite or remove.
RESERVED = f"{CHECKPOINTS}/reserved"
RESULTS = (*SAVED_FILES, REPORT_FILE, SUMMARY_FILE)
CURVES = {"csv": CURVES_FILE, "tensorboard": TENSORBOARD}
HEADER = "# The resolved config of a pacbayes run.\n"


@dataclass(frozen=True)
class RunFolder:
    """Where a job is kept. ``config`` is recorded there, and a resumed job must have the same.

    ``logger`` holds the dashboard's settings, and ``sweep`` names the job's group on it.
    ``measure`` maps the result to further entries of ``metrics.json``.
    """

    path: Path
    config: Mapping[str, Any]
    logger: Mapping[str, Any] | None
    sweep: str | None = None
    measure: Callable[[Any], Mapping[str, Any]] = lambda result: {}

    @property
    def dashboard(self) -> str:
        return "" if self.logger is None else self.logger.get("kind", "csv")


def read_config(folder: Path) -> dict[str, Any] | None:
    """The run's resolved config, or None if it has none. It is data: nothing in it is executed."""
    path = folder / CONFIG_FILE
    if not path.exists():
        return None
    text = read_file(path).decode(errors="replace").replace("\r\n", "\n")
    with suppress(yaml.YAMLError):
        if text.startswith(HEADER) and isinstance(config := yaml.safe_load(text), dict):
            return config
    raise PACBayesError(f"{path} is damaged, or is not the config of a pacbayes run.")


def read_metrics(folder: Path) -> dict[str, Any]:
    """The run's measurements. No claim or prediction rests on them, so they may be lost."""
    path = folder / "metrics.json"
    with suppress(PACBayesError):
        if isinstance(metrics := read_json(path) if path.exists() else {}, dict):
            return metrics
    log.warning(f"{path} is damaged, so its measurements are left out.")
    return {}


def is_finished(folder: Path) -> bool:
    """The checkpoints' folder is the first thing that a run makes and the last that it removes."""
    return (folder / CERTIFICATE_FILE).exists() and not (folder / CHECKPOINTS).exists()


def changed_settings(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """The groups in which ``config`` differs from the folder's, of those that shape a result."""
    earlier, now = shaping_settings(read_config(folder) or {}), shaping_settings(config)
    return [
        key for key in now | earlier if key != "prior_cache" and earlier.get(key) != now.get(key)
    ]


def as_begun(folder: Path, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """``config``, with the former defaults if the unfinished run in ``folder`` has those."""
    if not _has_checkpoints(folder):
        return config
    readings = (config, with_former_defaults(config))
    return min(readings, key=lambda reading: len(changed_settings(folder, reading)))


def _has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("[!.]*.ckpt"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of ``folder``. The lock dies with a process that is killed."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise PACBayesError(f"Another run is using {folder}. Choose another folder.") from None
    except OSError as error:
        raise PACBayesError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / ".lock").unlink()
        lock.release()


@contextmanager
def claimed(run: RunFolder) -> Iterator[None]:
    """Hold the folder for this run, which leaves a certificate or checkpoints, never both."""
    folder = run.path
    with locked(folder):
        _check_free(folder, run.config)
        try:
            _prepare(folder, run.config, CURVES.get(run.dashboard))
            yield
        except BaseException:
            with suppress(OSError):
                _withdraw(folder)
            raise
        with suppress(OSError):  # The rename finishes the run in one step.
            spent = (folder / CHECKPOINTS).rename(folder / f".spent-{uuid.uuid4().hex[:8]}")
            shutil.rmtree(spent, ignore_errors=True)


def begin_saving(run: RunFolder) -> None:
    """Take the results' names in a claimed folder, unless someone has used one meanwhile."""
    _reserve(run.path, [name for name in RESULTS if run.dashboard == "csv" or name != SUMMARY_FILE])


def _reserve(folder: Path, names: Sequence[str]) -> None:
    _check_not_anothers(folder, names)
    for name in names:
        write_file(folder / RESERVED / name, "")


def _check_not_anothers(folder: Path, names: Sequence[str]) -> None:
    unreserved = (name for name in names if not (folder / RESERVED / name).exists())
    check_absent(folder, unreserved, advice="Move that away, and repeat the command to resume.")


def _check_free(folder: Path, config: Mapping[str, Any]) -> None:
    if (folder / SWEEP_FILE).exists():
        raise PACBayesError(f"{folder} holds a sweep. Choose another folder.")
    changed = changed_settings(folder, config)
    if is_finished(folder) or (changed and (folder / CERTIFICATE_FILE).exists()):
        raise PACBayesError(f"{folder} already holds a finished run. Choose another folder.")
    if read_config(folder) is None:
        check_absent(folder, (*RESULTS, *CURVES.values(), COMPARE_FILE, CHART_FILE))
    else:
        _check_not_anothers(folder, RESULTS)
    if _has_checkpoints(folder):
        if changed:
            raise PACBayesError(
                f"{folder} holds an unfinished run with other settings ({', '.join(changed)}). "
                "Repeat its command to resume it, or choose another folder."
            )
        log.warning(f"Resuming the unfinished run in {folder}.")


def _prepare(folder: Path, config: Mapping[str, Any], curves: str | None) -> None:
    # A process that was killed could not tidy up after itself.
    _withdraw(folder)
    for leftover in (*folder.glob(".partial-*"), *folder.glob(f"{CHECKPOINTS}/.partial-*")):
        leftover.unlink()
    (folder / CHECKPOINTS).mkdir(exist_ok=True)
    text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
    if curves:
        _reserve(folder, [curves])
    write_file(folder / CONFIG_FILE, HEADER + text)


def _withdraw(folder: Path) -> None:
    """Remove whatever would make an unfinished run look certified."""
    for name in RESULTS:
        if (folder / RESERVED / name).exists():
            (folder / name).unlink(missing_ok=True)
            (folder / RESERVED / name).unlink()
