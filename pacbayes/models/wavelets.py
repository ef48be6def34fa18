"""The second-order wavelet scattering transform (Bruna and Mallat 2013), at two scales.

On small images, strided convolutions with short filters do the work faster than Fourier
transforms would, and they need no complex numbers.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

ANGLES = 8
# The image itself, then each angle at the fine and the coarse scale, then each pair of angles.
PATHS = 1 + 2 * ANGLES + ANGLES**2
CELL_PIXELS = 4
# Larger images get larger cells, so that the number of features stays bounded.
MOST_CELLS = 8


class Scattering(nn.Module):
    """N×1×H×W images to N×81×rows×columns local averages. Beyond the frame all is zero."""

    fine: torch.Tensor
    coarse: torch.Tensor
    down: torch.Tensor
    across: torch.Tensor
    half_down: torch.Tensor
    half_across: torch.Tensor

    def __init__(self, *, height: int, width: int) -> None:
        super().__init__()
        self.register_buffer("fine", _morlets(scale=1, taps=7))
        # An even length centres the filter between the two pixels that a stride of 2 merges.
        self.register_buffer("coarse", _morlets(scale=2, taps=12))
        self.register_buffer("down", _averages(height, stride=1))
        self.register_buffer("across", _averages(width, stride=1))
        self.register_buffer("half_down", _averages(height, stride=2))
        self.register_buffer("half_across", _averages(width, stride=2))
        self.features = PATHS * len(self.down) * len(self.across)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = _modulus(F.conv2d(images, self.fine, padding=3), dim=1)
        full = torch.cat([images, fine], 1)
        # The coarse wavelets give first order on the image, and second order on the fine maps.
        maps = full.shape[1]
        waves = F.conv2d(full, self.coarse.repeat(maps, 1, 1, 1), stride=2, padding=5, groups=maps)
        half = _modulus(waves.unflatten(1, (maps, -1)), dim=2).flatten(1, 2)
        return torch.cat(
            [
                _pool(full, self.down, self.across),
                _pool(half, self.half_down, self.half_across),
            ],
            1,
        )


def _modulus(waves: torch.Tensor, *, dim: int) -> torch.Tensor:
    real, imaginary = waves.chunk(2, dim)
    return (real * real).addcmul_(imaginary, imaginary).sqrt_()


def _pool(maps: torch.Tensor, down: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    return ((maps @ across.T).mT @ down.T).mT


def _morlets(*, scale: int, taps: int) -> torch.Tensor:
    """Convolution weights: the real parts of one wavelet per angle, then the imaginary parts."""
    offsets = (torch.arange(taps, dtype=torch.float64) - (taps - 1) / 2) / scale
    y, x = offsets[:, None], offsets
    angle = torch.arange(ANGLES, dtype=torch.float64)[:, None, None] * math.pi / ANGLES
    along, aside = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    envelope = torch.exp(-(along**2 + (aside / 2) ** 2) / (2 * 0.8**2))
    envelope /= envelope.sum((1, 2), keepdim=True)
    wave = torch.exp(0.75j * math.pi * along)
    # A wavelet sums to zero, so that it ignores flat regions.
    wavelets = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))
    return torch.cat([wavelets.real, wavelets.imag])[:, None].float()


def _averages(pixels: int, *, stride: int) -> torch.Tensor:
    """One row of Gaussian weights per cell, over an axis that is sampled every ``stride`` pixels."""
    cells = min(pixels // CELL_PIXELS, MOST_CELLS)
    samples = (torch.arange(pixels // stride, dtype=torch.float64) + 0.5) * stride / pixels * cells
    distances = samples - (torch.arange(cells)[:, None] + 0.5)
    return torch.softmax(-0.5 * (distances / 0.5) ** 2, dim=1).float()


class Deskew(nn.Module):
    """Moves each image's centre of mass to the middle, and shears it until it stands upright."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[-2:]
        y = ((2 * torch.arange(height).to(images) + 1) / height - 1)[:, None]
        x = (2 * torch.arange(width).to(images) + 1) / width - 1
        ink = images.abs().sum(1)
        mass = ink / ink.sum((1, 2), keepdim=True).clamp(min=1e-12)

        def mean(values: torch.Tensor) -> torch.Tensor:
            return (mass * values).sum((1, 2), keepdim=True)

        dx, dy = x - mean(x), y - mean(y)
        # The floor keeps a blank image or a level line from being sheared without limit.
        slant = mean(dx * dy) / mean(dy * dy).clamp(min=1e-2)
        sources = torch.broadcast_tensors(x + mean(x) + slant * y, y + mean(y))
        return F.grid_sample(images, torch.stack(sources, -1), align_corners=False)
