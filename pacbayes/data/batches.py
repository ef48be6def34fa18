"""A batch of new rows of any kind, with any labels, subjects and subgroups that it has."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch

from pacbayes.certifier.rows import Inputs
from pacbayes.data.arrays import read_npz
from pacbayes.data.inputs import encode_inputs, read_inputs
from pacbayes.data.labels import encode_groups
from pacbayes.data.tables.cells import is_missing
from pacbayes.data.tables.encoder import encode, frame_like, read_like
from pacbayes.data.tables.files import read_frame
from pacbayes.data.tables.quantities import NotationCheck
from pacbayes.data.tables.structure import TableOptions
from pacbayes.data.tables.table import Table, is_frame
from pacbayes.data.tables.targets import class_labels, labelled_rows, number_labels
from pacbayes.risks.base import names_of
from pacbayes.support.errors import PACBayesError


@dataclass(frozen=True)
class Batch:
    """Encoded inputs, and tables of one column each: under "label", "group" and other names.

    ``extra`` names the columns that training did not have.
    """

    inputs: Inputs
    roles: Mapping[str, Table]
    named: Mapping[str, Table]
    extra: Sequence[str]
    notation: Mapping[str, Any]

    def groups(self) -> np.ndarray | None:
        if (table := self.roles.get("group")) is None:
            return None
        return encode_groups(table.columns[0], place=partial(table.place, column=0), unnamed=True)

    def labels(self, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the rows that have a label, and those: numbers, if no ``classes``."""
        whole = self.roles["label"]
        table, _ = labelled_rows(whole, 0, classes, regression=not classes)
        rows = np.flatnonzero(np.isin(whole.numbers, table.numbers))
        if classes:
            return rows, class_labels(table, 0, classes)
        check = NotationCheck(table, self.notation.get("delimiter"))
        return rows, number_labels(table, 0, {"decimal": ".", **self.notation}, check)


def read_batch(
    rows: Any,
    description: Mapping[str, Any],
    given: Mapping[str, Any],
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    **notation: Any,
) -> Batch:
    """``rows`` is a path, or what ``predict`` takes. ``given`` has values by role, or None."""
    tabular, table, vectors = description["kind"] in ("table", "text"), None, {}
    notation = {k: v for k, v in TableOptions(**notation).notation.items() if v is not None}
    if not isinstance(rows, str | os.PathLike):
        if is_frame(rows) and (tabular or "frame_columns" in description):
            table = frame_like(rows, description) if tabular else read_frame(rows)
        inputs = encode_inputs(rows, description)
    elif tabular:
        table = read_like(Path(rows), description, sheet=sheet, encoding=encoding, prefix="--")
        inputs = torch.from_numpy(encode(table, description, notation=notation))
    else:
        inputs, names = read_inputs(rows, description)
        vectors = _stored_beside(Path(rows).expanduser(), names)

    named, extra = {}, []
    if table is not None:
        places = table.positions(description.get("columns") or description["frame_columns"])
        extra = [name for at, name in enumerate(table.names) if at not in places.values()]
        for name, at in places.items():
            named[name] = replace(table, columns=[table.columns[at]], names=[table.names[at]])
    roles = {role: named[description[role]] for role in given if description.get(role) in named}
    classes = description.get("classes", ())
    for role, values in (vectors | {k: v for k, v in given.items() if v is not None}).items():
        values = np.asarray(values)
        if role == "label" and values.dtype.kind in "iu" and not all(map(str.isdecimal, classes)):
            values = np.array(names_of(values.ravel(), classes))
        roles[role] = replace(read_frame(values), names=[role], source="the batch")
        if values.size != len(inputs):
            raise PACBayesError(f"There are {len(inputs):,} rows, but {values.size:,} {role}s.")
    roles = {role: t for role, t in roles.items() if not t.columns[0].map(is_missing).all()}
    stored = {**description.get("dialect", {}), **description.get("label_notation", {})}
    return Batch(inputs, roles, named, extra, stored | notation)


def _stored_beside(path: Path, names: list[str]) -> dict[str, Any]:
    """The labels and subjects of an npz file, or of images laid out as class/subject/image."""
    if path.is_dir():
        labels, groups = zip(*([*n.split("/")[:-1], "", ""][:2] for n in names), strict=True)
        return {"label": labels, "group": groups}
    arrays = read_npz(path, (), optional=("y", "groups")) if is_zipfile(path) else {}
    return {"label" if name == "y" else "group": values for name, values in arrays.items()}
