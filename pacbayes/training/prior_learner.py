"""Training the prior's network on the prior rows, unless the cache already holds the result.

There are three ways: the user's own ``prior.learner``, an exact solver if only a linear head is
trained, and gradient steps under Lightning.
"""

import logging
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from pacbayes.certificate.digests import digest
from pacbayes.certifier.backbone import BackboneAndBody
from pacbayes.certifier.checks import stored_copy
from pacbayes.certifier.networks import eval_copy, learns_nothing, load_tensors, tensors
from pacbayes.certifier.prior import Covariances
from pacbayes.certifier.rows import Rows, chunks
from pacbayes.certifier.seal import Learner
from pacbayes.layers.outputs import fit_label_scale
from pacbayes.layers.overrides import refuse_overrides
from pacbayes.layers.plain_network import make_plain, own_copy
from pacbayes.risks import Error, Risk
from pacbayes.support.errors import PACBayesError, users_code
from pacbayes.support.ranks import from_first_rank, world_size
from pacbayes.support.runtime import QUIET, Runtime
from pacbayes.training.cache import code_key, network_key, train_once
from pacbayes.training.committee_module import CommitteeModule
from pacbayes.training.linear_head import solve_head
from pacbayes.training.module import Curves, replay
from pacbayes.training.prior_module import Augment, PriorModule, committee_of, with_defaults
from pacbayes.training.settings import PriorSettings
from pacbayes.training.trainer import train

STEP_SETTINGS = (
    "epochs",
    "epoch_rows",
    "lr",
    "batch_size",
    "label_smoothing",
    "validation_fraction",
)
"""A user who sets one of these is asking for gradient steps."""

log = logging.getLogger(__name__)


