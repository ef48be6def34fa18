"""What training minimises under each risk: the prior's loss and the posterior's surrogate."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pacbayes.certificate.risks import (
    ClassError,
    Cost,
    CrossEntropy,
    Risk,
    SquaredError,
    TopK,
    Within,
)


class FittingLoss(nn.Module):
    """A smooth loss whose minimiser, on enough rows, is the risk's own or close to it."""

    log_shares: Tensor
    gains: Tensor

    def __init__(self, risk: Risk, labels: Tensor) -> None:
        super().__init__()
        self.risk = risk
        self.spread = float(labels.double().std()) or 1.0
        if isinstance(risk, ClassError):
            counts = labels.bincount(minlength=len(risk.classes)) + 0.5
            self.register_buffer("log_shares", (counts / counts.sum()).log(), persistent=False)
        if isinstance(risk, Cost):
            costs = torch.tensor(risk.table)
            gains = costs.amax(dim=1, keepdim=True) - costs
            gains /= gains.sum(dim=1)[labels].mean().clamp(min=1e-12)
            self.register_buffer("gains", gains, persistent=False)

    def forward(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        risk = self.risk
        if risk.regression:
            return self._of_distance((outputs[:, 0] - labels).abs()).mean()
        if isinstance(risk, Cost):
            # Each class's softmax tends to its expected gain, so argmax is the cheapest answer.
            gains = widened(self.gains[labels], outputs)
            return -(gains * outputs.log_softmax(dim=1)).sum(dim=1).mean()
        if isinstance(risk, ClassError):
            # With the classes' shares supplied, the network learns to leave them out. Unlike
            # weights, this does not make a few rare rows most of the gradient (Menon et al. 2021).
            outputs = outputs + widened(self.log_shares, outputs)
        return F.cross_entropy(outputs, labels, label_smoothing=smoothing)

    def _of_distance(self, distance: Tensor) -> Tensor:
        """In units of the labels' spread. Slopes stay above zero beyond a cap or a tolerance."""
        risk, scaled = self.risk, distance / self.spread
        if isinstance(risk, Within):
            return torch.log1p((distance / risk.tolerance).square())
        bend = risk.ceiling / self.spread if isinstance(risk, SquaredError) else 0.05
        return F.huber_loss(scaled, torch.zeros_like(scaled), "none", bend) / min(bend, 1)


def widened(by_class: Tensor, outputs: Tensor) -> Tensor:
    """Values for each class, cut or padded with zeros to match a network's outputs."""
    return F.pad(by_class, (0, outputs.shape[1] - by_class.shape[-1]))


QUADRATURE = torch.tensor(np.array(np.polynomial.hermite_e.hermegauss(12))).float()[..., None]
"""Nodes and weights for the mean of a function of a standard normal number."""
QUADRATURE[1] /= QUADRATURE[1].sum()


def clamped_cross_entropy(logits: Tensor, labels: Tensor, least: float | None = None) -> Tensor:
    """Cross-entropy, cut off at the probability ``least`` and scaled to lie in [0, 1].

    By default the ceiling is low, two nats above guessing, so that the loss is of the error rate's
    size and the objective weighs it against KL as the bound will.
    """
    ceiling = -math.log(least) if least else math.log(logits.shape[1]) + 2
    return (F.cross_entropy(logits.float(), labels, reduction="none") / ceiling).clamp(max=1)


def rescaled(logits: Tensor) -> Tensor:
    """Logits at a fixed spread. The 0-1 loss ignores their scale, so no KL should go into it."""
    centred = logits.float() - logits.float().mean(dim=1, keepdim=True)
    return 2 * centred / (centred.square().mean() + 1e-30).sqrt()


def smooth_zero_one(
    mean: Tensor, std: Tensor, labels: Tensor, quadrature: Tensor = QUADRATURE
) -> Tensor:
    """The chance that independent Gaussian logits pick a wrong class.

    Given the true class's logit, the rivals stay below it independently. That logit is then
    integrated out by Gauss-Hermite quadrature.
    """
    # Rows go last, since only the last dimension is vectorised and classes are often few.
    mean, std, own = mean.float().T.contiguous(), std.float().T.contiguous(), labels[None]
    true = torch.addcmul(mean.gather(0, own), std.gather(0, own), quadrature[0])
    scale = std.reciprocal()
    offset = (-mean * scale).scatter(0, own, math.inf)  # The true class is no rival of its own.
    # Clamped so that no denormal number, which is slow, comes out of the tails.
    gaps = F.hardtanh(torch.addcmul(offset[:, None], true, scale[:, None]), -5, 6)
    wrong = -torch.special.ndtr(gaps).log().sum(dim=0).clamp(min=-40).expm1()
    return (quadrature[1] * wrong).sum(dim=0)


def graded_surrogate(risk: Risk, outputs: Tensor, labels: Tensor, costs: Tensor) -> Tensor:
    """For the risks that are not the 0-1 error: the loss itself, with its steps smoothed.

    ``costs`` is a ``Cost``'s table, on the outputs' device.
    """
    if risk.regression:
        distance = (outputs[:, 0] - labels).abs()
        if isinstance(risk, Within):
            return torch.sigmoid(4 * (distance / risk.tolerance - 1))
        capped = (distance / risk.ceiling).clamp(max=1)
        return capped.square() if isinstance(risk, SquaredError) else capped
    if isinstance(risk, Cost):
        gains = widened(1 - costs[labels] / risk.ceiling, outputs)
        return 1 - (gains * (4 * outputs).softmax(dim=1)).sum(dim=1)
    if isinstance(risk, TopK):
        own = labels[:, None]
        rival = outputs.scatter(1, own, -math.inf).topk(risk.k, dim=1).values[:, -1]
        return torch.sigmoid(2 * (rival - outputs.gather(1, own)[:, 0]))
    assert isinstance(risk, CrossEntropy)
    return clamped_cross_entropy(outputs, labels, risk.least_probability)
