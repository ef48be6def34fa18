"""Another model's answers and scores, as the outputs that a risk reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pacbayes.data.labels import match_labels
from pacbayes.data.tables.cells import as_written, is_missing
from pacbayes.data.tables.files import read_frame
from pacbayes.data.tables.quantities import Quantities
from pacbayes.data.tables.table import Column, Table
from pacbayes.data.tables.targets import label_notation
from pacbayes.risks import Risk
from pacbayes.risks.decisions import LEAST_CONFIDENCE, LEAST_PROBABILITY
from pacbayes.support.errors import PACBayesError, listing, users_code

NO_NUMBER = 1e30
"""Stands for a regression's answer that is no number, and so gets the largest loss."""
ROUNDED_SUM = 0.015
"""How far rounding may take the sum of a row's probabilities from 1."""


def file_outputs(
    table: Table,
    answers: Mapping[str, Any],
    risk: Risk,
    classes: Sequence[str],
    description: Mapping[str, Any],
) -> np.ndarray:
    """From the columns that ``answers`` names as ``prediction`` and ``score``."""
    named = answers["prediction"]
    guess = None if named is None else table.find(named, option="--prediction")
    at = [table.find(name, option="--score") for name in answers["score"]]
    scores = np.array([_numbers(table, column) for column in at]).reshape(len(at), len(table)).T
    if risk.regression:
        if guess is None or len(at) > risk.reads_scores:
            raise PACBayesError(
                f"risk={risk.name} needs --prediction. Only an interval also takes one --score, "
                "which is each row's spread."
            )
        centre = _regression(_numbers(table, guess, description["label_notation"]["decimal"]))
        _check_cells(table, at, scores > 0, "is no spread. --score takes numbers above 0 here.")
        return np.hstack([centre, centre - scores, centre + scores])
    risk = risk.settled(classes, np.empty(0), named=True)
    if guess is not None and not risk.of("prior").reads_scores:
        return _one_hot(table.columns[guess], classes)
    within = (scores >= 0) & (scores <= 1)
    _check_cells(table, at, within, "is no probability. --score takes numbers from 0 to 1.")
    names = [table.names[column] for column in at]
    if len(at) == 1 and len(classes) == 2:
        own = max(match_labels([names[0], names[0].partition("_")[2]], classes))
        scores = _both(scores, risk.positive_label if own < 0 else own)
    elif len(at) > 1:
        scores = scores[:, _order(names, classes)]
    if at and guess is not None and risk.abstains:
        # The answer gets the highest probability. The rest is spread too thinly to overtake it.
        sure = scores.max(1, keepdims=True).clip(min=0.999 * LEAST_CONFIDENCE)
        spare, chosen = round(1 / LEAST_CONFIDENCE), _one_hot(table.columns[guess], classes) * sure
        return _log(np.hstack([chosen, np.repeat((1 - sure) / spare, spare, axis=1)]), risk)
    if scores.shape[1] > 1:
        return _log(scores, risk)
    other = "" if risk.of("prior").reads_scores else "--prediction or "
    raise PACBayesError(
        f"risk={risk.name} needs {other}--score: a column of probabilities for each class or, of "
        "two classes, for the positive one."
    )


def model_classes(model: Any, labels: Column) -> list[str] | None:
    """The model's own classes if it lists them, followed by any other labels."""
    if (own := _own_classes(model)) is None:
        return None
    names, written = list(_column(own).map(as_written, object)), list(labels.texts())
    others = zip(written, match_labels(written, names), strict=True)
    return names + [name for name, code in others if code < 0 and not is_missing(name.strip())]


