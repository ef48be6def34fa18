"""The numbers of a finished run, under the names that every dashboard gives them."""

from collections.abc import Mapping
from typing import Any

from pacbayes.certificate import Certificate

CERTIFIED = (
    *("bound", "delta", "n", "kl", "empirical_risk", "empirical_risk_upper"),
    *("trials", "block_size", "gaussian_parameters", "priors_tried", "runs_tried"),
)


def final_scalars(certificate: Certificate, metrics: Mapping[str, Any]) -> dict[str, float]:
    """What is under ``certificate/`` is certified, and the rest is measured."""
    scalars = {f"certificate/{field}": getattr(certificate, field) for field in CERTIFIED}
    for claim in certificate.claims:
        scalars[f"certificate/{claim.predictor}/{claim.theorem}"] = claim.bound
    for group in ("test_error", "true_risk", "seconds"):
        scalars |= {f"{group}/{name}": value for name, value in metrics.get(group, {}).items()}
    return scalars
