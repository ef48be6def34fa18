"""CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_cell(value) for value in row] for row in (header, *rows))
    return text.getvalue()


def _cell(value: object) -> object:
    """Text that would be taken for a formula gets the apostrophe that marks it as text."""
    if not isinstance(value, str) or NUMBER.fullmatch(value):
        return value
    value = value.replace("\r", "\n")  # Older writers leave it unquoted, and it would end the row.
    formula = value.startswith("\t") or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
