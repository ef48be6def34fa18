"""Taking charge of a run's folder: a new run, a resumed one, or a refusal."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pacbayes.certificate.record import CERTIFICATE_FILE
from pacbayes.errors import PACBayesError
from pacbayes.files import read_file, write_file

log = logging.getLogger(__name__)

CONFIG_FILE, CHECKPOINTS = "config.yaml", "checkpoints"
HEADER = "# The resolved config of a pacbayes run.\n"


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


@contextmanager
def claimed(folder: Path, config: Mapping[str, Any]) -> Iterator[None]:
    """Hold ``folder`` for this run. Its checkpoints are removed once the run has succeeded."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise PACBayesError(f"Another run is using {folder}. Choose another folder.") from None
    except OSError as error:
        raise PACBayesError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        _prepare(folder, config)
        yield
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    finally:
        lock.release()
        with suppress(OSError):
            (folder / ".lock").unlink()


def _prepare(folder: Path, config: Mapping[str, Any]) -> None:
    if (folder / CERTIFICATE_FILE).exists():
        raise PACBayesError(f"{folder} already holds a finished run. Choose another folder.")
    earlier = read_config(folder)
    if earlier is not None and any((folder / CHECKPOINTS).glob("[!.]*.ckpt")):
        changed = [key for key in config if key != "logger" and earlier.get(key) != config[key]]
        if changed:
            raise PACBayesError(
                f"{folder} holds an unfinished run with other settings ({', '.join(changed)}). "
                "Repeat its command to resume it, or choose another folder."
            )
        log.warning(f"Resuming the unfinished run in {folder}.")
    for leftover in (*folder.glob(".partial-*"), *folder.glob(f"{CHECKPOINTS}/.partial-*")):
        leftover.unlink()  # From a process that was killed while writing.
    text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
    write_file(folder / CONFIG_FILE, HEADER + text)
