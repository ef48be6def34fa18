"""Cheap draws of the Gaussian layers, for training steps.

On a CPU, fresh normal numbers and passes over the weights are most of what a Gaussian step adds
to a plain one. Training needs only a gradient, so ``FastSampler`` cuts both: it reuses noise, and
computes KL in the same pass as the draw. Where it is faster, it also computes the size of a layer's
noise to only two or three digits. The certifier uses none of this.
"""

import random
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pacbayes.certificate.record import Family
from pacbayes.certifier.noise import unit_noise
from pacbayes.layers.fused import draw_with_kl, moments_with_kl
from pacbayes.layers.gaussian import GaussianLayer
from pacbayes.layers.parameter import GaussianParameter
from pacbayes.layers.posterior import RandomLayer

SMALLEST_POOL = 2**16
HAS_AMX = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("amx_bf16")
"""Whether the processor has Intel's matrix unit. Without it, bfloat16 can be slower than float32.

It is false under older versions of torch, which do not report the processor's capabilities.
"""
LARGE_PRODUCT = 2**25
"""With fewer multiplications than this, bfloat16 saves next to no time."""
LARGE_BATCH = 64
"""With fewer rows than this, converting the weights to bfloat16 can cost more than it saves."""


class NoisePool:
    """Gives noise as a window, at a random offset, onto numbers that are generated once."""

    def __init__(self, seed: int, family: Family = "gaussian") -> None:
        self.offsets = random.Random(seed)
        self.family = family
        self._pools: dict[int, Tensor] = {}

    def like(self, tensor: Tensor) -> Tensor:
        """Return noise of mean 0 and std 1, with the shape and device of ``tensor``."""
        if torch.compiler.is_compiling() or not tensor.is_cpu:  # There, fresh numbers are cheap.
            return unit_noise(self.family, tensor.shape, dtype=tensor.dtype, device=tensor.device)
        count = tensor.numel()
        size = max(2 << count.bit_length(), SMALLEST_POOL)  # A power of 2, above twice the count.
        if size not in self._pools:
            # Seeded by its size alone, so that a resumed run has the same pool.
            generator = torch.Generator().manual_seed(size)
            self._pools[size] = unit_noise(self.family, (size,), generator=generator)
        start = self.offsets.randrange(size - count)
        return self._pools[size][start : start + count].view(tensor.shape)


class FastSampler:
    """Applies the Gaussian layers in one training pass, and collects their KL in ``kls``.

    Args:
        noise: the source of noise.
        rowwise: the linear layers of which each row gets its own draw. Every other layer is drawn
            once for the whole batch.
        head: a last linear layer that is not drawn at all. The means and stds of its outputs are
            left in ``moments``, so that a loss can integrate over them.
        in_basis: a layer's inputs times its weight's basis, for the layers where that is known.
    """

    moments: tuple[Tensor, Tensor]

    def __init__(
        self,
        noise: NoisePool,
        rowwise: list[nn.Module],
        head: nn.Module | None,
        in_basis: Mapping[nn.Module, Tensor | None],
    ) -> None:
        self.noise = noise
        self.rowwise = rowwise
        self.head = head
        self.in_basis = in_basis
        self.kls: list[Tensor] = []

    def __call__(self, layer: RandomLayer, x: Tensor) -> Tensor:
        if layer is self.head:
            self.moments = self._output_moments(layer, x)
            return self.moments[0]
        if layer in self.rowwise:
            mean, std = self._output_moments(layer, x)
            return torch.addcmul(mean, std, self.noise.like(mean))
        draws: dict[nn.Module | None, Tensor] = {}
        for module in layer.modules():
            if isinstance(module, GaussianParameter):
                draws[module], kl = draw_with_kl(module, self.noise.like(module.shift))
                self.kls.append(kl)
        return layer.with_draws(x, draws)

    def _output_moments(self, layer: RandomLayer, x: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(layer, GaussianLayer)
        parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        means, variances, kls = zip(*map(moments_with_kl, parameters), strict=True)
        self.kls += kls
        return linear_moments(x, means, variances, layer.weight.basis, self.in_basis.get(layer))


def linear_moments(
    x: Tensor,
    means: Sequence[Tensor],
    variances: Sequence[Tensor],
    basis: Tensor | None = None,
    in_basis: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the mean and std of a linear layer's outputs, from those of its weight and any bias.

    Given ``x``, the outputs are independent Gaussians. Sampling them gives each row its own draw of
    the weights, if the layer is applied once, to one vector (the local reparameterisation trick).
    ``in_basis`` is ``x @ basis``, if the caller has it already.
    """
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):  # Variances underflow in float16.
            return linear_moments(x.float(), means, variances, basis, in_basis)
    mean = F.linear(x, *means)

    dtype = _dtype_for_stds(x, variances[0], rotates=basis is not None and in_basis is None)
    if in_basis is None:
        in_basis = x if basis is None else x.to(dtype) @ basis.to(dtype)
    in_basis = in_basis.to(dtype)
    variance = F.linear(in_basis * in_basis, *(each.to(dtype) for each in variances))
    # The floor keeps the gradient finite for an all-zero row.
    std = (variance + 1e-30).sqrt()
    return mean, std.to(mean.dtype)


def _dtype_for_stds(x: Tensor, weight: Tensor, *, rotates: bool) -> torch.dtype:
    """Choose the type in which the outputs' stds are computed: bfloat16, where that is faster.

    The stds only scale the noise, so their rounding is far smaller than the noise itself.
    ``rotates`` says that ``x`` has yet to be multiplied by a basis, which adds to the work.
    """
    outputs, inputs = weight.shape
    multiplications = x.numel() * outputs
    if rotates:
        multiplications += x.numel() * inputs
    is_large = multiplications >= LARGE_PRODUCT and len(x) >= LARGE_BATCH
    return torch.bfloat16 if HAS_AMX and x.is_cpu and is_large else x.dtype
