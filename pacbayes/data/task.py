"""What every reader returns."""

from dataclasses import dataclass
from typing import Any

from pacbayes.certificate.record import Caveat
from pacbayes.certificate.split import holdout_indices, seed_from_labels
from pacbayes.certifier.rows import Inputs, Rows


@dataclass(frozen=True)
class Task:
    """Rows to learn from. ``classes`` is empty if the labels are numbers to predict.

    ``description`` is plain JSON, saved with the run as ``inputs.json``, and is all that is needed
    to read new inputs the way these were read. It has ``kind`` (``image``, ``array`` or ``table``),
    ``shape`` and ``dtype`` of one row, and whatever its kind adds. Images are float32 C×H×W in
    [0, 1].

    ``train`` must be split with ``split_seed``, and at ``encoder_fraction`` if there is one: an
    encoder was fitted on the prior rows of that split.
    """

    train: Rows
    test: Rows | None
    classes: tuple[str, ...]
    description: dict[str, Any]
    unlabelled: Inputs | None = None
    split_seed: int = 0
    encoder_fraction: float | None = None
    caveats: tuple[Caveat, ...] = ()


def divided_task(
    rows: Rows,
    classes: tuple[str, ...],
    description: dict[str, Any],
    *,
    test_fraction: float,
    split_seed: int | None,
) -> Task:
    """A task with some of ``rows``, or of their subjects, held out for testing."""
    seed = seed_from_labels(rows.labels.numpy()) if split_seed is None else split_seed
    groups = None if rows.groups is None else rows.groups.numpy()
    train, test = holdout_indices(rows=len(rows), fraction=test_fraction, seed=seed, groups=groups)
    held_out = rows.take(test) if len(test) else None
    return Task(rows.take(train), held_out, classes, description, split_seed=seed)


def describe(kind: str, inputs: Inputs) -> dict[str, Any]:
    """The part of a description that every kind shares."""
    example = inputs[:1]
    dtype = str(example.dtype).removeprefix("torch.")
    return {"kind": kind, "shape": list(example.shape[1:]), "dtype": dtype}
