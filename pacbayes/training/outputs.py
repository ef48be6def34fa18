"""Networks whose outputs are not a logit for each class."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pacbayes.certifier.cut import LabelScale
from pacbayes.certifier.networks import (
    eval_copy,
    gives_probabilities,
    jittered,
    made_up_rows,
    signature,
)
from pacbayes.certifier.rows import Rows

RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).logits


def with_logits(network: nn.Module, example: Tensor) -> nn.Module:
    """``network`` itself, unless it returns an object that has ``.logits``."""
    with suppress(Exception), torch.no_grad():  # The certifier's checks say what is wrong with it.
        if hasattr(eval_copy(network)(made_up_rows(example)[:1]), "logits"):
            return Logits(network)
    return network


class TwoLogits(nn.Module):
    """One logit z, or one ``probability`` σ(z), as the two logits −z/2 and z/2."""

    def __init__(self, network: nn.Module, *, probability: bool) -> None:
        super().__init__()
        self.network, self.probability = network, probability

    def forward(self, x: Tensor) -> Tensor:
        z = self.network(x).reshape(-1, 1)
        z = z.logit(eps=1e-7) if self.probability else z
        return torch.cat([-z, z], dim=1) / 2


def with_two_logits(network: nn.Module, example: Tensor) -> nn.Module:
    """``network`` itself, unless it gives one number a row."""
    rows = made_up_rows(example)
    try:
        with torch.no_grad():
            if eval_copy(network)(rows.clone()).shape not in ((len(rows),), (len(rows), 1)):
                return network
    except Exception:  # The certifier's checks say what is wrong with it.
        return network
    if type(network) is nn.Sequential and type(network[-1]) is nn.Sigmoid:
        network = network[:-1]
    wrapped = TwoLogits(network, probability=_ends_in_sigmoid(network, rows))
    # A linear head with two outputs keeps the fast trials, where it does just what the wrap does.
    with suppress(Exception):
        trial = jittered(wrapped, [name for name, _ in wrapped.named_parameters()])
        got, wanted = (
            signature(_widened(trial.get_submodule("network")), example),
            signature(trial, example),
        )
        if got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-4, atol=1e-6):
            return _widened(network)
    return wrapped


def _ends_in_sigmoid(network: nn.Module, rows: Tensor) -> bool:
    with torch.enable_grad():
        step = eval_copy(network).requires_grad_()(rows.clone()).grad_fn
    while step is not None and step.name().startswith(RESHAPES):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def _widened(network: nn.Module) -> nn.Module:
    network = eval_copy(network)
    head = [m for m in network.modules() if isinstance(m, nn.Linear) and m.out_features == 1][-1]
    for name, parameter in list(head.named_parameters()):
        halves = torch.cat([-parameter, parameter]).detach() / 2
        setattr(head, name, nn.Parameter(halves, parameter.requires_grad))
    head.out_features = 2
    return network


def logit_reader(network: nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    """What makes logits of the network's outputs: a logarithm, if it ends in a softmax."""
    return _logarithm if gives_probabilities(network, example) else torch.Tensor.float


def _logarithm(probabilities: Tensor) -> Tensor:
    return probabilities.float().clamp(min=1e-30).log()


def with_label_scale(network: nn.Module) -> nn.Sequential:
    """A regression's network, whose parameters' names gain the prefix ``network.``."""
    return nn.Sequential(OrderedDict(network=network, label_scale=LabelScale()))


@torch.no_grad()
def fit_label_scale(network: nn.Module, rows: Rows, *, pretrained: bool) -> None:
    """Give the outputs the labels' centre and spread, unless they have been trained to them."""
    scale: Any = network.get_submodule("label_scale")
    labels = rows.labels.double()
    centre, spread = labels.mean(), float(labels.std()) or 1.0
    if pretrained:
        outputs = eval_copy(network)(rows.inputs[:64].clone())[:, 0]
        if (outputs - labels[:64]).abs().mean() < 2 * spread:
            return
    scale.centre.fill_(centre)
    scale.spread.fill_(spread)
