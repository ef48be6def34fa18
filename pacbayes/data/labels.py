"""Class names and subjects, and the matching of rows to them, for every reader of users' data."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pacbayes.certificate.digests import bytes_digest
from pacbayes.data.tables.cells import as_written, clean, is_missing, read_number, value_key
from pacbayes.data.tables.table import Column
from pacbayes.support.errors import PACBayesError, listing

log = logging.getLogger(__name__)

MIN_ROWS = 10

Place = Callable[[int], str]
"""Says where a row is, for messages."""


def check_enough(labels: Column, *, source: str) -> None:
    if len(labels) < MIN_ROWS:
        raise PACBayesError(
            f"Too few rows: {source} gives {len(labels)} with a label, and a certificate needs at "
            f"least {MIN_ROWS}. A useful one takes hundreds."
        )


def find_classes(labels: Column, *, source: str) -> tuple[str, ...]:
    """The class names, each in its commonest spelling, in an order that ignores rows and case."""
    check_enough(labels, source=source)
    counts = labels.counts(as_written)
    names: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        names.setdefault(_key(label), label)
    if len(names) < 2:
        merged = f" ({listing(sorted(counts))} count as one)" if len(counts) > 1 else ""
        raise PACBayesError(
            f"There is only one class, {labels[0]!r}, in {source}{merged}. A classifier needs rows "
            "of at least two."
        )
    return tuple(names[key] for key in sorted(names, key=_order))


def check_discrete(classes: Sequence[str], *, rows: int, source: str) -> None:
    """Refuse labels that measure or identify rows, where they should sort them into classes."""
    values = [read_number(clean(name))[0] for name in classes]
    numbers = [value for value in values if not math.isnan(value)]
    count, mostly_unique = len(classes), 2 * len(classes) > rows
    if len(numbers) > 0.9 * count:
        if all(number.is_integer() for number in numbers):
            numbered_classes = min(numbers) in (0, 1) and max(numbers) <= 1.1 * count
            continuous = count > 50 and not numbered_classes
        else:
            continuous = count > 20
        if continuous or mostly_unique:
            raise PACBayesError(
                f"The label in {source} looks continuous: {count} different numbers, from "
                f"{min(numbers):g} to {max(numbers):g}. To predict a number, set "
                "risk=absolute_error, squared_error or within. Or group the values into classes."
            )
    if mostly_unique:
        raise PACBayesError(
            f"The label in {source} has {count} different values in {rows} rows, like an "
            "identifier or free text. Choose a label whose classes repeat."
        )


def encode_labels(labels: Column, classes: Sequence[str], *, place: Place) -> np.ndarray:
    """Each label's position in ``classes``."""
    exact = {name: position for position, name in enumerate(classes)}
    exact = {clean(name): position for name, position in exact.items()} | exact
    # Declared classes may differ in letter case alone, and must then be spelt exactly.
    keys = Counter(map(_key, classes))
    loose = {_key(name): position for name, position in exact.items() if keys[_key(name)] == 1}
    names = list(map(as_written, labels.texts()))
    found = [exact.get(n, exact.get(clean(n), loose.get(_key(n), -1))) for n in names]
    codes = np.array(found, np.int64)[labels.codes]
    if codes[row := int(codes.argmin())] < 0:
        raise PACBayesError(
            f"The label {labels[row]!r} ({place(row)}) is not one of the training classes, "
            f"{listing(classes, limit=10)}. Correct it, or add training rows of that class."
        )
    if respelt := [at for at, code in enumerate(found) if names[at] != classes[code]]:
        log.warning(
            f"Matched the label(s) {listing([names[at] for at in respelt])} to "
            f"{listing([classes[found[at]] for at in respelt])}, first at "
            f"{place(int((labels.codes == respelt[0]).argmax()))}."
        )
    return codes


def encode_groups(
    subjects: Column, *, place: Place, training: np.ndarray | None = None
) -> np.ndarray:
    """A number for each row's subject. A test file may have none of the ``training`` subjects."""
    if (missing := subjects.map(is_missing)).any():
        raise PACBayesError(
            f"No subject is named at {place(int(missing.argmax()))}. Give it one, or remove it."
        )
    groups = group_ids(map(_key, subjects.texts()))[subjects.codes]
    if training is not None and (shared := np.isin(groups, training)).any():
        raise PACBayesError(
            f"The test rows share the subject(s) {listing(list(subjects.take(shared).texts()))} "
            f"with the training rows, first at {place(int(shared.argmax()))}. Keep each subject on "
            "one side, or leave out data.test_path to have whole subjects held out."
        )
    return groups


def group_ids(names: Iterable[str]) -> np.ndarray:
    """A number for each subject's name that is the same in every file."""
    texts, index = np.unique(np.array(list(names)), return_inverse=True)
    return np.array([int(bytes_digest(t.encode())[:15], 16) for t in texts], np.int64)[index]


def first_rows(labels: Column) -> dict[str, int]:
    """For each label as it is written, the first row that has it."""
    codes, rows = np.unique(labels.codes, return_index=True)
    return {labels[row]: row for row in rows.tolist()} if len(codes) <= 10_000 else {}


def _key(label: str) -> str:
    return value_key(clean(label))


def _order(key: str) -> tuple[float, str]:
    """Numbers go by value, so that class 10 follows class 9."""
    number = read_number(key)[0]
    return math.inf if math.isnan(number) else number, key
