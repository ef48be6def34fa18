"""What ``metrics.json`` holds. These are measurements, not guarantees."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pacbayes.certificate import Certificate
from pacbayes.certificate.risks import ClassError, Cost, CrossEntropy, Risk, TopK
from pacbayes.certifier.certifier import Certifier
from pacbayes.certifier.losses import class_count, predictions, scaled_losses
from pacbayes.certifier.populations import populations
from pacbayes.certifier.prior import Prior
from pacbayes.certifier.rows import Rows
from pacbayes.certifier.sampler import Sampler
from pacbayes.runs.predictors import Predictors
from pacbayes.support.errors import PACBayesError
from pacbayes.training.factory import logit_reader

FLATNESS_SCALES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
FLATNESS_ROWS = 2000
RANDOMIZED_PASSES = 3
MANY_ROWS = 100_000
"""Beyond this the randomised predictor gets one pass, and the ensemble is not measured."""
MOST_CONFUSED_CLASSES = 100
CALIBRATION_ROWS = 10_000


def measure(certifier: Certifier, certificate: Certificate, test: Rows | None) -> dict[str, Any]:
    prior, runtime, bound_rows = certifier.prior, certifier.runtime, certifier.split.bound_rows
    predictors = Predictors(
        prior,
        certifier.gaussians,
        certifier.noise,
        draw=certifier.draw,
        threshold=certificate.deployed.threshold,
        runtime=runtime,
    )
    rows, where = (test, "test") if test else (bound_rows, "bound")
    holdout, classes = (
        certificate.claim("prior", "holdout"),
        class_count(prior.risk, certifier.split),
    )
    with runtime.bar("Measuring", 2) as advance:
        metrics: dict[str, Any] = {
            "test_error": {} if test is None else measure_errors(predictors, test),
            "test_rows": len(test or ()),
            "holdout_bound": holdout.bound if holdout else None,
            "constant_risk": constant_risk(prior.risk, bound_rows, classes),
        }
        advance(1)
        if classes:
            counts = bound_rows.labels.bincount(minlength=classes)
            metrics["majority_class_error"] = 1 - int(counts.max()) / len(bound_rows)
            metrics["class_counts"] = counts.tolist()
            sample = certifier.features.inputs[:CALIBRATION_ROWS]
            outputs = predictors.fixed(certificate.deployed.predictor, sample)
            metrics["calibration"] = calibrate(prior, outputs, bound_rows.labels[: len(sample)])
        if classes and classes <= MOST_CONFUSED_CLASSES:
            outputs = predictors.fixed(
                certificate.deployed.predictor, predictors.features(rows.inputs)
            )
            metrics["confusion"] = {
                "rows": where,
                "counts": _confusion(outputs, rows.labels, classes),
            }
        metrics["flatness"] = {"rows": where, **flatness(predictors, rows)}
    prior.cut.forget_features()
    return metrics | {"kl_by_tensor": certifier.weights.kl_by_tensor(), "tensors": prior.roles}


def measured_risk(risk: Risk, outputs: Tensor, rows: Rows) -> float:
    """In the risk's own units. Subjects weigh the same, and under ``class_error`` so do classes."""
    return risk.in_units(_scaled_risk(risk, outputs, rows))


def _scaled_risk(risk: Risk, outputs: Tensor, rows: Rows) -> float:
    losses = scaled_losses(risk, outputs, rows.labels).double()
    means = [
        float((part.totals(losses) / (1 if part.sizes is None else part.sizes)).mean())
        for part in populations(risk, rows)
        if len(part)
    ]
    return sum(means) / max(len(means), 1)


def measure_errors(predictors: Predictors, rows: Rows) -> dict[str, float]:
    """Each predictor's risk on ``rows``."""
    features, sampler = predictors.features(rows.inputs), predictors.sampler
    risk, few = predictors.prior.risk, len(rows) <= MANY_ROWS
    generator = predictors.noise.generator("measure", 0, sampler.device)
    passes = [
        _scaled_risk(risk, sampler.once(features, generator), rows)
        for _ in range(RANDOMIZED_PASSES if few else 1)
    ]
    errors = {"randomized": risk.in_units(sum(passes) / len(passes))}
    if few and not isinstance(risk, TopK | CrossEntropy):  # Votes are no logits.
        errors["ensemble"] = measured_risk(risk, predictors.ensemble(features), rows)
    for name in predictors.weights:
        errors[name] = measured_risk(risk, predictors.fixed(name, features), rows)
    return errors


