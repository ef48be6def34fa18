"""The Lightning module that trains a plain network on the prior rows, and its default settings."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pacbayes.certifier.networks import load_tensors, tensors
from pacbayes.certifier.rows import Rows, chunks
from pacbayes.layers.migration import rename_stored_keys
from pacbayes.layers.outputs import logit_reader
from pacbayes.models.committee import Committee
from pacbayes.models.encoder import Encoder
from pacbayes.risks import Error, Risk
from pacbayes.support.errors import users_code
from pacbayes.training.losses import losses_for
from pacbayes.training.module import Batch, TrainingModule, fill_unset
from pacbayes.training.settings import PriorSettings

MIN_EPOCHS = 20
TARGET_STEPS = 1500
"""Rows that are not images get about this many steps, in at most ``MAX_PASSES`` passes."""
MAX_PASSES = 50
FINE_TUNING_EPOCHS = 4
Augment = Callable[[Tensor], Tensor]
"""Changes a batch of inputs at random."""


def committee_of(network: nn.Module) -> Committee | None:
    """Find the committee inside ``network``, if it has one."""
    return next((module for module in network.modules() if isinstance(module, Committee)), None)


def tuned_encoders(network: nn.Module) -> list[Encoder]:
    """Find the pretrained encoders inside ``network`` that are to be fine-tuned."""
    return [module for module in network.modules() if isinstance(module, Encoder) and module.lr]


def with_defaults(
    settings: PriorSettings, network: nn.Module, rows: Rows, risk: Risk
) -> PriorSettings:
    """Fill in the settings that were left as None, to suit the network and the rows."""
    if tuned_encoders(network):
        settings = fill_unset(
            settings, validation_fraction=0.0, batch_size=32, epochs=FINE_TUNING_EPOCHS
        )
    committee = committee_of(network)
    members = committee.members if committee else 1
    alone = members == 1
    images = rows.inputs[:1].ndim >= 4

    validation = settings.validation_fraction
    if validation is None:
        # Labels of tables are noisy, and a network soon memorises them.
        validates = not images and len(rows) >= (200 if alone else 40)
        validation = min(0.15, 10_000 / (members * len(rows))) if validates else 0.0
    # A committee trains on every row, since its members leave out different ones.
    training_rows = len(rows) - int(len(rows) * validation) if alone else len(rows)
    rows_per_member = min(max(training_rows // 24, 16), 128 if alone else 64)
    batch_size = settings.batch_size or members * rows_per_member
    steps_per_epoch = math.ceil(training_rows / batch_size)
    epochs = min(round(TARGET_STEPS / steps_per_epoch), members * MAX_PASSES)
    return fill_unset(
        settings,
        validation_fraction=validation,
        batch_size=batch_size,
        epochs=MIN_EPOCHS if images else max(epochs, MIN_EPOCHS),
        label_smoothing=losses_for(risk, rows).smoothing if images or not alone else 0.0,
        lr=None if alone else 3e-3,
    )


def validation_count(rows: Rows, fraction: float) -> int:
    """Count the first rows to hold out for validation.

    The split has shuffled the rows, subject by subject, so the first ones are a random sample.
    """
    held = max(min(int(len(rows) * fraction), len(rows) - 2), 0)
    if held and rows.groups is not None:  # The subject at the boundary is trained on.
        return int((rows.groups == rows.groups[held]).nonzero()[0])
    return held


class PriorModule(TrainingModule):
    """Trains a plain network in the ordinary way, with AdamW and a one-cycle schedule.

    If there are validation rows, the epoch with their lowest loss is kept.
    Weights that a callback leaves at the end, such as an average, take that epoch's place.
    Only ``network`` is trained; ``backbone``, if given, is applied to each batch before it.
    With ``stops_early``, training ends once the network has clearly overfitted.
    """

    trains = "prior"
    warm_up = 0.2
    settings: PriorSettings
    tolerance = 0.0
    """A later epoch is kept if its validation loss is within this share of the lowest."""

    def __init__(
        self,
        network: nn.Module,
        rows: Rows,
        settings: PriorSettings,
        *,
        risk: Risk | None = None,
        backbone: nn.Module | None = None,
        augment: Augment | None = None,
        seed: int = 0,
        stops_early: bool = False,
    ) -> None:
        risk = risk or Error()
        settings = with_defaults(settings, network, rows, risk)
        fraction = settings.validation_fraction or 0
        # A committee holds out no rows here: each of its members leaves out its own.
        held = 0 if committee_of(network) else validation_count(rows, fraction)
        training = rows.take(torch.arange(held, len(rows))) if held else rows
        super().__init__(training, settings, risk, seed)
        network.train()
        self.network = network
        self.augment = augment
        self.stops_early = stops_early
        self.backbone = backbone or nn.Identity()
        self.register_load_state_dict_pre_hook(rename_stored_keys)
        example = torch.zeros_like(rows.inputs[:2])
        self.as_logits = logit_reader(nn.Sequential(self.backbone, network), example, risk)
        self.validation = rows.take(torch.arange(held))
        self.monitor = "prior/validation_loss" if held else "prior/loss"
        # The weights after the best epoch so far, and after the latest one.
        self.best: dict[str, Tensor] = {}
        self.best_loss = math.inf
        self.last: dict[str, Tensor] = {}

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            inputs = self.backbone(inputs)
        logits = self.network(inputs)
        # In training mode some networks return auxiliary outputs after their logits.
        return self.as_logits(logits[0] if isinstance(logits, tuple | list) else logits)

    def default_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Use AdamW, with no weight decay on biases and other vectors."""
        default_lr = self._default_lr(parameters)
        # A pretrained encoder takes smaller steps than the fresh layers after it.
        encoder_lrs = {
            parameter: encoder.lr
            for encoder in tuned_encoders(self.network)
            for parameter in encoder.parameters()
        }
        groups: list[dict[str, Any]] = []
        for encoder_lr in (None, *set(encoder_lrs.values())):
            group = [p for p in parameters if encoder_lrs.get(p) == encoder_lr]
            lr = self.settings.lr or encoder_lr or default_lr
            groups.append({"params": [p for p in group if p.ndim > 1], "lr": lr})
            groups.append(
                {"params": [p for p in group if p.ndim <= 1], "weight_decay": 0.0, "lr": lr}
            )
        return torch.optim.AdamW(groups, weight_decay=self.settings.weight_decay, fused=self.fused)

    def _default_lr(self, parameters: list[nn.Parameter]) -> float:
        # Adam moves each weight by about lr a step, and weights are of size 1/√fan-in.
        fan_in = max((p[0].numel() for p in parameters if p.ndim > 1), default=1)
        lr = max(0.07 / math.sqrt(fan_in), 2e-3)
        kinds = [type(m) for m in self.network.modules() if not isinstance(m, nn.Sequential)]
        if kinds == [nn.Linear] and type(self.backbone) is nn.Identity:
            # With no layer before it, the head's weights must make up for its inputs' scale.
            lr /= float(self.rows.inputs[:256].square().mean().sqrt()) or 1.0
        return lr

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, labels = batch
        logits = self(self._augmented(inputs))
        loss = self.losses.fitting(logits, labels, self.settings.label_smoothing or 0.0)
        self.record(loss=loss)
        return loss

    @torch.no_grad()
    def _augmented(self, inputs: Tensor) -> Tensor:
        if self.augment is None:
            return inputs
        with users_code("augment must map a batch of inputs to a batch of inputs, but failed"):
            changed = torch.as_tensor(self.augment(inputs), device=inputs.device)
        return changed.float() if changed.is_floating_point() else changed

    def validation_batches(self) -> tuple[Rows, list[Tensor]]:
        """Return the rows to validate on, and the row numbers of each batch of them."""
        rows = self.validation
        if not len(rows):
            return rows, []
        batch_size = len(next(chunks(rows.inputs)))
        return rows, list(torch.arange(len(rows)).split(batch_size))

    def val_dataloader(self) -> Any:
        rows, batches = self.validation_batches()
        if not batches:
            return []
        dataset: Any = batches  # A list serves as a Dataset, which torch's types do not say.
        return DataLoader(dataset, batch_size=None, collate_fn=partial(self.batch, rows))

    def on_validation_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        loss = float(self.trainer.callback_metrics[self.monitor])
        if not math.isfinite(loss):
            raise self.diverged(f"its validation loss is {loss}")
        if loss < self.best_loss * (1 + self.tolerance):
            self.best_loss = min(loss, self.best_loss)
            self.best = self._copy_of_weights()

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: t.detach().to("cpu", copy=True) for name, t in tensors(self.network).items()}

    @property
    def averages_weights(self) -> bool:
        """Whether one of Lightning's callbacks averages the weights. It needs every epoch."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        averagers = WeightAveraging, StochasticWeightAveraging
        return any(isinstance(callback, averagers) for callback in callbacks)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if not self.best or self.averages_weights:
            return
        self.last = self._copy_of_weights()
        if self.stops_early and self._has_overfitted():
            self.trainer.should_stop = True

    def _has_overfitted(self) -> bool:
        """Tell whether the validation loss has stayed clearly above its lowest for a long time."""
        key = "prior/validation_loss"
        losses = [row[key] for row in self.curves if key in row]
        if not losses:
            return False
        lowest = min(losses)
        patience = self.patience(best_epoch=losses.index(lowest) + 1)
        if len(losses) < self.warm_up * self.epochs + patience:
            return False
        recent = min(losses[-patience:])
        if self.settings.label_smoothing:  # It keeps the loss from zero, and from rising far.
            return recent > 1.02 * lowest
        # The margins cover noise, which is a large share of a loss that is near zero.
        return recent > 1.15 * lowest + 0.01

    def patience(self, best_epoch: int) -> int:
        """Say after how many epochs of a clearly higher validation loss training stops."""
        return max(self.epochs // 10, 10)

    def on_fit_end(self) -> None:
        """Restore the best epoch, unless a callback has put other weights in the network."""
        now = tensors(self.network)
        replaced = any(not torch.equal(now[name].cpu(), last) for name, last in self.last.items())
        if not (replaced or self.averages_weights):
            load_tensors(self.network, self.best)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["best"] = self.best_loss, self.best

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.best_loss, self.best = checkpoint["best"]
