"""Parameters and layers with random weights, and cheap draws of them for training steps.

On a CPU, fresh normal numbers and passes over the weights are most of what a Gaussian step adds
to a plain one. Training needs only a gradient, so ``Sampler`` cuts both. A compiled step takes the
plain formulas instead, and leaves their fusing to the compiler. The certifier uses none of this.
"""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pacbayes.certificate.budget import LAST_STEP, SEALED_STEP, STEPS_PER_NAT
from pacbayes.certificate.record import Family
from pacbayes.certificate.weights import rotated
from pacbayes.certifier.noise import check_std, unit_noise
from pacbayes.support.errors import PACBayesError


class StdFactor(nn.Module):
    """A learnt factor on the prior's stds. It stays on the grid that the union bound covers."""

    def __init__(self) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.zeros(()))

    @property
    def step(self) -> Tensor:
        """The position on the grid, with a straight-through gradient."""
        free = SEALED_STEP - STEPS_PER_NAT * self.log
        whole = free.detach().round().clamp(1, LAST_STEP)
        return whole + (free - free.detach()) * ((free - whole).abs() <= 1)

    def forward(self) -> Tensor:
        return ((SEALED_STEP - self.step) / STEPS_PER_NAT).exp()

    def nats(self) -> Tensor:
        return ((math.pi * self.step) ** 2 / 6).log()

    @torch.no_grad()
    def move_to(self, step: int) -> None:
        self.log.fill_((SEALED_STEP - step) / STEPS_PER_NAT)


class GaussianParameter(nn.Module):
    """A tensor of independent Gaussian weights, which starts at its prior.

    It is trained in the prior's units: ``shift`` is (mean − prior mean) / prior std and
    ``log_ratio`` is ln(std / prior std). One learning rate then suits every layer, and KL is
    computed without cancellation. If it has a ``basis``, its noise is independent along the
    columns of that matrix, to which ``log_ratio`` and ``std`` then refer.

    Args:
        prior_mean: the prior's means, which give the tensor its shape.
        prior_std: the prior's std: one number, or a tensor that broadcasts to that shape.
    """

    family: Family = "gaussian"
    basis: Tensor | None

    def __init__(self, prior_mean: Tensor, prior_std: Tensor | float) -> None:
        super().__init__()
        mean = prior_mean.detach().clone(memory_format=torch.contiguous_format)
        std = torch.as_tensor(prior_std).detach().to(mean, copy=True)
        check_std(std, "a Gaussian parameter")
        self.prior_mean = nn.Buffer(mean)
        self.prior_std = nn.Buffer(std)
        self.shift = nn.Parameter(torch.zeros_like(mean))
        self.log_ratio = nn.Parameter(torch.zeros_like(mean))
        self.stretch: StdFactor | None = None  # Stored checkpoints hold it under this name.
        self.register_buffer("basis", None)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """Loaded stds belong to the basis that they were trained in, or to none."""
        if f"{prefix}log_ratio" in state:
            basis = state.get(f"{prefix}basis")
            self.basis = None if basis is None else basis.to(self.shift, copy=True)
        super()._load_from_state_dict(state, prefix, *others)

    @property
    def unit(self) -> Tensor:
        """The prior's std as learnt so far. The posterior scales with it, so KL is unchanged."""
        return self.prior_std if self.stretch is None else self.prior_std * self.stretch()

    @property
    def mean(self) -> Tensor:
        """The posterior's means."""
        return torch.addcmul(self.prior_mean, self.shift, self.unit)

    @property
    def std(self) -> Tensor:
        """The posterior's stds."""
        return self.log_ratio.exp() * self.unit

    @property
    def variance(self) -> Tensor:
        """The squares of ``std``."""
        return torch.add(2 * self.unit.log(), self.log_ratio, alpha=2).exp_()

    def forward(self) -> Tensor:
        """One differentiable draw."""
        like = {"dtype": self.shift.dtype, "device": self.shift.device}
        return self.draw(unit_noise(self.family, self.shift.shape, **like))

    def draw(self, noise: Tensor) -> Tensor:
        """The weights that ``noise``, of mean 0 and std 1, stands for."""
        if self.basis is None:
            return torch.addcmul(self.mean, self.std, noise)
        return self.mean + rotated(self.std * noise, self.basis.T)

    def kl(self) -> Tensor:
        """KL to the prior, summed over the weights, at their current values."""
        spread = torch.add((2 * self.log_ratio).expm1(), self.log_ratio, alpha=-2)
        return spread.addcmul(self.shift, self.shift).sum() / 2


class LaplaceParameter(GaussianParameter):
    family = "laplace"

    def kl(self) -> Tensor:
        excess = self.log_ratio.expm1()
        gap = math.sqrt(2) * self.shift.abs()
        centre = torch.addcmul(gap, excess + 1, (gap / (-1 - excess)).expm1())
        return (centre + (excess - self.log_ratio)).sum()


PARAMETERS = {kind.family: kind for kind in (GaussianParameter, LaplaceParameter)}
STOCK_MODULES = (__name__, "pacbayes.training.posterior")
METHODS = (
    "forward",
    "__call__",
    "after_stem",
    "kl",
    "with_draws",
    "mean",
    "std",
    "variance",
    "draw",
)


