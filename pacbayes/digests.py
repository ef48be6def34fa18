"""SHA-256 digests of values and arrays. Their definitions are part of certificate format 1."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np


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


def split_digest(*, rows: int, fraction: float, seed: int) -> str:
    return digest("split", rows, float(fraction), seed)


def prior_digest(*, tensors: str, split: str, rows: str, kind: str, epsilon: float | None) -> str:
    return digest("prior", tensors, split, rows, kind, epsilon)


def noise_digest(*, prior: str, posterior: str, seeds: tuple[int, int]) -> str:
    """The key of all the certifier's randomness. It cannot be known until training has ended."""
    return digest("noise", prior, posterior, seeds)
