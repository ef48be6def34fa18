"""Fitting a table's encoder: each column's kind, notation and scale, from the prior rows alone."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from pacbayes.data.tables.cells import is_missing, lacks_quantity, value_key
from pacbayes.data.tables.encoder import Input
from pacbayes.data.tables.quantities import NOTATIONS, Notation, Quantities
from pacbayes.data.tables.table import LARGEST, Column, Table
from pacbayes.support.errors import PACBayesError

log = logging.getLogger(__name__)

KINDS = ("number", "category", "exact_category", "date")
BINS = 12
MAX_CATEGORIES = 100
_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(id|uuid|number|no)\.?$|^id[\W_]", re.IGNORECASE)

_SAMPLE = 50_000  # Enough to tell a column's kind, since prior rows come in random order.
_WITH_UNIT = re.compile(r"[-−]?[\d., ]*\d ?((?![eE]\d)(?:[^\W\d]|°)[^\d]{0,7}[23]?)")


class _UnusableError(Exception):
    """The column is left out. The message says what it is."""


def fit_inputs(
    prior: Table, features: Mapping[int, str | None], declared: Mapping[str, Any], *, file_rows: int
) -> tuple[list[Input], dict[str, str]]:
    """The encoder's entries, and why each other column is left out.

    ``prior`` must hold the prior rows and no others. ``features`` maps columns to declared kinds,
    and ``declared`` holds the options ``decimal``, ``day_first`` and ``first_year``.
    """
    guesses = {at: _kind_and_unit(prior.columns[at], kind) for at, kind in features.items()}
    quantities = {
        at: Quantities.of(prior.columns[at], kind, unit=unit, first_year=declared["first_year"])
        for at, (kind, unit) in guesses.items()
        if kind in NOTATIONS
    }
    shown = {(column.kind, column.shown()) for column in quantities.values()}
    inputs: list[Input] = []
    left_out: dict[str, str] = {}
    for at, (kind, unit) in guesses.items():
        name, column, is_declared = prior.names[at], prior.columns[at], features[at] is not None
        try:
            if kind == "empty":
                raise _UnusableError(kind)
            if kind == "vector":
                entries = _vector_entries(column)
            elif kind in NOTATIONS:
                others = {notation for of, notation in shown if of == kind} - {None}
                reading = how_to_read(prior, at, quantities[at], declared, unit=unit, others=others)
                values = quantities.pop(at).settled(reading[NOTATIONS[kind][0]], prior, at)
                if np.isnan(values).all():
                    raise PACBayesError(
                        f"data.kinds makes {name!r} a {kind}, but no prior row holds one there: "
                        f"see {prior.cell(0, at)}. Choose another kind."
                    )
                if kind == "number" and not is_declared and _is_id(name, values, file_rows):
                    raise _UnusableError("an identifier")
                entries = [entry | reading for entry in _quantity_entries(kind, values)]
            else:
                entries = [_category_entry(name, column, kind, declared=is_declared)]
            if not entries:
                raise _UnusableError("constant")
            inputs += [{"column": name} | entry for entry in entries]
        except _UnusableError as reason:
            left_out[name] = str(reason)
    _report_left_out(prior, left_out, any_kept=bool(inputs))
    return inputs, left_out


def how_to_read(
    table: Table,
    at: int,
    quantities: Quantities,
    declared: Mapping[str, Any],
    *,
    unit: str,
    others: set[Notation],
) -> dict[str, Any]:
    """The notation that is declared, or that the column shows, or that all ``others`` show."""
    key, column = NOTATIONS[quantities.kind][0], table.columns[at]
    choices = (declared[key], quantities.shown(), next(iter(others)) if len(others) == 1 else None)
    notation = next((choice for choice in choices if choice is not None), None)
    if quantities.kind == "date":
        return {key: notation, "first_year": declared["first_year"]}
    # Commas as delimiters go with decimal points. Semicolons are a sign of decimal commas.
    plain = table.delimiter != ";" and not others and not column.matches(r"\d,\d").any()
    percent = 2 * column.matches("%").sum() > np.isfinite(quantities.values()).sum()
    reading = {key: notation or ("." if plain or table.delimiter == "," else None)}
    return reading | {"percent": bool(percent)} | ({"unit": unit} if unit else {})


def shared_unit(counts: Counter[str]) -> str:
    """The ``mm`` of a column such as ``39.1 mm``, or nothing."""
    distinct = [cell for cell in counts if not lacks_quantity(cell)]
    units = Counter(match[1] for match in map(_WITH_UNIT.fullmatch, distinct) if match)
    return next((unit for unit, count in units.items() if count > max(0.9 * len(distinct), 5)), "")


def _kind_and_unit(column: Column, declared: str | None) -> tuple[str, str]:
    if declared in (None, "number") and column.vector_length():
        return "vector", ""
    sample = column.take(slice(_SAMPLE))
    counts = sample.counts()
    if all(map(is_missing, counts)):
        # A sparse column may have its few values further down.
        sample = column.take(~column.map(is_missing))
        if not (counts := sample.counts()):
            return "empty", ""
    if (unit := shared_unit(counts)) or declared:
        return declared or "number", unit
    filled = [count for cell, count in counts.items() if not lacks_quantity(cell)]
    # Among few values, "1", "2" and "3 or more" are categories. Among many, text is a stray note.
    needed = (0.5 if len(filled) > 20 else 0.9) * sum(filled)
    fits = (k for k in NOTATIONS if np.isfinite(Quantities.of(sample, k).values()).sum() > needed)
    return next(fits, "category"), ""


def _category_entry(name: str, column: Column, kind: str, *, declared: bool) -> Input:
    exact = kind == "exact_category"
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    variants = []
    for cell, count in column.counts().items():
        if not is_missing(cell):
            counts[key := cell if exact else value_key(cell)] += count
            if (first := spellings.setdefault(key, cell)) != cell:
                variants.append(sorted((first, cell)))
    if max(counts.values()) == len(column):
        raise _UnusableError("constant")
    # A value seen once teaches nothing that carries over, so it shares code 0 with unseen ones.
    repeated = [value for value, count in counts.items() if count > 1 or declared]
    if not declared:
        wordy = np.median([len(value.split()) for value in counts]) >= 4
        sparse, varied = 2 * counts.total() < len(column), 3 * len(repeated) <= 2 * len(counts)
        if wordy and len(counts) > 1 and (sparse or varied):
            raise _UnusableError("free text")
        if not repeated or len(counts) > max(counts.total() / 2, 10):
            raise _UnusableError("an identifier or free text")
    if variants:
        log.warning(
            f"{variants[0][0]!r} and {variants[0][1]!r} are one category of {name!r}. If they "
            "differ, declare the column an exact_category in data.kinds."
        )
    values = sorted(sorted(repeated, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES])
    return {"kind": "category", "values": values} | ({"exact": True} if exact else {})


def _vector_entries(column: Column) -> list[Input]:
    length = column.vector_length()
    return [
        entry | {"element": element, "length": length}
        for element, values in enumerate(column.vectors(length).T)
        for entry in _quantity_entries("number", values.astype(np.float64))
    ]


def _quantity_entries(kind: str, values: np.ndarray) -> list[Input]:
    known = values[~np.isnan(values)]
    entries = [{"kind": kind, **_scaling(known)}] if len(known) and np.ptp(known) else []
    return entries + [{"kind": "missing", "of": kind}] * (len(known) < len(values))


def _is_id(name: str, values: np.ndarray, file_rows: int) -> bool:
    known = values[~np.isnan(values)]
    if (known % 1).any():
        return False
    distinct = len(np.unique(known))
    if _IDENTIFIER_NAME.search(name):
        return distinct > max(len(known) / 2, 10)
    # A running number: a measurement with so narrow a range would have repeated by now.
    return bool(distinct == len(known) and np.ptp(known) < min(2 * file_rows, distinct**2 / 12))


def _scaling(values: np.ndarray) -> Input:
    """The constants of ``(asinh((x - median) / spread) - mean) / std``, and the offset of x.

    ``quantiles`` are those of the asinh.
    """
    median = float(np.median(values))
    distances = np.abs(values - median)
    # Zeros are left out so that a column that is mostly one value still has a spread.
    spread = max(float(np.median(distances[distances > 0])), 1 / LARGEST)
    # float32 has seven digits, which a timestamp would spend on the part that never changes.
    offset = median if abs(median) > 1000 * spread else 0.0
    squashed = np.arcsinh((values - median) / spread)
    # Libraries differ in asinh's last digit, and the description should not.
    mean, std = round(float(squashed.mean()), 6), max(round(float(squashed.std()), 6), 1e-6)
    scale = {"median": median - offset, "spread": spread, "mean": mean, "std": std}
    quantiles = np.unique(np.quantile(squashed, np.linspace(0, 1, BINS + 1)).round(4)).tolist()
    return {"offset": offset, **scale, "quantiles": quantiles if len(quantiles) > 2 else []}


def _report_left_out(prior: Table, left_out: dict[str, str], *, any_kept: bool) -> None:
    reasons = [f"{name!r} ({reason})" for name, reason in left_out.items()]
    summary = ", ".join(reasons[:10]) + (f" and {len(reasons) - 10} more" if reasons[10:] else "")
    texts = [name for name, reason in left_out.items() if "free text" in reason]
    pointer = f" To learn from {texts[0]!r} as text, use data=text with model=hf." if texts else ""
    if not any_kept:
        raise PACBayesError(
            f"No column of {prior.source} is left to learn from in its {len(prior)} prior rows: "
            f"{summary or 'all are dropped'}. Add rows, or check data.drop and data.kinds.{pointer}"
        )
    if left_out:
        log.warning(
            f"Left out, going by the prior rows: {summary}. To keep an identifier or text, "
            f"declare it in data.kinds.{pointer}"
        )
