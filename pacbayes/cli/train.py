"""The ``train`` command: Hydra composes the config, and each job is run from it."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pacbayes.cli.config import checked
from pacbayes.cli.console import show_notices
from pacbayes.cli.overrides import one_line, quoted
from pacbayes.cli.ranks import launch
from pacbayes.errors import PACBayesError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package; a checkout has them beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def train(arguments: Sequence[str]) -> None:
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    arguments = [quoted(argument, sweeping=sweeping) for argument in arguments]
    refusals: list[PACBayesError] = []

    def job(composed: DictConfig) -> None:
        try:
            _job(composed)
        except PACBayesError as error:
            refusals.append(error)  # Hydra would print a line of its own above it.
        except OmegaConfBaseException as error:
            refusals.append(PACBayesError(one_line(error)))

    with ExitStack() as stack:
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = ["pacbayes train", *arguments]
        # Makes Hydra raise its errors, rather than print them at length and exit.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
        except HydraException as error:
            raise PACBayesError(one_line(error)) from error
    if refusals:
        raise refusals[0]


def _job(composed: DictConfig) -> None:
    show_notices()
    folder = Path(HydraConfig.get().runtime.output_dir)
    try:
        resolved = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        launch(checked(cast(dict[str, Any], resolved)), folder)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"To resume, repeat the command with hydra.run.dir={folder}"
        ) from None
    finally:
        with suppress(OSError):
            folder.rmdir()  # Hydra made it, and it is still empty if the config was refused.
