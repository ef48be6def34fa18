"""A column's numbers or dates. Each cell is read in both notations, and the column picks one."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pacbayes.data.tables.cells import DAY_AND_TIME, FIRST_YEAR, read_day, read_number, read_time
from pacbayes.data.tables.table import LARGEST, Column, Table
from pacbayes.support.errors import PACBayesError

Notation = str | bool | None
"""A decimal mark, or whether the day comes first. None refuses the cells that it would settle."""

NOTATIONS: dict[str, tuple[str, Notation, Notation]] = {
    "number": ("decimal", ".", ","),
    "date": ("day_first", True, False),
}
"""For each kind, the key under which its notation is stored, and the two that there are."""

_DOUBTS = {
    "number": "its mark may be a decimal mark or may separate thousands. Write it with neither or "
    "with a fourth decimal",
    "date": "either the day or the month may come first. Write dates as 2024-01-31",
}
_OPTIONS = {"number": "data.decimal=point or comma", "date": "data.day_first=true or false"}
_USUAL_MARKS: dict[str | None, str] = {",": ".", ";": ","}
_READING = np.dtype((np.float64, 3))


@dataclass(frozen=True, eq=False)
class Quantities:
    """``readings`` has a ``cells.Reading`` for each of the column's distinct values."""

    kind: str
    readings: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(
        cls, column: Column, kind: str, *, unit: str = "", first_year: int | None = None
    ) -> "Quantities":
        values = column.values
        if kind == "number" and (pa.types.is_integer(values.type) or values.type == pa.float64()):
            numbers = np.asarray(values.cast("float64", safe=False))
            numbers = np.where(np.isfinite(numbers), numbers, np.nan)
            votes = np.isfinite(numbers) & pa.types.is_floating(values.type)
            return cls(kind, np.stack([numbers, numbers, votes], axis=1), column.codes)
        if not pa.types.is_string(values.type):
            values = pa.array(column.texts(), pa.string())
        texts = pc.ascii_trim_whitespace(values.fill_null(""))
        readings = _numbers(texts, unit) if kind == "number" else _dates(texts, first_year)
        return cls(kind, readings, column.codes)

    def shown(self) -> Notation:
        """The notation of most of the cells that fit only one, if there are any."""
        lead = self.readings[:, 2] @ np.bincount(self.codes, minlength=len(self.readings))
        _, first, second = NOTATIONS[self.kind]
        return None if lead == 0 else first if lead > 0 else second

    def values(self, notation: Notation = None) -> np.ndarray:
        """Each row's value in float64, or NaN."""
        chosen = self.readings[:, int(notation == NOTATIONS[self.kind][2])]
        # Adding zero turns -0.0 into 0.0, whose bytes differ.
        return (chosen.clip(-LARGEST, LARGEST) + 0.0)[self.codes]

    def doubt(self, table: Table, column: int, *, dotted: bool = True) -> str | None:
        """What is in doubt about the first cell that has two values, if one has."""
        first, second, votes = self.readings.T
        doubtful = ((abs(first - second) > 0) & (dotted | (votes == 0)))[self.codes]
        if not doubtful.any():
            return None
        return f"{table.cell(int(doubtful.argmax()), column)} is ambiguous: {_DOUBTS[self.kind]}"

    def settled(self, notation: Notation, table: Table, column: int) -> np.ndarray:
        """The values, or a refusal if ``notation`` is None and a cell needs one."""
        if notation is None and (doubt := self.doubt(table, column, dotted=False)):
            raise PACBayesError(f"{doubt}, or train with {_OPTIONS[self.kind]}.")
        return self.values(notation)


class NotationCheck:
    """Refuses the ambiguous cells of a file that shows signs of another notation than training's.

    One column's signs put the others of its kind in doubt, unless they show the stored notation.
    """

    def __init__(self, table: Table, training_delimiter: str | None) -> None:
        self.table = table
        # A file with another delimiter comes from another program, whose decimal mark may differ.
        same = table.delimiter == training_delimiter
        self.mark = None if same else _USUAL_MARKS.get(table.delimiter)
        self.departed: set[str] = set()
        self.doubts: dict[str, str | None] = {}

    def add(self, quantities: Quantities, stored: Notation, column: int) -> None:
        kind, shown = quantities.kind, quantities.shown()
        if stored in (None, shown):
            return
        if shown is not None or (kind == "number" and self.mark not in (None, stored)):
            self.departed.add(kind)
        self.doubts[kind] = self.doubts.get(kind) or quantities.doubt(self.table, column)
        if kind in self.departed and self.doubts[kind]:
            raise PACBayesError(
                f"The {kind}s in {self.table.source} seem not to be written as in training, so "
                f"{self.doubts[kind]}."
            )


def _numbers(texts: pa.Array, unit: str) -> np.ndarray:
    """Arrow reads the numbers that have no more than a minus and one mark, and Python the rest."""
    plain = np.asarray(pc.match_substring_regex(texts, r"^-?\d{1,99}([.,]\d+)?([eE][+-]?\d\d?)?$"))
    simple = texts.filter(plain)
    point, comma = (np.asarray(pc.match_substring(simple, mark)) for mark in ".,")
    either = np.asarray(pc.match_substring_regex(simple, r"^-?[1-9]\d{0,2}[.,]\d{3}$"))
    value = np.asarray(pc.replace_substring(simple, ",", ".").cast("float64"))
    thousands = np.round(1000 * value)
    readings = np.empty((len(texts), 3))
    readings[plain, 0] = np.where(either & comma, thousands, value)
    readings[plain, 1] = np.where(either & point, thousands, value)
    readings[plain, 2] = (1.0 * point - comma) * ~either
    rest = Column(texts.filter(~plain), np.arange((~plain).sum()))
    readings[~plain] = rest.map(lambda cell: read_number(cell.removesuffix(unit)), _READING)
    return readings


def _dates(texts: pa.Array, first_year: int | None) -> np.ndarray:
    """Days and times are read apart, since each repeats far more often than the pair."""
    days, times = map(Column.of, pc.extract_regex(texts, DAY_AND_TIME).flatten())
    readings = days.map(lambda day: read_day(day, first_year or FIRST_YEAR), _READING)
    readings[:, :2] += times.map(read_time, np.float64)[:, None]
    return readings