def model_outputs(model: Any, inputs: Any, risk: Risk, classes: Sequence[str]) -> np.ndarray:
    """A row of scores is taken for probabilities, in the order of ``classes``."""
    risk = risk if risk.regression else risk.settled(classes, np.empty(0), named=True)
    scored = not risk.regression and risk.of("prior").reads_scores
    methods = ("predict_proba", "__call__", "predict")[:: 1 if scored else -1]
    method = next((getattr(model, name) for name in methods if hasattr(model, name)), None)
    if method is None:
        raise PACBayesError(f"{type(model).__name__} has no predict or predict_proba to call.")
    with users_code("The model failed on these rows"):
        answers = method(inputs)
        answers = np.asarray(answers, dtype=object if isinstance(answers, list) else None)
    answers = answers.reshape(len(answers), -1)
    if risk.regression:
        return _regression(np.where(answers == None, np.nan, answers).astype(float))  # noqa: E711
    try:
        scores = answers.astype(np.float64)
    except (TypeError, ValueError):
        scores = np.full((1, 1), np.nan)
    own, within = _own_classes(model), ((scores >= 0) & (scores <= 1)).all()
    if answers.shape[1] == 1:
        hard, floats = _one_hot(_column(answers[:, 0]), classes), isinstance(answers.item(0), float)
        one_score = floats and within and len(classes) == 2 and own is None
        if not (scored or (one_score and hard[:, -1].any())):
            return hard
        scores = _both(scores, risk.positive_label) if one_score else scores
    listed = len(classes if own is None else own)
    if scores.shape[1] != listed or not within:
        raise PACBayesError(
            f"risk={risk.name} needs a probability for each of the classes {listing(classes)}, and "
            f"the model gave {answers[0].tolist()!r:.80} for a row. Give it a predict_proba."
        )
    return _log(np.pad(scores, ((0, 0), (0, len(classes) - listed))), risk)


def _own_classes(model: Any) -> Any:
    return getattr(getattr(model, "__self__", model), "classes_", None)


def _check_cells(table: Table, at: Sequence[int], good: np.ndarray, fault: str) -> None:
    if len(bad := np.argwhere(~good)):
        raise PACBayesError(f"{table.cell(bad[0][0], at[bad[0][1]])} {fault}")


def _both(scores: np.ndarray, label: int) -> np.ndarray:
    """The probabilities of two classes, from that of ``label``."""
    return np.where(np.arange(2) == label, scores, 1 - scores)


def _column(values: Any) -> Column:
    return read_frame(np.asarray(values)).columns[0]


def _numbers(table: Table, at: int, decimal: str | None = None) -> np.ndarray:
    notation = label_notation(table, at, decimal)
    numbers = Quantities.of(table.columns[at], "number", unit=notation.get("unit", ""))
    return numbers.settled(notation["decimal"], table, at)


def _regression(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(numbers), numbers, NO_NUMBER).reshape(len(numbers), -1)


def _one_hot(answers: Column, classes: Sequence[str]) -> np.ndarray:
    """An answer that is no class gets a last column of its own, and so counts as wrong."""
    codes = np.array(match_labels(list(answers.texts()), classes))[answers.codes]
    return np.eye(len(classes) + 1)[codes]


def _log(probabilities: np.ndarray, risk: Risk) -> np.ndarray:
    """A softmax would scale other scores, and the claim would not be about them as they stand."""
    sums = probabilities.sum(1)
    if (risk.needs_logits or risk.decision) and (off := abs(sums - 1) > ROUNDED_SUM).any():
        raise PACBayesError(
            f"risk={risk.name} needs probabilities that add up to 1, and a row's add up to "
            f"{sums[off][0]:.3g}. Give every class's, with more digits, or divide by their sum."
        )
    return np.log(np.maximum(probabilities, LEAST_PROBABILITY))


def _order(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Each class's column, which is named after it, as in ``cat`` or ``p_cat``."""
    for prefix in (names[0][:size] for size in range(len(names[0]))):
        codes = match_labels([name.removeprefix(prefix) for name in names], classes)
        if set(codes) >= set(range(len(classes))):
            return sorted(range(len(names)), key=lambda at: codes[at] % (len(classes) + 1))
    raise PACBayesError(
        f"--score names {listing(names)}, but needs a column for each of the classes "
        f"{listing(classes)}, named after it as in p_{classes[0]}."
    )
