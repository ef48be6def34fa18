"""Kernel ridge regression as a network's last layer, for Pick-to-Learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pacbayes.support.errors import PACBayesError


class KernelHead(nn.Module):
    """Logits from exp(``sharpness`` · (cosine − 1)) between a unit vector and each centre.

    The centres are the features of the rows that it was solved on, so its weights reveal those.
    """

    def __init__(
        self, features: int, classes: int, *, centres: int, sharpness: float, ridge: float
    ) -> None:
        super().__init__()
        self.sharpness, self.ridge = sharpness, ridge
        self.centres = nn.Buffer(torch.zeros(centres, features))
        self.weight = nn.Parameter(torch.zeros(classes, centres))

    def similarities(self, x: Tensor) -> Tensor:
        return (self.sharpness * (x @ self.centres.T - 1)).exp()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.similarities(x), self.weight)

    @torch.no_grad()
    def solve(self, x: Tensor, labels: Tensor) -> None:
        if (count := len(x)) > len(self.centres):
            raise PACBayesError(
                f"{count:,} rows are picked, more than model.centres={len(self.centres)}. Make "
                "that at least method.rounds times method.picks."
            )
        self.centres[:count] = x
        gram = self.similarities(x)[:, :count].double() + self.ridge * torch.eye(count)
        targets = F.one_hot(labels, len(self.weight)).double() - 1 / len(self.weight)
        self.weight[:, :count] = torch.linalg.solve(gram, targets).T
