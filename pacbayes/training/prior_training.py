"""Training a prior's network on the prior rows, or taking its weights from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from pacbayes.data.rows import Rows
from pacbayes.digests import digest
from pacbayes.nn.checks import refuse, where_state_is
from pacbayes.nn.conversion import eval_copy, tensors
from pacbayes.nn.probes import same_logits, signature
from pacbayes.nn.stages import Stages
from pacbayes.runtime import Curves, Runtime, world_size
from pacbayes.settings import PriorSettings
from pacbayes.training.cache import network_key, software_key, train_once
from pacbayes.training.loop import train
from pacbayes.training.prior_module import Augment, PriorModule


@dataclass(frozen=True)
class PriorTraining:
    """Fits the whole network, or the body of ``stages``. ``rows`` are all that this can reach."""

    network: nn.Module
    stages: Stages | None
    rows: Rows
    settings: PriorSettings
    augment: Augment | None
    seed: int
    runtime: Runtime

    def run(self, gaussian: Sequence[str], rows_digest: str, example: Tensor) -> Curves:
        network, runtime = self.network, self.runtime
        if self.stages is not None:
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(name in gaussian)
        # A checkpoint outlives an upgrade; a cached prior stands in for training, so it may not.
        key = cache_key = ""
        if runtime.prior_cache or runtime.checkpoints:
            key = digest(network_key(network), rows_digest, gaussian, world_size())
            settings = self.settings.model_dump()
            shaping = (settings, repr(self.augment), self.seed, repr(runtime.trainer))
            cache_key = digest(key, software_key(network), shaping)

        def fit() -> Curves:
            untrained, module = eval_copy(network), self._module()
            train(module, runtime, key=key)
            self._check_storable(untrained, example)
            return module.curves

        return train_once(network, fit, cache_key, runtime)

    def _module(self) -> PriorModule:
        rows, stages, stem = self.rows, self.stages, None
        validation = self.settings.validation_fraction
        if validation is None:
            # Labels of tables are noisy, and a network soon memorises them.
            validation = 0.15 if rows.inputs[:1].ndim < 4 and len(rows) >= 200 else 0.0
        if stages is not None and self.augment is None:
            rows = Rows(stages.features(rows.inputs, self.runtime), rows.labels)
        elif stages is not None:
            stem = eval_copy(stages.stem)
        return PriorModule(
            self.network if stages is None else stages.body,
            rows,
            self.settings,
            validation_fraction=validation,
            stem=stem,
            augment=self.augment,
            seed=self.seed,
        )

    def _check_storable(self, untrained: nn.Module, example: Tensor) -> None:
        """What training learnt must lie in the tensors, which are all that is sealed and saved."""
        rebuilt, folder = eval_copy(untrained, tensors(self.network)), self.runtime.checkpoints
        if not same_logits(signature(rebuilt, example), signature(self.network, example)):
            # Resumed from these, the network would come back without its state, and pass.
            for path in folder.glob("prior-*.ckpt") if folder else ():
                path.unlink(missing_ok=True)
            where = where_state_is(self.network, rebuilt)
            refuse(
                [
                    f"training left state outside its parameters and buffers{where} (use "
                    "register_buffer)"
                ]
            )
