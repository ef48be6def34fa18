"""The weights that a certificate speaks of, as NumPy arrays."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from pacbayes.bounds.divergences import (
    gaussian_kl,
    laplace_kl,
    laplace_log_ratio,
    log_density_ratio,
)
from pacbayes.certificate.budget import LearntStds
from pacbayes.certificate.record import Certificate, Family
from pacbayes.support.errors import PACBayesError
from pacbayes.support.files import read_file

Arrays = Mapping[str, np.ndarray]
Array = TypeVar("Array")
WEIGHT_FILES = ("prior.safetensors", "posterior.safetensors", "draw.safetensors")
SIGNATURE = "signature/draw"
"""Outputs on made-up rows, with which loading checks that the network's code is unchanged."""
LEAST_STD = 1e-9
"""As a share of a tensor's largest weight. Near 1e-16, a rotation's rounding would outweigh the
draw's own noise, and make its density ratio far too small."""
KL = {"gaussian": gaussian_kl, "laplace": laplace_kl}
LOG_RATIO = {"gaussian": log_density_ratio, "laplace": laplace_log_ratio}


def group(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """The arrays named ``prefix/name``, by name."""
    parts = ((*key.partition("/"), array) for key, array in arrays.items())
    return {name: array for head, _, name, array in parts if head == prefix}


def orthogonal(basis: np.ndarray) -> np.ndarray:
    """The matrix that a stored basis stands for. It is orthogonal, whatever was stored."""
    q, r = np.linalg.qr(basis.astype(np.float64))
    return q * np.where(r.diagonal() < 0, -1.0, 1.0)


def rotated(weights: Any, basis: Any) -> Any:
    """Each output's weights, as an array or a tensor, times ``basis``."""
    return (weights.reshape(-1, len(basis)) @ basis).reshape(weights.shape)


@dataclass(frozen=True)
class Weights:
    """``prior`` has network/… and std/…, ``posterior`` mean/… and std/…, ``draw`` draw/….

    A tensor with a basis/… in ``posterior`` has its stds along the columns of that basis.
    """

    prior: Arrays
    posterior: Arrays
    draw: Arrays
    family: Family
    learnt_stds: LearntStds

    @classmethod
    def read(cls, folder: Path, c: Certificate) -> "Weights":
        """Without a posterior, the last two are empty."""
        prior, posterior, draw = (_read(folder / n) if n in c.files else {} for n in WEIGHT_FILES)
        return cls(prior, posterior, draw, c.prior.family, c.prior.learnt_stds)

    @property
    def names(self) -> list[str]:
        return sorted(group(self.prior, "std"))

    @property
    def gaussians(self) -> dict[str, np.ndarray]:
        """The posterior's means, stds and bases, without the trainer's own form of them."""
        parts = ("mean/", "std/", "basis/")
        return {k: v for k, v in self.posterior.items() if k.startswith(parts)}

    @cached_property
    def bases(self) -> dict[str, np.ndarray]:
        """Only a Gaussian prior with one std for all that a basis mixes is unchanged by it."""
        bases, stds = group(self.posterior, "basis"), group(self.prior, "std")
        for name, basis in bases.items():
            mean = self.posterior.get(f"mean/{name}", np.empty(0))
            square = mean.ndim > 1 and basis.shape == (mean[0].size,) * 2
            even = name in stds and stds[name].min() == stds[name].max()
            if not (square and even and self.family == "gaussian" and np.isfinite(basis).all()):
                raise PACBayesError(
                    f"The basis of {name} must be finite and square, and span the inputs of a "
                    "layer whose prior is Gaussian with one std."
                )
            std, centre = self.posterior[f"std/{name}"], self.prior[f"network/{name}"]
            if not std.min() >= LEAST_STD * max(abs(each).max() for each in (mean, centre, std)):
                raise PACBayesError(
                    f"A std of {name} is too small beside its weights to be certified in a basis. "
                    "Lower posterior.lr, or set posterior.basis=weights."
                )
        return {name: orthogonal(basis) for name, basis in bases.items()}

    @property
    def count(self) -> int:
        return sum(pair["mean"].size for _, pair, _ in self._pairs())

    @property
    def kl(self) -> float:
        """With the price of any learnt stds, as in ``log_ratio``."""
        return math.fsum(self.kl_by_tensor().values()) + self.learnt_stds.nats

    def kl_by_tensor(self) -> dict[str, float]:
        return {name: KL[self.family](**pair) for name, pair, _ in self._pairs()}

    @cached_property
    def log_ratio(self) -> float:
        ratio = LOG_RATIO[self.family]
        total = math.fsum(ratio(draw=draw, **pair) for _, pair, draw in self._pairs())
        return total + self.learnt_stds.nats

    def _pairs(self) -> Iterator[tuple[str, dict[str, np.ndarray], np.ndarray]]:
        """Each tensor's two laws and its draw, in coordinates in which both laws are diagonal."""
        means, stds = group(self.posterior, "mean"), group(self.posterior, "std")
        network, prior_stds = group(self.prior, "network"), group(self.prior, "std")
        for part in (means, stds, group(self.draw, "draw")):
            if set(part) != set(prior_stds) or any(
                name not in network or array.shape != network[name].shape
                for name, array in part.items()
            ):
                raise PACBayesError("The posterior's tensors are not the prior's Gaussian ones.")
        self.learnt_stds.check(self.names)
        for name in self.names:
            chosen = prior_stds[name].astype(np.float64) * self.learnt_stds.factor(name)
            centre, mean, draw = network[name], means[name], self.draw[f"draw/{name}"]
            if (basis := self.bases.get(name)) is not None:
                origin = centre.astype(np.float64)
                centre, mean, draw = (rotated(w - origin, basis) for w in (centre, mean, draw))
            pair = {"mean": mean, "std": stds[name], "prior_mean": centre, "prior_std": chosen}
            yield name, pair, draw


def _read(path: Path) -> Arrays:
    try:
        return load(read_file(path))
    except (SafetensorError, KeyError, TypeError) as error:
        raise PACBayesError(f"{path} is damaged: {error}.") from error
