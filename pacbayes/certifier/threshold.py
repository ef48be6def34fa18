"""A limit on misses: a threshold at an order statistic of the positives' scores.

The threshold has seen bound rows. It belongs to the hold-out claim alone, and enters no prior.
"""

import torch
from torch import Tensor, nn

from pacbayes.bounds.binomial import positives_needed
from pacbayes.certificate.budget import Budget
from pacbayes.certificate.parts import misses_within
from pacbayes.certificate.risks import ClassError, Risk
from pacbayes.support.errors import PACBayesError


class Threshold(nn.Module):
    """Lowers the positive class's logit, so that it wins from that margin on."""

    shift: Tensor

    def __init__(self, risk: Risk, threshold: float) -> None:
        super().__init__()
        assert isinstance(risk, ClassError)
        self.register_buffer("shift", threshold * torch.eye(2)[risk.positive_label])

    def forward(self, logits: Tensor) -> Tensor:
        return logits - self.shift


def misses_allowed(risk: ClassError, positives: int, budget: Budget) -> int:
    """How many of the positive bound rows may be missed, or a refusal."""
    assert risk.max_miss
    if (misses := misses_within(risk, positives, budget)) is None:
        needed = positives_needed(limit=risk.max_miss, delta=budget.holdout / 2)
        raise PACBayesError(
            f"risk.max_miss={risk.max_miss} takes at least {needed} bound rows of the class "
            f"{risk.positive!r}, and there are {positives}. Add such rows, lower "
            "data.test_fraction or prior.fraction, or raise the limit."
        )
    return misses


def find_threshold(risk: ClassError, positive_logits: Tensor, misses: int) -> float:
    """The threshold that misses at most ``misses`` of these rows. It has seen no other row."""
    logits, label = positive_logits.double(), risk.positive_label
    score = (logits[:, label] - logits[:, 1 - label]).kthvalue(misses + 1).values
    # A little lower, so that ties are flagged however the network's arithmetic rounds.
    return float((score - 1e-5 * logits.abs().max().clamp(min=1e-3)).float())
