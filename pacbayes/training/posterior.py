"""The trainable posterior, and where it starts."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from pacbayes.certificate.budget import owner
from pacbayes.certificate.record import Caveat
from pacbayes.certificate.weights import WEIGHT_FILES, group
from pacbayes.certifier.networks import eval_copy, tensors
from pacbayes.certifier.noise import Gaussians
from pacbayes.certifier.prior import Prior
from pacbayes.models.pretrained import read_tensors
from pacbayes.support.devices import CPU
from pacbayes.support.errors import PACBayesError, listing
from pacbayes.training.factory import unwrapped
from pacbayes.training.layers import (
    PARAMETERS,
    Draws,
    GaussianConv2d,
    GaussianLayer,
    GaussianLinear,
    GaussianParameter,
    StdFactor,
    refuse_overrides,
)

log = logging.getLogger(__name__)


class Features(Tensor):
    """A batch that has already been through the stem."""


class Posterior(nn.Module):
    """The prior's network with trainable Gaussian weights. Each call draws them afresh.

    It starts at the prior. All else in the network stays frozen and in eval mode.

    Args:
        prior: what ``learn_prior`` returned.

    Attributes:
        prior: that prior. ``prior.network`` is its plain network.
        gaussians: each ``GaussianParameter``, under its tensor's name in that network.
    """

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.prior = prior
        cut, means, kind = prior.cut, prior.means, PARAMETERS[prior.family]
        self.gaussians = {name: kind(means[name], prior.stds[name]) for name in means}
        self.std_factors: dict[str, StdFactor] = {}
        if scope := prior.learn_std:
            for name, parameter in self.gaussians.items():
                parameter.stretch = self.std_factors.setdefault(owner(name, scope), StdFactor())
        local = {cut.names[name]: parameter for name, parameter in self.gaussians.items()}
        self.stem, body = eval_copy(cut.stem), eval_copy(cut.body)
        self.body = _swap_layers(body, local) if cut.visible else _Functional(body, local)
        self.trained_on, self.given_start = CPU, False
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where the weights are, or were trained: a Trainer moves them to the CPU as it ends."""
        now = next((p.shift.device for p in self.gaussians.values()), CPU)
        return self.trained_on if now == CPU else now

    def train(self, mode: bool = True) -> "Posterior":
        """Set ``training`` to ``mode`` and return this module. Its layers stay in eval mode."""
        # BatchNorm's statistics would move, and Dropout would change the predictor.
        super().train(False)
        self.training = mode
        return self

    @property
    def layers(self) -> list[nn.Module]:
        """The layers that follow the stem, which is the frozen start of the network."""
        return list(self.body) if isinstance(self.body, nn.Sequential) else [self.body]

    def forward(self, x: Tensor) -> Tensor:
        """The logits of the batch ``x``, under one draw."""
        return self.after_stem(self.features(x))

    def features(self, x: Tensor) -> Tensor:
        """The stem's outputs for the batch ``x``."""
        return x.as_subclass(Tensor) if isinstance(x, Features) else self.stem(x)

    def after_stem(
        self, x: Tensor, sampler: Callable[[nn.Module, Tensor], Tensor] | None = None
    ) -> Tensor:
        """``sampler(layer, x)``, if given, applies each Gaussian layer."""
        for layer in self.layers:
            gaussian = isinstance(layer, GaussianLayer | _Functional)
            x = sampler(layer, x) if sampler and gaussian else layer(x)
        return x

    def kl(self) -> Tensor:
        """KL(Q‖P), differentiable. The certifier computes its own, in float64."""
        return torch.stack([*(p.kl() for p in self.gaussians.values()), *self.std_nats()]).sum()

    def std_nats(self) -> list[Tensor]:
        """What each learnt std adds to KL."""
        return [factor.nats() for factor in self.std_factors.values()]

    @torch.no_grad()
    def snapshot(self) -> Gaussians:
        """A copy of the means and stds on the CPU, which is all that the certifier reads."""
        refuse_overrides(self)
        return Gaussians(
            {name: p.mean.to("cpu", torch.float32) for name, p in self.gaussians.items()},
            {name: p.std.to("cpu", torch.float32) for name, p in self.gaussians.items()},
            self.prior.family,
            {name: int(factor.step.nan_to_num(1)) for name, factor in self.std_factors.items()},
        )


