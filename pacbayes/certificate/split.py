"""Which row goes where: a function of the units' count, a fraction and a seed alone."""

import math
from collections.abc import Iterable

import numpy as np

from pacbayes.certificate.digests import bytes_digest
from pacbayes.support.errors import PACBayesError


def prior_count(*, rows: int, fraction: float) -> int:
    """How many of ``rows`` training rows go to the prior."""
    # The nudge keeps 0.7 * 60000 from landing on 41999.
    return math.floor(rows * fraction + 1e-9)


def seed_from_labels(labels: np.ndarray) -> int:
    """The default split seed for users' data. A hash stands in for a fresh draw.

    With one seed for everyone, all files that are sorted by class would share one split's luck.
    """
    return int(bytes_digest(np.asarray(labels, dtype="<f8").tobytes())[:8], 16)


def group_ids(names: Iterable[object]) -> np.ndarray:
    """A number for each subject's name that is the same in every file."""
    texts, index = np.unique(np.array([str(name) for name in names]), return_inverse=True)
    return np.array([int(bytes_digest(t.encode())[:15], 16) for t in texts], np.int64)[index]


def number_groups(groups: np.ndarray) -> np.ndarray:
    """Each row's subject as 0, 1, …, in order of first appearance, whatever they were called."""
    _, first, index = np.unique(groups, return_index=True, return_inverse=True)
    return first.argsort().argsort()[index].astype(np.int64)


def split_indices(
    *, rows: int, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the prior rows and of the bound rows. With ``groups``, subjects are split."""
    if not 0 <= fraction < 1:
        raise PACBayesError(f"prior.fraction must be at least 0 and below 1, not {fraction}.")
    units, name = (rows, "rows") if groups is None else (len(np.unique(groups)), "subjects")
    count = prior_count(rows=units, fraction=fraction)
    if units - count < 2 or (fraction > 0 and count < 2):
        raise PACBayesError(
            f"Too few {name}: {units} at prior.fraction={fraction} leave {count} for the prior and "
            f"{units - count} for the bound, and each needs at least 2."
        )
    return _divide(_shuffled(units, seed, stream=0), count, groups)


def holdout_indices(
    *, rows: int, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the training rows and of the rows set aside for testing, in file order."""
    if not 0 <= fraction < 1:
        raise PACBayesError(f"data.test_fraction must be at least 0 and below 1, not {fraction}.")
    units = rows if groups is None else len(np.unique(groups))
    count = prior_count(rows=units, fraction=fraction)
    test, train = _divide(_shuffled(units, seed, stream=1), count, groups)
    return np.sort(train), np.sort(test)


def _divide(
    order: np.ndarray, count: int, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the first ``count`` units of ``order``, and of the rest, unit after unit."""
    if groups is not None:
        places = order.argsort()[number_groups(groups)]
        order, count = places.argsort(kind="stable"), int((places < count).sum())
    return order[:count], order[count:]


def _shuffled(rows: int, seed: int, *, stream: int) -> np.ndarray:
    if not 0 <= seed < 2**32:
        raise PACBayesError(f"split_seed must be between 0 and 2**32 - 1, not {seed}.")
    # NumPy has frozen RandomState's stream, so a stored recipe gives the same split for ever.
    return np.random.RandomState([seed, stream]).permutation(rows).astype(np.int64)
