"""VC, covering and Rademacher bounds for a two-class linear head on fixed features.

The bias is one more weight, on a feature that is always 1. Scaling the weights or a row changes
no prediction, so both are scaled to length 1. The norm B and the features' radius are then 1
before any row is seen, and only the margin γ has to be paid for.
"""

import math

import numpy as np
import torch

from pacbayes.bounds.checks import nudge_up
from pacbayes.bounds.classical import covering_term, rademacher_term, vc_term
from pacbayes.certifier.rows import Rows, chunks
from pacbayes.report.comparison import ComparisonRow
from pacbayes.runs.predictors import Predictors
from pacbayes.wording.sentences import PREDICTORS

MARGINS = tuple(2 ** (-step / 2) for step in range(20))
RADII = tuple(2 ** (-step / 2) for step in range(60))
LINEAR_METHODS = ("VC", "covering numbers", "Rademacher")
MEAN = PREDICTORS["mean"]


def linear_bounds(predictors: Predictors, rows: Rows, *, delta: float) -> list[ComparisonRow]:
    """``rows`` hold the stem's outputs, which must not have been shaped by these rows."""
    cut = predictors.prior.cut
    if predictors.prior.family != "gaussian":
        return _refusals("needs prior.family=gaussian")
    if not cut.head_only:
        return _refusals("needs a linear model, or a linear head on fixed features")
    head: dict[str, torch.Tensor] = dict(cut.body.named_parameters())
    head |= {cut.names[name]: mean for name, mean in predictors.gaussians.means.items()}
    weight = head["0.weight"].double()
    if len(weight) != 2:
        return _refusals(f"needs two classes, not {len(weight)}")
    bias = head.get("0.bias", torch.zeros(2)).double()
    normal = torch.cat([weight[1] - weight[0], (bias[1] - bias[0])[None]])
    margins, size = unit_margins(normal.detach().numpy(), rows), len(normal)
    return [
        vc_bound(margins, size=size, delta=delta),
        covering_bound(margins, size=size, delta=delta),
        rademacher_bound(margins, delta=delta),
    ]


def unit_margins(normal: np.ndarray, rows: Rows) -> np.ndarray:
    """The cosine between each row and ``normal``, whose last entry is the bias. Right is > 0."""
    direction = normal / (np.linalg.norm(normal) or 1.0)
    cosines = []
    for batch in chunks(rows.inputs):
        x = np.column_stack([batch.double().numpy(), np.ones(len(batch))])
        cosines.append(x @ direction / np.linalg.norm(x, axis=1))
    return np.concatenate(cosines) * (2 * rows.labels.numpy() - 1)


def vc_bound(margins: np.ndarray, *, size: int, delta: float) -> ComparisonRow:
    """``size`` counts the weights and the bias, and is the VC dimension."""
    if len(margins) <= size:
        reason = f"needs more rows than the VC dimension, {size:,}"
        return ComparisonRow.not_applicable("VC", reason)
    bound = np.mean(margins <= 0) + vc_term(h=size, m=len(margins), delta=delta)
    return ComparisonRow.bound("VC", MEAN, nudge_up(bound), f"VC dimension {size:,}")


def covering_bound(margins: np.ndarray, *, size: int, delta: float) -> ComparisonRow:
    """(1 + 2/ε)^size balls of radius ε cover the unit ball, and so its functions on unit rows."""

    def term(margin: float, radius: float) -> float:
        return covering_term(
            log_cover=size * math.log1p(2 / radius),
            radius=radius,
            lipschitz=1 / margin,
            m=len(margins),
            delta=delta / len(MARGINS),
        )

    # The best radius follows from γ and the counts alone, so choosing it costs no δ.
    terms = [min(term(margin, radius) for radius in RADII) for margin in MARGINS]
    return _best_margin("covering numbers", margins, terms)


def rademacher_bound(margins: np.ndarray, *, delta: float) -> ComparisonRow:
    """Any m unit rows have complexity at most 1/(γ√m), so that bounds the expected one too."""
    m, share = len(margins), delta / len(MARGINS)
    terms = [
        rademacher_term(complexity=1 / (margin * math.sqrt(m)), empirical=False, m=m, delta=share)
        for margin in MARGINS
    ]
    return _best_margin("Rademacher", margins, terms)


def _best_margin(method: str, margins: np.ndarray, terms: list[float]) -> ComparisonRow:
    """The terms are added to the ramp loss, which is Lipschitz and never below the 0-1 loss."""
    ramps = [float(np.clip(1 - margins / margin, 0, 1).mean()) for margin in MARGINS]
    best = int(np.argmin(np.add(ramps, terms)))
    note = (
        f"ramp loss {ramps[best]:.4f} at margin {MARGINS[best]:.3g}, one of {len(MARGINS)} paid for"
    )
    return ComparisonRow.bound(method, MEAN, nudge_up(ramps[best] + terms[best]), note)


def _refusals(reason: str) -> list[ComparisonRow]:
    return [ComparisonRow.not_applicable(m, reason) for m in LINEAR_METHODS]
