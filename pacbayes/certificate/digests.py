"""The SHA-256 digests that tie a certificate together. They are part of its format."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np

from pacbayes.certificate.risks import Risk


def digest(*values: object) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def bytes_digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def arrays_digest(arrays: Mapping[str, np.ndarray]) -> str:
    """A digest of names, types, shapes and contents, in any order."""
    return digest(
        {
            name: (array.dtype.name, array.shape, bytes_digest(array.tobytes()))
            for name, array in arrays.items()
        }
    )


def split_digest(*, rows: int, fraction: float, seed: int, groups: int | None) -> str:
    return digest("split", rows, float(fraction), seed, *([groups] if groups else []))


def prior_digest(
    *,
    tensors: str,
    split: str,
    rows: str,
    kind: str,
    epsilon: float | None,
    risk: Risk,
    family: str,
    learn_std: str | None,
) -> str:
    """The risk is sealed with the prior, since it too must be fixed before the bound rows."""
    declared: list[object] = [] if risk.name == "error" else [risk.model_dump()]
    if family != "gaussian" or learn_std:
        declared += [family, learn_std]
    return digest("prior", tensors, split, rows, kind, epsilon, *declared)


def noise_digest(*, prior: str, posterior: str, seeds: tuple[int, int]) -> str:
    """The key of all the certifier's randomness. It cannot be known until training has ended."""
    return digest("noise", prior, posterior, seeds)


def second_risk_digest(*, noise: str, risk: Risk) -> str:
    """Ties a histogram of trials to the loss that it counts."""
    return digest("also", noise, risk.model_dump())
