"""The files in a sweep's folder. Each of its jobs is an ordinary run in a subfolder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any

from pacbayes.runs.folder import JOB_FILE, SWEEP_FILE, TENSORBOARD, is_finished
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import check_absent, read_json, write_json

TABLE_CSV = "table.csv"
TABLE_TEX = "table.tex"


def job_folders(folder: Path) -> list[Path]:
    """List every job that was started. Shorter names are first, so job 2 precedes job 10."""
    paths = sorted(folder.rglob(JOB_FILE), key=lambda path: (len(str(path)), path))
    return [path.parent for path in paths]


def record_job(folder: Path, settings: Mapping[str, Any], failure: str | None) -> None:
    """Write a job's swept settings and outcome. A finished job is never marked as failed."""
    path = folder / JOB_FILE
    if path.exists() and read_field(path, "settings", dict) != settings:
        raise PACBayesError(
            f"{folder} belongs to another job. Give each its own hydra.sweep.subdir."
        )
    if failure is None or not is_finished(folder):
        write_json(path, {"settings": settings, "failure": failure})


def figure_file(key: str) -> str:
    """Name the file, in a sweep's folder, of the chart against the swept ``key``."""
    return "figures/" + re.sub(r"[^\w.-]", "_", key) + ".pdf"


def reserve_files(folder: Path) -> None:
    """Record that the sweep's tables and figures are its own to replace.

    A sweep of an earlier release wrote none, so files with those names may be the user's.
    """
    files = files_to_reserve(folder, read_field(folder / SWEEP_FILE, "keys", list))
    write_json(folder / SWEEP_FILE, read_json(folder / SWEEP_FILE) | {"files": files})


def files_to_reserve(folder: Path, keys: Sequence[str]) -> list[str]:
    """List the sweep's tables, figures and dashboard, and refuse if one is somebody else's."""
    files = [TABLE_CSV, TABLE_TEX, TENSORBOARD, *map(figure_file, keys)]
    record = folder / SWEEP_FILE
    reserved = read_field(record, "files", list | None) if record.exists() else None
    if not reserved:
        check_absent(folder, files, advice="Move that away, or choose another folder.")
    return files


def read_field(path: Path, name: str, kind: type | UnionType) -> Any:
    """Read one field of a JSON file, which must be of that ``kind``."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get(name), kind):
        raise PACBayesError(f"{path} is damaged: it has no {name}. Run the sweep again.")
    return content.get(name)
