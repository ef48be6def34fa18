"""Deciding each tensor's fate, Gaussian or frozen, and its prior's scale."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from pacbayes.nn.layers import GaussianLayer
from pacbayes.nn.parameter import GaussianParameter

NORMALISATION = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
HEAD = "head"
Module = TypeVar("Module", bound=nn.Module)


def tensors(network: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, once: a tied tensor goes under its first name."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


def load_tensors(network: nn.Module, values: Mapping[str, Tensor]) -> None:
    own = tensors(network)
    with torch.no_grad():
        for name, value in values.items():
            own[name].copy_(value)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def eval_copy(
    network: Module,
    weights: Mapping[str, Tensor] | None = None,
    *,
    memo: dict[int, Any] | None = None,
) -> Module:
    """A copy in eval mode, with some tensors replaced.

    deepcopy alone refuses a module that keeps a computed tensor, as ``weight_norm`` does.
    """
    with _Detaching():
        network = copy.deepcopy(network, memo)
    network.eval()  # Never chained: an overridden train() often returns nothing.
    if weights:
        load_tensors(network, weights)
    return network


class _Constant(nn.Module):
    """What a bare ``GaussianParameter`` becomes in the plain network."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(value)

    def forward(self) -> Tensor:
        return self.value


def make_plain(network: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    """Put plain layers in place of Gaussian ones. Also returns the stds that those declare."""
    plain: dict[nn.Module, nn.Module] = {}
    stds: dict[Tensor, Tensor] = {}

    def convert(module: nn.Module) -> nn.Module:
        if module in plain:
            return plain[module]
        result = module
        if isinstance(module, GaussianParameter):
            result = _Constant(module.mean.detach())
            stds[result.value] = module.prior_std
        elif isinstance(module, GaussianLayer):
            result = module.template[0]
            for name, parameter in module.named_children():
                setattr(result, name, convert(parameter).value)
                if not module.declares_std:
                    stds.pop(getattr(result, name), None)
        else:
            for name, child in module._modules.items():
                module._modules[name] = None if child is None else convert(child)
        plain[module] = result
        return result

    network = convert(network)
    return network, {name: stds[p] for name, p in network.named_parameters() if p in stds}


def choose_gaussian(
    network: nn.Module, patterns: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """Names of the Gaussian parameters, and the problems with the choice.

    By default these are the trainable parameters outside normalisation layers. A pattern is a
    glob for any run of parts of a parameter's path; ``head`` is the last linear layer.
    """
    problems = []
    chosen: set[Tensor] = set()
    if patterns is None:
        for module in network.modules():
            if not isinstance(module, NORMALISATION):
                chosen |= {p for p in module.parameters(recurse=False) if p.requires_grad}
    for pattern in patterns or ():
        matches = set(_matching(network, pattern))
        if not matches:
            layers = [path for path, m in network.named_modules() if list(m.parameters(False))]
            problems.append(
                f"gaussian={pattern!r} matches no parameter (the last layers are "
                f"{', '.join(layers[-5:])})"
            )
        chosen |= matches
    named = {name: p for name, p in network.named_parameters() if p in chosen and p.numel()}
    problems += [
        f"{name} is {p.dtype}, and only real weights can be Gaussian"
        for name, p in named.items()
        if not p.is_floating_point()
    ]
    if not named and not problems:
        problems.append("the network has no trainable parameter to make Gaussian")
    return list(named), problems


def _matching(network: nn.Module, pattern: str) -> Iterable[Tensor]:
    if pattern == HEAD:
        linear = [module for module in network.modules() if isinstance(module, nn.Linear)]
        return linear[-1].parameters() if linear else ()
    named = network.named_parameters(remove_duplicate=False)
    return (p for name, p in named if fnmatchcase(f".{name}.", f"*.{pattern}.*"))


def is_constant(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or bool((tensor == tensor.flatten()[0]).all())


def scale_of(network: nn.Module, name: str) -> Tensor:
    """A tensor's own std or, if it is constant, its layer's fan-in scale."""
    parameter = network.get_parameter(name).detach()
    if not is_constant(parameter):
        return parameter.double().std(correction=0).float()
    layer = network.get_submodule(name.rpartition(".")[0])
    matrices = [p for p in (parameter, *layer.parameters(recurse=False)) if p.ndim > 1]
    return torch.tensor(matrices[0][0].numel() ** -0.5 if matrices else 1.0, dtype=torch.float32)