def refuse_overrides(network: nn.Module) -> None:
    """Only means and stds are certified, under the stock forward pass and the stock KL."""
    for module in network.modules():
        classes = type(module).__mro__
        stock = next((c for c in classes if c.__module__ in STOCK_MODULES), None)
        if stock is None:
            continue
        for name in (name for name in METHODS if hasattr(stock, name)):
            if name in vars(module) or getattr(classes[0], name) is not getattr(stock, name):
                raise PACBayesError(
                    f"{classes[0].__name__} has its own {name}, but a certificate would be of "
                    f"the stock {stock.__name__}. Put your computation in a plain module, whose "
                    "parameters are then made Gaussian."
                )


Draws = Mapping[Any, Tensor]
"""A value for each GaussianParameter."""


class GaussianLayer(nn.Module):
    """Every call draws fresh weights, in ``train()`` and ``eval()`` mode alike."""

    weight: GaussianParameter
    bias: GaussianParameter | None

    def __init__(self, plain: nn.Linear | nn.Conv2d, prior_std: float | None) -> None:
        """With no ``prior_std`` the layer starts at the fan-in scale, and ``fit`` chooses one."""
        super().__init__()
        std = plain.weight[0].numel() ** -0.5 if prior_std is None else prior_std
        self.declares_std = prior_std is not None
        self.weight = GaussianParameter(plain.weight, std)
        self.bias = None if plain.bias is None else GaussianParameter(plain.bias, std)
        # Kept for its shape and options. In a tuple, so that its tensors are not this module's.
        self.template = (plain,)

    def kl(self) -> Tensor:
        """KL to the prior, summed over the weight and the bias. It is differentiable."""
        return self.weight.kl() if self.bias is None else self.weight.kl() + self.bias.kl()

    def forward(self, x: Tensor) -> Tensor:
        """The layer's outputs for the batch ``x``, under one fresh draw."""
        return self.with_draws(x, {gaussian: gaussian() for gaussian in self.children()})

    def with_draws(self, x: Tensor, draws: Draws) -> Tensor:
        """The layer's outputs for ``x``, with the values that ``draws`` gives its parameters."""
        raise NotImplementedError


class GaussianLinear(GaussianLayer):
    """``nn.Linear`` with Gaussian weights, whose prior is centred on a fresh initialisation.

    Every call draws fresh weights, in eval mode too. ``weight`` and ``bias`` are
    ``GaussianParameter`` modules.

    Args:
        in_features: the size of an input.
        out_features: the size of an output.
        bias: whether there is a bias.
        prior_std: the prior's std, which ``fit`` keeps unless the prior's settings give one.
            Without it the layer starts at 1/√fan-in, and ``fit`` chooses.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        prior_std: float | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias), prior_std)

    def with_draws(self, x: Tensor, draws: Draws) -> Tensor:
        return F.linear(x, draws[self.weight], draws.get(self.bias))


def linear_moments(
    x: Tensor, means: Sequence[Tensor], variances: Sequence[Tensor], basis: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mean and std of a linear layer's outputs, from the moments of its weight and any bias.

    Given ``x`` they are independent Gaussians, so sampling them gives each row its own draw, if
    the layer is applied once, to one vector.
    """
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):  # Variances underflow in float16.
            return linear_moments(x.float(), means, variances, basis)
    along = x if basis is None else x @ basis
    # The floor keeps the gradient finite for an all-zero row.
    return F.linear(x, *means), (F.linear(along * along, *variances) + 1e-30).sqrt()


class GaussianConv2d(GaussianLayer):
    """``nn.Conv2d`` with Gaussian weights, which behave as ``GaussianLinear``'s do.

    Args:
        *args: those of ``nn.Conv2d``.
        prior_std: as for ``GaussianLinear``.
        **kwargs: those of ``nn.Conv2d``.
    """

    def __init__(self, *args: Any, prior_std: float | None = None, **kwargs: Any) -> None:
        super().__init__(nn.Conv2d(*args, **kwargs), prior_std)

    def with_draws(self, x: Tensor, draws: Draws) -> Tensor:
        plain: Any = self.template[0]
        weight = draws[self.weight].to(memory_format=torch.channels_last)
        return plain._conv_forward(x, weight, draws.get(self.bias))  # Padding mode and all.


