"""The rows that one bound speaks of, and the independent units that they form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pacbayes.certificate.risks import LEVELS, Risk, class_names
from pacbayes.certificate.split import number_groups
from pacbayes.certifier.rows import Rows


@dataclass(frozen=True)
class Population:
    """``positions`` are rows, unit after unit. ``sizes`` are the subjects', if any."""

    positions: Tensor
    sizes: Tensor | None

    def __len__(self) -> int:
        return len(self.positions if self.sizes is None else self.sizes)

    def pick(self, count: int, generator: torch.Generator) -> Tensor:
        """Rows drawn independently: a uniform unit, and then a uniform row of it."""

        def uniform(limit: Tensor | int) -> Tensor:
            # With a small upper limit torch reduces 32 random bits, which favours the first rows.
            return torch.randint(2**62, (count,), generator=generator) % limit

        units = uniform(len(self))
        if self.sizes is None:
            return self.positions[units]
        starts = self.sizes.cumsum(0) - self.sizes
        return self.positions[starts[units] + uniform(self.sizes[units])]

    def totals(self, values: Tensor) -> Tensor:
        """From a value for every row, in or out of this population, to a sum for each unit."""
        own = values[self.positions]
        if self.sizes is None:
            return own
        return own.new_zeros(len(self)).index_add_(0, torch.repeat_interleave(self.sizes), own)

    def counts(self, risk: Risk, losses: Tensor) -> dict[str, Any]:
        """A fixed network's whole ``losses`` as evidence. A subject's is its rows' mean."""
        totals = self.totals(losses)
        if self.sizes is None and risk.levels == 1:
            return {"errors": int(totals.sum()), "rows": len(self)}
        if self.sizes is not None:  # A division that rounds up.
            totals = -(-totals * (LEVELS // risk.levels) // self.sizes)
        values, counts = (found.tolist() for found in totals.unique(return_counts=True))
        return {"losses": dict(zip(values, counts, strict=True)), "rows": len(self)}


def populations(risk: Risk, rows: Rows) -> list[Population]:
    """One for each class under ``class_error``, else one. They read labels and groups only."""
    masks = [rows.labels == label for label in range(len(class_names(risk)))]
    found = []
    for mask in masks or [torch.ones(len(rows), dtype=torch.bool)]:
        positions, sizes = mask.nonzero()[:, 0], None
        if rows.groups is not None:
            subjects = torch.from_numpy(number_groups(rows.groups[positions].numpy()))
            positions, sizes = positions[subjects.argsort(stable=True)], subjects.bincount()
        found.append(Population(positions, sizes))
    return found
