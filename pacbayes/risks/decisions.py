"""Risks with a threshold that the bound rows set. It belongs to the hold-out claim alone."""

from collections.abc import Sequence

import numpy as np

from pacbayes.bounds.binomial import allowed_misses, positives_needed
from pacbayes.risks.base import Array, Decision, Rate, Readings, like
from pacbayes.support.errors import PACBayesError


class Alarms(Decision):
    """``ClassError`` with a limit on misses (Tong, Feng and Li 2018)."""

    name: str = "alarms"
    classes: tuple[str, ...]
    positive: int
    max_miss: float

    @property
    def rates(self) -> tuple[Rate, ...]:
        # The threshold never saw the negative rows, so their bound pays nothing for it.
        misses = Rate(self.classes[self.positive], 0.5, limit=self.max_miss, order_statistic=True)
        alarms = Rate(self.classes[1 - self.positive], 0.5)
        return (alarms, misses) if self.positive else (misses, alarms)

    def losses(self, outputs: Array, labels: Array) -> Array:
        return outputs.argmax(1) != labels

    def masks(self, labels: np.ndarray) -> list[np.ndarray]:
        return [labels == 0, labels == 1]

    def shape_problem(self, shape: Sequence[int], classes: int) -> str | None:
        problem = f"it gives {shape[-1]} logits, and the threshold of risk.max_miss needs two"
        return None if tuple(shape[1:]) == (2,) else problem

    def check_enough(self, labels: np.ndarray, delta: float) -> None:
        self._misses_allowed(int((labels == self.positive).sum()), delta)

    def choose(self, readings: Readings, delta: float) -> tuple[float, ...]:
        thresholds = []
        for outputs, labels in readings:
            logits = outputs[labels == self.positive].astype(np.float64)
            scores = np.sort(logits[:, self.positive] - logits[:, 1 - self.positive])
            # A little lower, so that ties are flagged however the network's arithmetic rounds.
            margin = 1e-5 * np.abs(logits).max(initial=1e-3)
            thresholds.append(scores[self._misses_allowed(len(scores), delta)] - margin)
        return (float(np.float32(min(thresholds))),)

    def decide(self, outputs: Array, thresholds: Sequence[float]) -> Array:
        """Lowers the positive class's logit, so that it wins from that margin on."""
        return outputs - like(thresholds[0] * np.eye(2)[self.positive], outputs, outputs.dtype)

    def _misses_allowed(self, positives: int, delta: float) -> int:
        misses = allowed_misses(positives=positives, limit=self.max_miss, delta=delta / 2)
        if misses is None:
            needed = positives_needed(limit=self.max_miss, delta=delta / 2)
            raise PACBayesError(
                f"risk.max_miss={self.max_miss} takes at least {needed} bound rows of the class "
                f"{self.classes[self.positive]!r}, and there are {positives}. Add such rows, lower "
                "data.test_fraction or prior.fraction, or raise the limit."
            )
        return misses
