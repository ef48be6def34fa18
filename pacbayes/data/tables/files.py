"""Reading a table from a file of any format, or from a DataFrame."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from pacbayes.data.tables.cells import stored_text
from pacbayes.data.tables.delimited import read_delimited
from pacbayes.data.tables.header import find_table, without_extra_rows
from pacbayes.data.tables.table import Column, Table, check_file, check_size, column_names, parsing
from pacbayes.support.errors import PACBayesError, first_line
from pacbayes.support.files import read_file


def read_parquet(path: Path) -> Table:
    with parsing(path, "a Parquet file"), parquet.ParquetFile(path) as file:
        stored = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        names, count = column_names(stored, path.name), file.metadata.num_rows
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        values = [g.column(at).num_values for g in groups for at in range(g.num_columns)]
        check_size(path, size=sum(g.total_byte_size for g in groups), cells=sum(values))
        columns = [_column(file.read([name])[name].combine_chunks()) for name in stored]
    return Table(path.name, columns, np.arange(1, count + 1), names)


def read_frame(rows: Any, beside: Mapping[str, Any] | None = None) -> Table:
    """The table that ``to_csv(index=False)`` would give, though rows are numbered from 0.

    Each vector of ``beside`` adds a column, under its own name or else under its key.
    """
    frame, source = _as_frame(rows), "the frame"
    if not len(frame):
        raise PACBayesError("The frame has no rows.")
    check_size(source, cells=frame.size)
    names = column_names(list(frame.columns), source)
    columns = [_column(_arrow(series)) for _, series in frame.items()]
    for role, vector in (beside or {}).items():
        added = _as_frame(vector)
        if added.shape != (len(frame), 1):
            raise PACBayesError(
                f"The {role}s have shape {added.shape}, but the frame's {len(frame)} rows need one "
                f"{role} each."
            )
        name = added.columns[0] if isinstance(added.columns[0], str) else role
        while name in names:
            name += "_"
        names.append(name)
        columns.append(_column(_arrow(added.iloc[:, 0])))
    named = bool(beside) or not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    return Table(source, columns, np.arange(len(frame)), names, has_header=named, delimiter=",")


def _as_frame(rows: Any) -> pd.DataFrame:
    try:
        return pd.DataFrame(rows)
    except (TypeError, ValueError) as error:
        raise PACBayesError(
            f"This is not a table ({first_line(error)}). Give a DataFrame or a 2-D array."
        ) from error


def _arrow(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        return _arrow(series.cat.categories.to_series()).take(pa.array(codes, mask=codes < 0))
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype.kind == "m":
        series = series.dt.total_seconds() / 86_400
    if series.dtype.kind == "M":
        return pa.array(series.astype(str).to_numpy(object), pa.string(), from_pandas=True)
    # Arrow would convert a mixture of types, and how would depend on the other rows.
    with suppress(pa.ArrowException, OverflowError):
        cells = pa.chunked_array(pa.array(series)).combine_chunks()
        if series.dtype.kind in "biuf" and cells.type != pa.float16():
            return cells
        if cells.type in (pa.string(), pa.large_string()) or pa.types.is_nested(cells.type):
            return cells
    return pa.array(series.astype(object).map(stored_text, na_action="ignore"), pa.string())


def _column(cells: pa.Array) -> Column:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.timestamp(cells.type.unit)).cast("string")  # In UTC.
    elif cells.type == pa.float32() or pa.types.is_decimal(cells.type):
        # Through text, 39.1 stays 39.1 and does not become 39.099998474121094.
        cells = cells.cast("string").cast("float64")
    elif str(cells.type) in ("large_string", "string_view", "null"):
        cells = cells.cast("string")
    elif cells.type == pa.float16() or isinstance(cells.type, pa.BaseExtensionType):
        cells = pa.array(cells.to_pylist())
    return Column.of(cells)


def read_table(
    path: str | Path,
    *,
    sheet: str | None,
    encoding: str | None,
    prefix: str,
    header: bool | None,
    expected: Collection[str] = (),
    min_width: int = 0,
) -> Table:
    """The first bytes decide the format, since suffixes often mislead.

    ``prefix`` starts the names of this file's options in messages, as ``data.test_`` or ``--`` do.
    """
    path = Path(path).expanduser()
    check_file(path, "a CSV, TSV, xlsx or Parquet file")
    check_size(path, size=path.stat().st_size)
    start = read_file(path, limit=4)
    if start == b"PAR1":
        return without_extra_rows(read_parquet(path))
    if start == b"PK\x03\x04":
        from pacbayes.data.tables.workbook import read_workbook

        stored, merged = read_workbook(path, sheet, option=f"{prefix}sheet")
    else:
        stored = merged = read_delimited(path, encoding, option=f"{prefix}encoding")
    return find_table(stored, merged, header=header, expected=expected, min_width=min_width)
