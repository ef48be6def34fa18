"""Applying a table's stored encoder, to training, test and new rows alike.

A row's inputs depend on that row and on the description. The other rows of its file can only get
the file refused, where they show that the description's notation is not theirs.
"""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pacbayes.data.tables.cells import (
    FIRST_YEAR,
    is_missing,
    lacks_quantity,
    name_key,
    value_key,
)
from pacbayes.data.tables.files import read_table
from pacbayes.data.tables.quantities import NOTATIONS, NotationCheck, Quantities
from pacbayes.data.tables.table import Column, Table
from pacbayes.data.text import tokenize
from pacbayes.support.errors import PACBayesError, listing

log = logging.getLogger(__name__)

Input = dict[str, Any]
"""One entry of a description's ``inputs``: ``column``, ``kind``, and what that kind needs."""

_SHORT_YEAR = r"^\s*\d\d?[-/. ]+(\d\d?|[A-Za-z]{3})[-/. ]+\d\d(\D|$)"


def read_like(
    path: str | Path,
    description: Mapping[str, Any],
    *,
    sheet: str | None,
    encoding: str | None,
    prefix: str,
) -> Table:
    """Another file with the described columns. It may have its own sheet and encoding."""
    dialect, names = description["dialect"], description["columns"]
    table = read_table(
        path,
        sheet=sheet or dialect["sheet"],
        encoding=encoding or dialect["encoding"],
        prefix=prefix,
        # After a training file without a header, a guess could only cost a row of data.
        header=None if dialect["header"] else False,
        expected=names,
        min_width=len(names),
    )
    if table.sheet and dialect["sheet"] and not sheet:
        log.warning(
            f"Read sheet {table.sheet!r} of {table.source}, as in training. {prefix}sheet can name "
            "another."
        )
    return named_like(table, description)


def named_like(table: Table, description: Mapping[str, Any]) -> Table:
    """The table, with the training file's names if either of the two has none."""
    names, named = description["columns"], description["dialect"]["header"]
    if table.has_header and named:
        return table
    unlabelled = [name for name in names if name != description["label"]]
    ungrouped = [name for name in unlabelled if name != description.get("group")]
    for candidate in (names, unlabelled, ungrouped):
        if len(candidate) == len(table.names):
            if named and candidate != table.names:
                log.warning(f"Columns were matched by position, as {table.source} has no header.")
            return replace(table, names=candidate)
    raise PACBayesError(
        f"Without names on both sides, columns are matched by position, and {table.source} has "
        f"{len(table.names)} columns. Give the training file's {len(names)}, or {len(unlabelled)} "
        "without the label, in the same order."
    )


def encode(
    table: Table, description: Mapping[str, Any], *, fitted_here: bool = False
) -> np.ndarray:
    """The N×K inputs. ``fitted_here`` marks the training file, whose notation is the stored one."""
    if description["kind"] == "text":
        return tokenize(texts_of(table, description), description)[0]
    inputs, dialect = description["inputs"], description["dialect"]
    positions = _positions(table, description)
    encoded = np.empty((len(table), len(inputs)), np.float32)
    check = None if fitted_here else NotationCheck(table, dialect["delimiter"])
    for name, group in groupby(enumerate(inputs), key=lambda item: item[1]["column"]):
        at, entries = positions[name], dict(group)
        # Format 1 stores one notation for the whole file, in its dialect.
        first = dialect | next(iter(entries.values()))
        if first["kind"] == "category":
            encoded[:, min(entries)] = _codes(table, at, first)
            continue
        if "length" in first:
            values = _vectors(table, at, first["length"])
        else:
            values = _quantities(table, at, first, check)[:, None]
        for index, entry in entries.items():
            column = values[:, entry.get("element", 0)]
            missing = np.isnan(column)
            if entry["kind"] == "missing":
                encoded[:, index] = missing
            else:
                encoded[:, index] = np.where(missing, entry["median"], column - entry["offset"])
    return encoded


def texts_of(table: Table, description: Mapping[str, Any]) -> list[str]:
    """The cells of the described text column, as they are written."""
    column = table.columns[_positions(table, description)[description["inputs"][0]["column"]]]
    distinct = list(column.texts())
    return [distinct[code] for code in column.codes.tolist()]


