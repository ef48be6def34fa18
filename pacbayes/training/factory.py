"""Building the plain network that a prior starts from."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pacbayes.certifier.networks import Factory, eval_copy, tensors
from pacbayes.support.errors import PACBayesError, first_line, users_code
from pacbayes.support.runtime import seeded
from pacbayes.training.layers import GaussianLayer, GaussianParameter, refuse_overrides
from pacbayes.training.outputs import TwoLogits, with_label_scale, with_logits, with_two_logits


class _Constant(nn.Module):
    """What a bare ``GaussianParameter`` becomes in the plain network."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(value)

    def forward(self) -> Tensor:
        return self.value


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile`` and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def make_plain(network: nn.Module, *, unwrap: bool) -> tuple[nn.Module, dict[str, Tensor]]:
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
                if child is not None:
                    module._modules[name] = convert(unwrapped(child) if unwrap else child)
        plain[module] = result
        return result

    network = convert(network)
    return network, {name: stds[p] for name, p in network.named_parameters() if p in stds}


def build(
    make_network: Factory,
    example: Tensor,
    seed: int,
    *,
    classifier: bool = True,
    unwrap: bool = True,
) -> tuple[nn.Module, dict[str, Tensor]]:
    """A plain float32 network of our own, and the stds that its Gaussian layers declared.

    A ``classifier`` with one output is given two, and a regression a layer for its label's scale.
    Runs of format 1 did not ``unwrap`` ``DataParallel``, so it is in their tensors' names.
    """
    if isinstance(make_network, nn.Module):
        raise PACBayesError(
            "Pass a function that builds the network, not the network. If it is already trained, "
            'on other rows than these, pass lambda: network with prior="pretrained".'
        )
    with seeded("network", seed):
        with users_code("Building the network failed"):
            network = make_network()
        if not isinstance(network, nn.Module):
            raise PACBayesError(f"The factory returned {type(network).__name__}, not an nn.Module.")
        network = unwrapped(network) if unwrap else network
        if isinstance(network, torch.jit.ScriptModule):
            raise PACBayesError(
                "A TorchScript network cannot be given other weights. Pass its source."
            )
        refuse_overrides(network)
        if any(map(is_lazy, tensors(network).values())):
            network.eval()
            with torch.no_grad(), users_code("Sizing the lazy layers failed"):
                network(example.clone())
        try:
            network = eval_copy(network)
        except (RuntimeError, TypeError) as error:
            reason = first_line(error)
            raise PACBayesError(f"The network cannot be copied: {reason}") from error
        network, declared = make_plain(
            with_logits(network.to("cpu").float(), example), unwrap=unwrap
        )
        network.eval()
        network = with_two_logits(network, example) if classifier else with_label_scale(network)
        if isinstance(network, TwoLogits) or not classifier:
            declared = {f"network.{name}": std for name, std in declared.items()}
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # The same function, with gradients that our optimisers take.
    network.eval()
    return network, declared
