"""Differentiable stand-ins for the 0-1 loss, and the bounds as training objectives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pacbayes.bounds.binomial import binary_kl_inverse
from pacbayes.bounds.theorems import maurer_nats
from pacbayes.settings import Objective

_NODES, _WEIGHTS = (torch.tensor(a).float() for a in np.polynomial.hermite_e.hermegauss(12))


def clamped_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, cut off and scaled to lie in [0, 1].

    The ceiling is low, two nats above guessing, so that the loss is of the error rate's size and
    the objective weighs it against KL as the bound will.
    """
    ceiling = math.log(logits.shape[1]) + 2
    return (F.cross_entropy(logits.float(), labels, reduction="none") / ceiling).clamp(max=1).mean()


def rescaled(logits: Tensor) -> Tensor:
    """Logits at a fixed spread. The 0-1 loss ignores their scale, so no KL should go into it."""
    centred = logits.float() - logits.float().mean(dim=1, keepdim=True)
    return 2 * centred / (centred.square().mean() + 1e-30).sqrt()


def smooth_zero_one(mean: Tensor, std: Tensor, labels: Tensor) -> Tensor:
    """The chance that independent Gaussian logits pick a wrong class, averaged over the rows.

    Given the true class's logit, the rivals stay below it independently. That logit is then
    integrated out by Gauss-Hermite quadrature.
    """
    mean, std, own = mean.float(), std.float(), labels[:, None]
    true = mean.gather(1, own) + std.gather(1, own) * _NODES.to(mean.device)
    # Clamped so that no denormal number, which is slow, comes out of the tails.
    gaps = ((true[:, :, None] - mean[:, None]) / std[:, None]).clamp(-5, 6)
    below = torch.special.ndtr(gaps).log()
    is_own = F.one_hot(labels, mean.shape[1]).bool()[:, None]
    wrong = -below.masked_fill(is_own, 0).sum(dim=2).clamp(min=-40).expm1()
    return (wrong * (_WEIGHTS / _WEIGHTS.sum()).to(mean.device)).sum(dim=1).mean()


class _KLInverse(torch.autograd.Function):
    """kl⁻¹(q, c), differentiated through the identity kl(q‖p) = c."""

    @staticmethod
    def forward(ctx: Any, risk: Tensor, complexity: Tensor) -> Tensor:
        q = min(max(float(risk), 1e-6), 1 - 1e-4)
        p = binary_kl_inverse(q, float(complexity))
        # Held short of 1, where both slopes vanish and training could never recover.
        inner = min(p, 1 - (1 - q) / 100)
        by_complexity = inner * (1 - inner) / (inner - q)
        ctx.slopes = by_complexity * math.log(inner * (1 - q) / (q * (1 - inner))), by_complexity
        return risk.new_tensor(p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad * ctx.slopes[0], grad * ctx.slopes[1]


def objective(name: Objective, *, risk: Tensor, kl: Tensor, n: int, delta: float) -> Tensor:
    """The named bound, unclipped, as a function of a surrogate risk and KL."""
    if name == "elbo":
        return risk + kl / n
    if name == "mcallester":
        return risk + ((kl + math.log(n / delta)) / (2 * (n - 1))).sqrt()
    complexity = (kl + maurer_nats(n=n, delta=delta)) / n
    if name == "quadratic":
        return ((risk + complexity / 2).sqrt() + (complexity / 2).sqrt()) ** 2
    if name == "lambda":
        # The best λ is known in closed form, and at the optimum its own gradient is zero.
        lam = (2 / ((2 * risk / complexity + 1).sqrt() + 1)).detach()
        return (risk + complexity / lam) / (1 - lam / 2)
    return _KLInverse.apply(risk, complexity)
