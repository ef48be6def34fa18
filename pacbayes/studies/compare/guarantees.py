"""The certificate beside the hold-out and uniform bounds, on the same rows and at the same δ.

Each class of functions is fixed by the prior's frozen tensors, so each prior tried pays a share
of δ. Runs do not: a uniform bound holds for every function of its class at once.
"""

import math
from functools import partial

from pacbayes.bounds.checks import nudge_up
from pacbayes.bounds.classical import finite_class_term, hoeffding_term
from pacbayes.certificate import Certificate
from pacbayes.certificate.claims import Ingredients
from pacbayes.certificate.risks import Risk
from pacbayes.certifier.losses import whole_losses
from pacbayes.certifier.rows import Rows
from pacbayes.report.comparison import ComparisonRow
from pacbayes.runs.result import Result
from pacbayes.studies.compare.linear import LINEAR_METHODS, linear_bounds
from pacbayes.wording.advice import counted_loss
from pacbayes.wording.sentences import PREDICTORS, deployed_name, measured, theorem_name, units


def guarantees(result: Result, bound_rows: Rows) -> list[ComparisonRow]:
    c = result.certificate
    return [*_certified(c), *_holdout(c), *_uniform(result, bound_rows)]


def beyond_plain_error(risk: Risk, *, grouped: bool) -> str | None:
    """Why a method that counts the mistakes on independent rows says nothing of a run."""
    if risk.name != "error":
        return f"is of the overall 0-1 error, not of risk={risk.name}"
    return "takes rows to be independent, and a subject's are not" if grouped else None


def _uniform(result: Result, bound_rows: Rows) -> list[ComparisonRow]:
    certificate, risk = result.certificate, result.certificate.risk
    if reason := beyond_plain_error(risk, grouped=certificate.unit == "group"):
        return [ComparisonRow.not_applicable(m, reason) for m in ("finite class", *LINEAR_METHODS)]
    predictors = result.predictors()
    rows = Rows(predictors.features(bound_rows.inputs), bound_rows.labels)
    delta = certificate.budget.holdout
    errors = int(whole_losses(risk, predictors.fixed("mean", rows.inputs), rows.labels).sum())
    weights = certificate.gaussian_parameters
    if certificate.prior.kind == "private":  # Even a frozen part of its head saw the bound rows.
        weights = sum(p.numel() for p in predictors.prior.cut.body.parameters())
    term = finite_class_term(log_size=32 * weights * math.log(2), m=len(rows), delta=delta)
    finite = nudge_up(errors / len(rows) + term)
    return [
        ComparisonRow.bound(
            "finite class", PREDICTORS["mean"], finite, f"{weights:,} float32 weights"
        ),
        *linear_bounds(predictors, rows, delta=delta),
    ]


def _certified(c: Certificate) -> list[ComparisonRow]:
    bound = partial(ComparisonRow.bound, ceiling=c.risk.ceiling)
    chosen = f"{theorem_name(c.deployed.theorem)}, its choice paid for"
    rows = [
        bound("certificate", deployed_name(c), c.deployed.bound, chosen),
        bound("PAC-Bayes", PREDICTORS["randomized"], c.bound, f"KL = {c.kl:,.2f} nats"),
    ]
    if draw := c.claim("draw", "disintegrated"):
        rows.append(bound("PAC-Bayes", PREDICTORS["draw"], draw.bound, draw.theorem))
    return rows


def _holdout(c: Certificate) -> list[ComparisonRow]:
    limit = "Clopper-Pearson" if Ingredients.of(c).terms.levels == 1 else "betting"
    tight, hoeffding = f"hold-out, {limit}", "hold-out, Hoeffding"
    claim = c.claim("prior", "holdout")
    if claim is None:
        reason = "a private prior saw the bound rows, so none is held out"
        return [ComparisonRow.not_applicable(method, reason) for method in (tight, hoeffding)]
    loss = counted_loss(c, claim)
    note = f"{measured(c.risk.in_units(loss), c.risk)} on the bound {units(c)}"
    bound = partial(
        ComparisonRow.bound, predictor=PREDICTORS["prior"], note=note, ceiling=c.risk.ceiling
    )
    if claim.parts:
        second = ComparisonRow.not_applicable(hoeffding, "bounds one mean, not one for each class")
    else:
        scaled = nudge_up(loss + hoeffding_term(m=c.n, delta=c.budget.holdout))
        second = bound(hoeffding, value=c.risk.in_units(scaled))
    return [bound(tight, value=claim.bound), second]
