"""Certificates of a neural network's error on unseen data.

The names below and those of ``pacbayes.bounds`` are the public interface. Each is imported on
first use, so that ``import pacbayes`` and ``verify`` do not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pacbayes._version import __version__

if TYPE_CHECKING:
    from pacbayes.certificate import Certificate, verify
    from pacbayes.data.split import Split
    from pacbayes.errors import PACBayesError
    from pacbayes.evaluation.certifier import certify
    from pacbayes.evaluation.measurements import evaluate
    from pacbayes.nn.layers import GaussianConv2d, GaussianLinear
    from pacbayes.nn.parameter import GaussianParameter
    from pacbayes.pipeline import fit
    from pacbayes.priors.posterior import Posterior
    from pacbayes.recounting import recount
    from pacbayes.result import Result, load
    from pacbayes.settings import PosteriorSettings, PriorSettings
    from pacbayes.training.learn import learn_prior
    from pacbayes.training.posterior_module import PACBayesModule

_HOMES = {
    "certificate": ("Certificate", "verify"),
    "data.split": ("Split",),
    "errors": ("PACBayesError",),
    "evaluation.certifier": ("certify",),
    "evaluation.measurements": ("evaluate",),
    "nn.layers": ("GaussianConv2d", "GaussianLinear"),
    "nn.parameter": ("GaussianParameter",),
    "pipeline": ("fit",),
    "priors.posterior": ("Posterior",),
    "recounting": ("recount",),
    "result": ("Result", "load"),
    "settings": ("PosteriorSettings", "PriorSettings"),
    "training.learn": ("learn_prior",),
    "training.posterior_module": ("PACBayesModule",),
}

__all__ = [
    "Certificate",
    "GaussianConv2d",
    "GaussianLinear",
    "GaussianParameter",
    "PACBayesError",
    "PACBayesModule",
    "Posterior",
    "PosteriorSettings",
    "PriorSettings",
    "Result",
    "Split",
    "__version__",
    "certify",
    "evaluate",
    "fit",
    "learn_prior",
    "load",
    "recount",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "bounds":
        return import_module("pacbayes.bounds")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pacbayes.{home}"), name)
    raise AttributeError(f"module 'pacbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "bounds"]
