"""The predictors that one posterior gives."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from pacbayes.certifier.losses import predictions
from pacbayes.certifier.networks import eval_copy
from pacbayes.certifier.noise import Gaussians, Noise
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Inputs
from pacbayes.certifier.sampler import Sampler
from pacbayes.certifier.threshold import Threshold
from pacbayes.support.runtime import QUIET, Runtime

PredictorName = Literal["deployed", "draw", "mean", "prior", "ensemble", "randomized"]
ENSEMBLE_SIZE = 15


class Predictors:
    """Each method takes the stem's outputs, from ``features``, and gives the network's.

    ``threshold`` is that of a limit on misses, which the prior's network then carries.
    """

    def __init__(
        self,
        prior: Prior,
        gaussians: Gaussians,
        noise: Noise,
        *,
        draw: Mapping[str, Tensor] | None = None,
        threshold: float | None = None,
        runtime: Runtime = QUIET,
    ) -> None:
        prior.check_seal()
        self.prior, self.gaussians, self.noise, self.runtime = prior, gaussians, noise, runtime
        self.sampler = Sampler(prior.cut, gaussians, runtime.device)
        self.threshold = None if threshold is None else Threshold(prior.risk, threshold)
        self.weights: dict[str, Mapping[str, Tensor]] = {
            "mean": gaussians.means,
            "draw": draw or noise.weights(gaussians, "draw"),
            "prior": prior.means,
        }

    def features(self, inputs: Inputs) -> Inputs:
        return self.prior.cut.features(inputs, self.runtime)

    def network(self, name: str) -> nn.Module:
        """A plain copy of one fixed network."""
        network = eval_copy(self.prior.network, self.weights[name])
        if name == "prior" and self.threshold is not None:
            return eval_copy(nn.Sequential(network, self.threshold))
        return network

    def fixed(self, name: str, features: Inputs) -> Tensor:
        outputs = self.sampler.logits(self.weights[name], features)
        return outputs if name != "prior" or self.threshold is None else self.threshold(outputs)

    def ensemble(self, features: Inputs) -> Tensor:
        """Over a fixed set of draws, each class's share of the votes, or a regression's mean."""
        total = torch.zeros(())
        for member in range(ENSEMBLE_SIZE):
            weights = self.noise.weights(self.gaussians, "ensemble", member)
            outputs = self.sampler.logits(weights, features)
            if not self.prior.risk.regression:
                outputs = nn.functional.one_hot(predictions(outputs), outputs.shape[1])
            total = total + outputs.double()
        return total / ENSEMBLE_SIZE

    def randomized(self, features: Inputs) -> Tensor:
        """A fresh draw for every row, and on every call."""
        generator = torch.Generator(self.sampler.device)
        generator.seed()
        if self.sampler.block_size == 1:
            return self.sampler.once(features, generator).cpu()
        rows = (features[index : index + 1] for index in range(len(features)))
        return torch.cat([next(self.sampler.trials(row, generator)) for row in rows]).cpu()
