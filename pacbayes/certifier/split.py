"""The division of the training rows into prior rows and bound rows."""

from dataclasses import asdict
from typing import Any

from pacbayes.certificate.digests import split_digest
from pacbayes.certificate.record import SplitRecord
from pacbayes.certificate.split import seed_from_labels, split_indices
from pacbayes.certifier.rows import check_finite
from pacbayes.data.datasets import as_rows
from pacbayes.support.errors import PACBayesError


class Split:
    """The training rows, divided into those that may shape the prior and those of the bound.

    Which row goes where depends on the row count, ``fraction`` and ``seed`` alone: stratifying
    would read the labels.

    Args:
        dataset: ``(inputs, labels)``, or a Dataset of such pairs.
        fraction: the prior's share. Use 0 for a data-free or a private prior.
        seed: fixes the division. By default it is a digest of the labels.
        groups: each row's subject. Whole subjects are then divided.

    Attributes:
        prior_rows: the prior's rows: a Dataset, whose ``inputs`` and ``labels`` can also be indexed
            by batch.
        bound_rows: the others, likewise. The posterior may train on them.
    """

    def __init__(
        self, dataset: Any, *, fraction: float = 0.5, seed: int | None = None, groups: Any = None
    ) -> None:
        rows = as_rows(dataset, groups)
        check_finite(rows.inputs, "training")
        self.fraction = float(fraction)
        self.seed = seed_from_labels(rows.labels.numpy()) if seed is None else int(seed)
        subjects = None if rows.groups is None else rows.groups.numpy()
        prior, bound = split_indices(
            rows=len(rows), fraction=fraction, seed=self.seed, groups=subjects
        )
        self.rows = len(rows)
        self.groups = None if rows.groups is None else len(rows.groups.unique())
        self.prior_rows, self.bound_rows = rows.take(prior), rows.take(bound)
        self.prior_digest, self.bound_digest = self.prior_rows.digest(), self.bound_rows.digest()

    def check(self) -> None:
        """Refuse if the rows are no longer those that were split."""
        now = self.prior_rows.digest(), self.bound_rows.digest()
        if now != (self.prior_digest, self.bound_digest):
            raise PACBayesError(
                "The Split's rows were changed or reshuffled after it was made, so the prior may "
                "have seen the bound rows. Make a new Split and learn a new prior."
            )

    @property
    def n(self) -> int:
        """The number of bound rows or, with groups, of bound subjects."""
        subjects = self.bound_rows.groups
        return len(self.bound_rows if subjects is None else subjects.unique())

    @property
    def record(self) -> SplitRecord:
        """The split's recipe, as the certificate holds it."""
        return SplitRecord(
            rows=self.rows, fraction=self.fraction, seed=self.seed, groups=self.groups
        )

    @property
    def digest(self) -> str:
        """The SHA-256 of that recipe."""
        return split_digest(**asdict(self.record))