def _swap_layers(body: nn.Sequential, gaussians: Mapping[str, GaussianParameter]) -> nn.Sequential:
    for index, layer in enumerate(list(body)):
        if (weight := gaussians.get(f"{index}.weight")) is not None:
            kind = GaussianLinear if isinstance(layer, nn.Linear) else GaussianConv2d
            swapped = body[index] = kind.__new__(kind)  # Its constructor would make a new layer.
            GaussianLayer.__init__(swapped, layer, None)  # type: ignore[arg-type]
            swapped.weight, swapped.bias = weight, gaussians.get(f"{index}.bias")
    return body


class _Functional(nn.Module):
    """Any module, with its own ``forward``, called on drawn weights."""

    def __init__(self, network: nn.Module, gaussians: Mapping[str, GaussianParameter]) -> None:
        super().__init__()
        self.network = network
        self.gaussians = nn.ModuleList(gaussians.values())
        # Each place that holds a Gaussian tensor, once. functional_call's own handling of ties
        # fails to restore a layer that is registered twice.
        numbers = {network.get_parameter(name): number for number, name in enumerate(gaussians)}
        self.places = {
            name: numbers[parameter]
            for path, module in network.named_modules()
            for name, parameter in module.named_parameters(path, False, remove_duplicate=False)
            if parameter in numbers
        }

    def forward(self, x: Tensor) -> Tensor:
        return self.with_draws(x, {gaussian: gaussian() for gaussian in self.gaussians})

    def with_draws(self, x: Tensor, draws: Draws) -> Tensor:
        weights = {name: draws[self.gaussians[number]] for name, number in self.places.items()}
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        recurrent = x.is_cuda and any(isinstance(m, nn.RNNBase) for m in self.network.modules())
        with torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
            return functional_call(self.network, weights, (x,), tie_weights=False)


GIVEN_START = Caveat(
    kind="given_start",
    text="The posterior started from given weights. If those learnt from the test or unlabelled "
    "rows, the test errors and the test_set and disagreement claims are void. The others hold.",
)


@torch.no_grad()
def start_from(posterior: Posterior, source: Any) -> None:
    """``source`` is a network, a state dict, its safetensors file, or a run's folder."""
    given, own = _tensors(source), tensors(posterior.prior.network)
    values = {name: _find(name, given) for name in own}
    for name, parameter in posterior.gaussians.items():
        value = values.pop(name)
        if value is None or value.shape != parameter.shift.shape or not value.isfinite().all():
            raise PACBayesError(
                f"posterior.start has no finite {name} of shape {tuple(own[name].shape)}. Give "
                "weights of this very network."
            )
        parameter.shift.copy_((value.to(parameter.shift) - parameter.prior_mean) / parameter.unit)
    posterior.given_start = True
    if others := [
        name
        for name, value in values.items()
        if value is not None and not torch.equal(value.to(own[name]), own[name])
    ]:
        log.warning(
            f"posterior.start has other values for {listing(others)}, which stay frozen at the "
            "prior's. The posterior may therefore start from a worse network."
        )


def start_caveats(posterior: Posterior, *held_out: object) -> list[Caveat]:
    """No program can tell which rows the given weights saw."""
    has_held_out = any(rows is not None for rows in held_out)
    return [GIVEN_START] if posterior.given_start and has_held_out else []


def _tensors(source: Any) -> Mapping[str, Tensor]:
    if isinstance(source, nn.Module):
        return tensors(unwrapped(source))
    if isinstance(source, Mapping) and all(isinstance(v, Tensor) for v in source.values()):
        return source
    if not isinstance(source, str | Path):
        raise PACBayesError(
            "posterior.start must be a network, a state dict that holds tensors alone, a "
            "safetensors file or a run's folder."
        )
    if (path := Path(source).expanduser()).is_dir():
        return group(read_tensors(path / WEIGHT_FILES[1], "posterior.start"), "mean")
    return read_tensors(path, "posterior.start")


def _find(name: str, given: Mapping[str, Tensor]) -> Tensor | None:
    """Our own wrappers put ``network.`` before the names of a user's tensors."""
    while name not in given and name.startswith("network."):
        name = name.removeprefix("network.")
    return given.get(name)
