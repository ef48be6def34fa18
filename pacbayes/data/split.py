"""Rows from Python as a task, and the public ``Split``."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pacbayes.certificate.record import Certificate, Duplicates
from pacbayes.certificate.split import Sample, Task
from pacbayes.certifier.split import SealedSplit
from pacbayes.data.datasets import as_inputs, as_rows
from pacbayes.data.inputs import encode_inputs
from pacbayes.data.labels import encode_labels
from pacbayes.data.packing import numbered_pairs
from pacbayes.support.errors import PACBayesError


class Split(SealedSplit):
    """The training rows, divided into those that may shape the prior and those of the bound.

    The division is not stratified, since that would read the labels.

    Args:
        dataset: ``(inputs, labels)``, or a Dataset of such pairs.
        fraction: the prior's share. Use 0 for a data-free or a private prior.
        seed: fixes the division. By default it is a digest of the labels and inputs.
        groups: each row's subject. Whole subjects are then divided.
        duplicates: ``"natural"`` or ``"copies"``. By default the claims hold in either case.
        time: each row's time, or ``True`` for the rows' order. The prior gets the earliest rows.

    Attributes:
        prior_rows: the prior's rows: a Dataset, whose ``inputs`` and ``labels`` can also be indexed
            by batch.
        bound_rows: the others, likewise. The posterior may train on them.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        fraction: float | Callable[[int], float] = 0.5,
        seed: int | None = None,
        groups: Any = None,
        duplicates: str | None = None,
        time: Any = None,
    ) -> None:
        task = as_task(dataset, groups=groups, seed=seed, duplicates=duplicates, time=time)
        super().__init__(task, fraction if callable(fraction) else lambda rows: fraction)


def split_for(task: Task, prior: Any, *, regression: bool) -> Split:
    """``task``, split as the settings of that ``prior`` say."""
    # A data-free prior takes a table's scaling, or a label's, from a few rows.
    scaled = task.encoder is not None or (
        regression and prior.kind == "random" and prior.fraction is None
    )
    return Split(task, fraction=partial(prior.split_fraction, needs_statistics=scaled))


def certified_split(c: Certificate, task: Task) -> Split:
    """``task``, split as it was for this certificate."""
    task = replace(task, seed=c.split.seed, duplicates=c.split.duplicates)
    return Split(task, fraction=c.split.fraction)


def as_task(
    train: Any,
    test: Any = None,
    unlabelled: Any = None,
    *,
    groups: Any = None,
    test_groups: Any = None,
    seed: Any = None,
    duplicates: str | None = None,
    time: Any = None,
) -> Task:
    """The arguments are those of ``fit``. A reader's ``Task`` passes through."""
    if isinstance(train, Task):
        if any(each is not None for each in (test, unlabelled, groups, seed, duplicates, time)):
            raise PACBayesError("A Task holds its own held-out rows and split. Pass no others.")
        return train
    train, test, unlabelled, description = numbered_pairs(train, test, unlabelled)
    sample = as_rows(train, groups).sample()
    return Task(
        train=replace(sample, times=_times(time, len(sample))),
        test=None if test is None else as_rows(test, test_groups).sample(),
        classes=tuple(description.get("classes", ())),
        description=description,
        unlabelled=None if unlabelled is None else lambda _: as_inputs(unlabelled),
        seed=seed,
        duplicates=reading_of_repeats(duplicates),
    )


def reading_of_repeats(duplicates: Any) -> Duplicates:
    if duplicates not in (None, "natural", "copies"):
        raise PACBayesError(f"data.duplicates={duplicates} must be natural or copies, or unset.")
    return duplicates or "both"


def labelled_rows(rows: Any, description: Mapping[str, Any], groups: Any = None) -> Sample:
    """Further labelled rows, with their inputs read as ``predict`` reads them."""
    if isinstance(rows, tuple) and len(rows) == 2 and description:
        inputs, labels = rows
        plain = {"kind": "array", "shape": np.shape(inputs)[1:], "dtype": "float32"}
        inputs = encode_inputs(inputs, plain | dict(description))
        if (classes := description.get("classes")) and not hasattr(rows[0], "is_cuda"):
            labels = _class_numbers(labels, classes)
        rows = inputs, labels
    return as_rows(rows, groups).sample()


def _class_numbers(labels: Any, classes: list[str]) -> Any:
    from pacbayes.data.tables.files import read_frame

    column = read_frame(np.asarray(labels)).columns[0]
    numbered = np.asarray(labels).dtype.kind in "iu" and not all(c.isdecimal() for c in classes)
    return labels if numbered else encode_labels(column, classes, place="row {}".format)


def _times(time: Any, rows: int) -> np.ndarray | None:
    if time is None or isinstance(time, bool):
        return np.arange(rows, dtype=np.float64) if time else None
    times = np.asarray(time)
    if times.shape != (rows,) or times.dtype.kind not in "iufM" or np.isnan(times).any():
        raise PACBayesError(f"time must be True, or a number or date for each of {rows} rows.")
    return times.astype(np.float64)
