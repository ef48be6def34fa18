"""The Lightning module that trains a prior whose network holds a ``Committee``."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pacbayes.certificate.split import number_groups
from pacbayes.certifier.rows import Rows
from pacbayes.models.committee import Committee
from pacbayes.support.ranks import world_size
from pacbayes.training.prior_module import PriorModule, committee_of

VALIDATION_ROWS_PER_MEMBER = 512
"""The size of each member's block of a validation batch."""

# The *short schedule* has a quick warm-up, and a patience that depends on the best epoch.
SHORT_WARM_UP = 0.03
"""The share of the steps over which the learning rate rises."""
LEAST_PATIENCE = 8
"""The fewest epochs for which the validation loss must stay high before training stops."""


class CommitteeModule(PriorModule):
    """Trains each member without one fold of the rows, and validates it on that fold.

    Every row is then learnt from by some member, as in cross-validation. The arguments are those
    of ``PriorModule``.
    """

    def __init__(self, network: nn.Module, rows: Rows, *arguments: Any, **options: Any) -> None:
        super().__init__(network, rows, *arguments, **options)
        self.members = self.committee.members
        # A subject's rows stay in one fold. Without groups, each row is a subject.
        subjects = torch.arange(len(rows))
        if rows.groups is not None:
            subjects = torch.from_numpy(number_groups(rows.groups.numpy()))
        share = min(self.settings.validation_fraction or 0, 1 / self.members)
        fold_size = int(share * (int(subjects.max()) + 1))
        # Each row's fold. Member m leaves out fold m, so no member leaves out fold −1.
        self.folds = subjects // fold_size if fold_size else torch.full_like(subjects, -1)
        self.monitor = "prior/validation_loss" if fold_size else "prior/loss"
        self.tolerance = self.losses.committee_tolerance if rows.groups is None else 0.0
        # With a tolerance, the epoch that is kept is usually one of the last, so training should
        # not run far past its best. Without a tolerance the best epoch itself is kept, and a slow
        # warm-up gives more epochs to choose from. The short schedule was tuned only on losses
        # with label smoothing.
        self.has_short_schedule = bool(
            self.stops_early and self.tolerance and self.settings.label_smoothing
        )
        if self.has_short_schedule:
            self.warm_up = SHORT_WARM_UP

    @property
    def committee(self) -> Committee:
        found = committee_of(self.network)
        assert found is not None
        return found

    def epoch_batches(self, generator: torch.Generator) -> list[Tensor]:
        """Give every batch an equal block of rows for each member, on every rank."""
        steps = self.steps_per_epoch
        block_size = math.ceil(self.epoch_rows / (steps * self.members * world_size()))
        rows_per_member = block_size * world_size() * steps
        orders = []
        for member in range(self.members):
            order = self.shuffled(generator)
            allowed = order[self.folds[order] != member]
            orders.append(allowed[torch.arange(rows_per_member) % len(allowed)])
        return [blocks.flatten() for blocks in torch.stack(orders).chunk(steps, dim=1)]

    def validation_batches(self) -> tuple[Rows, list[Tensor]]:
        folds = [(self.folds == member).nonzero()[:, 0] for member in range(self.members)]
        shortest = min(map(len, folds))
        if not shortest:
            return self.rows, []
        by_member = torch.stack([fold[:shortest] for fold in folds])
        batches = by_member.split(VALIDATION_ROWS_PER_MEMBER, dim=1)
        return self.rows, [blocks.flatten() for blocks in batches]

    def patience(self, best_epoch: int) -> int:
        if not self.has_short_schedule:
            return super().patience(best_epoch)
        # A network that took long to reach its best is likely to be on a plateau, so it waits more.
        return max(best_epoch // 2, LEAST_PATIENCE)

    def on_validation_start(self) -> None:
        self.committee.apart = True

    def on_validation_end(self) -> None:
        self.committee.apart = False
        super().on_validation_end()
