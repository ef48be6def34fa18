"""Certificates of a neural network's error on unseen data.

The names below and those of ``bounds``, ``objectives`` and ``risks`` are the public interface. Each
is imported on first use, so that ``import pacbayes`` and ``verify`` do not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pacbayes._version import __version__

if TYPE_CHECKING:
    from pacbayes.api import certify, certify_fixed, evaluate, fit, learn_prior, recount
    from pacbayes.certificate import Certificate, verify
    from pacbayes.certifier.split import Split
    from pacbayes.estimators import PACBayesClassifier, PACBayesRegressor
    from pacbayes.runs.result import Result, load
    from pacbayes.support.errors import PACBayesError
    from pacbayes.training.layers import GaussianConv2d, GaussianLinear, GaussianParameter
    from pacbayes.training.posterior import Posterior
    from pacbayes.training.posterior_module import PACBayesModule
    from pacbayes.training.settings import PosteriorSettings, PriorSettings

_HOMES = {
    "api": ("certify", "certify_fixed", "evaluate", "fit", "learn_prior", "recount"),
    "certificate": ("Certificate", "verify"),
    "certifier.split": ("Split",),
    "estimators": ("PACBayesClassifier", "PACBayesRegressor"),
    "training.layers": ("GaussianConv2d", "GaussianLinear", "GaussianParameter"),
    "training.posterior": ("Posterior",),
    "runs.result": ("Result", "load"),
    "support.errors": ("PACBayesError",),
    "training.posterior_module": ("PACBayesModule",),
    "training.settings": ("PosteriorSettings", "PriorSettings"),
}

__all__ = [
    "Certificate",
    "GaussianConv2d",
    "GaussianLinear",
    "GaussianParameter",
    "PACBayesClassifier",
    "PACBayesError",
    "PACBayesModule",
    "PACBayesRegressor",
    "Posterior",
    "PosteriorSettings",
    "PriorSettings",
    "Result",
    "Split",
    "__version__",
    "certify",
    "certify_fixed",
    "evaluate",
    "fit",
    "learn_prior",
    "load",
    "recount",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("bounds", "objectives", "risks"):
        return import_module(f"pacbayes.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pacbayes.{home}"), name)
    raise AttributeError(f"module 'pacbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "bounds", "objectives", "risks"]
