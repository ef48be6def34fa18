"""Training curves and the certificate, sent to CSV files, TensorBoard or wandb."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Any, Literal

import numpy as np
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.loggers.logger import DummyLogger, Logger

from pacbayes.certificate import Certificate
from pacbayes.report.scalars import final_scalars, scalar_notes
from pacbayes.runs.folder import CURVES_FILE, SUMMARY_FILE, TENSORBOARD
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import csv_text, write_file
from pacbayes.support.settings import Settings, as_tuple
from pacbayes.wording.sentences import statement

log = logging.getLogger(__name__)


class LoggerSettings(Settings):
    """Every field but ``kind`` is an argument of ``wandb.init``."""

    prefix = "logger."

    kind: Literal["csv", "tensorboard", "wandb"] = "csv"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] | None = None
    mode: Literal["online", "offline", "disabled"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"kind"}, exclude_none=True)

    def _check(self) -> None:
        if self.options and self.kind != "wandb":
            raise PACBayesError(
                f"logger.{next(iter(self.options))} means nothing to logger={self.kind}. Remove "
                "it, or use logger=wandb."
            )


class Dashboard(Logger):
    """The run's own logger. A fault of its ``backend`` costs one warning, and never the run.

    It outlasts both trainings, so Lightning's ``finalize`` leaves it open. ``others`` are the
    user's loggers, which get only the final numbers from here.
    """

    name = version = ""

    def __init__(self, backend: Any, folder: Path | None, others: Sequence[Logger]) -> None:
        self.backend, self.folder, self.others, self.warned = backend, folder, others, False

    @property
    def save_dir(self) -> str | None:
        return None if self.folder is None else str(self.folder)

    @property
    def experiment(self) -> Any:
        """TensorBoard's writer or wandb's run, for a callback that logs more than numbers."""
        return self.backend.experiment

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config is in the run's folder."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        epoch = _epoch(metrics)
        with self.tolerating():
            self.backend.log_metrics(metrics, step if epoch is None else epoch)

    def publish(self, certificate: Certificate, metrics: Mapping[str, Any]) -> None:
        scalars = final_scalars(certificate, metrics)
        with self.tolerating():
            self.backend.publish(certificate, scalars)
        for logger in self.others:
            with self.tolerating():
                float32 = isinstance(logger, TensorBoardLogger)
                logger.log_metrics(_float32_up(scalars) if float32 else dict(scalars))
                logger.finalize("success")

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A logging library may fail in any way.
            if not self.warned:
                reason = " ".join(str(error).split())
                log.warning(f"The dashboard is incomplete, but the run is unaffected: {reason}")
            self.warned = True


@contextmanager
def open_dashboard(
    settings: Mapping[str, Any] | None,
    folder: Path | None,
    config: Mapping[str, Any],
    *,
    group: str | None = None,
    others: Any = None,
) -> Iterator[Dashboard]:
    """One job's dashboard, marked as failed if the block raises. ``group`` names its sweep."""
    backend: Any = DummyLogger()
    if settings is not None and folder is not None:
        chosen = LoggerSettings(**settings)
        if chosen.kind == "wandb":
            from pacbayes.report.wandb_run import WandbRun

            backend = WandbRun(folder, config, {"group": group, **chosen.options})
        else:
            backend = CsvFiles(folder) if chosen.kind == "csv" else TensorBoard(folder)
    dashboard, status = Dashboard(backend, folder, as_tuple(others)), "failed"
    try:
        yield dashboard
        status = "success"
    finally:
        with dashboard.tolerating():
            backend.finalize(status)


class CsvFiles(DummyLogger):
    """A row an epoch. Lightning's ``CSVLogger`` has other file names, and adds a step column."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.rows: list[Mapping[str, float]] = []

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if _epoch(metrics) is not None:
            self.rows.append(metrics)
            header = list(dict.fromkeys(key for row in self.rows for key in row))
            cells = ([row.get(key) for key in header] for row in self.rows)
            write_file(self.folder / CURVES_FILE, csv_text(header, cells))

    def publish(self, certificate: Certificate, scalars: Mapping[str, float]) -> None:
        notes = scalar_notes(certificate)
        rows = ((name, value, notes.get(name)) for name, value in scalars.items())
        write_file(self.folder / SUMMARY_FILE, csv_text(("name", "value", "note"), rows))


class TensorBoard(TensorBoardLogger):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, TENSORBOARD, version="", default_hp_metric=False)
        # A resumed run logs its earlier epochs again, and they would be drawn twice.
        for events in Path(self.log_dir).glob("events.out.tfevents.*"):
            events.unlink()

    def publish(self, certificate: Certificate, scalars: Mapping[str, float]) -> None:
        self.log_metrics(_float32_up(scalars), 0)
        # Indented, so that no name in it is read as Markdown.
        self.experiment.add_text("claim", indent("\n".join(statement(certificate)), "    "))
        self.experiment.add_text("certificate", f"```\n{certificate.to_json()}```")


def _epoch(metrics: Mapping[str, Any]) -> int | None:
    """The epoch of a row of the curves, and None for anything else that is logged."""
    return metrics.get("prior/epoch", metrics.get("posterior/epoch"))


def _float32_up(scalars: Mapping[str, float]) -> dict[str, float]:
    """TensorBoard stores the nearest float32, which is below a bound half the time."""
    exact = np.array(list(scalars.values()), np.float64)
    nearest = exact.astype(np.float32)
    rounded = np.where(nearest >= exact, nearest, np.nextafter(nearest, np.float32("inf")))
    return dict(zip(scalars, rounded.tolist(), strict=True))