class NoisePool:
    """Noise as a window, at a random offset, onto numbers that are generated once."""

    def __init__(self, seed: int, family: Family = "gaussian") -> None:
        self.offsets, self.family = random.Random(seed), family
        self._pools: dict[int, Tensor] = {}

    def like(self, tensor: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not tensor.is_cpu:  # There, fresh numbers are cheap.
            return unit_noise(self.family, tensor.shape, dtype=tensor.dtype, device=tensor.device)
        count = tensor.numel()
        size = max(2 << count.bit_length(), 2**16)
        if size not in self._pools:
            # Seeded by its size alone, so that a resumed run has the same pool.
            generator = torch.Generator().manual_seed(size)
            self._pools[size] = unit_noise(self.family, (size,), generator=generator)
        start = self.offsets.randrange(size - count)
        return self._pools[size][start : start + count].view(tensor.shape)


class Sampler:
    """Applies the Gaussian layers in one training pass, and collects their KL.

    Each row gets its own draw of the ``rowwise`` layers. ``head`` is not drawn: the means and
    stds of its outputs are left in ``moments``.
    """

    moments: tuple[Tensor, Tensor]

    def __init__(self, noise: NoisePool, rowwise: list[nn.Module], head: Any) -> None:
        self.noise, self.rowwise, self.head = noise, rowwise, head
        self.kls: list[Tensor] = []

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        if layer is self.head or layer in self.rowwise:
            means, variances, kls = zip(*map(moments_with_kl, layer.children()), strict=True)
            self.kls += kls
            mean, std = self.moments = linear_moments(x, means, variances, layer.weight.basis)
            return mean if layer is self.head else torch.addcmul(mean, std, self.noise.like(mean))
        draws = {}
        for gaussian in (m for m in layer.modules() if isinstance(m, GaussianParameter)):
            draws[gaussian], kl = draw_with_kl(gaussian, self.noise.like(gaussian.shift))
            self.kls.append(kl)
        return layer.with_draws(x, draws)


def draw_with_kl(g: GaussianParameter, noise: Tensor) -> tuple[Tensor, Tensor]:
    """``mean + std * noise`` and ``kl()``, sharing their passes over the weights."""
    if torch.compiler.is_compiling() or g.family != "gaussian" or g.basis is not None:
        return g.draw(noise), g.kl()
    return _DrawWithKL.apply(g.shift, g.log_ratio, g.prior_mean, g.unit, noise)


def moments_with_kl(g: GaussianParameter) -> tuple[Tensor, Tensor, Tensor]:
    """``mean``, ``variance`` and ``kl()``, likewise."""
    if torch.compiler.is_compiling():
        return g.mean, g.variance, g.kl()
    return _MomentsWithKL.apply(g.shift, g.log_ratio, g.prior_mean, g.unit)


class _DrawWithKL(torch.autograd.Function):
    """With e = exp(log_ratio) − 1, KL is ½(‖shift‖² + ‖e‖²) + Σ(e − log_ratio)."""

    @staticmethod
    def forward(
        ctx: Any, shift: Tensor, log_ratio: Tensor, mean: Tensor, std: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        ratio = log_ratio.exp()
        excess = ratio - 1
        u, e = shift.view(-1), excess.view(-1)
        kl = (excess.sum() - log_ratio.sum()).add_(e.dot(e) + u.dot(u), alpha=0.5).relu_()
        ctx.tensors = shift, std, noise, ratio, excess
        steps = torch.addcmul(shift, noise, ratio)
        return torch.addcmul(mean, steps, std, out=steps), kl

    @staticmethod
    def backward(ctx: Any, by_draw: Tensor, by_kl: Tensor) -> tuple[Tensor | None, ...]:
        # The gradients are written over the forward pass's own tensors: new memory is slow.
        shift, std, noise, ratio, scratch = ctx.__dict__.pop("tensors")
        by_std = None
        if ctx.needs_input_grad[3]:
            by_std = torch.addcmul(shift, noise, ratio).mul_(by_draw).sum_to_size(std.shape)
        torch.mul(by_draw, noise, out=scratch).mul_(std).addcmul_(ratio, by_kl)
        spread = torch.addcmul(-by_kl, scratch, ratio, out=ratio)
        centre = torch.mul(by_draw, std, out=scratch).addcmul_(shift, by_kl)
        return centre, spread, None, by_std, None


class _MomentsWithKL(torch.autograd.Function):
    """With e = exp(2·log_ratio) − 1, KL is ½(‖shift‖² + Σe) − Σlog_ratio."""

    @staticmethod
    def forward(
        ctx: Any, shift: Tensor, log_ratio: Tensor, mean: Tensor, std: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        excess, u, scale = (2 * log_ratio).exp_().sub_(1), shift.view(-1), std * std
        kl = ((excess.sum() + u.dot(u)) / 2 - log_ratio.sum()).relu_()
        variance = torch.addcmul(scale, excess, scale)
        ctx.save_for_backward(shift, std, variance, excess)
        return torch.addcmul(mean, shift, std), variance, kl

    @staticmethod
    def backward(
        ctx: Any, by_mean: Tensor, by_variance: Tensor, by_kl: Tensor
    ) -> tuple[Tensor | None, ...]:
        shift, std, variance, excess = ctx.saved_tensors
        by_std = None
        if ctx.needs_input_grad[3]:
            by_log = (by_variance * variance).sum_to_size(std.shape)
            by_std = (by_mean * shift).sum_to_size(std.shape) + 2 * by_log / std
        spread = excess.mul_(by_kl).addcmul_(by_variance, variance, value=2)
        centre = torch.mul(by_mean, std, out=variance.detach()).addcmul_(shift, by_kl)
        return centre, spread, None, by_std
