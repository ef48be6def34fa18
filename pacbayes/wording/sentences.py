"""Claims as sentences: what their parts are called, and how their numbers are printed."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Decimal, localcontext

from pacbayes.bounds.checks import format_up
from pacbayes.certificate import Certificate, Claim
from pacbayes.certificate.record import Deployed, Part
from pacbayes.certificate.risks import ClassError, Risk

PREDICTORS = {
    "randomized": "randomised predictor",
    "draw": "drawn network",
    "mean": "mean network",
    "vote": "exact vote",
    "ensemble": "ensemble",
    "prior": "prior's network",
}
THEOREMS = {
    "disintegrated": "disintegrated PAC-Bayes",
    "factor_two": "twice the randomised bound",
    "disagreement": "disagreement",
    "test_set": "limit from test rows",
    "holdout": "hold-out bound",
}
RISKS = {
    "error": "error",
    "class_error": "balanced error",
    "cost": "mean cost",
    "top_k": "top-{k} error",
    "cross_entropy": "capped cross-entropy in nats",
    "absolute_error": "capped absolute error",
    "squared_error": "capped root mean squared error",
    "within": "share off by more than {tolerance:,.15g}",
}


def risk_name(risk: Risk) -> str:
    return RISKS[risk.name].format(**risk.model_dump())


def theorem_name(theorem: str) -> str:
    return THEOREMS.get(theorem, f"PAC-Bayes ({theorem})")


def deployed_name(certificate: Certificate) -> str:
    """A network whose claim is contradicted is not one to deploy, and so is not called that."""
    c = certificate
    return PREDICTORS[c.deployed.predictor] if c.contradicted else "deployed network"


def random_weights(certificate: Certificate) -> str:
    return f"{certificate.gaussian_parameters:,} {certificate.prior.family.capitalize()} weights"


def units(certificate: Certificate) -> str:
    """What n counts."""
    return "subjects" if certificate.unit == "group" else "rows"


def confidence(delta: float) -> str:
    """1 − δ as a percentage, in decimal arithmetic so that it is never rounded up to 100."""
    return f"{(100 - 100 * Decimal(repr(delta))).normalize():f}%"


def measured(value: float, risk: Risk) -> str:
    return f"{value:,.{_decimals(risk)}f}"


def rounded_up(value: float, risk: Risk) -> str:
    with localcontext() as context:
        context.rounding = ROUND_CEILING
        return f"{Decimal(repr(float(value))):,.{_decimals(risk)}f}"


def vacuous(bound: float, risk: Risk) -> str:
    """The words that follow a bound which says nothing."""
    return ": vacuous" if bound >= risk.ceiling else ""


def certified(bound: float, risk: Risk) -> str:
    """A bound, rounded up. No loss is above the ceiling, which a bound may pass by a rounding."""
    return rounded_up(min(bound, risk.ceiling), risk)


def _decimals(risk: Risk) -> int:
    """Four for a share, and as fine a step of any other scale."""
    return max(0, 4 - math.floor(math.log10(risk.ceiling)))


MOST_CLASSES_NAMED = 4
EACH_ALONE = "Each claim holds by itself. The lowest, picked afterwards, has less confidence."
CAPPED = "in the label's units. Errors are capped: one above {cap:,.15g} counts as {cap:,.15g}"
PREDICATES = {
    "error": "is wrong on at most {percent} of {inputs}",
    "top_k": "leaves the true class out of its top {k} for at most {percent} of {inputs}",
    "within": "is off by more than {tolerance:,.15g} on at most {percent} of {inputs}",
    "cost": "costs at most {bound} a prediction, in the units of risk.matrix, as a mean over "
    "{inputs}",
    "cross_entropy": "has a mean cross-entropy of at most {bound} nats on {inputs}. A probability "
    "below {least_probability:.15g} for the true class counts as {least_probability:.15g}",
    "absolute_error": "has a mean absolute error of at most {bound} on {inputs}, " + CAPPED,
    "squared_error": "has a root mean squared error of at most {bound} on {inputs}, " + CAPPED,
}


def headline(certificate: Certificate) -> str:
    """The one claim to quote."""
    c = certificate
    file = f" ({c.deployed.file})" if c.deployed.file in c.files else ""
    return _sentence(c, c.deployed, deployed_name(c) + file)


def statement(certificate: Certificate, predictor: str = "deployed") -> list[str]:
    """All that must be read with a predictor's answers: its claims, amid the caveats."""
    c = certificate
    if predictor in ("deployed", c.deployed.predictor):
        claims = [headline(c)]
    elif predictor == "randomized":
        claims = [_sentence(c, c, "randomised predictor (fresh weights for every input)")]
    else:
        name = PREDICTORS[predictor]
        claims = [
            _sentence(c, claim, f"{name} ({theorem_name(claim.theorem)})")
            for claim in c.claims
            if claim.predictor == predictor
        ] or [f"No guarantee applies to the {name}."]
        if len(claims) > 1:
            claims.append(EACH_ALONE)
    return [*refutations(c), *claims, *reservations(c)]


