"""The learner that the certifier calls: ours or a user's, behind the cache."""

import logging
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from pacbayes.certificate.digests import digest
from pacbayes.certificate.risks import Error, Risk
from pacbayes.certifier.checks import stored_copy
from pacbayes.certifier.cut import Cut
from pacbayes.certifier.networks import eval_copy, learns_nothing, load_tensors, tensors
from pacbayes.certifier.rows import Rows, chunks
from pacbayes.support.errors import PACBayesError, users_code
from pacbayes.support.ranks import from_first_rank, world_size
from pacbayes.training.cache import code_key, network_key, train_once
from pacbayes.training.heads import solve_head
from pacbayes.training.outputs import fit_label_scale
from pacbayes.training.prior_module import (
    Augment,
    CommitteeModule,
    PriorModule,
    committee_of,
    with_defaults,
)
from pacbayes.training.runtime import PLAIN, Curves, TrainingRuntime, replay
from pacbayes.training.settings import PriorSettings
from pacbayes.training.trainer import train

log = logging.getLogger(__name__)


@dataclass
class PriorLearner:
    """Trains a network with Lightning or ``settings.learner``, unless the cache holds it."""

    settings: PriorSettings
    augment: Augment | None = None
    seed: int = 0
    runtime: TrainingRuntime = PLAIN
    risk: Risk = field(default_factory=Error)
    curves: Curves = field(default_factory=list)

    def __call__(self, network: nn.Module, rows: Rows) -> None:
        settings, runtime = self.settings, self.runtime
        if self.risk.regression and not settings.learner:
            fit_label_scale(network, rows, pretrained=settings.kind == "pretrained")
        if not settings.learnt or (settings.epochs == 0 and not settings.learner):
            return
        example = rows.inputs[:1].new_zeros((2, *rows.inputs[:1].shape[1:]))
        trainable = [name for name, p in network.named_parameters() if p.requires_grad]
        if any(
            ".lora_" in n and not p.any()
            for n, p in network.named_parameters()
            if n not in trainable
        ):
            log.warning(
                "The LoRA adapters are frozen at zero. To train them, use a split prior with a "
                "prior.statement: a pretrained one trains only its Gaussian part."
            )
        # A checkpoint outlives an upgrade; a cached prior stands in for training, so it may not.
        key = cache_key = ""
        if runtime.prior_cache or runtime.checkpoints:
            key = digest(network_key(network), rows.digest(), trainable, world_size())
            trainer = {k: v for k, v in runtime.trainer.items() if k != "logger"}
            shaping = code_key(
                [network, dict(settings), self.augment, self.seed, trainer, self.risk.model_dump()]
            )
            cache_key = digest(key, shaping)

        def fit() -> Curves:
            untrained = eval_copy(network)
            if settings.learner is not None:
                with users_code("prior.learner failed"):
                    returned = settings.learner(network, rows)
                trained = (returned if isinstance(returned, nn.Module) else network).cpu()
                trained = stored_copy(untrained, eval_copy(trained), example)
                load_tensors(network.cpu().eval(), from_first_rank(tensors(trained)))
                return []
            # Where only the body is trained, the stem's features are computed once.
            cut = Cut(network, trainable, example)
            has_backbone = bool(list(cut.stem.parameters()))
            fixed_stem = settings.kind != "split" or (
                (cut.head_only or has_backbone or committee_of(network))
                and learns_nothing(cut.stem, example)
            )
            if self._solves(cut) and (fixed_stem or not has_backbone):
                if not fixed_stem:
                    update_bn(map(torch.clone, chunks(rows.inputs)), cut.stem)
                features = replace(rows, inputs=cut.features(rows.inputs, runtime))
                curves = solve_head(cut.body, features, self.risk)
                load_tensors(cut.body, from_first_rank(tensors(cut.body)))
                replay(curves, runtime.loggers)
                return curves
            module = self._module(network, cut if fixed_stem else None, rows)
            train(module, runtime, key=key)
            try:
                stored_copy(untrained, network, example)
            except PACBayesError:
                # Resumed from these, the network would come back without its state, and pass.
                for path in runtime.checkpoints.glob("prior-*.ckpt") if runtime.checkpoints else ():
                    path.unlink(missing_ok=True)
                raise
            return module.curves

        self.curves = train_once(network, fit, cache_key, runtime)

    def _solves(self, cut: Cut) -> bool:
        """Whether only a linear head is trained, and no setting asks for gradient steps."""
        steps = ("epochs", "epoch_rows", "lr", "batch_size", "label_smoothing")
        asked = [getattr(self.settings, key) for key in (*steps, "validation_fraction")]
        asked += [self.augment, self.settings.plugs or None, self.runtime.trainer.get("callbacks")]
        linear = cut.linear_head and cut.head_index == 0
        return linear and all(setting is None for setting in asked)

    def _module(self, network: nn.Module, cut: Cut | None, rows: Rows) -> PriorModule:
        stem, settings = None, with_defaults(self.settings, network, rows, self.risk)
        if cut is not None and self.augment is None:
            rows = replace(rows, inputs=cut.features(rows.inputs, self.runtime))
        elif cut is not None:
            stem = eval_copy(cut.stem).requires_grad_(False)
        return (CommitteeModule if committee_of(network) else PriorModule)(
            network if cut is None else cut.body,
            rows,
            settings,
            risk=self.risk,
            stem=stem,
            augment=self.augment,
            seed=self.seed,
        )
