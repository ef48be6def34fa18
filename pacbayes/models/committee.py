"""Several small networks that learn side by side, and share one linear head."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Committee(nn.Module):
    """The hidden layers of ``members`` networks, as features for a head that averages them.

    In training, or when ``apart`` is set, a batch is divided among the members: each row goes
    through one, and the others' features are zero. The members so learn independently.
    """

    def __init__(
        self, inputs: int, *, members: int, width: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.members = members
        self.dropout = dropout
        self.apart = False
        sizes = [inputs] + [width] * depth
        self.weights = nn.ParameterList(
            torch.empty(members, fan_in, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5)
            for fan_in, fan_out in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(members * width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        if self.training or self.apart:
            return self._divided_among_members(x)
        return torch.cat(self._hidden_layers(x).unbind(), dim=1) / self.members

    def _divided_among_members(self, x: Tensor) -> Tensor:
        """Cut the batch into one equal block of rows for each member, with padding if need be."""
        missing_rows = -len(x) % self.members
        if missing_rows:
            padded = F.pad(x, (0, 0, 0, missing_rows))
            return self._divided_among_members(padded)[: len(x)]
        blocks = x.reshape(self.members, -1, x.shape[1])
        return torch.block_diag(*self._hidden_layers(blocks))

    def _hidden_layers(self, x: Tensor) -> Tensor:
        """Run all the members at once. The result has the shape (members, rows, width)."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = (x @ weight).add_(bias.view(self.members, 1, -1)).relu_()
            if self.training:
                x = self._dropped_out(x)
        return x

    def _dropped_out(self, hidden: Tensor) -> Tensor:
        """Apply dropout, with one mask that is broadcast over the members.

        Each member has its own rows, so it still sees an independent mask for every row.
        """
        # Uniform numbers are quicker than nn.Dropout's Bernoulli ones.
        kept = torch.rand_like(hidden[0]).ge_(self.dropout)
        return hidden * kept.div_(1 - self.dropout)