def refutations(certificate: Certificate) -> list[str]:
    """The caveats that come before any claim."""
    return [f"CONTRADICTED. {c.text}" for c in certificate.caveats if c.kind == "contradicted"]


def reservations(certificate: Certificate) -> list[str]:
    """The other caveats."""
    return [f"Caveat: {c.text}" for c in certificate.caveats if c.kind != "contradicted"]


def deployment(certificate: Certificate) -> list[str]:
    """What to ship, if anything."""
    c, file = certificate, certificate.deployed.file
    if c.contradicted or c.deployed.bound >= c.risk.ceiling:
        return []
    if not c.files:
        return [f"Deploy .network(), which .save(folder) exports as {file}."]
    if file not in c.files:
        return [f"{file} could not be exported: use pacbayes predict, or pb.load(...).network()."]
    return [f"Deploy {file}. It is the network that pacbayes predict uses."]


def _sentence(c: Certificate, claim: Certificate | Claim | Deployed, subject: str) -> str:
    risk, grouped = c.risk, c.unit == "group"
    inputs = "a new subject's rows" if grouped else "unseen inputs"
    percent = _percent(claim.bound)
    if isinstance(risk, ClassError):
        predicate = (
            f"{_by_class(risk, claim.parts, inputs)}. These hold together, so its balanced error, "
            f"their mean, is at most {percent}"
        )
    else:
        numbers = {"percent": percent, "bound": certified(claim.bound, risk)}
        predicate = PREDICATES[risk.name].format(inputs=inputs, **numbers, **risk.model_dump())
    opening = "The contradicted claim: with" if c.contradicted else "With"
    average = " That is an average over subjects, and any one may fare worse." if grouped else ""
    return f"{opening} {confidence(claim.delta)} confidence, the {subject} {predicate}.{average}"


def _by_class(risk: ClassError, parts: Sequence[Part], inputs: str) -> str:
    def share(part: Part, of: str = "those") -> str:
        return f"at most {_percent(part.bound)} of {of} that are truly {part.name!r}"

    if risk.positive is not None:
        positive, negative = parts[risk.positive_label], parts[1 - risk.positive_label]
        return f"misses {share(positive, inputs)}, and raises a false alarm on {share(negative)}"
    if len(parts) > MOST_CLASSES_NAMED:
        worst = max(parts, key=lambda part: part.bound)
        return (
            f"is wrong on {share(worst, inputs)}, and each of the other {len(parts) - 1} classes "
            "has a bound that is no higher"
        )
    return "is wrong on " + ", and on ".join([share(parts[0], inputs), *map(share, parts[1:])])


def _percent(bound: float) -> str:
    return f"{Decimal(format_up(min(bound, 1))) * 100:.2f}%"