@dataclass
class PriorLearner:
    """Trains a network with Lightning or ``settings.learner``, unless the cache holds it."""

    settings: PriorSettings
    augment: Augment | None = None
    seed: int = 0
    runtime: Runtime = QUIET
    risk: Risk = field(default_factory=Error)
    curves: Curves = field(default_factory=list)
    scales_labels: bool = True

    def __call__(self, network: nn.Module, rows: Rows) -> Covariances:
        """Train ``network`` in place, and return any stds and bases that were learnt too.

        The curves of its training are left in ``curves``.
        """
        settings = self.settings
        if self.risk.regression and self.scales_labels and not settings.learner:
            fit_label_scale(network, rows, pretrained=settings.kind == "pretrained")
        if not settings.learnt or (settings.epochs == 0 and not settings.learner):
            return {}
        _warn_of_frozen_adapters(network)
        checkpoint_key, cache_key = self._keys(network, rows)
        fit = partial(self._fit, network, rows, checkpoint_key)
        self.curves, covariances = train_once(network, fit, cache_key, self.runtime)
        return covariances

    def _keys(self, network: nn.Module, rows: Rows) -> tuple[str | None, str | None]:
        """Compute the keys of this training's checkpoint and of its entry in the cache.

        Checkpoints resume after an upgrade, but a cached prior must be of the very same code. A key
        is None if it is not needed, or if a change in the user's code could go unnoticed.
        """
        runtime = self.runtime
        start = network_key(network) if runtime.prior_cache or runtime.checkpoints else None
        if start is None:
            return None, None
        checkpoint_key = digest(start, rows.digest(), _trainable(network), world_size())
        trainer = {key: value for key, value in runtime.trainer.items() if key != "logger"}
        recipe = [dict(self.settings), self.augment, self.seed, trainer, dict(self.risk)]
        code = code_key([network, *recipe])
        return checkpoint_key, None if code is None else digest(checkpoint_key, code)

    def _fit(
        self, network: nn.Module, rows: Rows, checkpoint_key: str | None
    ) -> tuple[Curves, Covariances]:
        example = rows.inputs[:1].new_zeros((2, *rows.inputs[:1].shape[1:]))
        if self.settings.learner is not None:
            return [], self._call_learner(self.settings.learner, network, rows, example)

        untrained = eval_copy(network)
        # The body starts at the first trainable layer. If training leaves the backbone before it
        # as it is, the backbone's outputs are computed only once.
        parts = BackboneAndBody(network, _trainable(network), example)
        has_weights = bool(list(parts.backbone.parameters()))
        backbone_is_fixed = self.settings.kind != "split" or (
            (parts.head_only or has_weights or committee_of(network))
            and learns_nothing(parts.backbone, example)
        )
        if self._uses_lbfgs(parts) and (backbone_is_fixed or not has_weights):
            if not backbone_is_fixed:  # It has nothing to learn but BatchNorm's statistics.
                update_bn(map(torch.clone, chunks(rows.inputs)), parts.backbone)
            return self._solve_head(parts, rows), {}

        module = self._module(network, parts if backbone_is_fixed else None, rows)
        train(module, self.runtime, key=checkpoint_key)
        try:
            stored_copy(untrained, network, example)  # It refuses state that is not in tensors.
        except PACBayesError:
            # A checkpoint holds only tensors, so a resumed run would escape this refusal.
            if self.runtime.checkpoints:
                for path in self.runtime.checkpoints.glob("prior-*.ckpt"):
                    path.unlink(missing_ok=True)
            raise
        return module.curves, {}

    def _call_learner(
        self, learner: Learner, network: nn.Module, rows: Rows, example: torch.Tensor
    ) -> Covariances:
        """Give ``network`` the means that a user's learner finds, and return any stds and bases."""
        student = eval_copy(network)
        with users_code("prior.learner failed"):
            returned = learner(student, rows)
        trained = returned if isinstance(returned, nn.Module) else student
        refuse_overrides(trained)
        trained, covariances = make_plain(own_copy(trained))
        trained = stored_copy(network, trained, example)
        load_tensors(network, from_first_rank(tensors(trained)))
        return from_first_rank(covariances)

    def _uses_lbfgs(self, parts: BackboneAndBody) -> bool:
        """Tell whether only a linear head is trained, and no setting asks for gradient steps."""
        asks_for_steps = (
            any(getattr(self.settings, key) is not None for key in STEP_SETTINGS)
            or self.settings.plugs
            or self.augment is not None
            or self.runtime.trainer.get("callbacks") is not None
        )
        return parts.linear_head and parts.head_index == 0 and not asks_for_steps

    def _solve_head(self, parts: BackboneAndBody, rows: Rows) -> Curves:
        features = replace(rows, inputs=parts.features(rows.inputs, self.runtime))
        curves = solve_head(parts.body, features, self.risk)
        load_tensors(parts.body, from_first_rank(tensors(parts.body)))
        replay(curves, self.runtime.loggers)
        return curves

    def _module(self, network: nn.Module, parts: BackboneAndBody | None, rows: Rows) -> PriorModule:
        """Make the module that trains ``network`` or, if its ``parts`` are given, only its body."""
        settings = with_defaults(self.settings, network, rows, self.risk)
        backbone = None
        if parts is not None:
            network = parts.body
            if self.augment is None:
                rows = replace(rows, inputs=parts.features(rows.inputs, self.runtime))
            else:  # Every batch is different, so the backbone must run on each.
                backbone = eval_copy(parts.backbone).requires_grad_(False)
        kind = CommitteeModule if committee_of(network) else PriorModule
        return kind(
            network,
            rows,
            settings,
            risk=self.risk,
            backbone=backbone,
            augment=self.augment,
            seed=self.seed,
            stops_early=self.settings.epochs is None,
        )


def _trainable(network: nn.Module) -> list[str]:
    return [name for name, parameter in network.named_parameters() if parameter.requires_grad]


def _warn_of_frozen_adapters(network: nn.Module) -> None:
    if any(
        ".lora_" in name and not parameter.requires_grad and not parameter.any()
        for name, parameter in network.named_parameters()
    ):
        log.warning(
            "The LoRA adapters are frozen at zero. To train them, use a split prior with a "
            "prior.statement: a pretrained one trains only its Gaussian part."
        )