def _quantities(table: Table, at: int, entry: Input, check: NotationCheck | None) -> np.ndarray:
    kind = entry.get("of") or entry["kind"]
    unit, year = entry.get("unit", ""), entry.get("first_year")
    quantities = Quantities.of(table.columns[at], kind, unit=unit, first_year=year)
    stored = entry[NOTATIONS[kind][0]]
    values = quantities.settled(stored, table, at)
    if check:
        check.add(quantities, stored, at)
    _report_readings(table, at, entry, values)
    return values


def _positions(table: Table, description: Mapping[str, Any]) -> dict[str, int]:
    positions = table.positions(description["columns"])
    needed = dict.fromkeys(entry["column"] for entry in description["inputs"])
    if absent := [name for name in needed if name not in positions]:
        taken = set(positions.values())
        spare = {name_key(name): name for at, name in enumerate(table.names) if at not in taken}
        close = difflib.get_close_matches(name_key(absent[0]), spare, n=1)
        advice = f"Rename {spare[close[0]]!r}" if close else "Add them"
        raise PACBayesError(
            f"The network reads the column(s) {listing(absent)}, which {table.source} lacks. "
            f"{advice}; cells may be empty."
        )
    return positions


def _codes(table: Table, at: int, entry: Input) -> np.ndarray:
    known = {value: code for code, value in enumerate(entry["values"], start=1)}

    def code(cell: str) -> int:
        key = cell if entry.get("exact") else value_key(cell)
        return 0 if is_missing(cell) else known.get(key, -1)

    codes = table.columns[at].map(code, np.int32)
    unseen = np.flatnonzero(codes < 0)
    # A few rare values are to be expected. Many suggest another coding.
    if len(unseen) > len(table) / 10:
        log.warning(
            f"{table.cell(unseen[0], at)} is rare or absent in the prior rows. Such cells "
            f"({len(unseen)} in this column) count as missing."
        )
    return codes.clip(min=0)


def _vectors(table: Table, at: int, length: int) -> np.ndarray:
    column = table.columns[at]
    if column.vector_length() == length:
        return column.vectors(length)
    for row in np.flatnonzero(~column.blank()).tolist():
        if Column.of(column.values.take([column.codes[row]])).vector_length() != length:
            raise PACBayesError(
                f"{table.cell(row, at)} is not a vector of {length} numbers, as in the prior rows. "
                "Correct it, in a Parquet file or a frame."
            )
    return np.full((len(table), length), np.nan)


def _report_readings(table: Table, at: int, entry: Input, values: np.ndarray) -> None:
    """Tell of the cells whose reading may not be what their writer meant."""
    column, kind, read = table.columns[at], entry.get("of", entry["kind"]), ~np.isnan(values)
    misfits = np.flatnonzero(~read)[~column.take(~read).map(lacks_quantity)]
    if len(misfits):
        first = f"{table.cell(misfits[0], at)} is not a {kind}"
        if not read.any():
            raise PACBayesError(f"{first}, and nor is any other cell there. Correct the column.")
        log.warning(f"{first}. Such cells ({len(misfits)} in this column) count as missing.")
    if "percent" in entry:
        odd = np.flatnonzero(read & (values != 0) & (column.matches("%") != entry["percent"]))
        if len(odd):
            log.warning(
                f"{table.cell(odd[0], at)} is read as {100 * values[odd[0]]:g}%, and the prior "
                f"rows write that column {'with' if entry['percent'] else 'without'} a % sign. If "
                f"that is not what such cells ({len(odd)} in this column) mean, write them alike."
            )
    if kind == "date" and not entry.get("first_year"):
        short = np.flatnonzero(read & column.matches(_SHORT_YEAR))
        if len(short):
            row = short[values[short].argmax()]
            log.warning(
                f"{table.cell(row, at)} is read as {np.datetime64(int(values[row] // 1), 'D')}: "
                f"two digits stand for a year from {FIRST_YEAR} to {FIRST_YEAR + 99}. Write four, "
                "or train with data.first_year set to the earliest year that they can mean."
            )