def flatness(predictors: Predictors, rows: Rows) -> dict[str, list[float]]:
    """Risk against noise around the mean network, in multiples of the posterior's std."""
    noise, device, prior = predictors.noise, predictors.sampler.device, predictors.prior
    index = torch.randperm(len(rows), generator=noise.generator("measure", 1))[:FLATNESS_ROWS]
    sample = replace(rows, inputs=predictors.features(rows.inputs)).take(index)
    features, errors = sample.inputs[:], []
    for scale in FLATNESS_SCALES:
        sampler = Sampler(prior.cut, predictors.gaussians, device, scale=scale)
        outputs = sampler.once(features, noise.generator("measure", 2, device))
        try:
            errors.append(measured_risk(prior.risk, outputs, sample))
        except PACBayesError:  # So much noise overflows a deep network, and the profile ends there.
            break
    return {"scale": list(FLATNESS_SCALES[: len(errors)]), "error": errors}


def constant_risk(risk: Risk, rows: Rows, classes: int | None) -> float:
    """The risk on ``rows`` of the best output that ignores the input."""
    if classes is None:
        labels = rows.labels[:MANY_ROWS].double()
        quantiles = labels.quantile(torch.linspace(0, 1, 51, dtype=torch.float64))
        constants = torch.cat([quantiles, labels.mean()[None]])[:, None]
    else:
        classes = max(classes, len(getattr(risk, "classes", ())))
        # The nudge breaks ties, which top_k would count as errors.
        shares = (
            rows.labels.bincount(minlength=classes) + torch.linspace(1e-3, 2e-3, classes).double()
        )
        each_class = torch.eye(classes)[: classes if risk.name == "cost" else 0]
        constants = torch.cat([shares.log()[None], each_class])
    return min(measured_risk(risk, output.expand(len(rows), -1), rows) for output in constants)


def _confusion(outputs: Tensor, labels: Tensor, classes: int) -> list[list[int]]:
    """Counts by true class and then by predicted class."""
    guesses = predictions(outputs)
    known = (labels < classes) & (guesses < classes)
    pairs = (labels * classes + guesses)[known]
    return pairs.bincount(minlength=classes**2).view(classes, classes).tolist()


log = logging.getLogger(__name__)


@torch.inference_mode(False)
@torch.enable_grad()
def calibrate(prior: Prior, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
    """The curve a·z + b·z³ of each logit's gap z to the highest that makes ``labels`` likeliest.

    It rises, so the likeliest class stays the predicted one, and its cubic part undoes label
    smoothing. Under class errors or costs a network leans on purpose, so each class gets a shift.
    """
    gaps = _gaps(prior, outputs)
    powers = torch.tensor([1.0, 3.0], dtype=torch.float64)
    units = (float(-gaps.topk(2, dim=1).values[:, 1].median()) or 1.0) ** powers
    logs = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    shift = torch.zeros_like(gaps[0], requires_grad=True)
    free = [logs, shift] if isinstance(prior.risk, ClassError | Cost) else [logs]
    optimizer = torch.optim.LBFGS(free, max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = _curved(gaps, logs.clamp(-20, 20).exp() / units, shift)
        # A row's worth of doubt keeps the curve finite when no row is wrong.
        value = F.cross_entropy(logits, labels.clone(), label_smoothing=1 / (len(labels) + 1))
        value.backward()
        return value

    optimizer.step(loss)
    return {"curve": (logs.clamp(-20, 20).exp() / units).tolist(), "shift": shift.tolist()}


def probabilities(prior: Prior, outputs: Tensor, calibration: Mapping[str, Any] | None) -> Tensor:
    gaps = _gaps(prior, outputs)
    if calibration is None:
        log.warning("This run holds no calibration, so the probabilities are the plain softmax.")
        return gaps.softmax(dim=1)
    curve, shift = (gaps.new_tensor(calibration[key]) for key in ("curve", "shift"))
    return _curved(gaps, curve, shift).softmax(dim=1)


def _curved(gaps: Tensor, curve: Tensor, shift: Tensor) -> Tensor:
    # The floor keeps a class that is masked with a huge number from swamping the fit.
    return (curve[0] * gaps + curve[1] * gaps**3).clamp(min=-50) + shift


def _gaps(prior: Prior, outputs: Tensor) -> Tensor:
    logits = logit_reader(prior.network, prior.example)(outputs).double()
    return logits - logits.amax(dim=1, keepdim=True)
