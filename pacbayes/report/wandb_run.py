"""One wandb run for one job.

Lightning's ``WandbLogger`` is not used: it never finishes its run, so a sweep's jobs would merge.
"""

import logging
import os
import shlex
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import wandb

from pacbayes.certificate import Certificate
from pacbayes.certificate.record import CERTIFICATE_FILE
from pacbayes.support.errors import PACBayesError
from pacbayes.wording.sentences import statement

log = logging.getLogger(__name__)


class WandbRun:
    """``options`` are arguments of ``wandb.init``."""

    def __init__(self, folder: Path, config: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.folder = folder.absolute()
        with ExitStack() as stack:
            stack.enter_context(_storage_in(self.folder / "wandb"))
            # wandb's helper process keeps the folders it started with, so each job has its own.
            stack.callback(wandb.teardown)
            try:
                self.experiment = self._start(config, options)
            except (wandb.Error, ValueError, OSError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                raise PACBayesError(
                    f"wandb did not start: {reason}. Correct that, or use logger.mode=offline or "
                    "logger=csv."
                ) from error
            self._cleanup = stack.pop_all()
        # wandb's own step only rises, so each training is drawn against its epochs instead.
        for name in ("prior", "posterior"):
            self.experiment.define_metric(f"{name}/*", step_metric=f"{name}/epoch")

    def _start(self, config: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        arguments: dict[str, Any] = {
            **options,
            "id": uuid.uuid4().hex[:12],  # Or WANDB_RUN_ID would merge the jobs of a sweep.
            "dir": str(self.folder),
            "config": dict(config),
            "settings": {"silent": True, "console": "off"},
        }
        try:
            return wandb.init(**arguments)
        except wandb.errors.UsageError as error:
            if "api key" not in str(error).lower().replace("_", " "):
                raise
        arguments["mode"] = "offline"
        run = wandb.init(**arguments)
        log.warning(
            "wandb has no key, so this run is kept offline. To upload it: wandb login && "
            f"wandb sync {shlex.quote(str(Path(run.dir).parent))}"
        )
        return run

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.experiment.log(dict(metrics))

    def publish(self, certificate: Certificate, scalars: Mapping[str, float]) -> None:
        c = certificate
        self.experiment.summary.update({"claim": "\n".join(statement(c)), **scalars})
        claims = [[claim.predictor, claim.theorem, claim.bound, claim.delta] for claim in c.claims]
        deployed = ["deployed", c.deployed.theorem, c.deployed.bound, c.deployed.delta]
        table = wandb.Table(
            columns=["predictor", "theorem", "bound", "delta"],
            data=[[c.predictor, c.theorem, c.bound, c.delta], *claims, deployed],
        )
        self.experiment.log({"claims": table})
        artifact = wandb.Artifact(f"certificate-{self.experiment.id}", type="certificate")
        artifact.add_file(str(self.folder / CERTIFICATE_FILE))
        self.experiment.log_artifact(artifact)

    def finalize(self, status: str) -> None:
        with self._cleanup:
            self.experiment.finish(exit_code=int(status != "success"))


@contextmanager
def _storage_in(folder: Path) -> Iterator[None]:
    """wandb stages artifacts in the home folder, and only the environment can move them."""
    unset = [name for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, str(folder / "storage")))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
