"""The numbers of a finished run, under the names that every dashboard gives them."""

from collections.abc import Mapping
from typing import Any

from pacbayes.certificate import Certificate
from pacbayes.wording.sentences import headline

CERTIFIED = (
    "bound",
    "delta",
    "n",
    "kl",
    "empirical_risk",
    "empirical_risk_upper",
    "trials",
    "block_size",
    "gaussian_parameters",
    "priors_tried",
    "runs_tried",
)
DEPLOYED = "certificate/deployed/bound"


def final_scalars(certificate: Certificate, metrics: Mapping[str, Any]) -> dict[str, float]:
    """What is under ``certificate/`` is certified, ``caveat/KIND`` is 1, the rest is measured."""
    c = certificate
    scalars: dict[str, float] = {f"caveat/{caveat.kind}": 1 for caveat in c.caveats}
    scalars[DEPLOYED] = c.deployed.bound
    scalars |= {f"certificate/deployed/class/{p.name}": p.bound for p in c.deployed.parts}
    scalars |= {f"certificate/{field}": getattr(c, field) for field in CERTIFIED}
    for claim in c.claims:
        scalars[f"certificate/{claim.predictor}/{claim.theorem}"] = claim.bound
    if c.also:
        scalars[f"certificate/also/{c.also.risk.name}"] = c.also.bound
    for group in ("test_error", "true_risk", "seconds"):
        values = metrics.get(group, {})
        scalars |= {f"{group}/{name}": value for name, value in values.items()}
        if group != "seconds" and c.deployed.predictor in values:
            scalars[f"{group}/deployed"] = values[c.deployed.predictor]
    if "constant_risk" in metrics:
        scalars["constant_risk"] = metrics["constant_risk"]
    return scalars


def scalar_notes(certificate: Certificate) -> dict[str, str]:
    """The words behind the caveats' scalars and the deployed bound."""
    notes = {DEPLOYED: headline(certificate)}
    for caveat in certificate.caveats:
        name = f"caveat/{caveat.kind}"
        notes[name] = f"{notes.get(name, '')} {caveat.text}".strip()
    return notes
